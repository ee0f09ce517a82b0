"""From what a converter was seen to do, to the matches that names would have given.

A tensor that is only transposed, reshaped, split or stacked gets an ordinary match. The leaves of
any other are left to a `Conversion`.
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from _optax_ext_common import some
from optax_ext._core import PyTree, by_path
from optax_ext._runs import Layout, Piece, Shape, positions, tensor_path, unchanged

from ._description import Tied
from ._matching import Match
from ._names import Ignored
from ._result import Matched
from ._stacks import Stacked, Stacks
from ._tracing import Trace


def follow(
    trace: Trace,
    tensors: list[Tied],
    params: PyTree,
    buffers: PyTree,
    is_ignored: Ignored,
    result: Matched,
    problems: list[str],
) -> None:
    """Fill in the result from what a converter does."""
    in_params, in_buffers = _shapes(params), _shapes(buffers)
    for path, shape in (in_params | in_buffers).items():
        if shape != (wanted := trace.shapes.get(path, shape)):
            return problems.append(f"{path} is {shape}, but the converter makes it {wanted}")
    specs = {tied[0].first_name: tied[0] for tied in tensors}
    if computed := [path for path in trace.computed if not is_ignored(path)]:
        problems.append(
            f"the converter computes {some(computed)} by more than moving, scaling or offsetting "
            "weights, or rounds a scale. Convert in float32 and leave other arithmetic to the JAX "
            "model, or name the leaf and its tensors in ignore"
        )
    pieces = [x for own in trace.pieces.values() for x in own if x.name in specs]
    # Only the parameters are written to later, so a weight that is also elsewhere must not change.
    of_weights = (x for x in pieces if not specs[x.name].is_buffer)
    outside = {x.name: x.path for x in of_weights if x.path not in in_params}
    pieces = [x for x in pieces if x.name not in outside]
    result.placed = [x for x in pieces if x.path in in_params]
    result.params, result.pieces = _match_pieces(tensors, pieces, in_params, result.stacks)
    result.buffers, odd = _match_pieces(tensors, pieces, in_buffers, result.stacks)
    filled = {x.path for x in pieces}
    if odd:
        problems.append(f"the converter must copy {some([x.name for x in odd])} as it is")
    dtypes = Counter(path for path, _ in {(x.path, specs[x.name].dtype) for x in pieces})
    if mixed := sorted(path for path, number in dtypes.items() if number > 1):
        problems.append(f"the tensors in {some(mixed)} need one dtype")
    matched = filled - {x.path for x in result.pieces}
    result.kept = {path: None for path in in_params if path not in matched}
    known = {*trace.pieces, *trace.computed, *trace.constants}
    unknown = (path for path, shape in in_params.items() if path not in known and all(shape))
    result.unfilled = [path for path in unknown if not is_ignored(path)]
    result.unfilled += [path for path in in_buffers if path not in known]
    held = {x.name for x in pieces}
    trained = (name for name, x in specs.items() if x.requires_grad and x.size and name not in held)
    result.not_held = {} if computed else {name: outside.get(name) for name in trained}
    for name in dict.fromkeys(x.name for x in result.pieces):
        is_kept = np.zeros(specs[name].size, bool)
        for piece in (x for x in result.pieces if x.name == name):
            is_kept[positions(piece.source)] = True
        if not is_kept.all():
            result.cut.append(name)


def _shapes(tree: PyTree) -> dict[str, Shape]:
    return {path: np.shape(leaf) for path, leaf in by_path(tree).items()}


def _match_pieces(
    tensors: list[Tied], pieces: list[Piece], shapes: Mapping[str, Shape], stacks: Stacks
) -> tuple[list[Match], list[Piece]]:
    """The matches in the tree of these shapes, and the pieces that need a `Conversion`."""
    pieces = [piece for piece in pieces if piece.path in shapes]
    by_leaf, by_tensor = defaultdict(list), defaultdict(list)
    for piece in pieces:
        by_leaf[piece.path].append(piece)
        by_tensor[piece.name].append(piece)
    places, stacked = dict[tuple[str, str], tuple[str, Shape]](), dict[str, Stacked]()
    for path, own in by_leaf.items():
        shape = shapes[path]
        if len(own) == 1 and own[0].size == math.prod(shape):
            places[path, own[0].name] = path, shape
        for axis, numbers in itertools.islice(_layers(own, shape), 1):
            stacked[path], rest = Stacked(axis, len(own)), shape[:axis] + shape[axis + 1 :]
            places |= {(path, name): (f"{path}.{n}", rest) for name, n in numbers.items()}

    names = {tied[0].first_name: tuple(x.name for x in tied) for tied in tensors}
    matches = {name: _match(names[name], own, places) for name, own in by_tensor.items()}
    odd = {name for name, match in matches.items() if match is None}
    while more := {y.name for name in odd for x in by_tensor[name] for y in by_leaf[x.path]} - odd:
        odd |= more  # A leaf is converted whole, and so is a tensor.
    stacks |= {path: x for path, x in stacked.items() if by_leaf[path][0].name not in odd}
    for name in odd:
        shape = by_tensor[name][0].shape
        matches[name] = Match(names[name], shape, unchanged(len(shape)), {tensor_path(name): shape})
    return [x for x in map(matches.get, names) if x], [x for x in pieces if x.name in odd]


def _layers(pieces: list[Piece], shape: Shape) -> Iterator[tuple[int, dict[str, int]]]:
    """The axis along which each piece is one whole layer of the leaf, and their numbers on it."""
    if len(pieces) > 1 and all(x.size * len(pieces) == math.prod(shape) for x in pieces):
        for axis in (axis for axis, size in enumerate(shape) if size == len(pieces)):
            step = math.prod(shape[axis + 1 :])
            along = (np.unique(positions(x.target) // step % len(pieces)) for x in pieces)
            numbers = {x.name: int(n[0]) for x, n in zip(pieces, along, strict=True) if len(n) == 1}
            if len(numbers) == len(pieces):
                yield axis, numbers


def _match(
    names: tuple[str, ...], pieces: list[Piece], places: Mapping[tuple[str, str], tuple[str, Shape]]
) -> Match | None:
    """The ordinary match that does just what a tensor's pieces do, if there is one."""
    for x in pieces:
        is_view = isinstance(x.source, tuple) and (x.path, x.name) in places
        if not is_view or (x.scale, x.offset) != (1, 0):
            return None
    pieces = sorted(pieces, key=lambda x: x.source[0])
    shape, leaves = pieces[0].shape, dict(places[x.path, x.name] for x in pieces)
    for layout in _layouts(len(shape), [x.source for x in pieces]):
        if not (match := Match(names, shape, layout, leaves)).fault():
            parts = zip(match.split(np.arange(match.size)), pieces, strict=True)
            if all(np.array_equal(part.ravel(), positions(x.source)) for part, x in parts):
                return match
    return None


def _layouts(ndim: int, views: list[Any]) -> Iterator[Layout]:
    """The layouts that may give these strided views of a tensor, the plainest first."""
    yield from map(Layout, itertools.islice(itertools.permutations(range(ndim)), 120))
    _, sizes, strides = views[0]
    if all(view[1] for view in views):
        sizes = (*sizes[:-1], sum(view[1][-1] for view in views))  # Leaves divide the last axis.
        order = sorted(range(len(sizes)), key=lambda axis: -abs(strides[axis]))
        yield Layout(
            tuple(map(order.index, range(len(sizes)))),
            unflatten=tuple(sizes[axis] for axis in order),
            flip=tuple(i for i, axis in enumerate(order) if strides[axis] < 0),
        )
