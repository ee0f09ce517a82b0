"""A few numbers that stand for an array. They are sums, so each device can do its own share."""

import functools
import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from .._runs import MASKED, uniform

FEWEST_ENTRIES = 8  # An activation with fewer gets no summary, since it may match by chance.
FREQUENCIES = 0.15 * np.arange(1, 9, dtype=np.float32)
SUMMARY_LENGTH = 1 + len(FREQUENCIES)


@functools.lru_cache(16)
def _signs(axis: int, rows: int, columns: int) -> np.ndarray:
    draws = uniform(f"projection {axis}", rows * columns).reshape(rows, columns)
    return np.where(draws < 0, -1, 1).astype(np.int8)


def projection(x: Any, xp: ModuleType = np) -> Any:
    """Shorten each long axis by a random matrix. That about keeps the distance between arrays."""
    x = xp.squeeze(x).astype(np.float32)
    kept = {1: 64, 2: 16, 3: 8}.get(x.ndim, 5)
    for axis, size in enumerate(x.shape):  # Each turn moves the first axis to the end.
        if size > kept:
            x = xp.tensordot(x, _signs(axis, size, kept), (0, 0)) / math.sqrt(kept)
        else:
            x = xp.moveaxis(x, 0, -1)
    return xp.ravel(x)


def summary(x: Any, xp: ModuleType, total: Callable[..., Any], each: Callable[..., Any]) -> Any:
    """Return the entries' scale, and the mean of a wave in them at each of the `FREQUENCIES`.

    It stays the same if the entries are reordered, repeated, or padded with zeros or a mask. Unlike
    a quantile, a wave's mean tells two draws of one distribution apart, however many entries they
    have, and is not swamped by a common factor such as a rounded constant.

    Args:
        x: An array in float32.
        xp: `torch` or `jax.numpy`.
        total: Sums all the entries of an array.
        each: Maps a function over an array, and stacks the results.
    """
    x = xp.where(abs(x) >= MASKED, 0, x)
    mass = total(abs(x))
    scale = total(x * x) / mass

    def wave(frequency: Any) -> Any:
        phase = x * (frequency / scale)
        phase = phase - xp.round(phase)
        return total(phase * (1 - 2 * abs(phase))) * scale / mass

    return xp.concatenate([scale[None], each(wave, FREQUENCIES)])


def summary_errors(reference: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return how far off the scales are, and the waves, along a last axis. NaN is infinitely."""
    with np.errstate(all="ignore"):
        scales = abs(np.log(others[..., 0] / reference[..., 0]))
        waves = np.linalg.norm(others[..., 1:] - reference[..., 1:], axis=-1)
    return np.nan_to_num(np.stack([scales, waves], -1), nan=np.inf, posinf=np.inf)
