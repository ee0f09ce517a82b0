"""Causes that change the direction of an update: the order of the axes, and the moments."""

from collections.abc import Iterator

import numpy as np

from parity_tests._report import Finding, Kind

from .._flat import Both
from .._stepping import OptimizerError
from ._probes import EARLY_STEPS, HUGE, Probes
from ._rate import per_leaf

_CLEAR = 0.05  # A gap that not even bfloat16 arithmetic inside an optimizer explains.


def layout(probes: Probes) -> list[Finding]:
    """Test whether reordering a leaf's weights aligns the sides, or changes one side's updates.

    The second is only a sign of a cause, so a factor for each leaf goes before it if that fits.
    """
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
                    leaves=probes.layout.confined_to(chosen),
                )

    is_vector = np.array([len(shape) <= 1 for shape in probes.layout.shapes.values()])
    shuffled, differs = changes(probes.shuffled()), gaps > _CLEAR
    # Transposing costs a compile, so it needs a sign that positions or shapes matter.
    may_matter = np.max(shuffled) > _CLEAR or (gaps[is_vector] <= probes.tolerance).all()
    try:
        transposed = probes.transposed() if may_matter else None
    except OptimizerError:  # One side takes only leaves of the original shapes.
        transposed = None
    if transposed:
        aligned = probes.leaf_gaps(plain.torch, transposed.optax) < gaps / 5
        if differs.any() and aligned[differs].all():
            return Kind.LAYOUT.found(
                f"the sides agree on {probes.names(differs)} once one of them gets "
                "the leaf transposed. They take its axes in opposite orders.",
                leaves=probes.layout.confined_to(differs),
            )
    if found := per_leaf(probes):
        return found
    if transposed and (found := list(one_sided("transposing", *changes(transposed)))):
        return found
    return list(one_sided("shuffling the weights within", *shuffled))


def _momentum_weights(probes: Probes, updates: np.ndarray) -> np.ndarray | None:
    """Return how much each past gradient counts in each update, as a (step, gradient) matrix.

    The gradients differ only in sign, so a second moment is constant and the fit is linear. The
    result is None if the updates are no such sums.
    """
    constant = probes("constant", HUGE).torch[:EARLY_STEPS]
    unit = constant.sum(0) / np.sign(probes.gradient("constant", 0))
    used = unit != 0
    if not used.any():
        return None
    signs = np.array([np.sign(probes.gradient("signs", t))[used] for t in range(EARLY_STEPS)])
    scaled = updates[:EARLY_STEPS, used] / unit[used]
    weights = np.linalg.lstsq(signs.T, scaled.T)[0].T
    misfit = np.linalg.norm(weights @ signs - scaled)
    return weights if misfit <= 10 * probes.tolerance * np.linalg.norm(scaled) else None


def _averages_differ(probes: Probes, signs: Both) -> bool:
    """Whether both sides average past gradients, and forget them differently."""
    torch, optax = (_momentum_weights(probes, updates) for updates in signs)
    if torch is None or optax is None:
        return False
    # A difference that comes and goes is periodic, as in Lookahead, and not one of momentum.
    moves = [Both(a[None], b[None]) for a, b in zip(*signs, strict=True) if a.any()]
    differs = [not probes.are_parallel(step) for step in moves]
    if differs != sorted(differs):
        return False
    # If each gradient keeps its own factor for good, a schedule was applied before the average.
    at_first, at_last = np.diag(optax)[1:] / np.diag(torch)[1:], optax[-1, 1:] / torch[-1, 1:]
    is_kept = np.allclose(at_first, at_last, 1e-3, 0)
    return not is_kept or np.allclose(at_first, at_first[0], 1e-3, 0)


def _takes_signs(probes: Probes, updates: np.ndarray) -> bool:
    """Whether all weights of a leaf that move at all move equally far, in every step."""
    sizes = np.abs(updates)
    longest = probes.layout.broadcast(probes.layout.maxima(updates))
    return probes.agree(sizes, longest * (sizes > 0))


def _second_moments_differ(probes: Probes) -> bool:
    """Whether the factor changes when a huge gradient drops. A clip would not change it."""
    constant = probes.record("constant", HUGE, "zero", full=True).factors
    dropping = probes.record("dropping", HUGE, "zero", full=True).factors
    return not np.allclose(constant, dropping, probes.tolerance, 0, equal_nan=True)


def running_maximum(probes: Probes) -> list[Finding]:
    """Test whether sides that otherwise agree drift ever further apart once the gradient drops."""
    torch, optax = both = probes("dropping", HUGE)
    moves = torch.any(1)
    if probes.agree(*both) or not probes.are_parallel(both):
        return []
    growth = np.log((torch * optax).sum(1)[moves] / (torch * torch).sum(1)[moves])
    if not (np.diff(np.abs(growth)) > -probes.tolerance).all():
        return []
    side = "PyTorch" if growth[-1] > 0 else "Optax"
    return Kind.SECOND_MOMENT.found(
        f"the sides agree until the gradient shrinks, and then {side}'s steps fall ever shorter. "
        "It keeps a running maximum, as AMSGrad does, and the other side does not."
    )


def moments(probes: Probes) -> list[Finding]:
    """Test whether the sides differ only in how they average past gradients or their squares."""
    if not probes.are_parallel(probes("constant", HUGE)):
        return []
    takes_signs = [_takes_signs(probes, updates) for updates in probes("random", HUGE)]
    if takes_signs[0] != takes_signs[1]:
        return Kind.ALGORITHM.found(
            f"{'PyTorch' if takes_signs[0] else 'Optax'} moves every weight of a leaf equally far, "
            "as Lion does, and the other side does not."
        )
    signs = probes("signs", HUGE)
    if probes.are_parallel(signs):
        if not _second_moments_differ(probes):
            return []
        return Kind.SECOND_MOMENT.found(
            "the sides step the same way until a gradient's size changes. They "
            "track its size differently: compare b2, and any running maximum as in AMSGrad."
        )
    skips = (signs.torch.any(1) != signs.optax.any(1)).any()
    # With signs, another share of zeros means a mask on one side, as in cautious optimizers.
    masks = abs((signs.torch == 0).mean() - (signs.optax == 0).mean()) > _CLEAR
    if not skips and (not masks if takes_signs[0] else _averages_differ(probes, signs)):
        return Kind.MOMENTUM.found(
            "the sides step the same way on a steady gradient, but give past gradients "
            "different weights. Compare b1 or the momentum, its schedule, dampening and Nesterov."
        )
    return []
