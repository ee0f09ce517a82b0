"""Running a port's own converter on filled copies of a model, or of its arrays."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from _optax_ext_common import packages_of
from optax_ext._core import PyTree, by_path, dotted, unbox
from optax_ext._runs import is_weight, only_weights

from ._description import TensorSpec
from ._tracing import Fill, Trace, Tracer

Split = Callable[[Any], tuple[PyTree, PyTree]]  # A JAX model's parameters and running statistics.


def is_converter(x: Any) -> bool:
    """Whether this is a function. Models can be called too."""
    is_module = not {"flax", "torch"}.isdisjoint(packages_of(x))
    return callable(x) and not is_module and jax.tree_util.all_leaves([x])


def trees_of(model: Any) -> tuple[PyTree, PyTree]:
    """What a move takes as `like` and as `buffers`."""
    if (nnx := sys.modules.get("flax.nnx")) and isinstance(model, nnx.Module):
        return nnx.state(model, nnx.Param), nnx.state(model, nnx.BatchStat) or None
    return jax.tree.map(lambda x: x if is_weight(x) else None, only_weights(model)), None


def filled_arrays(
    tensors: list[TensorSpec], values: Mapping[str, np.ndarray], fill: Fill
) -> dict[str, np.ndarray]:
    """A filled `state_dict` in NumPy. A tensor that neither `fill` nor `values` gives is zero."""
    arrays: dict[str, np.ndarray] = {}
    for x in tensors:
        if x.name == x.first_name:
            dtype = x.dtype.removeprefix("torch.").replace("bfloat16", "float32")
            arrays[x.name], new = np.zeros(x.shape, dtype), fill(x)
            arrays[x.name].reshape(-1)[:] = np.ravel(values.get(x.name, 0) if new is None else new)
    return {x.name: arrays[x.first_name] for x in tensors}


def trace_converter(
    convert: Any, tensors: list[TensorSpec], filled: Callable[[Fill], Any], split: Split
) -> tuple[Any, Trace]:
    """The converted model, and where each weight goes. `filled` makes the converter's argument."""

    def arrays(fill: Fill) -> dict[str, np.ndarray]:
        try:
            result = convert(filled(fill))
        except Exception as error:
            error.add_note("The converter was run on made-up weights, in PyTorch's shapes.")
            raise
        if not any(map(is_weight, jax.tree.leaves(result))):
            found = type(result).__name__
            raise TypeError(
                f"the converter must return a JAX model or a tree of arrays, got {found}"
            )
        params, statistics = split(result)
        leaves = by_path(params) | by_path(statistics)
        known = set(map(id, leaves.values()))
        leaves = {k: x for k, x in by_path(result).items() if id(x) not in known} | leaves
        return {path: np.array(x) for path, x in leaves.items() if _has_values(x)}

    found = Tracer([x for x in tensors if x.name == x.first_name], arrays).trace()
    result = convert(filled(lambda _: None))  # Last, since a converter may refill one model.
    for path, leaf in jax.tree.leaves_with_path(unbox(split(result)[0])):
        # Modules of Equinox and penzai keep numbers, such as attention's scale, among the weights.
        if not leaf.shape and path and not isinstance(path[-1], jax.tree_util.DictKey):
            found.constants.append(dotted(path))
    return result, found


def _has_values(leaf: Any) -> bool:
    is_array = isinstance(leaf, jax.Array | np.ndarray | np.generic)
    kinds = (jnp.floating, jnp.integer)
    return type(leaf) is float or (is_array and any(jnp.issubdtype(leaf.dtype, x) for x in kinds))
