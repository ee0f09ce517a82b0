"""The statistics that the Adafactors share."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from ._derivatives import sqrt
from ._leaves import PyTree, placeholder, state_like, zeros_like
from ._quantization import Storage


def rms(x: jax.Array) -> jax.Array:
    return sqrt(jnp.mean(jnp.square(x)))


def mean_square_along(x: jax.Array, axis: int) -> jax.Array:
    """The mean of x² along an axis, which is kept. That of no entries is 0."""
    # For speed: without the barrier, a TPU gives the division a kernel of its own.
    squares = lax.optimization_barrier(jnp.sum(jnp.square(x), axis, keepdims=True))
    return squares / max(x.shape[axis], 1)


def statistic(p: jax.Array, axis: int | None, dtype: DTypeLike | None) -> jax.Array:
    """Zero state for a mean along one axis of p, sharded as that mean is. None needs no state."""
    return placeholder() if axis is None else zeros_like(jnp.sum(p, axis, keepdims=True), dtype)


def factored_zeros(params: PyTree, storage: Storage) -> tuple[PyTree, PyTree, PyTree]:
    """Zero v_row, v_col and v, for an Adafactor that factors the last two axes."""
    return (
        state_like(lambda p: statistic(p, -1 if p.ndim > 1 else None, storage.dtype), params),
        state_like(lambda p: statistic(p, -2 if p.ndim > 1 else None, storage.dtype), params),
        storage.unsigned(params, lambda p: p.ndim < 2),
    )
