"""The contenders in JAX: a jitted, donated update with `apply_updates`."""

import gc
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from optax import GradientTransformation as Transformation

from benchmarks._optimizers import jit_step

from ._clock import Contender, Figures
from ._models import Shape


class JaxSide:
    """One model. Its contenders take turns on one copy of the parameters, to save memory."""

    def __init__(self, shapes: list[Shape], dtype: str = "float32") -> None:
        rng = np.random.default_rng(0)

        def draw(size: float) -> list[jax.Array]:
            arrays = (size * (rng.random(s, np.float32) - 0.5) for s in shapes)
            return [jax.device_put(x.astype(dtype)) for x in arrays]

        self.params, self.grads = draw(0.1), draw(0.01)
        jax.block_until_ready(jax.jit(abs)(self.grads[0]))  # The first compile starts the compiler.

    def _lower(self, tx: Transformation, state: Any) -> Any:
        return jit_step(tx).lower(self.params, state, self.grads)

    def compile(self, tx: Transformation) -> tuple[Any, float]:
        """The program, and the seconds to trace, lower and compile it from empty caches."""
        state = jax.eval_shape(tx.init, self.params)
        jax.clear_caches()
        gc.collect()
        start = time.perf_counter()
        return self._lower(tx, state).compile(), time.perf_counter() - start

    def compile_together(self, txs: Iterable[Transformation]) -> dict[Transformation, Any]:
        """Compile on every core at once. That is quicker, but gives no compile times."""
        with ThreadPoolExecutor() as pool:
            started = {
                tx: pool.submit(self._lower(tx, jax.eval_shape(tx.init, self.params)).compile)
                for tx in dict.fromkeys(txs)
            }
        return {tx: program.result() for tx, program in started.items()}

    def contenders(self, **txs: Transformation) -> dict[str, Contender]:
        """One for each. A peer is compiled anew each time, since the machine's speed drifts."""
        return {name: self.contender(tx, *self.compile(tx)) for name, tx in txs.items()}

    def contender(
        self, tx: Transformation, program: Any, compile_seconds: float | None = None
    ) -> Contender:
        """A transformation's program, with a new state."""
        state = tx.init(self.params)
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
            compile_seconds=compile_seconds,
        )
        return Contender(step, figures, wait)
