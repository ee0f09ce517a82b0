"""Small summaries of large arrays, and the search for an array that holds the same numbers."""

import functools
from collections.abc import Sequence

import numpy as np

_RANKS = 2 * np.arange(64) + 1
_MASKED = 1e8  # An entry this large stands for minus infinity.
_NEIGHBOURS = 32


def fingerprint(values: np.ndarray) -> np.ndarray | None:
    """Summarise the numbers of an array, whatever their order, or return None if it has none.

    The summary is some of the sorted numbers, and four figures that depend on all of them. It stays
    the same if the array is repeated, padded with zeros, or masked with another huge number.
    """
    values = np.sort(values, axis=None)
    if values.size and np.isnan(values[-1]):
        return np.full(len(_RANKS) + 4, np.nan)
    values = values[slice(*values.searchsorted([-_MASKED, _MASKED]))]
    if not values.size or not (largest := max(-values[0], values[-1])):
        return None
    low, high = values.searchsorted([-1e-12 * largest, 1e-12 * largest])
    below, above, count = values[:low].sum(), values[high:].sum(), len(values) - (high - low)
    ranks = np.concatenate([_RANKS * count // (2 * len(_RANKS)), [0, count - 1]])
    chosen = values[np.where(ranks < low, ranks, ranks + high - low)]
    return np.concatenate([chosen, [(above + below) / count, (above - below) / count]])


def without_last(shape: Sequence[int], length: int) -> tuple[slice, ...]:
    """Return the index that drops the last entry of each axis of some length."""
    return tuple(slice(-1 if size == length else None) for size in shape)


def is_telling(summary: np.ndarray | None) -> bool:
    """Whether a fingerprint has so many different numbers that a twin is no accident."""
    return summary is not None and int(np.count_nonzero(np.diff(summary[: len(_RANKS)]))) >= 3


@functools.lru_cache(64)
def _weights(rows: int) -> np.ndarray:
    rng = np.random.default_rng(0)
    return rng.choice([-1, 1], rows) * np.sqrt(rng.uniform(0.5, 1.5, rows))


def sketch(values: np.ndarray, length: int = 4099) -> np.ndarray:
    """Project an array at random. Two sketches are about as far apart as their arrays."""
    flat = np.ravel(values)
    rows = len(flat) // length
    if not rows:
        return flat.copy()
    with np.errstate(all="ignore"):
        result = _weights(rows) @ flat[: rows * length].reshape(rows, length)
        result[: len(flat) % length] += flat[rows * length :]
    return result


def norm(values: np.ndarray) -> float:
    """Return the Euclidean norm, or infinity if an entry is not finite."""
    with np.errstate(all="ignore"):
        size = float(np.linalg.norm(values))
    return size if np.isfinite(size) else np.inf


def gap(reference: np.ndarray, other: np.ndarray) -> float:
    """Return the distance between two arrays, as a share of the larger."""
    with np.errstate(all="ignore"):
        distance = norm(reference - other)
    return distance / max(norm(reference), norm(other)) if 0 < distance < np.inf else distance


class Twins:
    """The fingerprints of one run, in order, among which to find the nearest to another."""

    def __init__(self, summaries: Sequence[np.ndarray]) -> None:
        table = np.reshape(summaries, (-1, len(_RANKS) + 4))
        table, firsts = np.unique(table[:, ::-1], axis=0, return_index=True)  # By mean size.
        finite = np.isfinite(table[:, 0])
        self._table, self._positions = table[finite, ::-1], firsts[finite]

    def nearest(self, summary: np.ndarray, tolerance: float) -> tuple[int, float]:
        """Return the position of the first twin, or else of the nearest, and the least distance."""
        middle = int(self._table[:, -1].searchsorted(summary[-1]))
        near = slice(max(middle - _NEIGHBOURS, 0), middle + _NEIGHBOURS)
        if not len(self._table) or not 0 < (size := norm(summary)) < np.inf:
            return -1, np.inf
        gaps = np.linalg.norm(self._table[near] - summary, axis=1) / size
        best = float(gaps.min())
        return int(self._positions[near][gaps <= max(best, tolerance)].min()), best
