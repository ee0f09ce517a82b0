"""Finding where a port's converter puts each weight, by running it on numbered weights.

Converting zeros shows each entry's offset, and converting one other number shows its scale. Then
each weight is replaced by its serial number, one digit at a time so that even bfloat16 holds it.
Last, what has been found must predict the conversion of random weights.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from optax_ext._runs import Entries, Piece, Shape, positions

from ._description import TensorSpec

_BASE = 64

# Gives a tensor's values, flattened or as one number. None leaves it as it is.
Fill = Callable[[TensorSpec], Any]
_Leaves = Mapping[str, np.ndarray]


class Trace(NamedTuple):
    """What a converter does. Each field is by the paths of leaves."""

    shapes: dict[str, Shape]
    pieces: dict[str, list[Piece]]
    computed: list[str]  # These depend on the weights in a way that no pieces describe,
    constants: list[str]  # and these need none, as when they are made from constant buffers.


class Tracer:
    """Runs `convert`, which converts a filled copy of the model and returns its arrays by path."""

    def __init__(self, tensors: list[TensorSpec], convert: Callable[[Fill], _Leaves]) -> None:
        self.convert, floats = convert, [x for x in tensors if "float" in x.dtype]
        self.weights = [x for x in floats if x.is_statistic or not x.is_buffer]
        self.constants = set(floats) - set(self.weights)
        self.starts = np.cumsum([0, *(x.size for x in self.weights)])  # The first serial numbers.
        self.start = dict(zip(self.weights, self.starts.tolist(), strict=False))
        self.shapes: dict[str, Shape] = {}
        self.offsets = {path: _compact(x) for path, x in self._run(lambda _: 0).items()}
        # A leaf that is left unfilled may be drawn anew by each call.
        again = self._run(lambda _: 0).items()
        self.random = {path: _compact(_differs(x, self.offsets[path])) for path, x in again}
        self.scales = {}
        for path, x in self._run(lambda _: _BASE).items():
            with np.errstate(invalid="ignore"):  # A constant, such as a mask, may be infinite.
                scale = (_wide(x) - self.offsets[path]) / _BASE
            self.scales[path] = _compact(np.where(self._moved(path, x), scale, 0))

    def trace(self) -> Trace:
        serials, drawn = self._serials(), self._run(self._draw).items()
        found = {path: self._pieces(path, serials.pop(path).ravel(), x) for path, x in drawn}
        from_buffers = []
        if self.constants and [] in found.values():
            changed = self._run(lambda _: 0, constants=3).items()
            from_buffers = [path for path, x in changed if self._moved(path, x).any()]
        computed = [path for path, pieces in found.items() if pieces is None]
        return Trace(self.shapes, {k: x for k, x in found.items() if x}, computed, from_buffers)

    def _run(self, fill: Fill, constants: float | None = None) -> _Leaves:
        others = dict.fromkeys(self.constants, constants)
        leaves = self.convert(lambda x: fill(x) if x in self.start else others.get(x))
        before, self.shapes = self.shapes, {path: x.shape for path, x in leaves.items()}
        if before and before != self.shapes:
            raise ValueError("the converter returns other leaves or shapes for other weights")
        return leaves

    def _moved(self, path: str, leaf: np.ndarray) -> np.ndarray:
        return _differs(leaf, self.offsets[path]) & ~self.random[path]

    def _draw(self, x: TensorSpec) -> np.ndarray:
        """Random weights that are exact in bfloat16, even with 1 added."""
        return np.random.default_rng(self.start[x]).integers(-127, 128, x.size) / 64

    def _serials(self) -> dict[str, np.ndarray]:
        """For each entry of each leaf, the serial number of the weight that it seems to hold."""
        total, place = int(self.starts[-1]), 1
        dtype = np.int32 if total * _BASE < 2**31 else np.int64
        serials = {path: np.zeros(shape, dtype) for path, shape in self.shapes.items()}

        def digit(x: TensorSpec) -> np.ndarray:
            return (self.start[x] + np.arange(x.size)) // place % _BASE

        while place < total:
            for path, x in self._run(digit).items():
                with np.errstate(all="ignore"):
                    digits = np.rint((_wide(x) - self.offsets[path]) / self.scales[path])
                serials[path] += np.nan_to_num(digits).clip(0, _BASE - 1).astype(dtype) * place
            place *= _BASE
        return serials

    def _pieces(self, path: str, serials: np.ndarray, drawn: np.ndarray) -> list[Piece] | None:
        """A leaf's pieces, or None if they do not predict `drawn`, its random weights."""
        filled, pieces = (self.scales[path] != 0).ravel(), []
        if np.where(filled, serials >= self.starts[-1], self._moved(path, drawn).ravel()).any():
            return None
        owners = np.where(filled, np.searchsorted(self.starts, serials, "right"), 0)
        for number in np.flatnonzero(np.bincount(owners)[1:]):
            x, target = self.weights[number], np.flatnonzero(owners == number + 1)
            source = serials[target] - self.start[x]
            scale, offset = (float(of[path].flat[target[0]]) for of in (self.scales, self.offsets))
            if not (scale := _confirmed(scale, offset, self._draw(x)[source], drawn.flat[target])):
                return None
            entries = _strided(source), _strided(target)
            pieces.append(Piece(x.name, x.shape, path, *entries, scale, offset))
        return pieces


def _confirmed(scale: float, offset: float, weights: np.ndarray, leaf: np.ndarray) -> float:
    """The scale with which the weights give the leaf, or 0 if there is none."""
    values = _wide(leaf)
    if not (np.isfinite(values).all() and math.isfinite(scale + offset)):
        return 0.0
    options = [scale]
    if leaf.itemsize == 2 and (fit := weights @ (values - offset)):
        # Half precision has rounded the scale, which is likely short or a square root.
        fit /= weights @ weights
        roots = math.sqrt(round(fit**2)), 1 / math.sqrt(max(round(fit**-2), 1))
        options += [*(math.copysign(x, fit) for x in roots), float(f"{fit:.2g}")]
    for option in options:
        expected = (option * weights + offset).astype(np.promote_types(leaf.dtype, values.dtype))
        if jnp.issubdtype(leaf.dtype, jnp.floating):
            expected = expected.astype(leaf.dtype)
        if np.abs(_wide(expected) - values).max() <= 1e-6 * (abs(option) + abs(offset)):
            return option
    return 0.0


def _strided(index: np.ndarray) -> Entries:
    """The index as a strided view, if it is one."""
    sizes, strides, rest = list[int](), list[int](), index
    while len(rest) > 1:
        steps = np.diff(rest)
        size = 1 + int(np.append(steps != steps[0], True).argmax())
        sizes, strides, rest = [size, *sizes], [int(steps[0]), *strides], rest[::size]
    view = int(index[0]), tuple(sizes), tuple(strides)
    return view if math.prod(sizes) == len(index) and (positions(view) == index).all() else index


def _wide(x: np.ndarray) -> np.ndarray:
    return x if x.dtype == np.float64 else x.astype(np.float32)


def _differs(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return (x != y) & ((x == x) | (y == y))  # Two NaNs do not.


def _compact(x: np.ndarray) -> np.ndarray:
    """The array, in the memory of one entry if all its entries are equal."""
    return np.broadcast_to(x.flat[0], x.shape) if x.size and (x == x.flat[0]).all() else x
