"""Faults of a port's converter: weights that it lays in another order than the JAX model reads."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from _optax_ext_common import some
from optax_ext._mapping import block_of
from optax_ext._runs import Piece, positions
from parity_tests._report import Kind

from .._locate import Matching, Region
from .._runs import Operand, Operation
from ._causes import Variant, arguments

_MAX_COMBINATIONS = 32


class _Part(NamedTuple):
    """The entries of an operation's argument that the converter puts in one leaf."""

    argument: int | str
    piece: Piece
    entries: np.ndarray  # Their flat positions, arranged as they are in the tensor.
    name: str  # Such as "rows 8 to 15 of qkv.weight".


class _Change(NamedTuple):
    """That the JAX model takes the weights at `sources` for those of a part."""

    part: _Part
    sources: np.ndarray
    how: str


def _parts(operation: Operation, pieces: Sequence[Piece]) -> Iterator[_Part]:
    for argument, x in arguments(operation):
        name = x.value.key if isinstance(x, Operand) and x.value else None
        for piece in (each for each in pieces if each.name == name and each.shape):
            if block := block_of(positions(piece.source), piece.shape):
                rows, title = block[0], piece.name
                if len(rows) < piece.shape[0] and len(rows) == rows[-1] - rows[0] + 1:
                    title = f"rows {rows[0]} to {rows[-1]} of {piece.name}"
                elif piece.size < np.prod(piece.shape):
                    title = f"a part of {piece.name}"
                entries = np.ravel_multi_index(np.ix_(*block), piece.shape)
                yield _Part(argument, piece, entries, title)


def _readings(part: _Part, is_convolution: bool) -> Iterator[_Change]:
    """Yield what the part becomes if the JAX model reads its leaf in each of the usual layouts."""
    own, in_leaf = part.entries, positions(part.piece.source)
    axes, seen = tuple(range(own.ndim)), [own]
    first, space = axes[:2], axes[2:]
    orders = axes, (*axes[:-2], *axes[:-3:-1]), (*space, *first[::-1]), (*space, *first)
    for flipped, order in itertools.product(((), space) if is_convolution else ((),), orders):
        sources = in_leaf.reshape(own.transpose(order).shape).transpose(np.argsort(order))
        sources = np.flip(sources, flipped)
        if not any(np.array_equal(sources, x) for x in seen):
            seen.append(sources)
            how = "transposed" if np.array_equal(sources, own.T) else "reordered"
            yield _Change(part, sources, how)


def _edit(changes: Sequence[_Change], call: Any, /, *args: Any, **kwargs: Any) -> Any:
    old: dict[Any, Tensor] = dict(enumerate(args)) | kwargs
    new = old | {x.part.argument: old[x.part.argument].flatten().clone() for x in changes}
    for part, sources, _ in changes:
        new[part.argument][part.entries.ravel()] = old[part.argument].flatten()[sources.ravel()]
    new |= {x.part.argument: new[x.part.argument].view(x.part.piece.shape) for x in changes}
    return call(*(new[i] for i in range(len(args))), **{name: new[name] for name in kwargs})


def _variant(operation: Operation, changes: Sequence[_Change], tried: str) -> Variant:
    leaves = some(list(dict.fromkeys(x.part.piece.path for x in changes)), 4)
    advice = f"So the converter fills {leaves} in another order than the JAX model reads."
    edits = {operation: functools.partial(_edit, changes)}
    is_split = any(x.part.piece.size < np.prod(x.part.piece.shape) for x in changes)
    return Variant(Kind.CONVERTER, f"with {tried}", edits, 0, advice, operation, is_split=is_split)


def _other_layouts(operation: Operation, parts: list[_Part]) -> Iterator[Variant]:
    """A fused operation shows nothing until all of its weights are right, so they are combined."""
    options = [list(_readings(part, operation.name.startswith("conv"))) for part in parts]
    options = [each for each in options if each]
    subsets = (x for n in range(len(options)) for x in itertools.combinations(options, n + 1))
    combinations = (changes for subset in subsets for changes in itertools.product(*subset))
    for changes in itertools.islice(combinations, _MAX_COMBINATIONS):
        tried = " and ".join(f"{x.part.name} {x.how}" for x in changes)
        yield _variant(operation, changes, tried)


def _exchanges(operation: Operation, parts: list[_Part]) -> Iterator[Variant]:
    """The slices of a fused weight have gone to each other's leaves, with or without the biases."""
    by_tensor = [list(own) for _, own in itertools.groupby(parts, lambda x: x.argument)]
    fused = [sorted(own, key=lambda x: x.entries.min()) for own in by_tensor if 1 < len(own) <= 4]
    fused = [own for own in fused if len(own) == len(fused[0])]
    for together in [fused, *([own] for own in fused if len(fused) > 1)] if fused else ():
        for order in list(itertools.permutations(range(len(together[0]))))[1:]:
            pairs = [(own[i], own[j]) for own in together for i, j in enumerate(order) if i != j]
            if all(x.entries.shape == y.entries.shape for x, y in pairs):
                changes = [_Change(x, y.entries, "exchanged") for x, y in pairs]
                names = " and ".join(own[0].piece.name for own in together)
                variant = _variant(
                    operation, changes, f"the slices of {names} in the order {order}"
                )
                # JAX has each slice of a dense layer's result in any case, so more must match.
                yield variant._replace(layers=int("attention" not in operation.name))


def other_orders(matching: Matching, region: Region) -> Iterator[Variant]:
    """Yield the ways in which the JAX model may read the weights that the region uses."""
    pieces = matching.comparison.trial.models.jax.mapping.placed
    for operation in region.suspects + region.upstream if pieces else ():
        parts = list(_parts(operation, pieces))
        if operation.outputs[0] not in matching.matches:
            yield from _other_layouts(operation, parts)
        yield from _exchanges(operation, parts)
