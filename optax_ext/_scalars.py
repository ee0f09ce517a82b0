"""Scalars that hold for a whole tree: hyperparameters, bias corrections and sums over leaves.

All are Python floats or weakly typed arrays. They are computed in the widest float that JAX has
switched on, and take the dtype of whichever leaf they meet.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from optax_ext._derivatives import sqrt
from optax_ext._fusion import stored
from optax_ext._older_jax import varying_axes

Scalar = float | jax.Array
AxisName = str | tuple[str, ...] | None
_LONGEST_CHAIN = 16  # The time to compile a chain of additions grows faster than its length.


def weak(x: ArrayLike) -> jax.Array:
    """A scalar as a weakly typed float, which behaves like a Python float in arithmetic."""
    return lax.full_like(0.0, x)


def is_zero(x: Any) -> bool:
    """Whether a hyperparameter is known to be zero before compiling."""
    return isinstance(x, float) and x == 0


def log(x: Scalar) -> Scalar:
    """The logarithm, taken in Python's double precision where x is known."""
    if isinstance(x, float):
        return math.log(x) if x else -math.inf
    return jnp.log(x)


def bias_correction(decay: Scalar, n: jax.Array) -> jax.Array:
    """1 − decayⁿ. Written plainly, it would lose four of float32's seven digits at 0.999."""
    if isinstance(decay, float):
        return -jnp.expm1(n * log(decay))
    return _traced_bias_correction(decay, n)


@jax.custom_jvp
def _traced_bias_correction(decay: jax.Array, n: jax.Array) -> jax.Array:
    return -jnp.expm1(n * log(decay))


# The logarithm's own derivative is infinite at a decay of 0.
_traced_bias_correction.defjvps(lambda change, _, decay, n: -n * decay ** (n - 1) * change, None)


def total(parts: Iterable[jax.Array], axis_name: AxisName = None) -> jax.Array:
    """The sum of one scalar per leaf, and over the shards along `axis_name`."""
    if axis_name is None:
        terms = [weak(part) for part in parts]
        if len(terms) > _LONGEST_CHAIN:
            return weak(jnp.sum(stored(jnp.stack(terms))))
        return weak(sum(terms, 0.0))
    axes = (axis_name,) if isinstance(axis_name, str) else tuple(axis_name)
    # A replicated leaf must count once. `shard_map` tracks which those are, unless check_vma is
    # off; then not even the axis index is seen to vary, and every leaf is taken for sharded.
    tracked = bool(varying_axes(lax.axis_index(axes)))
    groups = defaultdict(list)
    for part in parts:
        groups[tuple(a for a in axes if not tracked or a in varying_axes(part))].append(part)
    return total(lax.psum(total(group), over) for over, group in groups.items())


def norm(leaves: Iterable[jax.Array], axis_name: AxisName = None) -> jax.Array:
    """The Euclidean norm of all the leaves together."""
    return sqrt(total((jnp.sum(jnp.square(x)) for x in leaves), axis_name))
