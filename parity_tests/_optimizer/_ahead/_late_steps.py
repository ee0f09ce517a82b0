"""Find the first step, up to a far horizon, at which the two sides' updates differ."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from .._stepping import FIRST_STEPS, Skipper, StepResult, growing_scale

_CHEAP_STEPS = 2000  # Up to here, taking every step is affordable.
_MARGIN = 100  # Steps in which a difference that has just begun may grow past the tolerance.


class Divergence(NamedTuple):
    """The step at which a difference begins, and a step at which it is above the tolerance."""

    step: int
    clear: StepResult


def around_corners(skipper: Skipper) -> set[int]:
    """Return the steps around the first 30 or so places where PyTorch's rate jumps or bends."""
    if skipper.history is None:
        return set()
    rates = skipper.history.rates
    bends = np.abs(np.diff(rates, 2))
    padded = np.pad(bends, 2)
    is_corner = bends > 4 * np.maximum(padded[:-4], padded[4:]) + 1e-12 * rates.max()
    steps = (np.flatnonzero(is_corner)[:60, None] + np.arange(1, 5)).ravel().tolist()
    return {step for step in steps if FIRST_STEPS < step <= skipper.end}


def _until_one_differs(results: Iterable[StepResult]) -> list[StepResult]:
    taken = []
    for result in results:
        taken.append(result)
        if result.differs:
            break
    return taken


def _noise(results: list[StepResult], tolerance: float) -> float:
    """Return the largest gap that rounding explains, going by the first steps."""
    first = max((result.gaps.max() for result in results[:-1][:FIRST_STEPS]), default=0.0)
    return min(max(1e-10, 30 * first), tolerance)


def _bracket(results: list[StepResult], noise: float) -> tuple[int, int | None]:
    """Return the last step whose gap is only noise, and the next one that was taken."""
    equal = max((result.step for result in results if result.gaps.max() <= noise), default=0)
    return equal, min((result.step for result in results if result.step > equal), default=None)


def _bisect(skipper: Skipper, results: list[StepResult]) -> Divergence | None:
    """Close in on the first step that differs. None if the difference does not show again."""
    noise = _noise(results, skipper.check.tolerance)
    equal, unequal = _bracket(results, noise)
    while unequal is not None and unequal - equal > 1:
        steps = np.unique(np.linspace(equal, unequal, 24).round().astype(int)).tolist()
        again = list(skipper.take(step for step in steps if step > FIRST_STEPS))
        last_equal, unequal = _bracket(again, noise)
        if last_equal < equal:
            return None
        equal = last_equal
    return None if unequal is None else Divergence(unequal, results[-1])


def find_divergence(skipper: Skipper) -> Divergence | None:
    """Return where the sides begin to differ. If skipping fails, `skipper.end` is lowered."""
    check, suspect = skipper.check, None
    if skipper.can_skip:
        steps = sorted({*skipper.sample(200), *around_corners(skipper)})
        results = _until_one_differs(skipper.take(steps))
        if not results[-1].differs:
            return None
        suspect = _bisect(skipper, results)
        if suspect and suspect.step > _CHEAP_STEPS:
            return suspect
    # Skipping can itself cause a difference, as when one side keeps βᵗ as a running product. So an
    # early one is confirmed by taking every step: first to just past it, and then to the end.
    check.reset()
    end = min(skipper.end, _CHEAP_STEPS + _MARGIN)
    every = (check.step(step, growing_scale(step)) for step in range(1, end + 1))
    results = []
    for count in (suspect.step + _MARGIN if suspect else 1, end):
        results += _until_one_differs(itertools.islice(every, count))
        _, first = _bracket(results, _noise(results, check.tolerance))
        if first and results[-1].differs:
            return Divergence(first, results[-1])
        if first and suspect and abs(first - suspect.step) < _MARGIN / 2:
            return Divergence(first, suspect.clear)
    skipper.end, skipper.can_skip = end, end == skipper.end
    return None
