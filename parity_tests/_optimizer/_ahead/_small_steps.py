"""Whether a side keeps the steps that are too small to change a half-precision weight.

Rounding to the nearest loses every such step. Stochastic rounding, master weights and a
compensated sum keep them. The run itself allows for rounding, so it cannot tell the two apart.
"""

from typing import Any

import jax
import numpy as np

from optax_ext import MasterWeightsState, StochasticRoundingState

from .._judge import epsilon
from .._stepping._runners import OptaxRunner, TorchRunner

_STEPS = 32
_SHARE = 1 / 8  # Of the spacing of the weights. No step of the trial is longer.


def rounds_with_care(optimizers: list[Any], optax_state: Any) -> bool:
    """Whether either side is known to keep small steps, which shows only in half precision."""

    def is_careful(node: Any) -> bool:
        return isinstance(node, StochasticRoundingState | MasterWeightsState)

    in_torch = any(getattr(each, "bf16_stochastic_round", False) for each in optimizers)
    return in_torch or any(map(is_careful, jax.tree.leaves(optax_state, is_careful)))


def _steps(runner: TorchRunner | OptaxRunner, weight: float, *, held: bool) -> np.ndarray:
    """Return the steps from `weight` on a constant gradient. If `held`, each is taken back."""
    rng, size = np.random.default_rng(0), runner.layout.sizes.sum()
    gradient = rng.choice([-1, 1], size) * rng.uniform(0.5, 1, size)
    runner.reset(start := np.full(size, weight))
    steps = []
    for step in range(_STEPS):
        before = runner.values()
        runner.step(step, gradient, lambda point: gradient)
        steps.append(runner.values() - before)
        if held:
            runner.move_to(start)
    return np.array(steps)


def kept_shares(torch: TorchRunner, optax: OptaxRunner, dtype: str) -> dict[str, float] | None:
    """Return how far each side goes in `dtype`, as a share of steps that are all too small for it.

    Those are the steps of the float64 runner `torch` on weights that stand still, as they do for a
    side that loses every step. A side that keeps them may go much farther, as Prodigy does. The
    result is None if no size of weight gives such steps, as when the step grows with the weight.
    """
    longest = np.abs(_steps(torch, 0.0, held=True)).max()
    if not 0 < longest < np.inf:
        return None
    for margin in (1.25, 4):  # Weight decay adds to the step.
        power = 2.0 ** np.ceil(np.log2(margin * longest / (_SHARE * epsilon(dtype))))
        small = _steps(torch, 1.5 * power, held=True)
        if np.abs(small).max() <= _SHARE * epsilon(dtype) * power:
            break
    else:
        return None
    narrow: dict[str, TorchRunner | OptaxRunner] = {
        "PyTorch": TorchRunner(torch.sides, torch.layout, dtype, torch.device),
        "Optax": OptaxRunner(optax.sides, optax.layout, dtype, optax.device),
    }
    way = small.sum(axis=0)
    shares = {
        side: float(_steps(runner, 1.5 * power, held=False).sum(axis=0) @ way / (way @ way))
        for side, runner in narrow.items()
    }
    return shares if np.isfinite(list(shares.values())).all() else None
