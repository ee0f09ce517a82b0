"""The search for a learning rate.

Every tuned optimizer gets the same one: five rates a factor of two apart, extended until the best
mean over the seeds has a worse neighbour on each side.
"""

import sys
from typing import NamedTuple

import numpy as np

from benchmarks.claims import _tasks as tasks

MOST_RATES = 10


class Sweep(NamedTuple):
    name: str
    trials: dict[float, list[dict[str, float]]]  # By rate, then by seed.

    def scores(self, rate: float) -> np.ndarray:
        return np.array([trial["score"] for trial in self.trials[rate]])

    @property
    def best(self) -> float:
        """The rate with the lowest mean score. One that diverged on any seed ranks last."""
        return min(self.trials, key=lambda r: np.nan_to_num(self.scores(r).mean(), nan=np.inf))

    @property
    def at_edge(self) -> bool:
        return len(self.trials) > 1 and self.best in (min(self.trials), max(self.trials))


def sweep(name: str, trial: tasks.Trial, rate: float, *, seeds: int, tune: bool = True) -> Sweep:
    """Run one rate, or if `tune` a search that starts around it."""
    result = Sweep(name, {})

    def add(rate: float) -> None:
        result.trials[rate] = [trial(rate, seed) for seed in range(seeds)]
        print(f"{name}, rate {rate:g}: {result.scores(rate).round(3)}", file=sys.stderr)

    for power in range(-2, 3) if tune else [0]:
        add(rate * 2.0**power)
    while result.at_edge and len(result.trials) < MOST_RATES:
        add(result.best * (2 if result.best == max(result.trials) else 0.5))
    return result
