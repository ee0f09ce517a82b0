"""Two masks on a direction u, which a step subtracts from the weights."""

import jax
import jax.numpy as jnp

from ._scalars import Scalar, is_zero


def with_caution(u: jax.Array, g: jax.Array) -> jax.Array:
    """u·c / max(mean c, 0.001), where c = [u·g > 0]. The mean is over the whole leaf."""
    agreeing = jnp.mean((u * g > 0).astype(u.dtype))
    return jnp.where(u * g <= 0, 0, u) / jnp.maximum(agreeing, 1e-3)  # `<=` lets NaN through.


def with_cautious_decay(u: jax.Array, p: jax.Array, decay: Scalar) -> jax.Array:
    """u + λθ·[u·θ ≥ 0]: a weight decays only if u does not push it away from zero."""
    return u if is_zero(decay) else u + decay * jnp.where(u * p >= 0, p, 0)
