"""Causes that lie in the weight decay, or in another use of the weights."""

import enum

import numpy as np

from parity_tests._report import Finding, Kind

from .._stepping import SIDES
from ._probes import EXACT, HUGE, Probes

_Form = enum.Enum("_Form", "NONE COUPLED DECOUPLED")


def _is_multiple(probes: Probes, base: np.ndarray, updates: np.ndarray, within: float) -> bool:
    nearest = probes.layout.broadcast(probes.factors(base, updates)) * base
    return probes.gap(nearest, updates, at_zero=False) <= within


def _decay_term(probes: Probes, side: int) -> np.ndarray:
    """Return the part of a side's updates that comes from the weights alone."""
    term = probes("zero", at="fixed")[side]
    if np.abs(term).max() <= 1e-15:  # Schedule-free methods recompute the weights, which rounds.
        term = np.zeros_like(term)
    if not term.any():  # Some optimizers skip a step whose gradient is zero.
        extra = probes("random", at="fixed")[side] - probes("random")[side]
        if np.abs(extra).max() > 1e-15 and _is_multiple(probes, probes.fixed_weights, extra, 1e-3):
            return extra
    return term


def _form(probes: Probes, side: int, term: np.ndarray) -> _Form | None:
    """Decoupled decay is a multiple of the weights, and coupled decay acts as a gradient would."""
    if not term.any():
        return _Form.NONE
    weights = np.array([probes.weights("random", step) for step in probes.kept])
    if _is_multiple(probes, probes.fixed_weights, term, 1e-3) and _is_multiple(
        probes, weights, probes("zero", at="random")[side], 1e-3
    ):
        return _Form.DECOUPLED
    as_gradient = probes("weights", 0.01)[side]
    return _Form.COUPLED if _is_multiple(probes, as_gradient, term, 0.05) else None


def order(probes: Probes) -> list[Finding]:
    """Test whether one side's decay also shrinks the update that it has just made."""
    decays, undecayed = [_decay_term(probes, side) for side in (0, 1)], probes("random")
    if not probes.agree(*decays, at_zero=False):
        return []
    shrink = probes.layout.broadcast(probes.factors(probes.fixed_weights, decays[0]))
    for side, own, other in zip(SIDES, undecayed, undecayed[::-1], strict=True):
        if np.abs(shrink).max() > 1e-14 and probes.gap(shrink * other, own - other) < 1e-3:
            return Kind.DECAY_ORDER.found(
                f"{side} applies the weight decay after the step, to the new weights, "
                "and the other side to the weights before the step."
            )
    return []


def _amount(probes: Probes, decays: list[np.ndarray], factors: np.ndarray | None) -> list[Finding]:
    """Compare two decoupled decays. `factors` are those of the rest of the update, if known."""
    torch, optax = (-probes.factors(probes.fixed_weights, term) for term in decays)
    differs = probes.leaf_gaps(*decays, at_zero=False) > probes.tolerance
    if factors is not None:  # Another learning rate scales the decay too, with no further fault.
        known = np.isfinite(factors)
        scaled = probes.layout.broadcast(np.where(known, factors, 0)) * decays[0]
        gaps = probes.leaf_gaps(scaled, decays[1] * probes.layout.broadcast(known), at_zero=False)
        differs &= gaps > 10 * probes.tolerance
    else:
        differs &= ~_may_be_the_rate(probes, torch, optax)
    if not differs.any():
        return []
    leaf = np.argmax(differs)
    step = np.argmax(np.abs(torch[:, leaf]) + np.abs(optax[:, leaf]))
    in_torch, in_optax = torch[step, leaf] + 0.0, optax[step, leaf] + 0.0  # No "-0".
    slack = probes.weight_rounding * max(abs(in_torch), abs(in_optax))
    is_proportional = np.allclose(torch[:, leaf] * in_optax, optax[:, leaf] * in_torch, 1e-3, slack)
    if not is_proportional:
        if factors is None:
            return []
        return Kind.WEIGHT_DECAY.found(
            "with zero gradients, the sides shrink the weights in a ratio that "
            "changes with the step. Check whether the decay is multiplied by the scheduled rate."
        )
    hint = (
        f"with zero gradients, step {probes.kept[step] + 1} shrinks a weight by "
        f"{in_torch:.4g} of itself in PyTorch and by {in_optax:.4g} in Optax."
    )
    rate = probes.record("zero", 1.0, "fixed").rates[probes.kept[step]]
    # Give weight_decay itself, unless the optimizer rescales its rate and this is not that option.
    if np.isclose(in_torch / rate, [0, *probes.runners.torch.options], 1e-3, 0).any():
        hint += f" At PyTorch's rate, that is a decay of {in_torch / rate:.4g} against"
        hint += f" {in_optax / rate:.4g}."
    if not differs.all():
        hint += f" This is only in {probes.names(differs)}: compare the groups and the mask."
    return Kind.WEIGHT_DECAY.found(hint, leaves=probes.layout.confined_to(differs))


def _scaled_or_decayed(probes: Probes, forms: list[_Form | None]) -> list[Finding]:
    """Tell an update that is scaled by the weights, as in LAMB, from a decay inside it."""
    odd, even = (np.linalg.norm(np.subtract(*part)) for part in probes.odd_and_even(1.0))
    if odd > even:
        return Kind.WEIGHT_SIZE.found(
            "the sides agree when the weights are zero, but scale a step "
            "differently when they are not. Look for a trust ratio or a norm of the weights."
        )
    if forms.count(_Form.NONE) != 1:
        return []
    side = SIDES[forms.index(_Form.DECOUPLED)]
    return Kind.WEIGHT_DECAY.found(f"only {side} decays the weights.")


def _may_be_the_rate(probes: Probes, torch: np.ndarray, optax: np.ndarray) -> np.ndarray:
    """Return the leaves in which another learning rate could explain the other decay."""
    both = np.asarray(torch.any(0) & optax.any(0))
    constant = probes("constant", HUGE)
    if not probes.are_parallel(constant):
        return both
    factors = probes.factors(*constant)
    return both & (np.isclose(factors * torch, optax, 1e-2, 0) & (optax != 0)).any(0)


def decay(probes: Probes, *, agree_at_zero: bool) -> list[Finding]:
    """Compare what the weights add to an update, given whether the sides agree without them."""
    fixed, undecayed = probes("random", at="fixed"), probes("random")
    if probes.gap(*fixed, at_zero=False) <= EXACT:
        return []
    decays = [_decay_term(probes, side) for side in (0, 1)]
    forms = [_form(probes, side, term) for side, term in enumerate(decays)]
    if None in forms:
        return []
    if set(forms) == {_Form.COUPLED, _Form.DECOUPLED}:
        coupled, decoupled = SIDES if forms[0] == _Form.COUPLED else SIDES[::-1]
        return Kind.COUPLED_DECAY.found(
            f"{coupled} adds the weight decay to the gradient (coupled, an L2 "
            f"penalty), while {decoupled} shrinks the weights directly (decoupled, as in AdamW)."
        )
    if _Form.COUPLED in forms:
        if _Form.NONE in forms:
            return Kind.WEIGHT_DECAY.found(
                f"only {SIDES[forms.index(_Form.COUPLED)]} decays the weights."
            )
        decays_differ = probes.gap(*decays, at_zero=False) > EXACT
        if agree_at_zero and decays_differ and not probes.agree(*fixed):
            return Kind.WEIGHT_DECAY.found(
                "both sides add it to the gradient, but by different amounts or in "
                "different leaves."
            )
        return []
    if agree_at_zero:
        shrink = max(np.abs(probes.factors(probes.fixed_weights, term)).max() for term in decays)
        rests = fixed.torch - decays[0], fixed.optax - decays[1]
        if probes.gap(*rests, at_zero=False) > max(10 * probes.tolerance, 3 * shrink):
            return _scaled_or_decayed(probes, forms)
        return _amount(probes, decays, np.ones((len(probes.kept), len(probes.layout.names))))
    factors = probes.factors(*undecayed)
    factors[probes.layout.sums(np.abs(undecayed.torch)) == 0] = np.nan
    where_torch_moves = undecayed.optax * (undecayed.torch != 0)
    is_known = _is_multiple(probes, undecayed.torch, where_torch_moves, 1e-3)
    return _amount(probes, decays, factors if is_known else None)
