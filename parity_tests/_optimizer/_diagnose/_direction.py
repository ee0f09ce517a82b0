"""Causes that turn a step: the order of the axes, and the memory of past gradients."""

import contextlib
from collections.abc import Iterator

import numpy as np

from parity_tests._report import Finding, Kind

from .._judge import Both
from ._probes import EARLY_STEPS, LARGE, Probes

_CLEAR = 0.05  # A difference that not even bfloat16 arithmetic inside an optimizer explains.


def layout(probes: Probes) -> list[Finding]:
    """Test whether moving a leaf's weights about changes one side's steps, or aligns the sides."""
    plain = probes("random")
    gaps = probes.leaf_gaps(*plain)

    def changes(moved: Both) -> list[np.ndarray]:
        return [probes.leaf_gaps(a, b) * (gaps > _CLEAR) for a, b in zip(plain, moved, strict=True)]

    def one_sided(verb: str, torch: np.ndarray, optax: np.ndarray) -> Iterator[Finding]:
        for side, own, other in (("PyTorch", torch, optax), ("Optax", optax, torch)):
            if (chosen := (own > _CLEAR) & (other <= probes.tolerance)).any():
                yield from Kind.LAYOUT.found(
                    f"{verb} {probes.names(chosen)} changes {side}'s step and not the other "
                    f"side's. Look at how {side} uses axes and positions.",
                    leaves=probes.only(chosen),
                )

    has_axes = np.array([len(shape) > 1 for shape in probes.layout.shapes.values()])
    shuffled = changes(probes.shuffled())
    # Transposing costs a compile, so it needs a sign that positions or shapes matter.
    if np.max(shuffled) > _CLEAR or (gaps[~has_axes] <= probes.tolerance).all():
        with contextlib.suppress(TypeError, ValueError, RuntimeError):  # Tied to these shapes.
            turned, differs = probes.transposed(), gaps > _CLEAR
            aligned = probes.leaf_gaps(plain.torch, turned.optax) < gaps / 5
            if differs.any() and aligned[differs].all():
                return Kind.LAYOUT.found(
                    f"the sides agree on {probes.names(differs)} once one of them gets "
                    "the leaf transposed. They take its axes in opposite orders.",
                    leaves=probes.only(differs),
                )
            if found := list(one_sided("transposing", *changes(turned))):
                return found
    return list(one_sided("shuffling the weights within", *shuffled))


def _memory(probes: Probes, steps: np.ndarray) -> np.ndarray | None:
    """Fit steps on gradients of steady size as sums of them. Return weights by (step, gradient)."""
    unit = probes("steady", LARGE).torch[:EARLY_STEPS].sum(0) / np.sign(
        probes.gradient("steady", 0)
    )
    used = unit != 0
    if not used.any():
        return None
    signs = np.array([np.sign(probes.gradient("signs", t))[used] for t in range(EARLY_STEPS)])
    scaled = steps[:EARLY_STEPS, used] / unit[used]
    weights = np.linalg.lstsq(signs.T, scaled.T)[0].T
    misfit = np.linalg.norm(weights @ signs - scaled)
    return weights if misfit <= 10 * probes.tolerance * np.linalg.norm(scaled) else None


def _averages_differ(probes: Probes, signs: Both) -> bool:
    """Whether both sides average past gradients, and forget them differently."""
    torch, optax = (_memory(probes, steps) for steps in signs)
    if torch is None or optax is None:
        return False
    # A difference that comes and goes is a periodic pull, as in Lookahead.
    moves = [Both(a[None], b[None]) for a, b in zip(*signs, strict=True) if a.any()]
    turned = [not probes.are_parallel(step) for step in moves]
    if turned != sorted(turned):
        return False
    # If each gradient keeps the factor that it came in with, it was scaled before the average.
    at_first, at_last = np.diag(optax)[1:] / np.diag(torch)[1:], optax[-1, 1:] / torch[-1, 1:]
    is_kept = np.allclose(at_first, at_last, 1e-3, 0)
    return not is_kept or np.allclose(at_first, at_first[0], 1e-3, 0)


def _takes_signs(probes: Probes, steps: np.ndarray) -> bool:
    """Whether all weights of a leaf that move at all move equally far, in every step."""
    sizes = np.abs(steps)
    longest = probes.spread(np.maximum.reduceat(sizes, probes.layout.offsets, axis=1))
    return probes.agree(sizes, longest * (sizes > 0))


def _forget_differently(probes: Probes) -> bool:
    """Whether a gradient that shrinks changes the factor between the sides, as no clip does."""
    steady, fading = (probes.trace(k, LARGE, "zero", full=True) for k in ("steady", "fading"))
    return not np.allclose(steady.factors, fading.factors, probes.tolerance, 0, equal_nan=True)


def running_maximum(probes: Probes) -> list[Finding]:
    """Test whether sides that otherwise agree part once the gradient has become small."""
    torch, optax = fading = probes("fading", LARGE)
    moves = torch.any(1)
    if probes.agree(*fading) or not probes.are_parallel(fading):
        return []
    growth = np.log((torch * optax).sum(1)[moves] / (torch * torch).sum(1)[moves])
    if not (np.diff(np.abs(growth)) > -probes.tolerance).all():
        return []
    side = "PyTorch" if growth[-1] > 0 else "Optax"
    return Kind.SECOND_MOMENT.found(
        f"the sides agree until the gradient shrinks, and then {side}'s steps fall ever shorter. "
        "It keeps a running maximum, as AMSGrad does, and the other side does not."
    )


def history(probes: Probes) -> list[Finding]:
    """Test whether the sides differ only in what they remember, and in which average."""
    if not probes.are_parallel(probes("steady", LARGE)):
        return []
    takes_signs = [_takes_signs(probes, steps) for steps in probes("random", LARGE)]
    if takes_signs[0] != takes_signs[1]:
        return Kind.ALGORITHM.found(
            f"{'PyTorch' if takes_signs[0] else 'Optax'} moves every weight of a leaf equally far, "
            "as Lion does, and the other side does not."
        )
    signs = probes("signs", LARGE)
    if probes.are_parallel(signs):
        if not _forget_differently(probes):
            return []
        return Kind.SECOND_MOMENT.found(
            "the sides step the same way until a gradient's size changes. They "
            "track its size differently: compare b2, and any running maximum as in AMSGrad."
        )
    skips = (signs.torch.any(1) != signs.optax.any(1)).any()
    masks = abs((signs.torch == 0).mean() - (signs.optax == 0).mean()) > _CLEAR
    if not skips and (not masks if takes_signs[0] else _averages_differ(probes, signs)):
        return Kind.MOMENTUM.found(
            "the sides step the same way on a steady gradient, but give past gradients "
            "different weights. Compare b1 or the momentum, its schedule, dampening and Nesterov."
        )
    return []
