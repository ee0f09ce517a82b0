"""The order in which explanations are tried, and the answer when none holds."""

import warnings

import numpy as np

from parity_tests._report import Finding, Kind

from .._lanes import Lane, Outcome
from .._stepping._eight_bit import has_eight_bits
from .._stepping._runners import OptaxRunner, TorchRunner
from . import _confirm, _decay, _direction, _quantization, _rate, _size
from ._probes import EXACT, LARGE, MAX_STEPS, SMALL, Probes

_SCALES = (SMALL, 1.0, LARGE)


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
        leaves=probes.only(differs),
    )


def _in_the_gradient_path(probes: Probes) -> list[Finding]:
    """Explain a difference that shows with the weights held at zero."""
    if found := _decay.order(probes) or _size.clipping(probes):
        return found
    large = probes("random", LARGE)
    if not probes.are_parallel(large):
        found = _direction.layout(probes) or _rate.leaf_factors(probes)
        found = found or _direction.history(probes) or _unexplained(probes)
        return found + _size.eps(probes, same_direction=False, same_length=False)
    if probes.agree(*large):
        return _size.eps(probes, same_direction=True, same_length=True) or _unexplained(probes)
    found = _rate.common_factor(probes) or _unexplained(probes)
    # Bias correction changes the size that eps has in effect, with no further mistake.
    is_plain = all(each.kind in (Kind.RATE, Kind.SIGN, Kind.SCHEDULE_OFFSET) for each in found)
    return found + _size.eps(probes, same_direction=is_plain, same_length=False)


def _closure(probes: Probes) -> list[Finding]:
    torch, optax = probes.trace("random", 1.0, "held").closure_offsets
    if probes.agree(torch, optax, held=True):
        return []
    return Kind.CLOSURE.found(
        "the sides take the second gradient at different points, "
        f"{np.linalg.norm(torch[0]):.4g} from the weights in PyTorch and "
        f"{np.linalg.norm(optax[0]):.4g} in Optax. Compare SAM's rho, norm and direction."
    )


def _coarse_state(probes: Probes, max_error: float) -> list[Finding]:
    """Test whether the typical weight of every leaf differs by no more than coarse state does."""
    # An error far beyond the rounding has a cause that the probes may not see.
    if probes.stored[0] == probes.stored[1] or not max_error <= 1000 * probes.tolerance:
        return []
    others = probes("random", point="held"), probes("swelling")
    for both in (*(probes("random", scale) for scale in _SCALES), *others):
        moves = np.any(both, axis=(0, 2))  # The steps that only accumulate would hide the rest.
        torch, optax = (steps[moves] if moves.any() else steps for steps in both)
        for part in probes.layout.slices:
            gap, size = np.abs(torch - optax)[:, part], np.abs(torch[:, part])
            if np.quantile(gap, 0.9) > probes.tolerance * np.quantile(size, 0.9):
                return []
    return Kind.ROUNDING.found(
        f"PyTorch keeps its state or its arithmetic in {probes.stored[0]} and Optax in "
        f"{probes.stored[1]}, and on every probe they differ by no more than that explains."
    )


def _probe(probes: Probes, max_error: float) -> list[Finding]:
    if not probes.can_hold_weights():
        return Kind.UNKNOWN.found(
            "one side keeps its own copy of the weights, which defeats the probes. "
            "Compare again without master weights."
        )
    if found := _rate.accumulation(probes):
        return found
    both_round = probes.stored[0] == probes.stored[1] != "float64"
    gap = float(np.max([probes.gap(*probes("random", scale)) for scale in _SCALES]))
    found = _closure(probes) + _decay.decay(probes, rest_agrees=gap <= probes.tolerance)
    if not gap <= EXACT:
        rounding = [] if found else _coarse_state(probes, max_error)
        found = (rounding or _in_the_gradient_path(probes)) + found
    if not found and both_round:
        found = _rate.fine_factor(probes)
    if not found and gap <= probes.tolerance:
        found = _direction.running_maximum(probes)
    if found:
        return sorted(found, key=lambda each: each.kind is Kind.UNKNOWN)
    free_gap, gap = gap, max(gap, probes.gap(*probes("random", point="held"), held=True))
    is_small = max_error <= max(EXACT, min(100 * gap, 4 * probes.tolerance))
    if gap <= probes.tolerance and is_small and not both_round:  # The judge allowed for that.
        if gap <= EXACT:
            cause = "The tolerance is tighter than float64 allows."
        elif probes.stored != ("float64", "float64"):
            cause = f"PyTorch rounds to {probes.stored[0]}, and Optax to {probes.stored[1]}."
        else:
            cause = (
                "One side probably holds a scalar in float32: JAX arrays made before x64 is on "
                "stay float32, as do PyTorch's default tensors."
            )
        return Kind.ROUNDING.found(
            f"the sides agree to {max(gap, 1e-16):.0e} on every probe. {cause}"
        )
    if gap <= probes.tolerance:
        seen = (
            " The sides agree while the weights are held still, so look at what follows their "
            "path, or at how a small difference grows."
        )
    elif free_gap <= probes.tolerance:
        seen = " The sides agree while the weights are zero, so look at how the weights are used."
    else:
        seen = ""
    return Kind.UNKNOWN.found(f"no known cause fits the probes.{seen}")


def _with_eight_bits(lane: Lane, probes: Probes) -> list[Finding]:
    """The probes are too small to be quantised, so they show the formulas alone."""
    stored = _quantization.storage(lane.torch, lane.optax)
    formulas_agree = all(probes.agree(*probes("random", scale)) for scale in _SCALES)
    formulas_agree &= probes.agree(*probes("random", point="held"), held=True)
    if formulas_agree and (found := stored or _quantization.codes(lane.torch, lane.optax)):
        return found
    return stored + _confirm.confirmed(probes, _probe(probes, lane.record.max_error))


def find_clipping(torch: TorchRunner, optax: OptaxRunner) -> Finding | None:
    """Return clipping as the cause of a difference on huge gradients, if it is."""
    return next(iter(_size.clipping(Probes(torch, optax, 1, 1))), None)


def find_causes(outcome: Outcome) -> list[Finding]:
    """Return one finding for each cause that the evidence supports, or else one that says so."""
    lane, exact, found = outcome.decisive, outcome.exact, []
    if broken := lane.broken_sides():
        evidence = f"step {outcome.steps} left NaN or infinity in {' and '.join(broken)}."
        found = Kind.NOT_FINITE.found(evidence, step=outcome.steps)
    if exact.record.first_bad is None:
        agreement = f"in float64 the sides agree to {exact.record.max_error:.0e}"
        stored = lane.torch.state_dtype(), lane.optax.state_dtype()
        return found + Kind.ROUNDING.found(
            f"{agreement}, so the formulas match and the difference comes from the "
            f"precision or range of {lane.record.dtype}."
            + f" PyTorch stores its state in {stored[0]} and Optax in {stored[1]}."
            * (stored[0] != stored[1])
        )
    step = exact.record.first_bad[0]
    if broken and step == outcome.steps:
        return found
    if idle := exact.idle_sides():
        who = "neither side changed any" if len(idle) == 2 else f"{idle[0]} changed no"
        return found + Kind.NO_MOVEMENT.found(f"{who} weight in {outcome.steps} steps.")
    if step > MAX_STEPS:
        return found + Kind.UNKNOWN.found(f"the probes do not go beyond step {MAX_STEPS}.")
    # Probes are extreme on purpose. Whatever they do to an optimizer, the verdict stands.
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        try:
            probes = Probes(exact.torch, exact.optax, step, outcome.steps)
            if has_eight_bits(exact.torch.optimizers, exact.optax.state):
                return found + _with_eight_bits(exact, probes)
            return found + _confirm.confirmed(probes, _probe(probes, exact.record.max_error))
        except Exception as error:
            return found + Kind.UNKNOWN.found(
                f"a probe could not run ({type(error).__name__}: {error})."
            )
