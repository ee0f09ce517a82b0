"""Operations whose derivatives stay finite, so that `jax.grad` can pass through a step.

A weight with no gradient has a second moment of zero, and an option that is off is often infinite.
The step is finite there, but the chain rule would multiply zero by infinity. Each function here
has the value of the plain operation, and compiles to the same program.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


@jax.custom_jvp
def sqrt(x: jax.Array) -> jax.Array:
    """√x, with a slope of 0 at 0. Here x is a sum of squares, whose own slope is 0 there."""
    return jnp.sqrt(x)


@sqrt.defjvp
def _sqrt_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (x,), (dx,) = primals, tangents
    return sqrt(x), dx * (_finite(rsqrt(x)) / 2)


@jax.custom_jvp
def rsqrt(x: jax.Array) -> jax.Array:
    """1/√x, with a slope of 0 at 0."""
    return lax.rsqrt(x)


@rsqrt.defjvp
def _rsqrt_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (x,), (dx,) = primals, tangents
    y = rsqrt(x)
    slope = _finite(y)  # Applied three times over: its cube overflows float32 at x = 1e-30.
    return y, dx * slope * slope * (slope / -2)


@jax.custom_jvp
def times(a: Any, b: Any) -> jax.Array:
    """a·b, where a factor may be infinite because a minimum will then discard the product."""
    return jnp.multiply(a, b)


@times.defjvp
def _times_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (a, b), (da, db) = primals, tangents
    return times(a, b), da * _finite(b) + _finite(a) * db


def _finite(x: jax.Array) -> jax.Array:
    return jnp.where(jnp.isinf(x), 0, x)
