"""The run that decides the verdict: both sides step together, and every step is judged."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch

from ._errors import ErrorHistory, ErrorMeter
from ._flat import Both
from ._problem import Arrays, Gradients
from ._stepping import EPS, SIDES, GradientAt, Runners, Sides, coarsest, gradient_at, rounded
from ._tolerances import LowPrecisionTolerance, MixedPrecisionTolerance

# For the float64 run beside a narrower one, whose optimizers may hold float32 constants.
_REFERENCE_TOLERANCE = 1e-6


class PairedRun:
    """Both sides in one dtype, each on its own weights, and both on PyTorch's gradients."""

    def __init__(
        self, sides: Sides, start: Arrays, dtype: str, device: torch.device, steps: int
    ) -> None:
        self.runners = Runners.create(sides, {k: x.shape for k, x in start.items()}, dtype, device)
        self.dtype, self.layout = dtype, self.runners.layout
        self.start = self.layout.flatten(start)
        self.runners.reset(self.start)
        self.weights = Both(self.start, self.start)
        self.meter = ErrorMeter(self.layout, self.start)
        self.history = ErrorHistory(self.layout.names, steps)
        self.first_moved: dict[str, int] = {}  # The step at which each side changed a weight.

    def step(self, step: int, gradient: np.ndarray, gradient_at: GradientAt) -> np.ndarray:
        """Take one step, and return each leaf's error."""
        for runner in self.runners:
            runner.step(step, gradient, gradient_at)
        self.runners.settle_ties()
        self.weights = Both(*(runner.values() for runner in self.runners))
        for side, values in zip(SIDES, self.weights, strict=True):
            if side not in self.first_moved and (values != self.start).any():
                self.first_moved[side] = step
        return self.meter.errors(step, self.weights)

    def idle_sides(self) -> list[str]:
        """Return the sides that have not changed any weight."""
        return [side for side in SIDES if side not in self.first_moved]


class Outcome(NamedTuple):
    """The finished runs. If float64 was asked for, `main` and `float64` are the same run."""

    main: PairedRun
    float64: PairedRun
    steps: int
    floor_multiple: float | None

    @property
    def reported(self) -> PairedRun:
        """The float64 run if it failed, since it shows a fault soonest, and else the main one."""
        return self.float64 if self.float64.history.first_bad else self.main


class _Float64Judge:
    """Judges the float64 run. It is made after step 1, which shows the dtypes that are in use.

    The tolerance is `least`. If `widen`, it also allows for rounding inside a step.
    """

    def __init__(
        self, run: PairedRun, main_dtype: str, least: float, steps: int, *, widen: bool
    ) -> None:
        self.run, self.least, self.mixed = run, least, None
        runners = run.runners
        if main_dtype != "float64":
            # State that is no coarser than the dtype that was asked for is not a fault.
            allowed = [EPS[d] for d in runners.state_dtypes() if EPS[d] <= EPS[main_dtype]]
            self.least = max(least, _REFERENCE_TOLERANCE, *allowed)
        self.torchao_error = runners.torch.torchao_error() if widen else 0.0
        if widen and not self.torchao_error and (shared := runners.shared_precision()) != "float64":
            self.mixed = MixedPrecisionTolerance(runners.torch, run.meter, shared, steps)

    def add(self, step: int, errors: np.ndarray, gradient: np.ndarray, at: GradientAt) -> None:
        run, mixed = self.run, self.mixed
        allowed: np.ndarray | float = 0.0
        if self.torchao_error:
            # Each step also rounds the weights to float32, and a scheduler may so round the rate.
            with np.errstate(all="ignore"):
                sizes = 1 + run.layout.norms(run.weights.torch) / run.meter.distance
            allowed = self.torchao_error + step * EPS["float32"] * sizes
        elif mixed:
            allowed = mixed(step, run.weights, gradient, at)
        run.history.add(step, errors, np.fmax(allowed, self.least))
        if mixed and mixed.persistent.any():
            run.history.tighten(step + 1 - len(mixed.recent), mixed.persistent, self.least)


def run(
    sides: Sides,
    start: Arrays,
    stream: Iterable[Gradients],
    steps: int,
    dtype: str,
    device: torch.device,
    tolerance: float | None,
    min_tolerance: float,
    share_gradients: bool,
) -> Outcome:
    """Take one step for each item of `stream`, and stop early only at a non-finite weight.

    Below float64, a float64 run goes alongside. It shows how large the rounding error is, and it
    is judged too, since rounding can hide a wrong formula. With `share_gradients` it reuses the
    main run's gradients instead of evaluating its own.
    """
    start = {name: rounded(leaf, dtype) for name, leaf in start.items()}
    main = wide = PairedRun(sides, start, dtype, device, steps)
    if is_narrow := dtype != "float64":
        wide_device = device if device.type in ("cpu", "cuda") else torch.device("cpu")
        wide = PairedRun(sides, start, "float64", wide_device, steps)
    narrow_tolerance = LowPrecisionTolerance(main.meter, dtype)
    least = min_tolerance if tolerance is None else tolerance
    step = 0
    for step, gradients in enumerate(stream, 1):
        evaluate = gradient_at(gradients, main.layout, step)
        gradient = evaluate(main.weights.torch)
        errors = wide_errors = main.step(step, gradient, evaluate)
        if is_narrow:
            gradient = gradient if share_gradients else evaluate(wide.weights.torch)
            wide_errors = wide.step(step, gradient, evaluate)
        if step == 1:
            judge = _Float64Judge(wide, dtype, least, steps, widen=tolerance is None or is_narrow)
            inner = coarsest([wide.runners.torch.state_dtype(), wide.runners.shared_precision()])
        judge.add(step, wide_errors, gradient, evaluate)
        if is_narrow:
            measured = np.fmax(narrow_tolerance(main.weights, wide.weights, inner), least)
            main.history.add(step, errors, measured if tolerance is None else least)
        if np.isnan(main.history.max_error) or np.isnan(wide.history.max_error):
            break
    if wide.idle_sides() and not wide.history.first_bad:  # That fails at any tolerance.
        leaf = wide.layout.names[np.argmax(wide.layout.norms(np.subtract(*wide.weights)))]
        wide.history.first_bad = min(wide.first_moved.values(), default=1), leaf
    return Outcome(main, wide, step, narrow_tolerance.worst_multiple if is_narrow else None)
