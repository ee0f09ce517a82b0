"""Two summaries of an array: a fingerprint ignores the order of entries, a sketch does not."""

import functools
import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

QUANTILES, SKETCH_LENGTH = 64, 4099
LARGE_WEIGHT = 2**16  # A weight with more entries gets no fingerprint, since sorting it is slow.
MASKED = 1e8  # An entry this large stands for a mask's infinity.
_NEIGHBOURS, _SAMPLE = 32, 4096


def fingerprint(values: np.ndarray, quantiles: int = QUANTILES) -> np.ndarray | None:
    """Return some quantiles of the entries, their minimum, maximum, mean and mean absolute value.

    Zeros and masked entries are left out, so the result stays the same if the array is reordered,
    repeated, padded with zeros, or masked with another huge number. It is None if no entry is left.
    """
    values = np.sort(values, axis=None)
    if values.size and np.isnan(values[-1]):
        return np.full(quantiles + 4, np.nan)
    values = values[slice(*values.searchsorted([-MASKED, MASKED]))]
    if not values.size or not (largest := max(-values[0], values[-1])):
        return None
    # The entries from `low` to `high` are the zeros, which the ranks skip.
    low, high = values.searchsorted([-1e-12 * largest, 1e-12 * largest])
    below, above, count = values[:low].sum(), values[high:].sum(), len(values) - (high - low)
    ranks = np.append((2 * np.arange(quantiles) + 1) * count // (2 * quantiles), [0, count - 1])
    chosen = values[np.where(ranks < low, ranks, ranks + high - low)]
    return np.concatenate([chosen, [(above + below) / count, (above - below) / count]])


def without_last(shape: Sequence[int], length: int) -> tuple[slice, ...]:
    """Return the index that drops the last entry of each axis that has this length."""
    return tuple(slice(-1 if size == length else None) for size in shape)


def is_nontrivial(fingerprint: np.ndarray | None) -> bool:
    """Whether it has four different quantiles. With fewer, like a mask, it may match by chance."""
    return fingerprint is not None and len(set(fingerprint[:-4])) >= 4


def uniform(label: str, count: int) -> np.ndarray:
    """Return numbers between -1 and 1. No release of a library can change them.

    Each comes from the next two bytes of the label's SHAKE-128 hash, so recordings can rely on it.
    """
    numbers = np.frombuffer(hashlib.shake_128(label.encode()).digest(2 * count), "<i2") + 0.5
    numbers /= 2**15
    return numbers


@functools.lru_cache(64)
def _random_factors(rows: int) -> np.ndarray:
    numbers = uniform("sketch", rows)
    return np.copysign(np.sqrt(0.5 + np.abs(numbers)), numbers)


def sketch(values: np.ndarray, length: int = SKETCH_LENGTH) -> np.ndarray:
    """Return a random projection. Two sketches are about as far apart as their arrays."""
    flat = np.ravel(values)
    rows = len(flat) // length
    if not rows:
        return flat.copy()
    with np.errstate(all="ignore"):
        result = _random_factors(rows) @ flat[: rows * length].reshape(rows, length)
        result[: len(flat) % length] += flat[rows * length :]
    return result


def norm(values: Any) -> float:
    """Return the Euclidean norm, or infinity if an entry is not finite."""
    with np.errstate(all="ignore"):
        size = float(np.linalg.norm(values))
    return size if np.isfinite(size) else np.inf


def relative_error(reference: Any, other: Any, least: float = 0.0) -> float:
    """Return the distance between two arrays, as a share of the larger norm or of `least`."""
    with np.errstate(all="ignore"):
        distance, size = norm(reference - other), max(norm(reference), norm(other), least)
    return distance / size if 0 < distance < np.inf else distance


def factor_or_offset(
    ours: np.ndarray, theirs: np.ndarray, tolerance: float
) -> Iterator[tuple[str, float]]:
    """Yield "times" or "plus" a number, if that turns our extremes and mean into theirs."""
    low, high, mean, size = ours[-4:]
    factor, offset = theirs[-1] / size, theirs[-2] - mean
    guesses = (
        ("times", factor, factor * ours[-4:-1]),
        ("times", -factor, -factor * np.array([high, low, mean])),
        ("plus", offset, offset + ours[-4:-1]),
    )
    for word, number, guess in guesses if relative_error(ours, theirs) > tolerance else ():
        if number and relative_error(guess, theirs[-4:-1]) < tolerance:
            yield word, float(number)


def is_rounded(numbers: Any) -> bool:
    """Whether some numbers were rounded to float32: they fit in one, but not in half its bits."""
    with np.errstate(all="ignore"):
        significands = np.frexp(np.ravel(numbers)[:_SAMPLE].astype(float))[0]
        return bool(((significands * 2**24 % 1 == 0) & (significands * 2**12 % 1 != 0)).any())


class FingerprintIndex:
    """Nearest-neighbour search among the fingerprints of a run, given in the run's order."""

    def __init__(self, fingerprints: Sequence[np.ndarray]) -> None:
        table = np.array(fingerprints) if fingerprints else np.empty((0, 1))
        # Sorted by the last column, the mean absolute value, so that a query can bisect.
        table, firsts = np.unique(table[:, ::-1], axis=0, return_index=True)
        finite = np.isfinite(table[:, 0])
        self._table, self._positions = table[finite, ::-1], firsts[finite]

    def nearest(self, query: np.ndarray, tolerance: float) -> tuple[int, float]:
        """Return a position and the least relative error.

        The position is that of the earliest within the tolerance, or else that of the nearest.
        """
        middle = int(self._table[:, -1].searchsorted(query[-1]))
        near = slice(max(middle - _NEIGHBOURS, 0), middle + _NEIGHBOURS)
        if not len(self._table) or not 0 < (size := norm(query)) < np.inf:
            return -1, np.inf
        errors = np.linalg.norm(self._table[near] - query, axis=1) / size
        best = float(errors.min())
        return int(self._positions[near][errors <= max(best, tolerance)].min()), best
