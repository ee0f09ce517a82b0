"""Blocks of 256 entries of a leaf, in row-major order. The last block may be shorter."""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

BLOCK = 256
Shape = tuple[int, ...]


def scales_shape(shape: Shape) -> Shape:
    """The shape of one number for each block. It is part of the stored format.

    It keeps every leading axis that no block crosses, so that it can be sharded like the leaf.
    """
    kept = max((k for k in range(len(shape)) if math.prod(shape[k:]) % BLOCK == 0), default=0)
    return (*shape[:kept], -(-math.prod(shape[kept:]) // BLOCK))


def fits(scales: Shape, shape: Shape) -> bool:
    """Whether these can be the scales of this leaf, or of a stack or a shard of leaves."""
    kept = len(scales) - 1
    return scales == (*shape[:kept], -(-math.prod(shape[kept:]) // BLOCK))


@partial(jax.jit, static_argnums=1)
def block_max(x: jax.Array, shape: Shape) -> jax.Array:
    """The largest entry of each block of x, in the given shape of scales. None may be negative."""
    view = _in_runs(x)

    def largest(x: jax.Array) -> jax.Array:
        if view is None:
            return jnp.zeros(shape, x.dtype).at[_index(x.shape, len(shape) - 1)].max(x)
        runs = x.reshape(view).max(-1).reshape(*shape[:-1], -1)
        missing = shape[-1] * (BLOCK // view[-1]) - runs.shape[-1]
        runs = jnp.pad(runs, [(0, 0)] * (len(shape) - 1) + [(0, missing)])
        return runs.reshape(*shape, -1).max(-1)

    sharding = jax.typeof(x).sharding
    *leading, last = sharding.spec[: len(shape)]
    shards = math.prod(sharding.mesh.shape[axis] for axis in jax.tree.leaves(last))
    return _sharded_as(jax.P(*leading, None if shape[-1] % shards else last), largest, x, x)


def spread(scales: jax.Array, like: jax.Array) -> jax.Array:
    """The number of each block, at each of the block's entries."""
    view, shape, kept = _in_runs(like), like.shape, scales.ndim - 1

    def repeated(scales: jax.Array) -> jax.Array:
        if view is None:
            return scales[_index(shape, kept)]
        run = view[-1]
        runs = jnp.repeat(scales, BLOCK // run, -1)[..., : math.prod(shape[kept:]) // run]
        return jnp.broadcast_to(runs.reshape(*view[:-1], 1), view).reshape(shape)

    return _sharded_as(jax.typeof(like).sharding.spec, repeated, scales, like)


def _in_runs(x: jax.Array) -> Shape | None:
    """A shape for x whose last axis is a run of entries that lie in one block and on one device.

    Where a block lies on two devices, only one number for each run then travels. The compiler may
    choose the sharding, so this allows for a last axis in up to 16 pieces. None means that the runs
    are so short that a reshape would gather the leaf, and that blocks must be found by index.
    """
    mesh, (*leading, width) = jax.typeof(x).sharding.mesh, x.shape
    devices = math.prod(mesh.shape[axis] for axis in (*mesh.auto_axes, *mesh.explicit_axes))
    run = math.gcd(width // math.gcd(width, devices, 16), BLOCK)
    if leading:  # A TPU stores rows in groups of eight, and would copy x into any other shape.
        group = math.gcd(leading[-1] // math.gcd(leading[-1], devices), 8)
        leading[-1:] = leading[-1] // group, group
    return None if devices > 1 and run < 4 else (*leading, width // run, run)


def _index(shape: Shape, kept: int) -> tuple[ArrayLike, ...]:
    """The place of each entry's block among the scales."""
    places = [lax.broadcasted_iota(jnp.uint32, shape, k) for k in range(len(shape))]
    strides = [np.uint32(math.prod(shape[k + 1 :])) for k in range(len(shape))]
    return *places[:kept], sum(places[k] * strides[k] for k in range(kept, len(shape))) // BLOCK


def _sharded_as(
    spec: jax.P, function: Callable[[jax.Array], jax.Array], x: jax.Array, like: jax.Array
) -> jax.Array:
    """function(x). On a mesh of explicit axes, JAX must be told how a reshaped array is sharded."""
    sharding = jax.typeof(like).sharding
    if not (axes := sharding.mesh.explicit_axes):
        return function(x)
    return jax.sharding.auto_axes(function, axes=axes, out_sharding=sharding.update(spec=spec))(x)
