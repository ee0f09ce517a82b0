"""Whether a side keeps the steps that are too small to change a half-precision weight.

Rounding to the nearest loses every such step. Stochastic rounding, master weights and a
compensated sum keep them. The run itself allows for rounding, so it cannot tell the two apart.
"""

import numpy as np

from parity_tests._report import Finding, Kind

from .._stepping import EPS, SIDES, Runner, Runners


def _updates(runner: Runner, weight: float, *, fixed: bool) -> np.ndarray:
    """Return 32 updates on a constant gradient, from `weight`. If `fixed`, each starts there."""
    rng, size = np.random.default_rng(0), runner.layout.sizes.sum()
    gradient = rng.choice([-1, 1], size) * rng.uniform(0.5, 1, size)
    runner.reset(start := np.full(size, weight))
    updates = [
        runner.update_at(start if fixed else runner.values(), step, gradient, lambda _: gradient)
        for step in range(1, 33)
    ]
    return np.array(updates)


def find_lost_steps(runners: Runners, dtype: str) -> list[Finding] | None:
    """Test whether just one side loses such steps in `dtype`. The runners are float64 ones.

    The result is None if no weight is large enough, as when the update grows with the weight.
    """
    limit = EPS[dtype] / 8  # An eighth of the spacing of the weights between 1 and 2.
    longest = np.abs(_updates(runners.torch, 0.0, fixed=True)).max()
    if not 0 < longest < np.inf:
        return None
    for margin in (1.25, 4):  # Weight decay adds to the update.
        power = 2.0 ** np.ceil(np.log2(margin * longest / limit))
        updates = _updates(runners.torch, 1.5 * power, fixed=True)
        if np.abs(updates).max() <= limit * power:
            break
    else:
        return None
    # How far each side goes, as a share of those updates. Prodigy's may be far above 1.
    expected = updates.sum(0)
    shares = [
        _updates(runner, 1.5 * power, fixed=False).sum(0) @ expected / (expected @ expected)
        for runner in runners.variant(runners.layout.shapes, dtype=dtype)
    ]
    if not np.isfinite(shares).all():
        return None
    loses, keeps = np.argsort(np.abs(shares))
    if shares[loses] != 0 or shares[keeps] <= 0.5:
        return []
    return Kind.ROUNDING.found(
        f"{SIDES[keeps]} keeps steps too small for {dtype} weights, and {SIDES[loses]} loses them "
        "all. Use stochastic rounding or master weights on both sides, or on neither. Our own "
        "optimizers, in optax_ext and torch_ref, round stochastically unless they are given "
        "rounding='nearest'."
    )
