"""The order in which causes are tried, and the answer when none fits."""

import contextlib
import dataclasses

import numpy as np

from _optax_ext_common import some
from parity_tests._report import Finding, Kind

from .._run import Outcome, PairedRun
from .._stepping import HALF_DTYPES, SIDES, OptimizerError
from . import _confirm, _decay, _direction, _quantization, _rate, _rotation, _size
from ._probes import EXACT, HUGE, MAX_STEPS, TINY, Probes
from ._small_steps import find_lost_steps

_SCALES = (TINY, 1.0, HUGE)


def _unexplained(probes: Probes) -> list[Finding]:
    """Say that the sides differ at zero weights for no known reason, if they do."""
    gaps = np.max([probes.leaf_gaps(*probes("random", scale)) for scale in _SCALES], axis=0)
    differs = ~(gaps <= probes.tolerance)
    if not differs.any():
        return []
    where = "" if differs.all() else f", though only in {probes.names(differs)}"
    return Kind.UNKNOWN.found(
        f"the sides differ even with the weights held at zero{where}, and no known "
        "cause fits that.",
        leaves=probes.layout.confined_to(differs),
    )


def _at_zero_weights(probes: Probes) -> list[Finding]:
    """Explain a difference that shows even at zero weights, by what it is on huge gradients."""
    if found := _decay.order(probes) or _size.clipping(probes):
        return found
    huge = probes("random", HUGE)
    if not probes.are_parallel(huge):
        found = _direction.layout(probes) or _direction.moments(probes) or _unexplained(probes)
        return found + _size.eps(probes, compare_sizes=False, huge_agree=False)
    if probes.agree(*huge):
        return _size.eps(probes, compare_sizes=True, huge_agree=True) or _unexplained(probes)
    found = _rate.common_factor(probes) or _unexplained(probes)
    # Another bias correction changes the size that eps has in effect, with no further mistake.
    only_rate = all(each.kind in (Kind.RATE, Kind.SIGN, Kind.SCHEDULE_OFFSET) for each in found)
    return found + _size.eps(probes, compare_sizes=only_rate, huge_agree=False)


def _own_copy_of_weights(probes: Probes) -> list[Finding]:
    """Test whether just one side jumps back when its weights are overwritten."""
    back = probes.weights("random", 0) - probes.weights("random", 1)
    torch, optax = (
        np.linalg.norm(updates[1] - back) < 0.1 * np.linalg.norm(back)
        for updates in probes("zero", at="random")
    )
    if torch == optax:
        return []
    return Kind.UNKNOWN.found(
        "one side keeps its own copy of the weights, which defeats the probes. "
        "Compare again without master weights."
    )


def _closure(probes: Probes) -> list[Finding]:
    torch, optax = probes.record("random", 1.0, "fixed").closure_offsets
    if probes.agree(torch, optax, at_zero=False):
        return []
    return Kind.CLOSURE.found(
        "the sides take the second gradient at different points, "
        f"{np.linalg.norm(torch[0]):.4g} from the weights in PyTorch and "
        f"{np.linalg.norm(optax[0]):.4g} in Optax. Compare SAM's rho, norm and direction."
    )


def _coarser_side(probes: Probes, max_error: float) -> list[Finding]:
    """Test whether one side's coarser dtype explains 90% of every leaf, on every probe."""
    torch_dtype, optax_dtype = probes.precisions
    # An error far beyond the rounding has a cause that the probes may not see.
    if torch_dtype == optax_dtype or not max_error <= 1000 * probes.tolerance:
        return []
    others = probes("random", at="fixed"), probes("growing")
    for both in (*(probes("random", scale) for scale in _SCALES), *others):
        moves = np.any(both, axis=(0, 2))  # Steps that only accumulate would dilute the quantile.
        torch, optax = (updates[moves] if moves.any() else updates for updates in both)
        for part in probes.layout.slices:
            difference, size = np.abs(torch - optax)[:, part], np.abs(torch[:, part])
            if np.quantile(difference, 0.9) > probes.tolerance * np.quantile(size, 0.9):
                return []
    return Kind.ROUNDING.found(
        f"PyTorch keeps its state or its arithmetic in {torch_dtype} and Optax in "
        f"{optax_dtype}, and on every probe they differ by no more than that explains."
    )


def _formula_causes(probes: Probes, max_error: float) -> list[Finding]:
    """Try every cause that probes can show. `max_error` is that of the real run."""
    if found := _own_copy_of_weights(probes) or _rate.accumulation(probes):
        return found
    torch_dtype, optax_dtype = probes.precisions
    both_round = torch_dtype == optax_dtype != "float64"
    gap_at_zero = float(np.max([probes.gap(*probes("random", scale)) for scale in _SCALES]))
    agree_at_zero = gap_at_zero <= probes.tolerance
    found = _closure(probes) + _decay.decay(probes, agree_at_zero=agree_at_zero)
    if not gap_at_zero <= EXACT:
        rounding = [] if found else _coarser_side(probes, max_error)
        found = (rounding or _at_zero_weights(probes)) + found
    if not found and agree_at_zero:
        found = _direction.running_maximum(probes)
    if found:
        return sorted(found, key=lambda each: each.kind is Kind.UNKNOWN)

    gap = max(gap_at_zero, probes.gap(*probes("random", at="fixed"), at_zero=False))
    explains_the_run = max_error <= max(EXACT, min(100 * gap, 4 * probes.tolerance))
    # If both sides still round, as torchao and its twin do, that is no difference between them.
    if gap <= probes.tolerance and explains_the_run and not both_round:
        if gap <= EXACT:
            cause = "The tolerance is tighter than float64 allows."
        elif torch_dtype != optax_dtype:
            cause = f"PyTorch rounds to {torch_dtype}, and Optax to {optax_dtype}."
        else:
            cause = (
                "One side probably holds a scalar in float32: JAX arrays made before x64 is on "
                "stay float32, as do PyTorch's default tensors."
            )
        return Kind.ROUNDING.found(
            f"the sides agree to {max(gap, 1e-16):.0e} on every probe. {cause}"
        )
    seen = ""
    if gap <= probes.tolerance:
        seen = (
            " The sides agree while the weights are held still, so look at what follows their "
            "path, or at how a small difference grows."
        )
    elif agree_at_zero:
        seen = " The sides agree while the weights are zero, so look at how the weights are used."
    return Kind.UNKNOWN.found(f"no known cause fits the probes.{seen}")


def _formulas_agree(probes: Probes) -> bool:
    at_zero = all(probes.agree(*probes("random", scale)) for scale in _SCALES)
    return at_zero and probes.agree(*probes("random", at="fixed"), at_zero=False)


def _float64_causes(outcome: Outcome, first_bad_step: int) -> list[Finding]:
    runners, found = outcome.float64.runners, []
    if _rotation.rotates(runners):
        probes = Probes(_rotation.single_weights(runners), first_bad_step, outcome.steps)
        if _formulas_agree(probes):
            return _rotation.bases(Probes(runners, first_bad_step, outcome.steps))
        found = _confirm.confirmed(probes, _formula_causes(probes, np.inf))
        # SOAP's decay shrinks its step too, so another decay shows even at zero weights.
        decays = any(each.kind is Kind.WEIGHT_DECAY for each in found)
        return [each for each in found if not (decays and each.kind is Kind.UNKNOWN)]
    probes = Probes(runners, first_bad_step, outcome.steps)
    if runners.has_eight_bits():
        # The probes' leaves are too small to be quantised, so they show the formulas alone.
        found = _quantization.find_eight_bit_storage(runners)
        if _formulas_agree(probes) and (found := found or _quantization.other_codes(runners)):
            return found
    max_error = outcome.float64.history.max_error
    return found + _confirm.confirmed(probes, _formula_causes(probes, max_error))


def _precision_causes(outcome: Outcome) -> list[Finding]:
    """Explain a mismatch that the float64 run does not have."""
    dtype, runners = outcome.main.dtype, outcome.main.runners
    evidence = (
        f"in float64 the sides agree to {outcome.float64.history.max_error:.0e}, so the formulas "
        "match and the difference comes from "
    )
    if dtype == "float64":
        evidence += (
            "rounding inside a step: PyTorch's is to {}, and Optax's to {}. Round alike on both "
            "sides, or raise min_tolerance to accept it."
        ).format(*runners.precisions())
    else:
        evidence += f"the precision or range of {dtype}."
    torch, optax = runners.state_dtypes()
    if torch != optax:
        evidence += f" PyTorch stores its state in {torch} and Optax in {optax}."
    if dtype in HALF_DTYPES:
        with contextlib.suppress(OptimizerError):  # What is known already still holds.
            for finding in find_lost_steps(outcome.float64.runners.for_probing(), dtype) or []:
                evidence += f" {finding.evidence}"
    return Kind.ROUNDING.found(evidence)


def _rounded_constants(restored: PairedRun, main: PairedRun) -> list[Finding]:
    """Name the numbers that JAX rounded, and say what came of the run that has them back."""
    lifting, remains = restored.runners.optax.lifting, restored.history.first_bad
    assert lifting is not None
    by_size = sorted(lifting.rounded.items(), key=lambda item: -abs(item[0]))
    numbers = [f"{number:.8g} to {result:.8g}" for number, (_, result) in by_size]
    dtype = by_size[0][1][0]
    proof = "still differ" if remains else f"agree to {restored.history.max_error:.0e}"
    torch, optax = main.runners.precisions()
    besides = "" if torch == optax else f" Besides, PyTorch rounds to {torch} and Optax to {optax}."
    return Kind.ROUNDING.found(
        f"JAX rounds a Python number to the dtype of the array that it meets, here {dtype}, and "
        f"PyTorch does not: {some(numbers, most=6)}. With PyTorch's numbers the sides {proof}. "
        f"Apply them in float32, and cast the result.{besides}"
    )


def find_causes(outcome: Outcome) -> list[Finding]:
    """Return one finding for each cause that the evidence supports, or else one that says so."""
    weights, found = zip(SIDES, outcome.reported.weights, strict=True), []
    if broken := [side for side, values in weights if not np.isfinite(values).all()]:
        evidence = f"step {outcome.steps} left NaN or infinity in {' and '.join(broken)}."
        found = Kind.NOT_FINITE.found(evidence, step=outcome.steps)
    if outcome.float64.history.first_bad is None:
        return found + _precision_causes(outcome)
    if restored := outcome.restored:
        found += _rounded_constants(restored, outcome.main)
        outcome = dataclasses.replace(outcome, float64=restored)
    if outcome.float64.history.first_bad is None:
        return found
    step, _ = outcome.float64.history.first_bad
    if broken and step == outcome.steps:
        return found
    if idle := outcome.float64.idle_sides():
        who = "neither side changed any" if len(idle) == 2 else f"{idle[0]} changed no"
        return found + Kind.NO_MOVEMENT.found(f"{who} weight in {outcome.steps} steps.")
    if step > MAX_STEPS:
        return found + Kind.UNKNOWN.found(f"the probes do not go beyond step {MAX_STEPS}.")
    try:
        return found + _float64_causes(outcome, step)
    except OptimizerError as error:
        return found + Kind.UNKNOWN.found(f"a probe could not run ({error}).")
