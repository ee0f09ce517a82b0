"""A function of one matrix, run on all the matrices of a shape at once."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, reshard

from ._fusion import is_traced, unstacked
from ._leaves import Leaves

AnyMesh = Mesh | AbstractMesh | None
_Function = Callable[..., Sequence[jax.Array]]


def checked_mesh(mesh: Any) -> AnyMesh:
    if not isinstance(mesh, AnyMesh):
        raise TypeError(f"mesh must be a jax.sharding.Mesh or None, got {mesh!r}")
    return mesh


def batched(
    function: _Function,
    leaves: Sequence[Sequence[jax.Array]],
    layouts: Sequence[str],
    mesh: AnyMesh = None,
) -> list[Leaves]:
    """`function(layout, *arrays)` for each leaf's arrays. It returns new values for them.

    A layout has a letter for each axis of the leaf. The function is mapped over the axes marked
    "b", and gets the layout and the arrays without them. Leaves that are alike are stacked, and
    each device gets whole entries of the stack: over all of `mesh`, or else over the explicit axes
    that the leaf's first array is sharded on.
    """
    alike = defaultdict(list)
    for k, (layout, arrays) in enumerate(zip(layouts, leaves, strict=True)):
        alike[layout, *map(jax.typeof, arrays)].append(k)
    results: dict[int, Leaves] = {}
    for (layout, *_), own in alike.items():
        stacks = [jnp.stack(column) for column in zip(*(leaves[k] for k in own), strict=True)]
        axes = [*(axis + 1 for axis, letter in enumerate(layout) if letter == "b"), 0]
        stacks = _over_axes(partial(function, layout.replace("b", "")), stacks, axes, mesh)
        results |= zip(own, map(list, zip(*unstacked(stacks), strict=True)), strict=True)
    return [results[k] for k in range(len(leaves))]


def _over_axes(function: _Function, stacks: Leaves, axes: list[int], mesh: AnyMesh) -> Leaves:
    """Map the function over these axes. Those that are not sharded are divided among devices."""
    sharding = jax.typeof(stacks[0]).sharding
    if mesh is None:
        mesh, names = sharding.mesh, jax.tree.leaves(list(sharding.spec))
    else:
        names = list(mesh.explicit_axes or (mesh.axis_names if is_traced(stacks) else ()))
    kept = [axis for axis in axes if sharding.spec[axis]]
    spec = [sharding.spec[axis] for axis in kept]
    names = [name for name in names if name not in jax.tree.leaves(spec)]
    # With an axis of the array for each axis of the mesh, XLA needs one all-to-all each way.
    grid = [mesh.shape[name] for name in names]
    order, depth = [*kept, *(axis for axis in axes if axis not in kept)], len(kept)
    sizes = [stacks[0].shape[axis] for axis in order]
    count = math.prod(sizes[depth:])
    share = -(-count // math.prod(grid))
    padded = share * math.prod(grid)

    def divided(x: jax.Array) -> jax.Array:
        x = jnp.moveaxis(x, order, range(len(order)))
        rest = x.shape[len(order) :]
        x = x.reshape(*sizes[:depth], count, *rest)
        if padded > count:
            x = jnp.pad(x, [(0, padded - count if axis == depth else 0) for axis in range(x.ndim)])
        return x.reshape(*sizes[:depth], *grid, share, *rest)

    def joined(x: jax.Array) -> jax.Array:
        rest = x.shape[depth + len(grid) + 1 :]
        x = lax.slice_in_dim(x.reshape(*sizes[:depth], padded, *rest), 0, count, axis=depth)
        return jnp.moveaxis(x.reshape(*sizes, *rest), range(len(order)), order)

    for _ in range(depth + len(grid) + 1):
        function = jax.vmap(function)
    if names:
        function = partial(_resharded, function, NamedSharding(mesh, jax.P(*spec, *names)))
    return [joined(x) for x in function(*map(divided, stacks))]


def _resharded(function: _Function, sharding: NamedSharding, *arrays: jax.Array) -> Leaves:
    """Call the function on arrays with this sharding, and give its results the former ones."""
    if sharding.mesh.explicit_axes:
        pairs = zip(function(*reshard(arrays, sharding)), arrays, strict=True)
        return [reshard(new, jax.typeof(old).sharding) for new, old in pairs]

    def as_found(x: jax.Array) -> jax.Array:
        """Without this, the compiler would carry the sharding on to each leaf."""
        first = len(sharding.spec) + 1
        spec = jax.P(*[None] * first, *[jax.P.UNCONSTRAINED] * (x.ndim - first))
        return lax.with_sharding_constraint(x, sharding.update(spec=spec))

    found = [as_found(x) for x in arrays]
    results = function(*lax.with_sharding_constraint(found, sharding))
    pairs = zip(lax.with_sharding_constraint(results, sharding), found, strict=True)
    # Depending on the old array gives the new one its sharding.
    return [jnp.where(False, old, as_found(new)) for new, old in pairs]
