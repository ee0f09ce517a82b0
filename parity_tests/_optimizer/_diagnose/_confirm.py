"""Withdraw a cause that fits the probes, but would not account for a real run.

Probes fix the weights and stop early. To them a longer warm-up, or another start of an adaptive
step size, looks like another learning rate, and a slow decay of the rate looks like rounding.
"""

import numpy as np

from parity_tests._report import Finding, Kind

from .._flat import Both
from .._stepping import Skipper, StepCheck
from ._probes import HUGE, Probes


def _depends_on_weights(probes: Probes) -> list[Finding]:
    """Test whether the factor changes when the weights are not zero."""

    def changes(at_zero: Both, elsewhere: Both) -> bool:
        before, after = probes.leaf_factors(*at_zero), probes.leaf_factors(*elsewhere)
        excess = np.abs(before - 1)
        return bool((np.abs(after - before) > 0.3 * excess)[excess > 1e-6].any())

    if changes(probes("random", HUGE), probes.odd_and_even(HUGE)[0]):  # The odd part has no decay.
        return Kind.WEIGHT_SIZE.found(
            "the steps differ by one factor when the weights are zero, and by another when they "
            "are not. Look for a trust ratio or a norm of the weights, and its lower bound."
        )
    if changes(probes("constant", HUGE), probes("constant", HUGE, "trajectory")):
        return Kind.UNKNOWN.found(
            "the steps differ by a factor that does not last once the weights move. Look at a "
            "step size that adapts to their path, and at where it starts, such as Prodigy's d0."
        )
    return []


def _changes_later(probes: Probes) -> list[Finding]:
    """Test whether the factor changes at some step after the end of the run."""
    skipper = Skipper(StepCheck(probes.runners, probes.tolerance, at_zero=True), horizon=None)
    if not skipper.can_skip:
        return []
    results = skipper.take(skipper.sample(50), lambda _: HUGE)
    if not (later := [result for result in results if result.is_long]):
        return []
    first = later.pop(0)
    least = max(1e-3, 2 * probes.tolerance) * abs(first.factor)
    changed = [result for result in later if abs(result.factor - first.factor) > least]
    # A change at a step where the probes saw none comes from the skipping itself.
    if not changed or changed[0].step <= probes.count or not changed[0].is_parallel:
        return []
    shown = changed[min(3, len(changed) - 1)]
    return Kind.SCHEDULE.found(
        f"Optax's step is PyTorch's times {first.factor:.6g} at step {first.step}, but times "
        f"{shown.factor:.4g} at step {shown.step}. Compare the warm-up, the length and the peak."
    )


def confirmed(probes: Probes, found: list[Finding]) -> list[Finding]:
    """Return the findings, with a better one in place of "Learning rate" or "Rounding" if any."""
    in_all_leaves = {finding.kind for finding in found if not finding.leaves}
    better = _depends_on_weights(probes) if Kind.RATE in {each.kind for each in found} else []
    changes_anyway = in_all_leaves & {Kind.BIAS_CORRECTION, Kind.EPS}
    if not better and in_all_leaves & {Kind.RATE, Kind.ROUNDING} and not changes_anyway:
        better = _changes_later(probes)
    if not better:
        return found
    rest = [finding for finding in found if finding.kind not in (Kind.RATE, Kind.ROUNDING)]
    return sorted(better + rest, key=lambda each: each.kind is Kind.UNKNOWN)
