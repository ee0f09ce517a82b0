"""How a JAX array lies against a PyTorch one, and any simple relation between the two."""

import itertools
import warnings
from collections.abc import Iterator

import numpy as np

from _optax_ext_common import some
from parity_tests._report import factor_text


def arrangements(array: np.ndarray, shape: tuple[int, ...]) -> list[np.ndarray]:
    """Return a JAX array in PyTorch's shape: transposed if that is enough, or else reshaped too."""

    def orders(rank: int) -> Iterator[tuple[int, ...]]:
        return itertools.islice(itertools.permutations(range(rank)), 24)

    array, sizes = array.squeeze(), tuple(size for size in shape if size > 1)
    transposed = [array.transpose(order) for order in orders(array.ndim)]
    if fitting := [x.reshape(shape) for x in transposed if x.shape == sizes]:
        return fitting
    reshaped = (
        array.reshape([sizes[i] for i in x]).transpose(np.argsort(x)) for x in orders(len(sizes))
    )
    return [x.reshape(shape) for x in (*transposed, *reshaped)]


def unlikeness(one: np.ndarray, other: np.ndarray) -> tuple[float, float]:
    """Return a key that sorts by falling correlation, and then by distance, on a sample."""
    picked = np.unravel_index(
        np.linspace(0, one.size - 1, min(one.size, 9973), dtype=int), one.shape
    )
    with warnings.catch_warnings(action="ignore"):  # A constant has no correlation.
        a, b = one[picked].astype(float), other[picked].astype(float)
        return round(-float(np.nan_to_num(np.corrcoef(a, b)[0, 1])), 9), float(np.abs(a - b).sum())


def _other_order(a: np.ndarray, b: np.ndarray, tolerance: float) -> str:
    """Say how `b` has the numbers of `a` in another order."""
    for axis, size in enumerate(a.shape):
        sums = (np.moveaxis(x, axis, 0).reshape(size, -1) for x in (a, b))
        ours, theirs = (np.argsort(x @ np.sin(1 + np.arange(x.shape[1]))) for x in sums)
        order = ours[np.argsort(theirs)]
        if np.abs(a.take(order, axis) - b).max() <= tolerance:
            if (order == np.arange(size)[::-1]).all():
                return f"is PyTorch's reversed along axis {axis}"
            if (order == np.roll(np.arange(size), shift := -order[0] % size)).all():
                if 2 * shift == size:
                    return f"is PyTorch's with the two halves of axis {axis} exchanged"
                return f"is PyTorch's rolled by {shift} along axis {axis}"
            return f"is PyTorch's with axis {axis} in the order {some(list(map(str, order)))}"
    return "has the same numbers as PyTorch's, in another order"


def _where(differs: np.ndarray) -> str:
    """Say at which positions two arrays differ, if that is at few or in a pattern."""
    places = []
    for axis, size in enumerate(differs.shape):
        indices = np.flatnonzero(np.moveaxis(differs, axis, 0).reshape(size, -1).any(1))
        if len(indices) < size:
            places.append(f"{some(list(map(str, indices)))} along axis {axis}")
    text = f"differs from PyTorch's in only {differs.sum()} of {differs.size} entries"
    if places:
        return f"{text}, at {'; and '.join(places)}"
    return text if differs.mean() < 0.6 else ""


@np.errstate(all="ignore")
def relation(in_torch: np.ndarray, in_jax: np.ndarray) -> str:
    """Finish the sentence "JAX's value ...", or return "" if no simple relation holds."""
    a, b = (np.nan_to_num(x.astype(float), posinf=0, neginf=0) for x in (in_torch, in_jax))
    tolerance = min(1e-4 * max(np.abs(a).max(), np.abs(b).max()), 1e-3 * np.abs(a - b).max())
    if tolerance <= 1e-14 * np.abs(a).max():
        return ""

    def fits(guess: np.ndarray) -> bool:
        return bool(np.abs(guess - b).max() <= tolerance)

    if fits(a * (factor := np.vdot(a, b) / np.vdot(a, a))):
        return f"is {factor_text(factor)} times PyTorch's"
    if fits(a + (offset := (b - a).mean())):
        return f"is PyTorch's plus {offset:.6g}"
    slope = np.vdot(a - a.mean(), b) / a.var() / a.size
    if a.size > 3 and fits(slope * a + (offset := (b - slope * a).mean())):
        return f"is {factor_text(slope)} times PyTorch's, plus {offset:.6g}"
    if np.abs(np.sort(a, None) - np.sort(b, None)).max() <= tolerance:
        return _other_order(a, b, tolerance)
    # Near a zero, even entries that differ are within the tolerance.
    differs = np.abs(a - b) > np.minimum(tolerance, 1e-6 * np.abs(a))
    if differs.mean() < 0.95 and (where := _where(differs)):
        return where
    for axis in (i for i, size in enumerate(a.shape) if size > 1):
        if fits(a * (a * b).sum(axis, keepdims=True) / (a * a).sum(axis, keepdims=True)):
            return f"is PyTorch's times a factor that is the same all along axis {axis}"
        if fits(a + (b - a).mean(axis, keepdims=True)):
            return f"is PyTorch's plus an offset that is the same all along axis {axis}"
    return ""
