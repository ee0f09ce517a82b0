"""Try late steps, huge gradients, larger leaves and so on, and say what is still untested."""

import dataclasses
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np

import optax_ext
from optax_ext._core import SMALL
from parity_tests._report import Finding, Kind, Progress, factor_text
from parity_tests._torch_objects import metric_of, watches_a_metric

from .._diagnose import Probes, clipping, find_eight_bit_storage, find_lost_steps
from .._flat import Shapes
from .._run import PairedRun
from .._stepping import (
    EPS,
    GRADIENT_NORM,
    HALF_DTYPES,
    OptimizerError,
    Runners,
    Skipper,
    StepCheck,
    StepResult,
)
from ._late_steps import find_divergence

_TOLERANCE = 1e-4  # For the gap of one step. It leaves room for scalars in float32.
GROWTH, GROWTH_STEPS = 3.0, 22  # The gradient's norm triples at each step, up to 1e9.
_AXIS_SIZES = (127, 255, 63, 31)  # On either side of the factoring thresholds 32, 64 and 128.
_VECTOR_SIZE = 5000  # Above the size from which state is quantised.


@dataclasses.dataclass
class Outlook:
    """What looking ahead found. The fields are those of `Report`."""

    findings: list[Finding] = dataclasses.field(default_factory=list)
    horizon: int = 0
    reached: list[str] = dataclasses.field(default_factory=list)
    not_reached: list[str] = dataclasses.field(default_factory=list)


def _first_difference(check: StepCheck, steps: int, growth: float = 1.0) -> StepResult | None:
    check.reset()
    results = (check.step(step + 1, growth**step) for step in range(steps))
    return next((result for result in results if result.differs), None)


def _later_steps(check: StepCheck, outlook: Outlook, horizon: int | None, steps_run: int) -> None:
    skipper = Skipper(check, horizon)
    found = find_divergence(skipper)
    outlook.horizon = end = skipper.end
    if not found and end == skipper.own_length:
        outlook.not_reached.append(f"steps after {end:,}, where PyTorch's schedule ends")
    elif not found and not skipper.can_skip and end < (horizon or np.inf):
        outlook.not_reached.append(f"steps after {end:,}, since this pair's cannot be skipped")
    outlook.reached.append(f"the rates up to step {end:,}")
    if not found:
        return
    step, clear = found
    leaves = check.leaves(clear)
    remedy = "" if horizon else " If your run ends before then, give its length as horizon."
    if step == 1 or (step <= steps_run and not clear.is_parallel):
        outlook.findings += Kind.UNKNOWN.found(
            f"on other weights and gradients than this run's, the sides differ from step {step}.",
            leaves=leaves,
        )
    elif clear.is_parallel:
        size = f"Optax's step is PyTorch's times {factor_text(clear.factor)}"
        outlook.findings += Kind.SCHEDULE.found(
            f"the rates first differ at step {step}. At step {clear.step}, "
            f"{size if np.isfinite(clear.factor) else 'only Optax moves'}.{remedy}",
            step=step,
            leaves=leaves,
        )
    else:
        outlook.findings += Kind.LATE_STEPS.found(
            f"the sides first differ at step {step}, and in more than the rate. Compare what "
            "follows the step count, such as a cap on β₂ or a schedule of the momentum or decay."
            f"{remedy}",
            step=step,
            leaves=leaves,
        )


def _huge_gradients(check: StepCheck, outlook: Outlook) -> None:
    result = _first_difference(check, GROWTH_STEPS, GROWTH)
    outlook.reached.append(f"gradients up to {GRADIENT_NORM * GROWTH ** (GROWTH_STEPS - 1):.0e}")
    # If small gradients differ by that step too, their size is not the cause.
    if result and not _first_difference(check, result.step):
        norm = GRADIENT_NORM * GROWTH ** (result.step - 1)
        seen = f"the sides differ by the time the gradient's norm is {norm:.2g}."
        outlook.findings += [
            dataclasses.replace(x, evidence=f"{seen} {x.evidence[0].upper()}{x.evidence[1:]}")
            for x in clipping(Probes(check.runners, first_bad_step=1, run_length=1))
        ] or Kind.THRESHOLD.found(
            f"{seen} Look for a clip, or a step that one side skips.", leaves=check.leaves(result)
        )


def _enlarged(shapes: Shapes) -> Iterator[Shapes]:
    """Yield the leaves with longer axes, until some matrix has had each of `_AXIS_SIZES`."""
    matrices = [name for name, shape in shapes.items() if len(shape) == 2]
    matrices = matrices or [name for name, shape in shapes.items() if len(shape) > 2]
    vectors = [name for name, shape in shapes.items() if len(shape) == 1]
    for first in range(0, len(_AXIS_SIZES), len(matrices) or len(_AXIS_SIZES)):
        enlarged = shapes | dict.fromkeys(vectors[:1], (_VECTOR_SIZE,))
        for name, size in zip(matrices, _AXIS_SIZES[first:], strict=False):
            shape = list(shapes[name])
            second, longest = np.argsort(shape, kind="stable")[-2:]
            is_square = shape[second] == shape[longest]
            shape[second], shape[longest] = size, size if is_square else size + 5
            enlarged[name] = tuple(shape)
        yield enlarged


def _on_larger_leaves(finding: Finding, shapes: Shapes) -> Finding:
    listed = " and ".join(str(shapes[name]) for name in (finding.leaves or list(shapes))[:3])
    evidence = f"the sides differ on larger leaves, of shape {listed}. {finding.evidence}"
    return dataclasses.replace(finding, evidence=evidence)


def _larger_leaves(check: StepCheck, outlook: Outlook) -> None:
    largest = 0
    for shapes in _enlarged(check.layout.shapes):
        large = StepCheck(check.runners.variant(shapes), check.tolerance)
        largest = max(largest, large.layout.sizes.max())
        if (result := _first_difference(large, 4)) and not _first_difference(check, 4):
            found = find_eight_bit_storage(large.runners) or Kind.LEAF_SIZE.found(
                "Compare any threshold on a size, such as the least axis that is factored.",
                leaves=large.leaves(result),
            )
            outlook.findings += [_on_larger_leaves(finding, shapes) for finding in found]
            break
    outlook.reached.append(f"leaves of up to {largest:,} weights")


def _has_unused_hessian(runners: Runners) -> bool:
    """Whether PyTorch keeps a Hessian estimate, as Sophia does, and it is still all zeros."""
    hessians = [
        x["hessian"] for x in runners.torch.states if isinstance(x, dict) and "hessian" in x
    ]
    return bool(hessians) and not any(hessian.any() for hessian in hessians)


def _hessian_updates(check: StepCheck, outlook: Outlook) -> None:
    """Give both sides the squared gradient as their Hessian, unless the user has hooks."""

    @jax.jit
    def with_hessian(grads: Any, state: Any) -> Any:
        return grads, optax_ext.update_hessian(state, jax.tree.map(lambda g: g * g, grads))

    sides = check.runners.torch.sides
    if sides.torch_hook or sides.optax_hook:
        return
    sides = dataclasses.replace(
        sides,
        torch_hook=lambda step, optimizer: optimizer.update_hessian(),
        optax_hook=lambda step, grads, state, params: with_hessian(grads, state),
    )
    hooked = StepCheck(check.runners.variant(check.layout.shapes, sides=sides), check.tolerance)
    if _first_difference(hooked, GROWTH_STEPS, GROWTH) and not outlook.findings:
        outlook.findings += Kind.HESSIAN.found(
            "this run never updated the Hessian, and the sides differ once it is updated. "
            "Compare rho, b2 and the batch size."
        )
    outlook.reached.append("updates of the Hessian")


def _small_steps(check: StepCheck, outlook: Outlook, dtype: str) -> None:
    tried = f"steps too small for {dtype} weights"
    if (found := find_lost_steps(check.runners, dtype)) is None:
        outlook.not_reached.append(f"{tried}, since no trial gave any")
    else:
        outlook.reached.append(tried)
        outlook.findings += found


def _asks_to_keep_small_steps(runners: Runners) -> bool:
    """Whether the user has added stochastic rounding or master weights to either side."""

    def is_wrapper(node: Any) -> bool:
        return isinstance(node, optax_ext.StochasticRoundingState | optax_ext.MasterWeightsState)

    in_torch = any(getattr(x, "bf16_stochastic_round", False) for x in runners.torch.optimizers)
    return in_torch or any(map(is_wrapper, jax.tree.leaves(runners.optax.state, is_wrapper)))


def untested_features(runners: Runners, dtype: str) -> list[str]:
    """Return what either side has, and their finished run in `dtype` did not use."""
    untested = []
    if dtype not in HALF_DTYPES and _asks_to_keep_small_steps(runners):
        untested.append(f"stochastic rounding or master weights, since the weights are {dtype}")
    if _has_unused_hessian(runners):
        untested.append("the Hessian in the run itself, since no hook updated it")
    if runners.has_eight_bits() and runners.layout.sizes.max() < SMALL:
        untested.append(f"8-bit state in the run itself, since no leaf has {SMALL:,} weights")
    has_metric = metric_of(runners.torch.sides.update_args) is not None
    if any(map(watches_a_metric, runners.torch.schedulers)) and not has_metric:
        untested.append("a cut on a plateau, since update_args gives no loss as 'value'")
    return untested


def look_ahead(
    run: PairedRun, dtype: str, horizon: int | None, allowed: float, is_model: bool, show: Progress
) -> Outlook:
    """Look past a match in `dtype`. `run` is its float64 run, which had the tolerance `allowed`."""
    runners = run.runners
    outlook = Outlook(not_reached=untested_features(runners, dtype))
    checks: dict[str, Callable[[StepCheck, Outlook], None]] = {
        "later steps": partial(_later_steps, horizon=horizon, steps_run=run.history.steps.max()),
        "huge gradients": _huge_gradients,
    }
    if not is_model:  # A model's leaves already have their real sizes.
        checks["larger leaves"] = _larger_leaves
    if _has_unused_hessian(runners):
        checks["updates of the Hessian"] = _hessian_updates
    if dtype in HALF_DTYPES:
        checks["small steps"] = partial(_small_steps, dtype=dtype)
    eps = max(EPS[precision] for precision in runners.precisions())
    tolerance = max(_TOLERANCE, 8 * eps, 4 * allowed, runners.torch.torchao_error())
    check = StepCheck(runners.for_probing(), tolerance)
    for name, look in checks.items():
        show(f"looking ahead: {name}")
        try:
            look(check, outlook)
        except OptimizerError as error:
            outlook.not_reached.append(f"{name} ({error})")
    return outlook
