"""PyTorch's tensors that are no parameters, and the JAX leaves that are named like them."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from torch import Tensor, nn

from _optax_ext_common import some
from parity_tests._float64 import is_dense


def constant_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return the model's buffers and its plain tensor attributes, by name."""
    found = dict(model.named_buffers(remove_duplicate=False))
    for prefix, module in model.named_modules(remove_duplicate=False):
        held = ((name, x) for name, x in vars(module).items() if isinstance(x, Tensor))
        found |= {f"{prefix}.{name}".lstrip("."): x for name, x in held}
    params = dict(model.named_parameters(remove_duplicate=False))
    return {name: x for name, x in found.items() if name not in params}


def _namesake(path: str, leaf: Any, tensors: Mapping[str, Tensor]) -> str | None:
    """Return the name of the tensor with a leaf's shape and path, Linen's collection aside."""
    for name in (path, path.partition(".")[2]):
        if name in tensors and is_dense(tensors[name]) and tensors[name].shape == np.shape(leaf):
            return name
    return None


def fillings(leaves: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """Return PyTorch's values for the abstract leaves, by path."""
    abstract = {path: x for path, x in leaves.items() if isinstance(x, jax.ShapeDtypeStruct)}
    names = {path: _namesake(path, x, tensors) for path, x in abstract.items()}
    if missing := [path for path, name in names.items() if name is None]:
        raise ValueError(
            f"the JAX model has no values in {some(missing)}, and PyTorch has no buffer of that "
            "name and shape to fill it from. Give a concrete model, built without eval_shape"
        )
    return {path: tensors[name].numpy(force=True).copy() for path, name in names.items() if name}


def differing(leaves: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
    """Return the leaves that hold other values than their namesakes, by PyTorch's name."""
    found = {}
    for path, leaf in leaves.items():
        is_array = isinstance(getattr(leaf, "dtype", None), np.dtype)  # A random key is not.
        if is_array and (name := _namesake(path, leaf, tensors)):
            ours, theirs = tensors[name].numpy(force=True), np.asarray(leaf)
            if not np.allclose(theirs.astype(ours.dtype), ours, 1e-5, 1e-9, equal_nan=True):
                found[name] = theirs.astype(ours.dtype)
    return found
