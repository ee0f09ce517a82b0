"""Moving a run whose JAX model has leaves that no link names: fused, padded, scaled or ignored.

The rest of a move sees PyTorch's tensors in place of those leaves, in a dict by path.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from _optax_ext_common import some
from optax_ext._core import PyTree, by_path, from_paths
from optax_ext._mapping import is_converter, trees_of
from optax_ext._runs import Call, converted, only_weights, sharding_of

from ._arrays import new_array
from ._converter import run_converter
from ._links import ModelMapping
from ._plan import OptimizerPlan


def targets(model: Any, like: Any, buffers: PyTree) -> tuple[PyTree, PyTree, Any]:
    """The trees to move into, and the trace of `like` if that is a converter."""
    if not is_converter(like):
        return like, buffers, None
    result, trace = run_converter(like, model)
    params, statistics = trees_of(result)
    return params, statistics if buffers is None else buffers, trace


def conversion_problems(mapping: ModelMapping, plans: Sequence[OptimizerPlan]) -> Iterator[str]:
    if paths := mapping.unfilled:
        yield f"the converter does not fill {some(paths)}; to keep JAX's values, name it in ignore"
    if names := list(mapping.not_held):
        yield f"the converter puts {some(names)} in none of JAX's parameters; name it in ignore"
    trained = {name: x for plan in plans for x in plan.trained_links() for name in x.names}
    if names := [name for name in mapping.cut if name in trained]:
        yield f"the converter keeps only part of {some(names)}; freeze it, or pass no optimizer"
    shifted = {x.name for x in mapping.pieces if (x.scale, x.offset) != (1, 0)}
    if names := [name for name in trained if name in shifted and trained[name].tensor.itemsize < 4]:
        yield f"the converter scales or offsets {some(names)}, which needs float32 to train"
    for plan in (plan for plan in plans if mapping.kept and plan.adapter.needs_whole_leaves):
        name = type(plan.adapter.optimizer).__name__
        yield f"{name} needs one tensor for each leaf, and {some([*mapping.kept])} has none"


def with_tensors(mapping: ModelMapping, tree: PyTree) -> PyTree:
    """The tree as the links name it."""
    if not mapping.kept:
        return tree
    leaves = by_path(only_weights(tree))
    leaves |= {x.path: np.asarray(leaves[x.path]) for x in mapping.pieces}
    return mapping.conversion.to_tensors(leaves, "weights")


def with_leaves(mapping: ModelMapping, tree: PyTree, like: PyTree) -> PyTree:
    """The inverse of `with_tensors`."""
    if not mapping.kept:
        return tree
    places = by_path(like := only_weights(like))
    tensors = {path: x if path in places else np.asarray(x) for path, x in tree.items()}
    leaves = mapping.conversion.to_leaves(tensors, mapping.kept, "weights")
    for path in mapping.kept:
        leaves[path] = new_array(leaves[path], leaves[path].dtype, sharding_of(places[path]))
    return from_paths(leaves, like)


def for_leaves(mapping: ModelMapping, call: Call) -> Call:
    """A transformation of the tree that `with_tensors` gives, made to take the model's own."""
    pieces = [piece.plain() for piece in mapping.pieces]
    return Call(converted, (call, pieces, [*mapping.kept])) if mapping.kept else call


def unwritable(mapping: ModelMapping, tensors: PyTree) -> Iterator[str]:
    """Why the tensors that `with_tensors` gave cannot stand for the leaves in PyTorch."""
    if mapping.cut:
        yield f"the converter keeps only part of {some(mapping.cut)}; name it in ignore"
    again = mapping.conversion.to_leaves(tensors, mapping.kept, "weights") if mapping.pieces else {}
    for path in dict.fromkeys(piece.path for piece in mapping.pieces):
        new, old = (np.asarray(x[path], float) for x in (again, mapping.kept))
        if not np.allclose(new, old, rtol=1e-6, atol=1e-6, equal_nan=True):
            yield f"{path} began as a copy of another leaf, and has since parted from it"
