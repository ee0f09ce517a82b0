"""Stochastic rounding from float32 to bfloat16 or float16.

Random bits are added to the bits that the narrow dtype lacks, and those are then cleared. So a
value carries over to its outer neighbour with a probability equal to its share of the way there.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from ._leaves import round_to, widen


@partial(jax.custom_jvp, nondiff_argnums=(2,))
def _neighbour(x: jax.Array, noise: jax.Array, dtype: DTypeLike) -> jax.Array:
    """One of the two values of `dtype` around x, in float32. Its mean over the noise is x."""
    narrow, wide = jnp.finfo(dtype), jnp.finfo(np.float32)
    lacking = wide.nmant - narrow.nmant
    offset: jax.Array | float = 0.0
    if narrow.nexp < wide.nexp:  # Subnormal numbers are spaced like the smallest normal ones.
        offset = jnp.where(jnp.abs(x) < float(narrow.tiny), jnp.sign(x) * float(narrow.tiny), 0)
    bits = lax.bitcast_convert_type(x + offset, np.uint32) + (noise >> (32 - lacking))
    found = lax.bitcast_convert_type(bits & np.uint32(2**32 - 2**lacking), np.float32) - offset
    return jnp.where(jnp.isfinite(x), found, x)  # A carry could make a zero of a NaN.


@_neighbour.defjvp
def _derivative_of_the_mean(
    dtype: DTypeLike, primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    return _neighbour(*primals, dtype), tangents[0]


def randomly_rounded(x: jax.Array, noise: jax.Array, dtype: DTypeLike) -> jax.Array:
    """A float32 x in `dtype`, without bias. The noise is a uniform uint32 for each entry."""
    return _neighbour(x, noise, dtype).astype(dtype)


def random_update(step: jax.Array, p: jax.Array, noise: jax.Array) -> jax.Array:
    """The update, in p's dtype, that takes p to a random rounding of p + step.

    It is exact if p stays within a factor of two. A longer one is itself rounded to the nearest,
    as any update in that dtype is.
    """
    start = lax.stop_gradient(widen(p))
    target = start + step
    update = jnp.where(jnp.isfinite(target), _neighbour(target, noise, p.dtype) - start, step)
    return round_to(update, p.dtype)
