"""After a match, try what the run did not reach, and say what is still left."""

import dataclasses
import itertools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

import optax_ext
from optax_ext._quantization import SMALL
from parity_tests._report import Finding, Kind

from .._diagnose import find_clipping, find_storage
from .._judge import epsilon
from .._lanes import Lane
from .._stepping._eight_bit import has_eight_bits
from .._stepping._runners import resized, shrunk
from .._stepping._torch_objects import metric_of, watches_a_metric
from ._scan import Scan
from ._small_steps import kept_shares, rounds_with_care
from ._trial import GRADIENT_NORM, Trial, Visit

_TOLERANCE = 1e-4  # Of one step. It leaves room for scalars in float32.
_GROWTH, _HUGE_STEPS = 3.0, 22
_SIDES = (127, 255, 63, 31)  # One between each two of the usual thresholds.
_LONG_VECTOR = 5000
_HALF = ("bfloat16", "float16")
Shapes = dict[str, tuple[int, ...]]


@dataclasses.dataclass
class Outlook:
    """What looking ahead found. The fields are those of `Report`."""

    findings: list[Finding] = dataclasses.field(default_factory=list)
    horizon: int = 0
    reached: list[str] = dataclasses.field(default_factory=list)
    not_reached: list[str] = dataclasses.field(default_factory=list)


def _first_difference(trial: Trial, steps: int, growth: float = 1.0) -> Visit | None:
    trial.reset()
    visits = (trial.step(step + 1, growth**step) for step in range(steps))
    return next(filter(trial.differs, visits), None)


def _rates(trial: Trial, horizon: int | None, steps_run: int, outlook: Outlook) -> None:
    scan = Scan(trial, horizon)
    parting, turn = scan.parting(), scan.cosine_end()
    outlook.horizon = scan.end
    if parting and horizon is None and turn and turn < parting.step <= 1.01 * turn + 2:
        outlook.horizon, parting = turn, None
        outlook.not_reached.append(
            f"steps after {turn:,}, where PyTorch's cosine ends and its rate rises again"
        )
    elif not parting and not scan.can_skip and scan.end < (horizon or np.inf):
        outlook.not_reached.append(f"steps after {scan.end:,}, since this pair's cannot be skipped")
    outlook.reached.append(f"the rates up to step {outlook.horizon:,}")
    if not parting:
        return
    step, plain = parting
    place: dict[str, Any] = {"step": step, "leaves": trial.leaves(plain)}
    if step == 1 or (step <= steps_run and not plain.is_parallel):
        outlook.findings += Kind.UNKNOWN.found(
            f"on other weights and gradients than this run's, the sides differ from step {step}.",
            leaves=place["leaves"],
        )
    elif plain.is_parallel:
        size = f"Optax's step is PyTorch's times {plain.factor:.6g}"
        outlook.findings += Kind.SCHEDULE.found(
            f"the rates first differ at step {step}. At step {plain.step}, "
            f"{size if np.isfinite(plain.factor) else 'only Optax moves'}.",
            **place,
        )
    else:
        outlook.findings += Kind.LATE_STEPS.found(
            f"the sides first differ at step {step}, and in more than the rate. Compare what "
            "follows the step count, such as a cap on β₂ or a schedule of the momentum or decay.",
            **place,
        )


def _huge_gradients(trial: Trial, outlook: Outlook) -> None:
    visit = _first_difference(trial, _HUGE_STEPS, _GROWTH)
    outlook.reached.append(f"gradients up to {GRADIENT_NORM * _GROWTH ** (_HUGE_STEPS - 1):.0e}")
    if visit and not _first_difference(trial, visit.step):
        norm = GRADIENT_NORM * _GROWTH ** (visit.step - 1)
        seen = f"the sides differ by the time the gradient's norm is {norm:.2g}."
        if cause := find_clipping(trial.torch, trial.optax):
            evidence = f"{seen} {cause.evidence[0].upper()}{cause.evidence[1:]}"
            outlook.findings.append(dataclasses.replace(cause, evidence=evidence))
        else:
            outlook.findings += Kind.THRESHOLD.found(
                f"{seen} Look for a clip, or a step that one side skips.",
                leaves=trial.leaves(visit),
            )


def _grown(shapes: Shapes) -> Iterator[Shapes]:
    """Yield the leaves with longer axes, until some matrix has had each of the sides."""
    matrices = [name for name, shape in shapes.items() if len(shape) == 2]
    matrices = matrices or [name for name, shape in shapes.items() if len(shape) > 2]
    vectors = [name for name, shape in shapes.items() if len(shape) == 1]
    sides = iter(_SIDES)
    for _ in range(-(-len(_SIDES) // len(matrices)) if matrices else 1):
        grown = shapes | dict.fromkeys(vectors[:1], (_LONG_VECTOR,))
        for name, side in zip(matrices, sides, strict=False):
            shape = list(shapes[name])
            shorter, longer = np.argsort(shape, kind="stable")[-2:]
            shape[shorter], shape[longer] = side, side + 5 * (shape[longer] > shape[shorter])
            grown[name] = tuple(shape)
        yield grown


def _on_larger_leaves(large: Trial, shapes: Shapes) -> list[Finding]:
    """Return what 8-bit state accounts for."""
    return [
        dataclasses.replace(
            found,
            evidence="the sides differ on larger leaves, of shape "
            f"{' and '.join(str(shapes[name]) for name in found.leaves[:3])}. {found.evidence}",
        )
        if found.leaves
        else found
        for found in find_storage(large.torch, large.optax)
    ]


def _large_leaves(trial: Trial, outlook: Outlook) -> None:
    largest = 0
    for shapes in _grown(trial.layout.shapes):
        large = Trial(*resized(trial.torch, trial.optax, shapes), trial.tolerance)
        largest = max(largest, large.layout.sizes.max())
        if (visit := _first_difference(large, 4)) and not _first_difference(trial, 4):
            leaves = large.leaves(visit)
            outlook.findings += _on_larger_leaves(large, shapes) or Kind.LEAF_SIZE.found(
                "the sides differ on larger leaves, of shape "
                f"{' and '.join(str(shapes[name]) for name in (leaves or list(shapes))[:3])}. "
                "Compare any threshold on a size, such as the least axis that is factored.",
                leaves=leaves,
            )
            break
    outlook.reached.append(f"leaves of up to {largest:,} weights")


def _has_unused_hessian(lane: Lane) -> bool:
    optimizers = [getattr(each, "base_optimizer", each) for each in lane.torch.optimizers]
    entries = itertools.chain(*(optimizer.state.values() for optimizer in optimizers))
    hessians = [
        entry["hessian"] for entry in entries if isinstance(entry, dict) and "hessian" in entry
    ]
    return bool(hessians) and not any(hessian.any() for hessian in hessians)


def _hessian(trial: Trial, outlook: Outlook) -> None:
    """Give both sides the squared gradient as their Hessian, if each has the method for it."""

    @jax.jit
    def refresh(grads: Any, state: Any) -> Any:
        return grads, optax_ext.update_hessian(state, jax.tree.map(lambda g: g * g, grads))

    sides = trial.torch.sides
    if sides.torch_hook or sides.optax_hook:
        return
    sides = dataclasses.replace(
        sides,
        torch_hook=lambda step, optimizer: optimizer.update_hessian(),
        optax_hook=lambda step, grads, state, params: refresh(grads, state),
    )
    fed = Trial(*resized(trial.torch, trial.optax, trial.layout.shapes, sides), trial.tolerance)
    if _first_difference(fed, _HUGE_STEPS, _GROWTH) and not outlook.findings:
        outlook.findings += Kind.HESSIAN.found(
            "this run never updated the Hessian, and the sides differ once it is updated. "
            "Compare rho, b2 and the batch size."
        )
    outlook.reached.append("updates of the Hessian")


def _small_steps(trial: Trial, dtype: str, outlook: Outlook) -> None:
    tried = f"steps too small for {dtype} weights"
    if (shares := kept_shares(trial.torch, trial.optax, dtype)) is None:
        outlook.not_reached.append(f"{tried}, since no trial gave any")
        return
    outlook.reached.append(tried)
    loses, keeps = sorted(shares, key=lambda side: abs(shares[side]))
    if shares[loses] == 0 and shares[keeps] > 0.5:
        outlook.findings += Kind.ROUNDING.found(
            f"{keeps} keeps {tried}, and {loses} loses them all. Use stochastic rounding or "
            "master weights on both sides, or on neither."
        )


def unused_parts(lane: Lane, dtype: str) -> list[str]:
    """Return what either side has, and a run in `dtype` did not use."""
    unused = []
    if dtype not in _HALF and rounds_with_care(lane.torch.optimizers, lane.optax.state):
        unused.append(f"stochastic rounding or master weights, since the weights are {dtype}")
    if _has_unused_hessian(lane):
        unused.append("the Hessian in the run itself, since no hook updated it")
    if has_eight_bits(lane.torch.optimizers, lane.optax.state) and lane.layout.sizes.max() < SMALL:
        unused.append(f"8-bit state in the run itself, since no leaf has {SMALL:,} weights")
    has_metric = metric_of(lane.torch.sides.update_args) is not None
    if any(map(watches_a_metric, lane.torch.schedulers)) and not has_metric:
        unused.append("a cut on a plateau, since update_args gives no loss as 'value'")
    return unused


def look_ahead(
    lane: Lane, dtype: str, horizon: int | None, allowed: float, *, is_model: bool
) -> Outlook:
    """Look past a run in `dtype`, whose float64 `lane` matched to within `allowed`.

    A model's sizes are final.
    """
    outlook = Outlook(not_reached=unused_parts(lane, dtype))
    rounding = max(epsilon(runner.precision) for runner in (lane.torch, lane.optax))
    tolerance = max(_TOLERANCE, 8 * rounding, 4 * allowed, lane.torch.float32_error)
    looks: dict[str, Callable[[Trial, Outlook], None]] = {
        "later steps": lambda trial, outlook: _rates(
            trial, horizon, lane.record.steps.max(), outlook
        ),
        "huge gradients": _huge_gradients,
    }
    if not is_model:
        looks["larger leaves"] = _large_leaves
    if _has_unused_hessian(lane):
        looks["updates of the Hessian"] = _hessian
    if dtype in _HALF:
        looks["small steps"] = lambda trial, outlook: _small_steps(trial, dtype, outlook)
    trial = Trial(*shrunk(lane.torch, lane.optax), tolerance)
    for name, look in looks.items():
        # These trials are extreme on purpose. Whatever they do to an optimizer, the verdict stands.
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            try:
                look(trial, outlook)
            except Exception as error:
                outlook.not_reached.append(f"{name} ({type(error).__name__}: {error})")
    return outlook
