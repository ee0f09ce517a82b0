"""Where a converter fills a known layer in another layout than that layer reads.

A converter may reorder a layer's inputs or its outputs, as ports of rotary positions do. It may not
mix them, as it does if it forgets to transpose a square weight or reshapes in place of that.
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from _optax_ext_common import some
from optax_ext._core import PyTree
from optax_ext._runs import Arrangement, Layout, Piece, Shape, positions

from ._conventions import equinox_conventions, flax_conventions
from ._description import TensorSpec, Tied
from ._matching import equinox_leaves
from ._names import folded, layout_keys
from ._recurrent import recurrent_conventions
from ._tracing import Trace


def block_of(entries: np.ndarray, shape: Shape) -> list[np.ndarray] | None:
    """The indices along each axis, if some flat positions are just their combinations."""
    is_in = np.zeros(math.prod(shape), bool)
    is_in[entries] = True
    others = (tuple(np.delete(range(len(shape)), axis)) for axis in range(len(shape)))
    block = [np.flatnonzero(is_in.reshape(shape).any(axes)) for axes in others]
    return block if math.prod(map(len, block)) == is_in.sum() == len(entries) else None


def contradictions(
    trace: Trace, weights: list[Tied], params: PyTree, stated: Mapping[Any, Layout]
) -> Iterator[str]:
    """The problem with such leaves, unless the user's `layouts` says that they are meant."""
    equinox, tensors = set(equinox_leaves(params)), {tied[0].first_name: tied for tied in weights}
    leaves, remedy = list[str](), dict[str, Shape]()
    for piece in itertools.chain(*trace.pieces.values()):
        for x in tensors.get(piece.name, ()):
            usual = _usual_orders(x, piece.path, piece.path in equinox)
            keys = layout_keys(stated, x)
            if not usual or (keys and stated[keys[0]].axes not in usual):
                continue
            if order := _other_order(piece, trace.shapes[piece.path], usual):
                leaves.append(piece.path)
                remedy[x.name] = order
    if leaves:
        layouts = {x.rpartition("*.")[2]: remedy[name] for name, x in folded(remedy).items()}
        yield (
            f"the converter fills {some([*dict.fromkeys(leaves)])} from {some([*remedy])} with the "
            "axes in another order than such a layer reads, as when a transpose is missing. Mend "
            f"the converter. If the JAX model does read that order, pass layouts={layouts}"
        )


def _usual_orders(x: TensorSpec, path: str, is_equinox: bool) -> list[Shape]:
    """The orders in which a leaf of this name may hold the tensor's axes, if they are known."""
    if x.size == max(x.shape, default=1):
        return []
    usual = equinox_conventions if is_equinox else flax_conventions
    return [
        layout.axes
        for spellings, layouts, *_ in (*usual(x), *recurrent_conventions(x, is_equinox))
        if path.rpartition(".")[2] in {y.rpartition(".")[2] for _, ends in spellings for y in ends}
        for layout in layouts
        if not layout.unflatten
    ]


def _other_order(piece: Piece, leaf: Shape, usual: list[Shape]) -> Shape | None:
    """The order that a piece has, if a usual one fits its leaf but the piece has none of those."""
    source = positions(piece.source)  # They are in the leaf's order.
    blocks = block_of(source, piece.shape), block_of(positions(piece.target), leaf)
    if not blocks[0] or not blocks[1]:
        return None
    shape, in_leaf = (tuple(map(len, block or ())) for block in blocks)

    def fits(order: Shape) -> bool:
        # The leaf may divide an axis into heads, or have one of length 1 for the layers of a stack.
        leaves = {piece.path: (1, *in_leaf)}
        return not Arrangement((piece.name,), shape, Layout(order), leaves).fault()

    def keeps_axes_apart(order: Shape) -> bool:
        arranged = source.reshape([shape[axis] for axis in order])
        for place, axis in enumerate(order):
            index = arranged // math.prod(piece.shape[axis + 1 :]) % piece.shape[axis]
            rows = np.moveaxis(index, place, 0).reshape(shape[axis], -1)
            if (rows != rows[:, :1]).any():
                return False
        return True

    if not any(map(fits, usual)) or any(map(keeps_axes_apart, usual)):
        return None
    others = [x for x in itertools.permutations(range(len(shape))) if x not in usual]
    return next(filter(keeps_axes_apart, others), next(iter(others), None))
