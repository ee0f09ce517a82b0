"""The contenders in JAX: a jitted, donated update with `apply_updates`."""

import gc
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
import optax

from benchmarks._optimizers import Match, jit_step
from benchmarks.speed._models import Shape
from benchmarks.speed._timing import Contender, Figures

_CLOSE = 0.2  # Compile times that differ by less than this share are measured again.


class JaxSide:
    """One model. Its contenders take turns on one copy of the parameters, to save memory."""

    def __init__(self, shapes: list[Shape]) -> None:
        rng = np.random.default_rng(0)

        def draw(size: float) -> list[jax.Array]:
            return [jax.device_put(size * (rng.random(s, np.float32) - 0.5)) for s in shapes]

        self.params, self.grads = draw(0.1), draw(0.01)
        self._programs: dict[optax.GradientTransformation, Any] = {}
        self._compile_seconds: dict[optax.GradientTransformation, list[float]] = {}
        self._add = optax.identity()
        self._compile(self._add)  # The first compile also starts the compiler, so it is this one.

    def add(self) -> Contender:
        """θ ← θ + g in place, which measures the bandwidth."""
        return self.contender(self._add)

    def contenders(self, match: Match, compiles: int) -> dict[str, Contender]:
        """Ours and stock Optax's. A compile time is the least of up to `compiles` tries."""
        pair = {"ours": match.ours, "stock": match.stock}
        for tries in range(1, compiles + 1):
            for tx in pair.values():
                if len(self._compile_seconds.get(tx, [])) < tries:
                    self._compile(tx)
            ours, stock = (min(self._compile_seconds[tx]) for tx in pair.values())
            if ours < (1 - _CLOSE) * stock or (tries > 1 and ours > (1 + _CLOSE) * stock):
                break
        return {name: self.contender(tx) for name, tx in pair.items()}

    def compile_together(self, txs: Iterable[optax.GradientTransformation]) -> None:
        """Compile on every core at once. That is quicker, but gives no compile times."""
        with ThreadPoolExecutor() as pool:
            started = {tx: pool.submit(self._lower(tx).compile) for tx in dict.fromkeys(txs)}
        self._programs |= {tx: program.result() for tx, program in started.items()}

    def _lower(self, tx: optax.GradientTransformation, state: Any = None) -> Any:
        state = jax.eval_shape(tx.init, self.params) if state is None else state
        return jit_step(tx).lower(self.params, state, self.grads)

    def _compile(self, tx: optax.GradientTransformation) -> None:
        """Trace, lower and compile, with nothing left from earlier programs."""
        state = jax.eval_shape(tx.init, self.params)
        jax.clear_caches()
        gc.collect()
        start = time.perf_counter()
        self._programs[tx] = self._lower(tx, state).compile()
        self._compile_seconds.setdefault(tx, []).append(time.perf_counter() - start)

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
            compile_seconds=min(self._compile_seconds.get(tx, []), default=None),
        )
        return Contender(step, figures, wait)
