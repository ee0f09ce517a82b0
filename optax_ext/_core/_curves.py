"""What the schedules are drawn with. Steps stay integers until every boundary is decided."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from ._options import integer
from ._scalars import Scalar, log

LAST_STEP = 2**31 - 1  # Where Optax's counters stop.


def steps(name: str, value: Any, least: int = 1) -> int:
    """An option that is a number of steps. As in PyTorch, `0.5 * 100` will do."""
    is_whole = isinstance(value, float | np.floating) and float(value).is_integer()
    count = integer(name, int(value) if is_whole else value, least)
    if count > LAST_STEP:
        raise ValueError(f"{name} must be at most {LAST_STEP}, got {value}")
    return count


def real(x: ArrayLike) -> jax.Array:
    """x in the widest float that JAX has switched on."""
    return jnp.asarray(x).astype(float)


def since(t: jax.Array, step: float) -> jax.Array:
    """t − step, subtracted as integers so that float32 keeps a short distance from a late step."""
    whole = min(max(math.floor(step), 0), LAST_STEP)
    return real(t - whole) - (step - whole)


def powers(base: Scalar, exponent: ArrayLike) -> jax.Array:
    """baseᵏ. Written plainly, float32's rounding of the base would be multiplied by k."""
    k = real(exponent)
    return jnp.exp(k * jnp.where(k == 0, 0.0, log(base)))


def between(
    start: Scalar, end: Scalar, done: ArrayLike, left: ArrayLike, *, cosine: bool = False
) -> jax.Array:
    """A point on a line, or on half a cosine, by its distances in steps from the two ends.

    Each end gets a weight of its own, so both are met exactly and a small rate keeps its digits.
    """
    done, left = real(done), real(left)
    weights = [x / (done + left) for x in (left, done)]
    if cosine:
        weights = [jnp.sin(math.pi / 2 * w) ** 2 for w in weights]
    return start * weights[0] + end * weights[1]
