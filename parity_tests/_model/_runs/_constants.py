"""PyTorch's tensors that are no parameters, and the JAX leaves that are named like them."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from _optax_ext_common import some

from ._reference import Source


def _namesake(path: str, leaf: Any, source: Source) -> str | None:
    """Return the name of the tensor with a leaf's shape and path, Linen's collection aside."""
    for name in (path, path.partition(".")[2]):
        if source.constants.get(name) == np.shape(leaf):
            return name
    return None


def fillings(leaves: Mapping[str, Any], source: Source) -> dict[str, Any]:
    """Return PyTorch's values for the abstract leaves, by path."""
    abstract = {path: x for path, x in leaves.items() if isinstance(x, jax.ShapeDtypeStruct)}
    names = {path: _namesake(path, x, source) for path, x in abstract.items()}
    if missing := [path for path, name in names.items() if name is None]:
        tried = (name for path in missing for name in (path, path.partition(".")[2]))
        is_unread = any(source.constants.get(name, ()) is None for name in tried)
        raise ValueError(
            f"the JAX model has no values in {some(missing)}, and no buffer of PyTorch's with "
            "that name and shape is at hand. Give a concrete model, built without eval_shape"
            + (", or record with own_weights=True" if is_unread else "")
        )
    return {path: source.values(name).copy() for path, name in names.items() if name}


def differing(leaves: Mapping[str, Any], source: Source) -> dict[str, np.ndarray]:
    """Return the leaves that hold other values than their namesakes, by PyTorch's name."""
    found = {}
    for path, leaf in leaves.items():
        is_array = isinstance(getattr(leaf, "dtype", None), np.dtype)  # A random key is not.
        if is_array and (name := _namesake(path, leaf, source)):
            ours, theirs = source.values(name), np.asarray(leaf)
            if not np.allclose(theirs.astype(ours.dtype), ours, 1e-5, 1e-9, equal_nan=True):
                found[name] = theirs.astype(ours.dtype)
    return found
