"""Unbiased rounding from float32 to bfloat16.

A bfloat16 is the upper half of a float32. The lower half is cleared by hand, so it does not matter
whether XLA keeps a cast.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_ext._leaves import rounded
from optax_ext._noise import Stream


def _rounding(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """Gives a rounding of its first argument the derivative of that argument."""
    smooth = jax.custom_jvp(function)
    smooth.defjvp(lambda primals, tangents: (smooth(*primals), tangents[0].astype(jnp.bfloat16)))
    # It is then traced once for each shape, and its noise is sharded even in an eager step.
    return jax.jit(smooth)


def _truncated(x: jax.Array, carry: jax.Array | int = 0) -> jax.Array:
    """x rounded towards zero, after `carry` is added to its lower half."""
    bits = lax.bitcast_convert_type(x, np.uint32) + carry
    return lax.bitcast_convert_type(bits & np.uint32(0xFFFF0000), np.float32)


def _raised(x: jax.Array) -> jax.Array:
    """x rounded away from zero."""
    return _truncated(x, 0xFFFF)


@_rounding
def randomly_rounded(x: jax.Array, stream: Stream) -> jax.Array:
    """One of the two neighbours of x, whose mean is x."""
    in_range = jnp.abs(x) <= float(jnp.finfo(jnp.bfloat16).max)
    return jnp.where(in_range, _truncated(x, stream.bits(x.shape) >> 16), x).astype(jnp.bfloat16)


@_rounding
def random_update(step: jax.Array, p: jax.Array, stream: Stream) -> jax.Array:
    """A bfloat16 u for which the mean of p + u, itself rounded to bfloat16, is p + step.

    The way from p to a neighbour of the target is a bfloat16 if the two are within a factor of two.
    Otherwise it may not be. So one update is made to fall short and one to go too far, and the odds
    come from where they really land.
    """
    target = p + step
    outwards = (step > 0) == (target > 0)
    inner, outer = _truncated(target), _raised(target)
    short = _truncated(jnp.where(outwards, inner, outer) - p)
    long = _raised(jnp.where(outwards, outer, inner) - p)
    near, far = rounded(p + short, jnp.bfloat16), rounded(p + long, jnp.bfloat16)
    uniform = (stream.bits(p.shape) >> 8).astype(np.int32).astype(np.float32) * 2.0**-24
    go_far = uniform * jnp.abs(far - near) < jnp.abs(target - near)  # Never, if far is infinite.
    update = jnp.where(go_far, long, short)
    return jnp.where(jnp.isfinite(target), update, step).astype(jnp.bfloat16)
