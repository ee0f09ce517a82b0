"""Withdraw a cause that fits the probes, and would not account for a real run.

The probes hold the weights still and stop early. There a longer warm-up, or another start of a
step size that adapts, looks like another rate, and a slow decay looks like rounding.
"""

import numpy as np

from parity_tests._report import Finding, Kind

from .._ahead._scan import Scan
from .._ahead._trial import Trial
from ._probes import LARGE, Probes


def _follows_the_weights(probes: Probes) -> list[Finding]:
    """Test whether the factor between the steps is another where the weights are not zero."""

    def factors(torch: np.ndarray, optax: np.ndarray) -> np.ndarray:
        return probes.per_leaf((torch * optax).sum(0)) / probes.per_leaf((torch * torch).sum(0))

    def changes(still: np.ndarray, other: np.ndarray) -> bool:
        differs = np.abs(still - 1) > 1e-6
        return bool((np.abs(other - still) > 0.3 * np.abs(still - 1))[differs].any())

    if changes(factors(*probes("random", LARGE)), factors(*probes.odd_and_even(LARGE)[0])):
        return Kind.WEIGHT_SIZE.found(
            "the steps differ by one factor when the weights are zero, and by another when they "
            "are not. Look for a trust ratio or a norm of the weights, and its lower bound."
        )
    still, moving = (probes("steady", LARGE, point) for point in ("zero", "path"))
    if changes(factors(*still), factors(*moving)):
        return Kind.UNKNOWN.found(
            "the steps differ by a factor that does not last once the weights move. Look at a "
            "step size that adapts to their path, and at where it starts, such as Prodigy's d0."
        )
    return []


def _changes_later(probes: Probes) -> list[Finding]:
    """Test whether the factor between the steps is another at some step after the run."""
    scan = Scan(Trial(*probes.runners, probes.tolerance, at_zero=True), None)
    if not scan.can_skip:
        return []
    end = scan.cosine_end() or scan.end
    visits = scan.visit([step for step in scan.spread(50) if step <= end], lambda _: LARGE)
    if not (later := [visit for visit in visits if visit.is_long]):
        return []
    first = later.pop(0)
    least = max(1e-3, 2 * probes.tolerance)
    changed = [
        visit for visit in later if abs(visit.factor - first.factor) > least * abs(first.factor)
    ]
    # A change within the run, where the probes saw none, comes from the skipping itself.
    if not changed or changed[0].step <= probes.count or not changed[0].is_parallel:
        return []
    shown = changed[min(3, len(changed) - 1)]
    return Kind.SCHEDULE.found(
        f"Optax's step is PyTorch's times {first.factor:.6g} at step {first.step}, but times "
        f"{shown.factor:.4g} at step {shown.step}. Compare the warm-up, the length and the peak."
    )


def _is_biased(probes: Probes) -> list[Finding]:
    """Test whether the first step, which no stored value has rounded, differs in length."""
    torch, optax = probes("random", LARGE)
    first = np.argmax(torch.any(1))
    factor = torch[first] @ optax[first] / (torch[first] @ torch[first])
    if not abs(factor - 1) > probes.tolerance / 10 > 1e-6:
        return []
    return Kind.UNKNOWN.found(
        f"one side rounds more coarsely, but Optax's very first step is PyTorch's times "
        f"{factor:.4g}. Compare again with both in the same precision."
    )


def confirmed(probes: Probes, found: list[Finding]) -> list[Finding]:
    """Return the findings, with what accounts for the difference in place of any that does not."""
    kinds = {finding.kind for finding in found if not finding.leaves}
    better = _follows_the_weights(probes) if Kind.RATE in {each.kind for each in found} else []
    if not better and Kind.ROUNDING in kinds:
        better = _is_biased(probes)
    is_plain = not kinds & {Kind.BIAS_CORRECTION, Kind.EPS}
    if not better and kinds & {Kind.RATE, Kind.ROUNDING} and is_plain:
        better = _changes_later(probes)
    if not better:
        return found
    rest = [finding for finding in found if finding.kind not in (Kind.RATE, Kind.ROUNDING)]
    return sorted(better + rest, key=lambda each: each.kind is Kind.UNKNOWN)
