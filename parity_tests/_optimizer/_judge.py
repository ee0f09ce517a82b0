"""Turn snapshots of the runs into errors, tolerances and a verdict, in constant memory."""

import math
from typing import NamedTuple

import numpy as np

from ._problem import FlatLayout

FLOAT64_TOLERANCE = 1e-9
SHADOW_TOLERANCE = 1e-6  # The float64 run behind a narrower one may hold float32 constants.
FLOOR_MULTIPLE = 8
SCALAR_ROUNDING = 5e-4  # What float32 does to the root of 1 - β₂ᵗ when β₂ = 0.9999.
HISTORY_ROWS = 1000
EPSILONS = {"float64": 2.0**-52, "float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}


class Both(NamedTuple):
    """One float64 array for each side, such as its parameters as a flat vector."""

    torch: np.ndarray
    optax: np.ndarray


def epsilon(dtype: str) -> float:
    """Return the spacing of `dtype` at 1."""
    return EPSILONS[dtype]


class Meter:
    """Measures the gap between two runs, per leaf, as a share of the distance travelled."""

    def __init__(self, layout: FlatLayout, start: np.ndarray) -> None:
        self.layout, self.start = layout, start
        self.travelled = np.zeros(len(layout.names))
        # Adding a step to a float64 weight rounds. A shorter way than this, per step, cannot be
        # resolved to the tolerance, so it counts as this long. It is 0 for an all-zero leaf.
        self.resolution = 2 * epsilon("float64") / FLOAT64_TOLERANCE * layout.norms(start)

    def errors(self, step: int, now: Both) -> np.ndarray:
        """Return each leaf's error after `step` steps."""
        gap = self.layout.norms(now.torch - now.optax)
        self.travelled = np.maximum(self.travelled, self.layout.norms(now.torch - self.start))
        distance = np.where(self.travelled == 0, gap, self.travelled)
        self.distance = np.maximum(np.maximum(distance, step * self.resolution), 1e-308)
        return np.where(np.isfinite(gap), gap / self.distance, np.nan)


class Floor:
    """The error that rounding may cause, measured between each side and its own float64 run."""

    def __init__(self, meter: Meter, dtype: str) -> None:
        self.meter, self.previous, self.eps = meter, meter.start, epsilon(dtype)
        self.torch_gap = self.optax_gap = self.stride = np.zeros_like(meter.travelled)
        self.multiple = 0.0

    def tolerance(self, narrow: Both, exact: Both, stored: str) -> np.ndarray:
        """Return each leaf's tolerance. PyTorch keeps state in `stored` even in float64."""
        layout, distance = self.meter.layout, self.meter.distance
        # One weight can round luckily for a while, so the floor is at least one rounding of it.
        own = np.maximum(
            layout.norms(narrow.torch - exact.torch), self.eps / 2 * layout.norms(exact.torch)
        )
        self.torch_gap = np.fmax(self.torch_gap, own)
        floor = np.maximum(self.torch_gap / distance, epsilon(stored) / 4)

        # A sign or a threshold can fall either way. That is too rare to show in the floor, so a
        # few weights of a leaf are excused for up to one step in the opposite direction.
        moved = np.maximum.reduceat(np.abs(exact.torch - self.previous), layout.offsets)
        self.stride, self.previous = np.fmax(self.stride, moved), exact.torch
        gaps = np.abs(narrow.torch - narrow.optax)
        worst = np.fmin(np.maximum.reduceat(gaps, layout.offsets), 2 * self.stride)
        flips = np.sqrt(1 + layout.sizes // 256) * worst / distance
        multiples = (layout.norms(gaps) / distance - flips) / floor
        self.multiple = float(np.maximum(self.multiple, multiples.max()))

        # Optax rounds scalars such as 1 - β₂ᵗ to float32, where PyTorch has Python floats.
        self.optax_gap = np.fmax(self.optax_gap, layout.norms(narrow.optax - exact.optax))
        return FLOOR_MULTIPLE * floor + flips + np.fmin(self.optax_gap / distance, SCALAR_ROUNDING)


class Record:
    """The first failure, the worst error, and a history of bounded length."""

    def __init__(self, names: list[str], steps: int, dtype: str) -> None:
        self.names, self.dtype = names, dtype
        self.stride = math.ceil(steps / HISTORY_ROWS)
        self.errors = np.zeros((HISTORY_ROWS, len(names)))
        self.tolerances = np.zeros_like(self.errors)
        self.steps = np.zeros(HISTORY_ROWS, int)
        self.max_error = 0.0
        self.first_bad: tuple[int, str] | None = None

    def add(self, step: int, errors: np.ndarray, tolerance: np.ndarray | float) -> None:
        """Note the errors after `step` steps. A row keeps the worst of the steps that it spans."""
        row = (step - 1) // self.stride
        self.steps[row] = step
        self.errors[row] = np.maximum(self.errors[row], errors)
        self.tolerances[row] = np.fmax(self.tolerances[row], tolerance)
        self.max_error = float(np.maximum(self.max_error, errors.max()))
        if self.first_bad is None and not (good := errors <= tolerance).all():
            self.first_bad = step, self.names[np.argmax(np.where(good, -1, errors))]

    def tighten(self, step: int, leaves: np.ndarray, tolerance: float) -> None:
        """Hold these leaves to `tolerance` from an earlier step on."""
        row = (step - 1) // self.stride
        self.tolerances[row:, leaves] = np.minimum(self.tolerances[row:, leaves], tolerance)
        errors = np.where(leaves, self.errors[row], 0)
        if errors.max() > tolerance and (self.first_bad is None or step < self.first_bad[0]):
            self.first_bad = step, self.names[np.argmax(errors)]

    def by_leaf(self, table: np.ndarray) -> dict[str, list[float]]:
        """Return the filled rows of `errors` or `tolerances`."""
        return dict(zip(self.names, table[self.steps > 0].T.tolist(), strict=True))
