"""Measure each leaf's error after each step, and keep a history of bounded length."""

import math

import numpy as np

from ._flat import Both, FlatLayout

FLOAT64_TOLERANCE = 1e-9
_HISTORY_ROWS = 1000


class ErrorMeter:
    """Measures each leaf's error. `distance` is the divisor of the latest measurement."""

    def __init__(self, layout: FlatLayout, start: np.ndarray) -> None:
        self.layout, self.start = layout, start
        self.travelled = np.zeros(len(layout.names))
        # Adding an update to a float64 weight rounds it. That alone would exceed the tolerance if
        # a leaf moved less than this in a step, so it counts as having moved at least this far.
        self.least_step = 2 * np.finfo(float).eps / FLOAT64_TOLERANCE * layout.norms(start)

    @np.errstate(all="ignore")
    def errors(self, step: int, weights: Both) -> np.ndarray:
        """Return each leaf's error after `step` steps."""
        apart = self.layout.norms(weights.torch - weights.optax)
        self.travelled = np.maximum(self.travelled, self.layout.norms(weights.torch - self.start))
        distance = np.where(self.travelled == 0, apart, self.travelled)
        self.distance = np.maximum(np.maximum(distance, step * self.least_step), 1e-308)
        return np.where(np.isfinite(apart), apart / self.distance, np.nan)


class ErrorHistory:
    """The errors and tolerances of a run. In a long run, a row keeps the worst of several steps."""

    def __init__(self, names: list[str], steps: int) -> None:
        self.names = names
        self.steps_per_row = math.ceil(steps / _HISTORY_ROWS)
        self.errors = np.zeros((_HISTORY_ROWS, len(names)))
        self.tolerances = np.zeros_like(self.errors)
        self.steps = np.zeros(_HISTORY_ROWS, int)
        self.max_error = 0.0
        self.first_bad: tuple[int, str] | None = None  # The step and the leaf.

    def add(self, step: int, errors: np.ndarray, tolerance: np.ndarray | float) -> None:
        """Note the errors after `step` steps."""
        row = (step - 1) // self.steps_per_row
        self.steps[row] = step
        self.errors[row] = np.maximum(self.errors[row], errors)
        self.tolerances[row] = np.fmax(self.tolerances[row], tolerance)
        self.max_error = float(np.maximum(self.max_error, errors.max()))
        if self.first_bad is None and not (good := errors <= tolerance).all():
            self.first_bad = step, self.names[np.argmax(np.where(good, -1, errors))]

    def by_leaf(self, table: np.ndarray) -> dict[str, list[float]]:
        """Return the filled rows of `errors` or `tolerances`."""
        return dict(zip(self.names, table[self.steps > 0].T.tolist(), strict=True))
