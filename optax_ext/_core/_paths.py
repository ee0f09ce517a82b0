"""Trees addressed by dotted path, so that Flax's boxes and Optax's masks make no difference."""

from collections.abc import Mapping
from typing import Any

import jax

from ._leaves import PyTree, unbox


def dotted(path: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def by_path(tree: PyTree) -> dict[str, Any]:
    """The leaves of a tree."""
    return {dotted(path): leaf for path, leaf in jax.tree.leaves_with_path(unbox(tree))}


def from_paths(values: Mapping[str, Any], like: PyTree) -> PyTree:
    """A tree like `like`, boxes included, that holds the value for each path."""
    paths = by_path(like)
    if unknown := [path for path in paths if path not in values]:
        raise ValueError(
            f"this transformation was made for the tree of run.params, which has no {unknown[0]}"
        )
    return jax.tree.unflatten(jax.tree.structure(like), [values[path] for path in paths])
