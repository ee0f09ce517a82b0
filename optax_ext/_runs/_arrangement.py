"""How the entries of one tensor are arranged in the leaves that stand for it."""

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from types import ModuleType
from typing import Any, Self

import numpy as np

Shape = tuple[int, ...]
_SMALL, _SHORT = 4096, 16  # A tensor of so few entries, and an axis so short, are not shrunk.


@dataclass(frozen=True)
class Layout:
    """How to turn a PyTorch tensor into a Flax leaf: unflatten, flip, then transpose.

    Where only `axes` is needed, the tuple alone will do.

    Args:
        axes: The tensor's axes in the leaf's order, as for `numpy.transpose`.
        unflatten: The shape to give the tensor first. The leaf may merge its axes again.
        flip: The axes to reverse.

    >>> print(Layout((2, 3, 1, 0), unflatten=(10, 8, 4, 4)))  # A Linear after flattening NCHW.
    unflatten (10, 8, 4, 4), transpose (2, 3, 1, 0)
    """

    axes: Shape
    _: KW_ONLY
    unflatten: Shape | None = None
    flip: Shape = ()

    def __post_init__(self) -> None:
        for name in ("axes", "unflatten", "flip"):
            value = getattr(self, name)
            if name == "unflatten" and value is None:
                continue
            if not isinstance(value, tuple | list) or not all(type(n) is int for n in value):
                raise TypeError(f"{name} must be a tuple of integers, got {value!r}")
            object.__setattr__(self, name, tuple(value))
        every = list(range(len(self.axes)))
        if sorted(self.axes) != every:
            raise ValueError(f"axes must hold each of {tuple(every)} once, got {self.axes}")
        if sorted(self.flip) != sorted(set(self.flip) & set(every)):
            raise ValueError(f"flip must hold some of the axes {tuple(every)}, got {self.flip}")
        if self.unflatten and min(self.unflatten) < 1:
            raise ValueError(f"unflatten must hold positive sizes, got {self.unflatten}")

    def __str__(self) -> str:
        steps = {
            "unflatten": self.unflatten,
            "flip": self.flip,
            "transpose": self.axes if list(self.axes) != sorted(self.axes) else None,
        }
        return ", ".join(f"{step} {value}" for step, value in steps.items() if value) or "as is"


def unchanged(ndim: int) -> Layout:
    return Layout(tuple(range(ndim)))


@dataclass(frozen=True, eq=False)
class Arrangement:
    """A tensor's leaves. Several leaves divide the last axis that the layout gives."""

    names: tuple[str, ...]  # More than one if it is tied.
    shape: Shape
    layout: Layout
    leaves: dict[str, Shape]

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def only_transposes(self) -> bool:
        """Whether its one leaf is the tensor with its axes in some order."""
        plain = self.layout == Layout(self.layout.axes)
        return plain and list(self.leaves.values()) == [self._arranged]

    @property
    def keeps_order(self) -> bool:
        """Whether its one leaf has the same row-major order as the tensor."""
        long = [axis for axis in self.layout.axes if self._unflattened[axis] > 1]
        return len(self.leaves) == 1 and not self.layout.flip and long == sorted(long)

    @property
    def is_identity(self) -> bool:
        return self.only_transposes and self.layout == unchanged(len(self.shape))

    def as_is(self, path: str | None = None) -> Self:
        """The same tensor in one leaf that is just like it."""
        leaves = {path or self.name: self.shape}
        return replace(self, layout=unchanged(len(self.shape)), leaves=leaves)

    def without_values(self) -> "Arrangement":
        """The arrangement alone, of a subclass that holds on to its tensor."""
        return Arrangement(self.names, self.shape, self.layout, self.leaves)

    def resized(self, shape: Shape) -> "Arrangement":
        """The arrangement of a statistic of this shape. It is for those that only transpose."""
        layout = self.layout if len(shape) == len(self.shape) else unchanged(len(shape))
        leaves = {path: tuple(shape[axis] for axis in layout.axes) for path in self.leaves}
        return Arrangement(self.names, shape, layout, leaves)

    def stand_ins(self) -> Iterator["Arrangement"]:
        """What `shrunk` gives, then ones that are large enough for 8-bit state, then itself."""
        yield self.shrunk()
        rounder = (self.shrunk(unit, unit) for unit in (16, 64, 256, 4096))
        yield from (each for each in rounder if each.size < self.size)
        yield self

    def shrunk(self, least: int = _SHORT + 1, step: int = 1) -> "Arrangement":
        """The arrangement of a stand-in with short axes, which keep their order by size."""
        if self.size <= _SMALL:
            return self
        # Each axis of the tensor and of a leaf is a product of some consecutive factors.
        factors = {path: _factors(leaf, self._piece(leaf)) for path, leaf in self.leaves.items()}
        long = sorted({n for sizes in factors.values() for n in sizes if n > _SHORT})
        leaves, pieces = {}, []
        for path, old in factors.items():
            new = [least + step * long.index(n) if n > _SHORT else n for n in old]
            leaves[path] = _regrouped(self.leaves[path], old, new)
            pieces.append(_regrouped(self._piece(self.leaves[path]), old, new))
        arranged = (*pieces[0][:-1], sum(piece[-1] for piece in pieces))
        unflattened = tuple(arranged[axis] for axis in np.argsort(self.layout.axes))
        shape, layout = unflattened, self.layout
        if layout.unflatten:
            shape = _regrouped(self.shape, layout.unflatten, unflattened)
            layout = replace(layout, unflatten=unflattened)
        small = Arrangement(self.names, shape, layout, leaves)
        return self if small.fault() else small

    def split(self, values: np.ndarray) -> Iterator[np.ndarray]:
        """The leaves for values shaped like the tensor."""
        values = np.flip(values.reshape(self._unflattened), self.layout.flip)
        values, start = values.transpose(self.layout.axes), 0
        for shape in self.leaves.values():
            stop = start + math.prod(self._piece(shape)[-1:])
            yield (values[..., start:stop] if values.ndim else values).reshape(shape)
            start = stop

    def join(self, leaves: Sequence[Any], xp: ModuleType = np) -> Any:
        """The inverse of `split`, in NumPy or in `jax.numpy`."""
        pieces = [xp.reshape(leaf, self._piece(leaf.shape)) for leaf in leaves]
        values = pieces[0] if len(pieces) == 1 else xp.concatenate(pieces, -1)
        values = xp.transpose(values, np.argsort(self.layout.axes).tolist())
        return xp.reshape(xp.flip(values, self.layout.flip), self.shape)

    def fault(self) -> str | None:
        """Why the leaves do not fit the tensor, if they do not."""
        shape = self._unflattened
        if len(shape) != len(self.layout.axes) or math.prod(shape) != self.size:
            return f"{self.name} has shape {self.shape}, which does not fit {self.layout!r}"
        sizes = sum(math.prod(leaf) for leaf in self.leaves.values())
        if sizes == self.size and all(map(self._fits, self.leaves.values())):
            return None
        found = ", ".join(f"{path} is {leaf}" for path, leaf in self.leaves.items())
        return f"{self.name} {self.shape} becomes {self._arranged} ({self.layout}), but {found}"

    @property
    def _unflattened(self) -> Shape:
        return self.layout.unflatten or self.shape

    @property
    def _arranged(self) -> Shape:
        return tuple(self._unflattened[axis] for axis in self.layout.axes)

    def _piece(self, leaf: Shape) -> Shape:
        """A leaf's share of the arranged tensor."""
        if len(self.leaves) == 1:
            return self._arranged
        leading = self._arranged[:-1]
        return (*leading, math.prod(leaf) // max(math.prod(leading), 1))

    def _fits(self, leaf: Shape) -> bool:
        """A leaf may split axes, as into attention heads, or merge those that were unflattened."""
        piece = self._piece(leaf)
        if math.prod(piece) != math.prod(leaf):
            return False
        if len(leaf) > len(piece):
            return _cuts(piece) <= _cuts(leaf)
        merges = self.layout.unflatten is not None and len(leaf) < len(piece)
        return _cuts(leaf) <= _cuts(piece) if merges else leaf == piece


def _cuts(shape: Shape) -> set[int]:
    return set(itertools.accumulate(shape, operator.mul, initial=1))


def _factors(one: Shape, other: Shape) -> list[int]:
    """The coarsest shape that both are merged from."""
    return [b // a for a, b in itertools.pairwise(sorted(_cuts(one) | _cuts(other)))]


def _regrouped(shape: Shape, old: Sequence[int], new: Sequence[int]) -> Shape:
    """A shape that is merged from the old factors, merged in the same way from the new ones."""
    ends = list(itertools.accumulate(old, operator.mul))
    bounds = itertools.pairwise(itertools.accumulate(shape, operator.mul, initial=1))
    pairs = list(zip(ends, new, strict=True))
    return tuple(math.prod(n for end, n in pairs if low < end <= high) for low, high in bounds)
