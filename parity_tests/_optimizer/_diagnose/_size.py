"""Causes that come and go with the size of the gradient: eps and clipping."""

from typing import NamedTuple

import numpy as np

from parity_tests._report import Finding, Kind

from ._probes import EARLY_STEPS, EXACT, HUGE, TINY, Probes, Weights

# PyTorch adds 1e-6 to the norm before it clips. At any usual threshold, that gives a smaller gap.
_OTHER_THRESHOLD = 1e-3


class EpsFit(NamedTuple):
    """An update that goes as g / (|g| + size), eps "outside", or as g / √(g² + size²), "inside"."""

    place: str
    size: float

    def __str__(self) -> str:
        formula = f"g / (|g| + {self.size:.3g})"
        if self.place == "inside":
            formula = f"g / sqrt(g^2 + {self.size**2:.3g})"
        return f"{formula}, with eps {self.place} the root"


def _fit_eps(probes: Probes, gradients: np.ndarray, updates: np.ndarray) -> EpsFit | None:
    """Fit one weight's update against the size of its gradient. The last gradient is huge."""
    share = updates / updates[-1]
    damped = (share > 1e-3) & (share < 0.97)
    if damped.sum() < 3:
        return None
    for place, power in (("outside", 1), ("inside", 2)):
        sizes = gradients[damped] * (share[damped] ** -power - 1) ** (1 / power)
        if np.allclose(sizes, sizes[0], rtol=np.clip(40 * probes.tolerance, 1e-3, 0.02), atol=0):
            return EpsFit(place, float(np.median(sizes)))
    return None


def eps(probes: Probes, *, compare_sizes: bool, huge_agree: bool) -> list[Finding]:
    """Find where each side's eps sits, from how its first update fades as the gradient shrinks.

    Another size of eps counts only with `compare_sizes`. If the sides agree on huge gradients, eps
    is suspected even where no formula fits.
    """
    tiny, huge = probes("random", TINY), probes("random", HUGE)
    if probes.agree(*tiny) and probes.agree(*probes("random")):
        return []
    first = int(np.argmax(np.asarray(np.any(huge, axis=2).all(0))[:EARLY_STEPS]))
    scales = np.array([*4.0 ** np.arange(-30, 6), HUGE])
    # A weight of the smallest leaf, where no statistic is likely to be factored.
    weight = probes.layout.offsets[np.argmin(probes.layout.sizes)]
    sweep = np.array([np.array(probes.single_update(first, s))[:, weight] for s in scales])
    gradients = scales * abs(probes.gradient("constant", 0)[weight])
    torch, optax = (_fit_eps(probes, gradients, updates) for updates in sweep.T)
    if torch and optax:
        moved = torch.place != optax.place
        if moved or (compare_sizes and not np.isclose(torch.size, optax.size, 0.01, 0)):
            cause = "sits in a different place" if moved else "has a different size in effect"
            evidence = (
                f"it {cause}. For a gradient g, PyTorch's first step goes as {torch}, and "
                f"Optax's as {optax}."
            )
            if "inside" in (torch.place, optax.place):
                evidence += " An accumulator that starts above zero acts as an eps inside."
            return Kind.EPS.found(evidence)
    if not huge_agree or np.any(probes("zero")):  # No eps moves a weight on a zero gradient.
        return []
    if probes.gap(*huge) > probes.gap(*tiny) / 1000:
        return []
    return Kind.EPS.found(
        "the sides agree on huge gradients and part as they shrink. Compare the size and "
        "place of eps, and the starting value of the accumulators."
    )


def _unclipped_noise(probes: Probes) -> float | None:
    """Return the gap that rounding explains, or None if gradients too small to clip differ."""
    gap = probes.gap(*probes("random", TINY))
    if gap <= EXACT:
        return EXACT
    # optax.MultiSteps, for one, accumulates in float32. Under that rounding, eps could hide another
    # fault from the smallest gradients, so larger ones must agree too.
    gap = max(gap, probes.gap(*probes("random", 2.0**-20)))
    return probes.tolerance if "float32" in probes.precisions and gap <= 1e-6 else None


def clipping(probes: Probes) -> list[Finding]:
    """Test whether a side ignores how the size of a huge gradient changes from step to step."""

    def ignores_size(scale: float, at: Weights) -> list[bool]:
        pairs = zip(probes("random", scale, at), probes("rescaled", scale, at), strict=True)
        return [probes.gap(a, b) < 10 * probes.tolerance for a, b in pairs]

    clips = ignores_size(HUGE, "zero")
    if clips[0] != clips[1]:
        # A sign would ignore the size of tiny gradients too, and a trust ratio depends on weights.
        if ignores_size(TINY, "zero")[clips.index(True)] or ignores_size(HUGE, "fixed") != clips:
            return []
        side, other = ("PyTorch", "Optax") if clips[0] else ("Optax", "PyTorch")
        return Kind.CLIPPING.found(
            f"{side} takes the same steps however huge gradients are rescaled, and "
            f"{other} does not. Only {side} clips or normalises them."
        )
    if not all(clips) or (noise := _unclipped_noise(probes)) is None:
        return []
    # Adam's updates hardly depend on the threshold, unless some gradients are below it.
    if probes.gap(*probes("random", HUGE)) > noise or probes.gap(*probes("growing")) > max(
        noise, _OTHER_THRESHOLD
    ):
        return Kind.CLIPPING.found(
            "both sides clip, and they agree on small gradients but not on large ones. "
            "Compare the thresholds, and whether they apply to values, leaves or the whole tree."
        )
    if (gap := probes.gap(*probes("random"))) > noise:
        return Kind.CLIPPING.found(
            f"both sides clip, and differ only near the threshold, by {gap:.0e}. "
            "PyTorch's clip_grad_norm_, for one, adds 1e-6 to the norm."
        )
    return []
