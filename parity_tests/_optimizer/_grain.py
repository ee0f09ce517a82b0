"""Judge a float64 run in which both sides store or compute something in a coarser dtype.

A value on the edge between two coarse numbers may be rounded either way, so equal formulas part.
But they part in a few weights or for a single step, where a wrong formula moves most weights of a
leaf at every step. So a leaf gets a wide tolerance, and loses it once its typical weight differs
for longer than it does between PyTorch and a copy of itself whose gradients are nudged.
"""

import collections

import numpy as np

from ._judge import FLOOR_MULTIPLE, Both, Meter, epsilon
from ._stepping._runners import GradientAt, TorchRunner

_NUDGE = 1e-6  # Some ten roundings in float32, in which both frameworks do narrower sums.
_WIDE = 4  # Roundings that a leaf's error may amount to.
_PLAIN = 16  # Roundings in one step that are plainly no accident.
_FEEDBACK = 0.1  # The share of a gap in the weights that decay may carry into the next step.
_WINDOW = 3


class Grain:
    """The tolerance of each leaf, given that both sides round to `dtype`."""

    def __init__(self, torch: TorchRunner, meter: Meter, dtype: str, steps: int) -> None:
        self.meter, self.epsilon = meter, max(epsilon(dtype), _NUDGE)
        self.nudged = TorchRunner(torch.sides, torch.layout, torch.dtype, torch.device)
        self.nudged.reset(meter.start)
        self.rng = np.random.default_rng(0)
        self.previous = [meter.start] * 3
        self.recent: collections.deque[np.ndarray] = collections.deque(maxlen=min(_WINDOW, steps))
        self.floor = self.drift = np.zeros_like(meter.travelled)
        self.excused = np.ones(len(self.floor), bool)
        self.lasting = ~self.excused  # The leaves that have just differed for a whole window.

    def _typical(self, own: np.ndarray, other: np.ndarray, slack: np.ndarray) -> np.ndarray:
        """Return the gap that a quarter of each leaf's weights reach, as a share of its step."""
        layout = self.meter.layout
        gaps = np.maximum(np.abs(own - other) - slack, 0)
        typical = [np.quantile(gaps[part], 0.75, method="lower") for part in layout.slices]
        size = np.maximum(layout.norms(own), layout.norms(other)) / np.sqrt(layout.sizes)
        return np.where(layout.sizes > 1, typical / np.maximum(size, 1e-300), 0)

    def tolerance(
        self, step: int, now: Both, gradient: np.ndarray, evaluate: GradientAt
    ) -> np.ndarray:
        """Follow step number `step`, counted from 1, and return what each leaf is allowed."""
        nudge = 1 + _NUDGE * self.rng.uniform(-1, 1, gradient.shape)
        self.nudged.step(step - 1, gradient * nudge, evaluate)
        weights = [*now, self.nudged.values()]
        torch, *others = (new - old for new, old in zip(weights, self.previous, strict=True))
        slack = _FEEDBACK * np.abs(self.previous[0] - self.previous[1])
        slack += 4 * epsilon("float64") * np.abs(now.torch)
        self.previous = weights
        gaps = np.array([self._typical(torch, other, slack) for other in others])
        self.recent.append(gaps)
        self.excused &= gaps[0] <= _PLAIN * np.maximum(self.epsilon, gaps[1])
        if len(self.recent) == self.recent.maxlen:
            lasting, own = np.min(self.recent, axis=0)
            self.floor = np.fmax(self.floor, own)
            self.lasting = self.excused & (lasting > FLOOR_MULTIPLE * np.fmax(self.floor, _NUDGE))
            self.excused &= ~self.lasting
        self.drift = np.fmax(self.drift, self.meter.layout.norms(now.torch - weights[2]))
        wide = _WIDE * self.epsilon + self.drift / self.meter.distance
        return np.where(self.excused, wide, 0)
