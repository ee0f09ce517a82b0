"""The contenders in JAX: a jitted, donated update with `apply_updates`."""

import gc
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
import optax

from benchmarks._optimizers import jit_step
from benchmarks.speed._models import Shape
from benchmarks.speed._timing import Contender, Figures


class JaxSide:
    """One model. Its contenders take turns on one copy of the parameters, to save memory."""

    def __init__(self, shapes: list[Shape]) -> None:
        rng = np.random.default_rng(0)

        def draw(size: float) -> list[jax.Array]:
            return [jax.device_put(size * (rng.random(s, np.float32) - 0.5)) for s in shapes]

        self.params, self.grads = draw(0.1), draw(0.01)
        self._programs: dict[optax.GradientTransformation, Any] = {}
        self._compile_seconds: dict[optax.GradientTransformation, float] = {}
        self._add = optax.identity()
        jax.block_until_ready(jax.jit(abs)(self.grads[0]))  # The first compile starts the compiler.

    def add(self) -> Contender:
        """θ ← θ + g in place, which measures the bandwidth."""
        return self.contenders(add=self._add)["add"]

    def contenders(self, **txs: optax.GradientTransformation) -> dict[str, Contender]:
        """One for each transformation. One that was compiled before keeps its compile time."""
        for tx in txs.values():
            if tx not in self._programs:
                self._programs[tx], self._compile_seconds[tx] = self.compile(tx)
        return {name: self.contender(tx) for name, tx in txs.items()}

    def compile_together(self, txs: Iterable[optax.GradientTransformation]) -> None:
        """Compile on every core at once. That is quicker, but gives no compile times."""
        with ThreadPoolExecutor() as pool:
            started = {tx: pool.submit(self._lower(tx).compile) for tx in dict.fromkeys(txs)}
        self._programs |= {tx: program.result() for tx, program in started.items()}

    def _lower(self, tx: optax.GradientTransformation, state: Any = None) -> Any:
        state = jax.eval_shape(tx.init, self.params) if state is None else state
        return jit_step(tx).lower(self.params, state, self.grads)

    def compile(self, tx: optax.GradientTransformation) -> tuple[Any, float]:
        """The program, and the seconds to trace, lower and compile it from empty caches."""
        state = jax.eval_shape(tx.init, self.params)
        jax.clear_caches()
        gc.collect()
        start = time.perf_counter()
        return self._lower(tx, state).compile(), time.perf_counter() - start

    def contender(self, tx: optax.GradientTransformation) -> Contender:
        """A transformation that has been compiled, with a new state."""
        program, state = self._programs[tx], tx.init(self.params)
        # Stock Prodigy's state holds the parameters themselves, and both are donated.
        shared = set(map(id, self.params))
        state = jax.tree.map(lambda x: x.copy() if id(x) in shared else x, state)

        def step() -> None:
            nonlocal state
            self.params, state = program(self.params, state, self.grads)

        def wait() -> None:
            jax.block_until_ready((self.params, state))

        step()
        wait()
        figures = Figures(
            state_bytes=sum(x.nbytes for x in jax.tree.leaves(state)),
            temporary_bytes=program.memory_analysis().temp_size_in_bytes,
            compile_seconds=self._compile_seconds.get(tx),
        )
        return Contender(step, figures, wait)
