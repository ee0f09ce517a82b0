"""The run that decides the verdict: both sides step together, and every step is judged."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from parity_tests._float64 import Lifting

from ._errors import ErrorHistory, ErrorMeter
from ._flat import Both
from ._problem import Arrays, Gradients
from ._stepping import (
    EPS,
    SIDES,
    GradientAt,
    OptimizerError,
    Runners,
    Sides,
    coarsest,
    gradient_at,
    rounded,
)
from ._tolerances import SCALAR_ROUNDING, LowPrecisionTolerance

# For a float64 run whose optimizers may hold float32 constants, as beside a narrower run.
_FLOAT32_CONSTANTS = 1e-6


class PairedRun:
    """Both sides in one dtype, each on its own weights, and both on PyTorch's gradients."""

    def __init__(self, runners: Runners, start: Arrays, steps: int) -> None:
        self.runners, self.dtype, self.layout = runners, runners.torch.dtype, runners.layout
        self.start = self.layout.flatten(start)
        self.runners.reset(self.start)
        self.weights = Both(self.start, self.start)
        self.meter = ErrorMeter(self.layout, self.start)
        self.history = ErrorHistory(self.layout.names, steps)
        self.first_moved: dict[str, int] = {}  # The step at which each side changed a weight.

    def step(self, step: int, gradient_at: GradientAt, shared: np.ndarray | None) -> None:
        """Take one step, on the `shared` gradient if there is one, and measure `errors`."""
        gradient = gradient_at(self.weights.torch) if shared is None else shared
        for runner in self.runners:
            runner.step(step, gradient, gradient_at)
        self.runners.settle_ties()
        self.weights = Both(*(runner.values() for runner in self.runners))
        for side, values in zip(SIDES, self.weights, strict=True):
            if side not in self.first_moved and (values != self.start).any():
                self.first_moved[side] = step
        self.errors = self.meter.errors(step, self.weights)

    def idle_sides(self) -> list[str]:
        """Return the sides that have not changed any weight."""
        return [side for side in SIDES if side not in self.first_moved]


@dataclasses.dataclass
class Outcome:
    """The runs, which step together.

    Attributes:
        main: The run that was asked for.
        float64: The run that tests the formulas. It has float64 weights, and is lifted if need be.
            It is `main` too, unless that has narrower weights or only one side rounds.
        restored: Likewise, but with PyTorch's numbers for any that JAX rounded to half precision.
        lifted: The coarsest dtype that was lifted, if any.
        not_lifted: The error that stopped the lifting, if any.
    """

    main: PairedRun
    float64: PairedRun
    restored: PairedRun | None = None
    lifted: str | None = None
    not_lifted: str | None = None
    steps: int = 0
    floor_multiple: float | None = None

    @property
    def runs(self) -> list[PairedRun]:
        return list(dict.fromkeys(filter(None, (self.main, self.float64, self.restored))))

    @property
    def reported(self) -> PairedRun:
        """The float64 run if it failed, since it shows a fault soonest, and else the main one."""
        return self.float64 if self.float64.history.first_bad else self.main


def _lift(outcome: Outcome, start: Arrays, steps: int, *first_step: Any) -> None:
    """Replace the float64 run, whose first step has shown that it rounds, by a lifted one."""
    plain = outcome.float64.runners

    def lifted_run(lifting: Lifting) -> PairedRun:
        sides = dataclasses.replace(plain.torch.sides, lifting=lifting)
        run = PairedRun(plain.variant(plain.layout.shapes, sides=sides), start, steps)
        run.step(1, *first_step)
        run.runners.torch.is_probing = run.runners.optax.is_probing = False
        return run

    try:
        run = lifted_run(lifting := Lifting(plain.torch.numbers))
        if lifting.rounded:
            outcome.restored = lifted_run(Lifting(plain.torch.numbers, restores_halves=True))
    except OptimizerError as error:  # As when a step reads the bits of a bfloat16.
        outcome.not_lifted = str(error)
        return
    if outcome.main is outcome.float64 and plain.round_alike():
        outcome.main = run
    outcome.float64, outcome.lifted = run, coarsest(plain.precisions())


def _excuse_slight_rounding(outcome: Outcome, restored: PairedRun) -> None:
    """Judge the restored run if it is all but the same, as when only an eps was rounded."""
    run = outcome.float64
    shift = run.layout.norms(run.weights.optax - restored.weights.optax) / run.meter.distance
    if run.history.first_bad and shift.max() <= SCALAR_ROUNDING:
        outcome.main = restored if outcome.main is run else outcome.main
        outcome.float64, outcome.restored = restored, None


def _float64_tolerance(run: PairedRun, main_dtype: str, step: int) -> np.ndarray | float:
    """Return what the float64 run needs beyond the least tolerance."""
    allowed: Any = 0.0
    if error := run.runners.torch.torchao_error():
        # Each step also rounds the weights to float32, and a scheduler may so round the rate.
        with np.errstate(all="ignore"):
            sizes = 1 + run.layout.norms(run.weights.torch) / run.meter.distance
        allowed = error + step * EPS["float32"] * sizes
    lifting = run.runners.optax.lifting
    if main_dtype != "float64" or (lifting and not lifting.is_exact):
        # State that is no coarser than the dtype that was asked for is not a fault.
        states = [EPS[d] for d in run.runners.state_dtypes() if EPS[d] <= EPS[main_dtype]]
        allowed = np.fmax(allowed, max([_FLOAT32_CONSTANTS, *states]))
    return allowed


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
    is judged too, since rounding can hide a wrong formula. With `share_gradients` every run gets
    the main run's gradients instead of evaluating its own.
    """
    start = {name: rounded(leaf, dtype) for name, leaf in start.items()}
    shapes = {name: leaf.shape for name, leaf in start.items()}
    main = wide = PairedRun(Runners.create(sides, shapes, dtype, device), start, steps)
    if is_narrow := dtype != "float64":
        wide_device = device if device.type in ("cpu", "cuda") else "cpu"
        wide = PairedRun(Runners.create(sides, shapes, "float64", wide_device), start, steps)
    outcome, narrow_tolerance = Outcome(main, wide), LowPrecisionTolerance(main.meter, dtype)
    least = min_tolerance if tolerance is None else tolerance
    for step, gradients in enumerate(stream, 1):
        evaluate = gradient_at(gradients, main.layout, step)
        shared = evaluate(main.weights.torch) if share_gradients else None
        for each in outcome.runs:
            each.step(step, evaluate, shared)
        if step == 1:
            finer = min(wide.runners.precisions(), key=EPS.__getitem__)
            inner = coarsest([wide.runners.torch.state_dtype(), finer])
            if wide.runners.need_lifting():
                _lift(outcome, start, steps, evaluate, shared)
                main, wide = outcome.main, outcome.float64
        for each in outcome.runs:
            allowed: np.ndarray | float = 0.0
            if each is main and is_narrow:
                measured = narrow_tolerance(main.weights, wide.weights, inner)
                allowed = measured if tolerance is None else 0.0
                outcome.floor_multiple = narrow_tolerance.worst_multiple
            elif tolerance is None or is_narrow:
                allowed = _float64_tolerance(each, dtype, step)
            each.history.add(step, each.errors, np.fmax(allowed, least))
        outcome.steps = step
        if np.isnan(main.history.max_error) or np.isnan(wide.history.max_error):
            break
    if wide.idle_sides() and not wide.history.first_bad:  # That fails at any tolerance.
        leaf = wide.layout.names[np.argmax(wide.layout.norms(np.subtract(*wide.weights)))]
        wide.history.first_bad = min(wide.first_moved.values(), default=1), leaf
    if outcome.restored:
        _excuse_slight_rounding(outcome, outcome.restored)
    return outcome
