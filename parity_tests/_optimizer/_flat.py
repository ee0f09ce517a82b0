"""All the leaves as one float64 vector, so that NumPy can measure them at once."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

Shapes = dict[str, tuple[int, ...]]
_MAX_PROBE_WEIGHTS = 30_000


def shortened(shapes: Shapes) -> Shapes:
    """Return shapes that are small enough for many quick steps."""
    if sum(map(math.prod, shapes.values())) <= _MAX_PROBE_WEIGHTS:
        return shapes
    # Long axes become 17, 18, ..., so that it stays the same which of two is longer.
    long = sorted({size for shape in shapes.values() for size in shape if size > 16})
    short = {size: 17 + rank for rank, size in enumerate(long)}
    return {name: tuple(short.get(n, n) for n in shape) for name, shape in shapes.items()}


class Both(NamedTuple):
    """One array for each side, such as its weights or its update."""

    torch: np.ndarray
    optax: np.ndarray


class FlatLayout:
    """Where each leaf lies in the flat vector."""

    def __init__(self, shapes: Shapes) -> None:
        self.shapes, self.names = shapes, list(shapes)
        self.sizes = np.array([math.prod(shape) for shape in shapes.values()])
        self.offsets = np.cumsum(self.sizes) - self.sizes
        self.slices = [
            slice(int(i), int(i + n)) for i, n in zip(self.offsets, self.sizes, strict=True)
        ]

    def flatten(self, leaves: Mapping[str, Any]) -> np.ndarray:
        """Join the leaves into a float64 vector."""
        for name, shape in self.shapes.items():
            if name not in leaves or np.shape(leaves[name]) != shape:
                raise ValueError(f"expected an array of shape {shape} for leaf {name!r}")
        return np.concatenate([np.ravel(leaves[name]) for name in self.names], dtype=np.float64)

    def split(self, vector: Any) -> dict[str, Any]:
        """Cut a NumPy, JAX or PyTorch vector into leaves."""
        return {
            name: vector[part].reshape(shape)
            for (name, shape), part in zip(self.shapes.items(), self.slices, strict=True)
        }

    def sums(self, values: np.ndarray) -> np.ndarray:
        """Return each leaf's sum along the last axis."""
        return np.add.reduceat(values, self.offsets, axis=-1)

    def maxima(self, values: np.ndarray) -> np.ndarray:
        """Return each leaf's largest magnitude along the last axis."""
        return np.maximum.reduceat(np.abs(values), self.offsets, axis=-1)

    def norms(self, vector: np.ndarray) -> np.ndarray:
        """Return each leaf's Euclidean norm, even where the squares would under- or overflow."""
        with np.errstate(all="ignore"):
            norms = np.sqrt(self.sums(np.square(vector)))
            for leaf in np.flatnonzero((norms < 1e-140) | (norms > 1e140)):
                norms[leaf] = np.hypot.reduce(vector[self.slices[leaf]], initial=0.0)
        return norms

    def broadcast(self, per_leaf: np.ndarray) -> np.ndarray:
        """Repeat each leaf's entry of the last axis for all its weights."""
        return np.repeat(per_leaf, self.sizes, axis=-1)

    def confined_to(self, chosen: np.ndarray) -> list[str]:
        """Return `Finding.leaves` for a mask: the chosen names, or none if all are chosen."""
        return [] if chosen.all() else [self.names[leaf] for leaf in np.flatnonzero(chosen)]
