"""Momentum as PyTorch keeps it. Its cyclic schedulers change the coefficient at every step."""

from collections.abc import Callable
from typing import Any

from optax_ext._core import Leaves, PyTree, Scalar, accumulate, weak

Momentum = Scalar | Callable[[Any], Any]


def paused(momentum: Scalar) -> Scalar:
    """1 while μ is 0, else 0. PyTorch then leaves its buffer as it is, and steps without it."""
    return float(momentum == 0) if isinstance(momentum, float) else weak(momentum == 0)


def heavy_ball(buffer: PyTree, values: Leaves, momentum: Scalar, gain: Scalar = 1.0) -> Leaves:
    """μ·buffer + gain·values, unless `paused`."""
    off = paused(momentum)
    return accumulate(buffer, momentum + off, (1 - off) * gain, values)
