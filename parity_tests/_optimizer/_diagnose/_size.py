"""Causes that come and go with the size of the gradient: eps and clipping."""

from typing import NamedTuple

import numpy as np

from parity_tests._report import Finding, Kind

from ._probes import EARLY_STEPS, EXACT, LARGE, SMALL, Point, Probes

_APART = 1e-3  # More than the 1e-6 that PyTorch adds to the norm can do, at any usual threshold.


class Knee(NamedTuple):
    """A step that goes as g / (|g| + size) or as g / √(g² + size²)."""

    place: str
    size: float

    def __str__(self) -> str:
        formula = f"g / (|g| + {self.size:.3g})"
        if self.place == "inside":
            formula = f"g / sqrt(g^2 + {self.size**2:.3g})"
        return f"{formula}, with eps {self.place} the root"


def _knee(probes: Probes, gradients: np.ndarray, steps: np.ndarray) -> Knee | None:
    """Fit one weight's step against the size of its gradient. The last gradient is huge."""
    share = steps / steps[-1]
    bend = (share > 1e-3) & (share < 0.97)
    if bend.sum() < 3:
        return None
    for place, power in (("outside", 1), ("inside", 2)):
        sizes = gradients[bend] * (share[bend] ** -power - 1) ** (1 / power)
        if np.allclose(sizes, sizes[0], rtol=np.clip(40 * probes.tolerance, 1e-3, 0.02), atol=0):
            return Knee(place, float(np.median(sizes)))
    return None


def eps(probes: Probes, *, same_direction: bool, same_length: bool) -> list[Finding]:
    """Find where each side's eps sits, from how its first step fades as the gradient shrinks.

    The two flags say how the sides' steps compare on huge gradients.
    """
    small, large = probes("random", SMALL), probes("random", LARGE)
    if probes.agree(*small) and probes.agree(*probes("random")):
        return []
    first = int(np.argmax(np.asarray(np.any(large, axis=2).all(0))[:EARLY_STEPS]))
    scales = np.array([*4.0 ** np.arange(-30, 6), LARGE])
    # A weight of the smallest leaf, where no statistic is likely to be factored.
    weight = probes.layout.offsets[np.argmin(probes.layout.sizes)]
    sweep = np.array([np.array(probes.single_step(first, s))[:, weight] for s in scales])
    gradients = scales * abs(probes.gradient("steady", 0)[weight])
    torch, optax = (_knee(probes, gradients, steps) for steps in sweep.T)
    if torch and optax:
        moved = torch.place != optax.place
        if moved or (same_direction and not np.isclose(torch.size, optax.size, 0.01, 0)):
            cause = "sits in a different place" if moved else "has a different size in effect"
            return Kind.EPS.found(
                f"it {cause}. For a gradient g, PyTorch's first step goes as {torch}, and "
                f"Optax's as {optax}."
                + " An accumulator that starts above zero acts as an eps inside."
                * ("inside" in (torch.place, optax.place))
            )
    if not same_length or np.any(probes("zero")):  # An eps damps a step, and cannot make one.
        return []
    if probes.gap(*large) > probes.gap(*small) / 1000:
        return []
    return Kind.EPS.found(
        "the sides agree on huge gradients and part as they shrink. Compare the size and "
        "place of eps, and the starting value of the accumulators."
    )


def _unclipped_noise(probes: Probes) -> float | None:
    """Return the gap that means nothing, if the sides agree on gradients too small to clip."""
    gap = probes.gap(*probes("random", SMALL))
    if gap <= EXACT:
        return EXACT
    # optax.MultiSteps, for one, accumulates in float32. Under that rounding, eps could hide another
    # fault from the smallest gradients, so larger ones must agree too.
    gap = max(gap, probes.gap(*probes("random", 2.0**-20)))
    return probes.tolerance if "float32" in probes.stored and gap <= 1e-6 else None


def clipping(probes: Probes) -> list[Finding]:
    """Test whether a side ignores how the size of a huge gradient changes from step to step."""
    even = probes("random", LARGE)

    def ignores_size(scale: float, point: Point) -> list[bool]:
        steps = zip(probes("random", scale, point), probes("uneven", scale, point), strict=True)
        return [probes.gap(a, b) < 10 * probes.tolerance for a, b in steps]

    clips = ignores_size(LARGE, "zero")
    if clips[0] != clips[1]:
        # A clip spares small gradients, as a sign does not, and takes no notice of the weights.
        if ignores_size(SMALL, "zero")[clips.index(True)] or ignores_size(LARGE, "held") != clips:
            return []
        side, other = ("PyTorch", "Optax") if clips[0] else ("Optax", "PyTorch")
        return Kind.CLIPPING.found(
            f"{side} takes the same steps however huge gradients are rescaled, and "
            f"{other} does not. Only {side} clips or normalises them."
        )
    if not all(clips) or (noise := _unclipped_noise(probes)) is None:
        return []
    # Adam's steps hardly depend on the threshold, unless some gradients are below it.
    if probes.gap(*even) > noise or probes.gap(*probes("swelling")) > max(noise, _APART):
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
