"""Causes that show only when the weights are not zero."""

import enum

import numpy as np

from parity_tests._report import Finding, Kind

from ._probes import EXACT, LARGE, Probes

_SIDES = ("PyTorch", "Optax")
_Form = enum.Enum("_Form", "NONE COUPLED DECOUPLED")


def _is_multiple(probes: Probes, base: np.ndarray, steps: np.ndarray, within: float) -> bool:
    nearest = probes.spread(probes.multiples(base, steps)) * base
    return probes.gap(nearest, steps, held=True) <= within


def _pull(probes: Probes, side: int) -> np.ndarray:
    """Return the part of a side's steps that comes from the weights alone."""
    pull = probes("zero", point="held")[side]
    # An update that is a difference of weights, as in schedule-free methods, leaves their rounding.
    pull = pull * (np.abs(pull).max() > 1e-15)
    if not pull.any():  # Some optimizers skip a step whose gradient is zero.
        extra = probes("random", point="held")[side] - probes("random")[side]
        if np.abs(extra).max() > 1e-15 and _is_multiple(probes, probes.weights, extra, 1e-3):
            return extra
    return pull


def _form(probes: Probes, side: int, pull: np.ndarray) -> _Form | None:
    """Return None if the pull has none of the known forms."""
    if not pull.any():
        return _Form.NONE
    points = np.array([probes.point("moving", step) for step in probes.kept])
    if _is_multiple(probes, probes.weights, pull, 1e-3) and _is_multiple(
        probes, points, probes("zero", point="moving")[side], 1e-3
    ):
        return _Form.DECOUPLED
    return (
        _Form.COUPLED if _is_multiple(probes, probes("weights", 0.01)[side], pull, 0.05) else None
    )


def order(probes: Probes) -> list[Finding]:
    """Test whether one side's decay also shrinks the step that it has just taken."""
    pulls, free = [_pull(probes, side) for side in (0, 1)], probes("random")
    if not probes.agree(*pulls, held=True):
        return []
    shrink = probes.spread(probes.multiples(probes.weights, pulls[0]))
    for side, own, other in zip(_SIDES, free, free[::-1], strict=True):
        if np.abs(shrink).max() > 1e-14 and probes.gap(shrink * other, own - other) < 1e-3:
            return Kind.DECAY_ORDER.found(
                f"{side} applies the weight decay after the step, to the new weights, "
                "and the other side to the weights before the step."
            )
    return []


def _amount(probes: Probes, pulls: list[np.ndarray], factors: np.ndarray | None) -> list[Finding]:
    """Compare two decoupled decays. `factors` are Optax's steps over PyTorch's, per leaf."""
    torch, optax = (-probes.multiples(probes.weights, pull) for pull in pulls)
    differs = probes.leaf_gaps(*pulls, held=True) > probes.tolerance
    if factors is not None:  # A different rate takes the decay along.
        known = np.isfinite(factors)
        scaled = probes.spread(np.where(known, factors, 0)) * pulls[0]
        gaps = probes.leaf_gaps(scaled, pulls[1] * probes.spread(known), held=True)
        differs &= gaps > 10 * probes.tolerance
    else:
        differs &= ~_may_be_the_rate(probes, torch, optax)
    if not differs.any():
        return []
    leaf = np.argmax(differs)
    step = np.argmax(np.abs(torch[:, leaf]) + np.abs(optax[:, leaf]))
    ours, theirs = torch[step, leaf] + 0.0, optax[step, leaf] + 0.0
    slack = probes.weight_rounding * max(abs(ours), abs(theirs))
    is_steady = np.allclose(torch[:, leaf] * theirs, optax[:, leaf] * ours, 1e-3, slack)
    if not is_steady:
        if factors is None:
            return []
        return Kind.WEIGHT_DECAY.found(
            "with zero gradients, the sides shrink the weights in a ratio that "
            "changes with the step. Check whether the decay is multiplied by the scheduled rate."
        )
    hint = (
        f"with zero gradients, step {probes.kept[step] + 1} shrinks a weight by "
        f"{ours:.4g} of itself in PyTorch and by {theirs:.4g} in Optax."
    )
    rate = probes.trace("zero", 1.0, "held").rates[probes.kept[step]]
    # Where the optimizer scales its own rate, this quotient is no number that the user knows.
    if np.isclose(ours / rate, [0, *probes.torch_options()], 1e-3, 0).any():
        hint += f" At PyTorch's rate, that is a decay of {ours / rate:.4g} against"
        hint += f" {theirs / rate:.4g}."
    if not differs.all():
        hint += f" This is only in {probes.names(differs)}: compare the groups and the mask."
    return Kind.WEIGHT_DECAY.found(hint, leaves=probes.only(differs))


def _scaled_or_decayed(probes: Probes, forms: list[_Form | None]) -> list[Finding]:
    """Tell a step that is scaled by the weights from a decay inside it, as in LAMB."""
    odd, even = (np.linalg.norm(np.subtract(*part)) for part in probes.odd_and_even(1.0))
    if odd > even:
        return Kind.WEIGHT_SIZE.found(
            "the sides agree when the weights are zero, but scale a step "
            "differently when they are not. Look for a trust ratio or a norm of the weights."
        )
    if forms.count(_Form.NONE) != 1:
        return []
    side = _SIDES[forms.index(_Form.DECOUPLED)]
    return Kind.WEIGHT_DECAY.found(f"only {side} decays the weights.")


def _may_be_the_rate(probes: Probes, torch: np.ndarray, optax: np.ndarray) -> np.ndarray:
    """Return the leaves whose shrinking another rate could explain, in steps that differ too."""
    both = np.asarray(torch.any(0) & optax.any(0))
    steady = probes("steady", LARGE)
    if not probes.are_parallel(steady):
        return both
    factors = probes.multiples(*steady)
    return both & (np.isclose(factors * torch, optax, 1e-2, 0) & (optax != 0)).any(0)


def decay(probes: Probes, *, rest_agrees: bool) -> list[Finding]:
    """Compare what the weights add to a step. `rest_agrees` if all is equal at zero weights."""
    held, free = probes("random", point="held"), probes("random")
    if probes.gap(*held, held=True) <= EXACT:
        return []
    pulls = [_pull(probes, side) for side in (0, 1)]
    forms = [_form(probes, side, pull) for side, pull in enumerate(pulls)]
    if None in forms:
        return []
    if set(forms) == {_Form.COUPLED, _Form.DECOUPLED}:
        coupled, decoupled = _SIDES if forms[0] == _Form.COUPLED else _SIDES[::-1]
        return Kind.COUPLED_DECAY.found(
            f"{coupled} adds the weight decay to the gradient (coupled, an L2 "
            f"penalty), while {decoupled} shrinks the weights directly (decoupled, as in AdamW)."
        )
    if _Form.COUPLED in forms:
        if _Form.NONE in forms:
            return Kind.WEIGHT_DECAY.found(
                f"only {_SIDES[forms.index(_Form.COUPLED)]} decays the weights."
            )
        if rest_agrees and probes.gap(*pulls, held=True) > EXACT and not probes.agree(*held):
            return Kind.WEIGHT_DECAY.found(
                "both sides add it to the gradient, but by different amounts or in "
                "different leaves."
            )
        return []
    if rest_agrees:
        shrink = max(np.abs(probes.multiples(probes.weights, pull)).max() for pull in pulls)
        rests = held.torch - pulls[0], held.optax - pulls[1]
        if probes.gap(*rests, held=True) > max(10 * probes.tolerance, 3 * shrink):
            return _scaled_or_decayed(probes, forms)
        return _amount(probes, pulls, np.ones((len(probes.kept), len(probes.layout.names))))
    factors = probes.multiples(*free)
    factors[probes.per_leaf(np.abs(free.torch)) == 0] = np.nan
    is_known = _is_multiple(probes, free.torch, free.optax * (free.torch != 0), 1e-3)
    return _amount(probes, pulls, factors if is_known else None)
