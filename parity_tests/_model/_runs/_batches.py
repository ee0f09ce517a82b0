"""Batches as trees of NumPy arrays, from which each side makes its own."""

import copy
import dataclasses
import itertools
import sys
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def map_batch(function: Callable[[Any], Any], tree: Any) -> Any:
    """Apply a function to the leaves of nested sequences, mappings and dataclasses."""
    if isinstance(tree, Mapping):
        items = {key: map_batch(function, value) for key, value in tree.items()}
        if type(tree) is dict or not hasattr(tree, "__setitem__"):
            return items
        result: Any = copy.copy(tree)
        for key, value in items.items():
            result[key] = value
        return result
    if isinstance(tree, tuple | list):
        return getattr(tree, "_make", type(tree))([map_batch(function, each) for each in tree])
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        result = copy.copy(tree)
        for field in dataclasses.fields(tree):
            object.__setattr__(result, field.name, map_batch(function, getattr(tree, field.name)))
        return result
    return function(tree)


def _as_numpy(leaf: Any) -> Any:
    """Convert an array of either framework, with floats in float64. Other leaves stay."""
    if (torch := sys.modules.get("torch")) and isinstance(leaf, torch.Tensor):
        leaf = leaf.detach().cpu().to_dense()
        return (leaf.double() if leaf.is_floating_point() else leaf).numpy(force=True)
    if not isinstance(leaf, np.ndarray | np.generic | jax.Array):
        return leaf
    if jnp.issubdtype(leaf.dtype, jnp.floating):
        return np.asarray(leaf, np.float64)
    if jnp.issubdtype(leaf.dtype, jnp.signedinteger):  # PyTorch's losses take no other labels.
        return np.asarray(leaf, np.int64)
    return leaf if jnp.issubdtype(leaf.dtype, jax.dtypes.extended) else np.asarray(leaf)


def is_numeric(leaf: Any) -> bool:
    """Whether a leaf of a batch is an array that both frameworks can hold."""
    return isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc"


def first_batches(batches: Any, count: int, shardings: Any = None) -> list[Any]:
    """Return up to `count` batches, in NumPy. Add how they were sharded, by shape, to a dict."""

    def copied(leaf: Any) -> Any:
        if shardings is not None and isinstance(leaf, jax.Array) and leaf.committed:
            shardings[leaf.shape] = leaf.sharding
        return copy.copy(_as_numpy(leaf))

    if isinstance(batches, Mapping) or hasattr(batches, "shape") or isinstance(batches, str):
        raise TypeError("batches must be an iterable of batches; put a single one in a list")
    if isinstance(batches, tuple) and len({x.ndim for x in batches if hasattr(x, "shape")}) > 1:
        raise TypeError("batches seems to be one batch, as (inputs, labels) is; put it in a list")
    chosen = [map_batch(copied, batch) for batch in itertools.islice(batches, count)]
    if not chosen:
        raise ValueError("batches is empty")
    return chosen
