"""One optimizer's step beside stock Optax's and PyTorch's, on whichever device is there."""

from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
import torch

from benchmarks._optimizers import MATCHES

from ._clock import Figures, measure
from ._jax_side import JaxSide
from ._models import Shape
from ._torch_side import TorchSide, wait


class Sides:
    """One model in both frameworks."""

    def __init__(self, shapes: list[Shape]) -> None:
        self.jax = JaxSide(shapes)
        self.torch = TorchSide(self.jax.params, self.jax.grads)
        self._start: list[jax.Array] | None = None

    def reset(self) -> None:
        """Put back the weights that the first call found."""
        self._start = self._start or self.jax.params
        self.jax.params = jax.block_until_ready([jnp.copy(p) for p in self._start])
        for param, first in zip(self.torch.params, self._start, strict=True):
            param.copy_(torch.from_dlpack(first))
        wait()

    def is_finite(self) -> bool:
        in_jax = all(jnp.isfinite(p).all() for p in self.jax.params)
        return in_jax and all(p.isfinite().all() for p in self.torch.params)


def time_optimizer(
    name: str,
    sides: Sides,
    in_torch: Collection[str],
    rounds: int,
    *,
    burst: int = 1,
    programs: Mapping[Any, Any] | None = None,
) -> dict[str, Figures]:
    """The figures of "ours", "stock" and some of `TorchSide.contender`'s kinds.

    Args:
        name: The optimizer.
        sides: The model.
        in_torch: The kinds of PyTorch's step to time.
        rounds: How many samples to take of each.
        burst: The steps to a sample. If several, every sample starts from the same weights, since
            Prodigy's d would overflow on so long a slope.
        programs: From `JaxSide.compile_together`. Without them, compiling is timed too, and so is
            "add", which only adds the gradients to the weights.
    """
    reset = sides.reset if burst > 1 else lambda: None
    reset()
    txs = {"ours": MATCHES[name].ours, "stock": MATCHES[name].stock}
    if programs is None:
        contenders = sides.jax.contenders(**txs, add=optax.identity())
    else:
        contenders = {key: sides.jax.contender(tx, programs[tx]) for key, tx in txs.items()}
    contenders |= {kind: sides.torch.contender(name, kind) for kind in in_torch}
    figures = measure(contenders, rounds, burst, before_each=reset)
    if burst > 1 and not sides.is_finite():  # Arithmetic on NaN takes other paths.
        raise FloatingPointError("The weights did not stay finite")
    return figures
