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

from ._derivatives import sqrt
from ._fusion import stored
from ._older_jax import varying_axes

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


def _axes(axis_name: AxisName) -> tuple[str, ...]:
    return (axis_name,) if isinstance(axis_name, str) else tuple(axis_name or ())


def _divided_axes(values: Iterable[jax.Array]) -> tuple[str, ...]:
    """The axes of a `shard_map` over whose devices these values differ."""
    axes = {axis for x in values for axis in varying_axes(x)}
    return tuple(sorted(axis for axis in axes if lax.axis_size(axis) > 1))


def check_whole(leaves: Iterable[jax.Array], axis_name: AxisName) -> None:
    """Refuse a shard of a leaf, for arithmetic that needs all of it."""
    axes = _divided_axes(leaves)
    if sharded := [axis for axis in axes if axis_name is None or axis in _axes(axis_name)]:
        raise ValueError(
            f"this needs whole leaves, but under shard_map they differ along {sharded[0]!r}. Use "
            "jit over a mesh instead, or pass axis_name=() if each device has a model of its own"
        )


def check_axis_name(values: Iterable[jax.Array], axis_name: AxisName) -> None:
    """Refuse to guess whether values that differ between devices are shards of one model."""
    if axis_name is None and (axes := _divided_axes(values)):
        raise ValueError(
            "a norm or a sum would cover only one shard, since under shard_map the leaves differ "
            f"along {axes}. Pass axis_name={axes} if they are sharded, or axis_name=() if each "
            "device has a model of its own. Replicas must average their gradients first. Under "
            "jit over a mesh, no option is needed"
        )


def total(parts: Iterable[jax.Array], axis_name: AxisName = None) -> jax.Array:
    """The sum of one scalar per leaf, and over the shards along `axis_name`."""
    terms = [weak(part) for part in parts]
    check_axis_name(terms, axis_name)
    if not (axes := _axes(axis_name)):
        if len(terms) > _LONGEST_CHAIN:
            return weak(jnp.sum(stored(jnp.stack(terms))))
        return weak(sum(terms, 0.0))
    # A replicated leaf must count once. `shard_map` tracks which those are, unless check_vma is
    # off; then not even the axis index is seen to vary, and every leaf is taken for sharded.
    tracked = bool(varying_axes(lax.axis_index(axes)))
    groups = defaultdict(list)
    for term in terms:
        groups[tuple(a for a in axes if not tracked or a in varying_axes(term))].append(term)
    return total((lax.psum(total(group, ()), over) for over, group in groups.items()), ())


def norm(leaves: Iterable[jax.Array], axis_name: AxisName = None) -> jax.Array:
    """The Euclidean norm of all the leaves together."""
    return sqrt(total((jnp.sum(jnp.square(x)) for x in leaves), axis_name))
