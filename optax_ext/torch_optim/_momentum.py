"""Momentum as PyTorch keeps it. Its cyclic schedulers change the coefficient at every step."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from optax_ext._leaves import Leaves, PyTree, accumulate
from optax_ext._options import number
from optax_ext._scalars import Scalar, weak

Momentum = Scalar | Callable[[Any], Any]


def scheduled(name: str, value: Momentum, interval: str) -> Callable[[jax.Array], Scalar]:
    """An option that is a number or a schedule, as a function of the step count."""
    if callable(value):
        return lambda count: weak(value(count))
    constant = number(name, value, interval)
    return lambda _: constant


def heavy_ball(
    buffer: PyTree, values: Leaves, momentum: Scalar, gain: Scalar = 1.0
) -> tuple[Leaves, Leaves]:
    """The directions and the new buffer, both μ·buffer + gain·values.

    While μ is 0, PyTorch steps along the values and leaves the buffer as it is.
    """
    if isinstance(momentum, float) and momentum:
        new = accumulate(buffer, momentum, gain, values)
        return new, new
    off = momentum == 0
    new = accumulate(buffer, jnp.where(off, 1.0, momentum), jnp.where(off, 0.0, gain), values)
    return [jnp.where(off, x, m) for x, m in zip(values, new, strict=True)], new
