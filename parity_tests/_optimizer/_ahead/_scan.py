"""Find the first step, up to a far horizon, at which the two sides step differently."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ._clocks import REAL_STEPS, Clocks, Tape
from ._trial import Trial, Visit

DEFAULT_HORIZON = 120_000
_GROUP_STEPS = 500_000  # The most that the default asks of schedulers, over all groups.
_UNSKIPPED = 2000  # Steps that are cheap enough to take one by one.
_MARGIN = 100
_CORNERS = 30


class Parting(NamedTuple):
    """Where the sides begin to differ, and a step at which they plainly do."""

    step: int
    plain: Visit


def _growing(step: int) -> float:
    """Return a scale for the gradient. A steady one would hide how fast its average forgets."""
    return (min(step, DEFAULT_HORIZON) / 10_000) ** 0.5


class Scan:
    """Visits a spread of steps up to the horizon, and those around each corner of PyTorch's rate.

    Attributes:
        end: The last step that it covers.
        can_skip: False if the steps have to be taken one by one, which brings `end` nearer.
    """

    def __init__(self, trial: Trial, horizon: int | None) -> None:
        self.trial, self.tape = trial, None
        trial.reset()
        torch = trial.torch
        self.end = horizon or DEFAULT_HORIZON
        if torch.schedulers:
            self.end = horizon or min(DEFAULT_HORIZON, _GROUP_STEPS // len(torch.groups))
            self.tape = Tape(torch, max(self.end, REAL_STEPS))
            self.end = min(self.end, self.tape.steps)
        # A scheduler leaves this mark. If it was not returned, something else steps it.
        is_hidden = not torch.schedulers and any("initial_lr" in group for group in torch.groups)
        self.can_skip = self.end > REAL_STEPS and not is_hidden
        self.can_skip = self.can_skip and Clocks(trial, self.tape, _growing).are_regular

    def spread(self, count: int) -> list[int]:
        """Return about `count` steps, half of them evenly spaced and half ever further apart."""
        ends = REAL_STEPS + 2, self.end, count // 2
        steps = np.concatenate([np.geomspace(*ends), np.linspace(*ends)]).round().astype(int)
        return sorted({step for step in steps.tolist() if step <= self.end} | {self.end})

    def _corners(self) -> set[int]:
        """Return the steps around the first places where a rate jumps or bends sharply."""
        if self.tape is None:
            return set()
        bends = np.abs(np.diff(self.tape.rates.sum(1), 2))
        around = np.pad(bends, 2)
        sharp = bends > 4 * np.maximum(around[:-4], around[4:]) + 1e-12 * self.tape.rates.max()
        steps = (np.flatnonzero(sharp)[: 2 * _CORNERS, None] + np.arange(1, 5)).ravel().tolist()
        return {step for step in steps if REAL_STEPS < step <= self.end}

    def cosine_end(self) -> int | None:
        """Return the step at which PyTorch's rate has eased to its lowest, if it then rises."""
        if self.tape is None:
            return None
        rates = self.tape.rates.sum(1)
        slopes = np.diff(rates)
        for i in np.flatnonzero((slopes[1:-2] < 0) & (slopes[2:-1] > 0))[:1] + 2:
            is_mirrored = np.isclose(slopes[i], -slopes[i - 1], 1e-3, 0)
            if is_mirrored and slopes[i + 1] > 2 * slopes[i]:
                return int(i) + 1
        return None

    def visit(
        self, steps: Iterable[int], scale: Callable[[int], float] = _growing
    ) -> Iterator[Visit]:
        """Begin again, take the first few steps, and then only these."""
        clocks = Clocks(self.trial, self.tape, scale)
        yield from clocks.first
        for step in steps:
            clocks.move_to(step)
            yield self.trial.step(step, scale(step))

    def _until_they_differ(self, visits: Iterable[Visit]) -> list[Visit]:
        """Return the visits up to the first that differs, or else all."""
        seen = []
        for visit in visits:
            seen.append(visit)
            if self.trial.differs(visit):
                break
        return seen

    def _noise(self, visits: list[Visit]) -> float:
        """Return the gap above which a difference has begun."""
        first = max((visit.gap for visit in visits[:-1][:REAL_STEPS]), default=0.0)
        return min(max(1e-10, 30 * first), self.trial.tolerance)

    def _begins(self, visits: list[Visit], noise: float) -> tuple[int, int | None]:
        """Return the last step that agrees, and the visited step after it."""
        agrees = max((visit.step for visit in visits if visit.gap <= noise), default=0)
        return agrees, min((visit.step for visit in visits if visit.step > agrees), default=None)

    def _narrowed(self, visits: list[Visit]) -> Parting | None:
        """Close in on the first step that differs. None if the difference does not show again."""
        noise = self._noise(visits)
        agrees, differs = self._begins(visits, noise)
        while differs is not None and differs - agrees > 1:
            steps = np.unique(np.linspace(agrees, differs, 24).round().astype(int)).tolist()
            again = list(self.visit(step for step in steps if step > REAL_STEPS))
            last, differs = self._begins(again, noise)
            if last < agrees:
                return None
            agrees = last
        return None if differs is None else Parting(differs, visits[-1])

    def parting(self) -> Parting | None:
        """Return where the sides part, if they do."""
        trial, suspect = self.trial, None
        if self.can_skip:
            steps = sorted({*self.spread(200), *self._corners()})
            visits = self._until_they_differ(self.visit(steps))
            if not trial.differs(visits[-1]):
                return None
            suspect = self._narrowed(visits)
            if suspect and suspect.step > _UNSKIPPED:
                return suspect
        # Skipping can itself part the sides, as when one keeps βᵗ as a running product. So what
        # is near enough is confirmed by taking every step.
        trial.reset()
        end = min(self.end, _UNSKIPPED + _MARGIN)
        every = (trial.step(step, _growing(step)) for step in range(1, end + 1))
        visits = []
        for count in (suspect.step + _MARGIN if suspect else 1, end):
            visits += self._until_they_differ(itertools.islice(every, count))
            first = self._begins(visits, self._noise(visits))[1]
            if first and trial.differs(visits[-1]):
                return Parting(first, visits[-1])
            if first and suspect and abs(first - suspect.step) < _MARGIN / 2:
                return Parting(first, suspect.plain)
        self.end, self.can_skip = end, end == self.end
        return None
