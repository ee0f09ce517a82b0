"""Leaves that no layout describes: those that a port's converter fuses, pads, scales or copies."""

import math
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
import optax

from optax_ext._core import PyTree, by_path, from_paths

from ._arrangement import Shape

# Positions in a flattened array: a strided view as `(start, sizes, strides)`, or else an index.
Entries = tuple[int, Shape, Shape] | np.ndarray | list[int]
Quantity = Literal["weights", "updates", "gradients"]


def positions(entries: Entries, xp: ModuleType = np) -> Any:
    if not isinstance(entries, tuple):
        return xp.asarray(entries)
    index = xp.asarray([entries[0]])
    for size, stride in zip(*entries[1:], strict=True):
        index = (index[:, None] + stride * xp.arange(size)).ravel()
    return index


class Piece(NamedTuple):
    """A tensor's share of a leaf: `leaf.flat[target] = scale * tensor.flat[source] + offset`."""

    name: str
    shape: Shape
    path: str
    source: Entries
    target: Entries
    scale: float
    offset: float

    @property
    def size(self) -> int:
        return math.prod(self.source[1]) if isinstance(self.source, tuple) else len(self.source)

    def plain(self) -> tuple:
        """The fields as values that JSON can hold."""
        return tuple(x.tolist() if isinstance(x, np.ndarray) else x for x in self)

    def line(self, quantity: Quantity) -> tuple[float, float]:
        """The factor and the offset that lead from the tensor's quantity to the leaf's."""
        factor = 1 / self.scale if quantity == "gradients" else self.scale
        return factor, self.offset if quantity == "weights" else 0.0


def tensor_path(name: str) -> str:
    """The path of a tensor that stands in for such leaves."""
    return f"converted.{name}"


class Conversion(NamedTuple):
    """Some leaves of a model, and the tensors that stand in for them. Trees are dicts by path.

    A leaf that has no piece is a constant of the JAX model, and so is the padding of one that has.
    """

    pieces: Sequence[Piece]
    paths: Sequence[str]

    def to_tensors(self, leaves: Mapping[str, Any], quantity: Quantity, xp: ModuleType = np) -> Any:
        """Replace the leaves with the tensors. The gradients of a weight's copies are summed."""
        result = {path: x for path, x in leaves.items() if path not in self.paths}
        for piece in reversed(self.pieces):  # Of a weight's copies, the first is read.
            (factor, offset), key = piece.line(quantity), tensor_path(piece.name)
            values = (xp.ravel(leaves[piece.path])[positions(piece.target, xp)] - offset) / factor
            old = result[key] if key in result else xp.zeros(piece.shape, leaves[piece.path].dtype)
            result[key] = _put(old, piece.source, values, xp, add=quantity == "gradients")
        return result

    def to_leaves(
        self,
        tensors: Mapping[str, Any],
        old: Mapping[str, Any],
        quantity: Quantity,
        xp: ModuleType = np,
    ) -> Any:
        """The inverse of `to_tensors`. The constants are taken from the `old` leaves."""
        result, own = dict(tensors), {}
        for path in self.paths:
            result[path] = (
                xp.array(old[path]) if quantity == "weights" else xp.zeros_like(old[path])
            )
        for piece in self.pieces:
            (factor, offset), key = piece.line(quantity), tensor_path(piece.name)
            if key in result:
                own[key] = result.pop(key)
            if own[key].shape != piece.shape:
                raise ValueError(f"{piece.name} must have the shape {piece.shape}")
            values = xp.ravel(own[key])[positions(piece.source, xp)] * factor + offset
            leaf = result[piece.path].astype(own[key].dtype)
            result[piece.path] = _put(leaf, piece.target, values, xp)
            if quantity == "gradients":  # The first copy gets it all, so that the sum is right.
                own[key] = _put(xp.array(own[key]), piece.source, 0, xp)
        return result


def _put(array: Any, entries: Entries, values: Any, xp: ModuleType, add: bool = False) -> Any:
    """The array with values at these entries. In NumPy it may be changed in place."""
    flat, index = xp.ravel(array), positions(entries, xp)
    if xp is not np:
        values = xp.asarray(values, flat.dtype)
        flat = flat.at[index].add(values) if add else flat.at[index].set(values)
    elif add:
        np.add.at(flat, index, values)
    else:
        flat[index] = values
    return flat.reshape(array.shape)


def converted(
    tx: optax.GradientTransformationExtraArgs, pieces: Sequence[tuple], paths: Sequence[str]
) -> optax.GradientTransformationExtraArgs:
    """Step the tensors in place of these leaves, as PyTorch does. The state is that of `tx`."""
    conversion = Conversion([Piece(*piece) for piece in pieces], paths)

    def is_converted(tree: PyTree) -> bool:  # The trial of `to_torch` gives the tensors themselves.
        return not by_path(tree).keys().isdisjoint(paths)

    def tensors(tree: PyTree, quantity: Quantity) -> PyTree:
        return conversion.to_tensors(by_path(tree), quantity, jnp) if is_converted(tree) else tree

    def leaves(tree: PyTree, like: PyTree, quantity: Quantity) -> PyTree:
        return from_paths(conversion.to_leaves(tree, by_path(like), quantity, jnp), like)

    def update(grads: PyTree, state: Any, params: PyTree = None, **extra: Any) -> Any:
        if not is_converted(grads):
            return tx.update(grads, state, params, **extra)
        if callable(grad_fn := extra.get("grad_fn")):  # For SAM.
            extra["grad_fn"] = lambda x: tensors(grad_fn(leaves(x, params, "weights")), "gradients")
        grads_now, params_now = tensors(grads, "gradients"), tensors(params, "weights")
        updates, state = tx.update(grads_now, state, params_now, **extra)
        return leaves(updates, grads if params is None else params, "updates"), state

    return optax.GradientTransformationExtraArgs(lambda x: tx.init(tensors(x, "weights")), update)
