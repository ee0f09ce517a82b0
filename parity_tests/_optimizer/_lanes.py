"""Step both sides together and judge them as they go."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch

from ._grain import Grain
from ._judge import SHADOW_TOLERANCE, Both, Floor, Meter, Record, epsilon
from ._problem import Arrays, FlatLayout, Gradients
from ._stepping import jax_device
from ._stepping._eight_bit import optax_slots, settle_ties, torch_slots
from ._stepping._runners import GradientAt, OptaxRunner, Sides, TorchRunner, gradient_at, rounded


class Lane:
    """Both sides in one dtype, fed the same gradients."""

    def __init__(
        self, sides: Sides, start: Arrays, dtype: str, device: torch.device, steps: int
    ) -> None:
        self.layout = layout = FlatLayout(start)
        self.torch = TorchRunner(sides, layout, dtype, str(device))
        self.optax = OptaxRunner(sides, layout, dtype, jax_device(device))
        self.start = layout.flatten(start)
        self.now = Both(self.start, self.start)
        self.torch.reset(self.start)
        self.optax.reset(self.start)
        self.meter = Meter(layout, self.start)
        self.record = Record(layout.names, steps, dtype)
        self.moved: dict[str, int] = {}

    def step(self, step: int, gradient: np.ndarray, evaluate: GradientAt) -> np.ndarray:
        """Take step number `step`, counted from 1, and return each leaf's error."""
        self.torch.step(step - 1, gradient, evaluate)
        self.optax.step(step - 1, gradient, evaluate)
        if coded := torch_slots(self.torch.optimizers, self.torch.params):
            settle_ties(coded, optax_slots(self.optax.state))
        self.now = Both(self.torch.values(), self.optax.values())
        for side, values in self.weights().items():
            if side not in self.moved and (values != self.start).any():
                self.moved[side] = step
        with np.errstate(all="ignore"):
            return self.meter.errors(step, self.now)

    def shared_precision(self) -> str:
        """Return the finer of the dtypes that the two sides round to within a step."""
        if self.torch.precision == "float64":
            return "float64"
        return min(self.torch.precision, self.optax.precision, key=epsilon)

    def weights(self) -> dict[str, np.ndarray]:
        """Return each side's parameters."""
        return {"PyTorch": self.now.torch, "Optax": self.now.optax}

    def idle_sides(self) -> list[str]:
        """Return the sides that have not changed any weight."""
        return [side for side in self.weights() if side not in self.moved]

    def broken_sides(self) -> list[str]:
        """Return the sides that hold a NaN or an infinity."""
        return [side for side, values in self.weights().items() if not np.isfinite(values).all()]


@dataclass
class Outcome:
    """The finished runs. `main` and `exact` are the same lane in a float64 comparison."""

    main: Lane
    exact: Lane
    steps: int
    floor_multiple: float | None

    @property
    def decisive(self) -> Lane:
        """The lane to report: float64 if it failed, since it sees a fault soonest."""
        return self.exact if self.exact.record.first_bad else self.main


class _ExactJudge:
    """Judges the float64 lane: to `least`, or by a `Grain` if `measure` and both sides round."""

    def __init__(self, lane: Lane, dtype: str, least: float, steps: int, *, measure: bool) -> None:
        self.lane, self.least, self.grain = lane, least, None
        if dtype != "float64":
            # State that is as narrow as the run was meant to be is no fault.
            stored = epsilon(lane.torch.state_dtype()), epsilon(lane.optax.state_dtype())
            narrow = [each for each in stored if each <= epsilon(dtype)]
            self.least = max(least, SHADOW_TOLERANCE, *narrow)
        self.float32_error = lane.torch.float32_error if measure else 0.0
        if measure and not self.float32_error and (shared := lane.shared_precision()) != "float64":
            self.grain = Grain(lane.torch, lane.meter, shared, steps)

    def add(self, step: int, errors: np.ndarray, gradient: np.ndarray, at: GradientAt) -> None:
        record, grain = self.lane.record, self.grain
        if self.float32_error:
            # Each step also rounds the weights to float32, and a scheduler may so round the rate.
            meter = self.lane.meter
            with np.errstate(all="ignore"):
                sizes = 1 + meter.layout.norms(self.lane.now.torch) / meter.distance
            allowed = self.float32_error + step * epsilon("float32") * sizes
            record.add(step, errors, np.fmax(allowed, self.least))
            return
        if grain is None:
            record.add(step, errors, self.least)
            return
        with np.errstate(all="ignore"):
            allowed = grain.tolerance(step, self.lane.now, gradient, at)
        record.add(step, errors, np.fmax(allowed, self.least))
        if grain.lasting.any():
            record.tighten(step + 1 - len(grain.recent), grain.lasting, self.least)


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

    Below float64, a float64 lane runs alongside. It gives the rounding floor, and it is judged
    too, since rounding can hide a wrong formula. With `share_gradients` it reuses the main
    lane's gradients instead of evaluating its own.
    """
    start = {name: rounded(leaf, dtype) for name, leaf in start.items()}
    main = exact = Lane(sides, start, dtype, device, steps)
    if dtype != "float64":
        has_float64 = device.type in ("cpu", "cuda")
        exact = Lane(sides, start, "float64", device if has_float64 else torch.device("cpu"), steps)
    floor = Floor(main.meter, dtype)
    least = min_tolerance if tolerance is None else tolerance
    step = 0
    for step, gradients in enumerate(stream, 1):
        evaluate = gradient_at(gradients, main.layout, step - 1)
        gradient = evaluate(main.now.torch)
        errors = exact_errors = main.step(step, gradient, evaluate)
        if exact is not main:
            gradient = gradient if share_gradients else evaluate(exact.now.torch)
            exact_errors = exact.step(step, gradient, evaluate)
        if step == 1:
            measure = tolerance is None or exact is not main
            judge = _ExactJudge(exact, dtype, least, steps, measure=measure)
            stored = max(exact.torch.state_dtype(), exact.shared_precision(), key=epsilon)
        judge.add(step, exact_errors, gradient, evaluate)
        if exact is not main:
            with np.errstate(all="ignore"):
                measured = floor.tolerance(main.now, exact.now, stored)
            main.record.add(step, errors, np.fmax(measured, least) if tolerance is None else least)
        if np.isnan(main.record.max_error) or np.isnan(exact.record.max_error):
            break
    if exact.idle_sides() and not exact.record.first_bad:
        leaf = exact.layout.names[np.argmax(exact.layout.norms(np.subtract(*exact.now)))]
        exact.record.first_bad = min(exact.moved.values(), default=1), leaf
    return Outcome(main, exact, step, None if exact is main else floor.multiple)
