"""The trees that a run is moved or loaded into: their arrays, and where those are to lie."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, NamedSharding, Sharding

from optax_ext._core import PyTree, by_path


def equinox_classes(node: Any) -> list[type]:
    """The classes of Equinox's own that a node is an instance of."""
    return [cls for cls in type(node).__mro__ if cls.__module__.startswith("equinox.")]


def is_weight(leaf: Any) -> bool:
    """Whether a leaf is an array of numbers that could have a gradient."""
    return hasattr(leaf, "shape") and jnp.issubdtype(getattr(leaf, "dtype", int), jnp.inexact)


def only_weights(tree: PyTree) -> PyTree:
    """The tree with None for all in an Equinox module that is no weight, as `eqx.filter` gives."""

    def is_state(node: Any) -> bool:  # Where a layer keeps the first value of its statistics.
        return any(cls.__name__ == "StateIndex" for cls in equinox_classes(node))

    def weight(leaf: Any) -> Any:
        if is_state(leaf):
            return jax.tree.map(lambda _: None, leaf)
        return leaf if is_weight(leaf) else None

    def filtered(node: Any) -> Any:
        return jax.tree.map(weight, node, is_leaf=is_state) if equinox_classes(node) else node

    return jax.tree.map(filtered, tree, is_leaf=lambda node: bool(equinox_classes(node)))


def sharding_of(leaf: Any) -> Sharding | None:
    """Where a leaf has been put, or None if JAX may still choose."""
    if isinstance(leaf, jax.Array) and not leaf.committed:
        return None
    sharding = getattr(leaf, "sharding", None)
    if isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, AbstractMesh):
        mesh = jax.sharding.get_mesh()  # `eval_shape` keeps the axes' names but not the devices.
        if not mesh.empty:
            return NamedSharding(mesh, sharding.spec)
        return sharding if any(sharding.spec) else None
    return sharding


def placement_problems(tree: PyTree) -> list[str]:
    return [
        f"{path} is sharded over a mesh with no devices; use jax.set_mesh"
        for path, leaf in by_path(tree).items()
        if isinstance(getattr(sharding_of(leaf), "mesh", None), AbstractMesh)
    ]
