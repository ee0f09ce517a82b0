"""Compare the sides one update at a time, from equal weights, so that rounding cannot build up."""

from typing import NamedTuple

import numpy as np

from .._problem import away_from_zero, axis_scales
from ._precision import EPS
from ._runner import OptimizerError
from ._runners import Runners

GRADIENT_NORM = 0.1  # Below any usual threshold for clipping.
# An update below this share of the longest so far, as at the end of a cosine, is mostly rounding.
_SHORT = 0.01


class StepResult(NamedTuple):
    """How the two updates of one step compare."""

    step: int
    gaps: np.ndarray  # For each leaf.
    differs: bool  # Whether any gap is above the tolerance.
    factor: float  # Optax's update over PyTorch's, by least squares, in the worst leaf.
    is_parallel: bool  # Whether a factor for each leaf accounts for the difference.
    is_long: bool  # Whether PyTorch's update is long enough for the factor to be accurate.


class StepCheck:
    """Steps float64 runners on random gradients. Updates within `tolerance` count as equal.

    Each step starts from PyTorch's weights, or with `at_zero` from zero, which removes decay.
    """

    def __init__(self, runners: Runners, tolerance: float, *, at_zero: bool = False) -> None:
        self.runners, self.layout = runners, runners.layout
        self.tolerance, self.at_zero = tolerance, at_zero
        rng = np.random.default_rng(0)
        scales = {name: axis_scales(shape, rng) for name, shape in self.layout.shapes.items()}
        self._scales = self.layout.flatten(scales)
        self._scales *= GRADIENT_NORM / np.linalg.norm(self._scales)
        size = len(self._scales)
        self._start = np.zeros(size) if at_zero else rng.normal(0, 0.3, size)

    def reset(self) -> None:
        """Begin again, with the same weights and gradients."""
        self._weights, self._rng = self._start, np.random.default_rng(1)
        self._longest = np.zeros(len(self.layout.names))
        self.runners.reset(self._start)

    def step(self, step: int, scale: float = 1.0) -> StepResult:
        """Take one step, on a gradient whose norm is about `scale` times `GRADIENT_NORM`."""
        at = self._weights
        gradient = scale * self._scales * away_from_zero(self._rng, len(at))
        torch, optax = (
            runner.update_at(at, step, gradient, lambda point: gradient * (1 + np.tanh(point - at)))
            for runner in self.runners
        )
        if not np.isfinite(torch).all() and not np.isfinite(optax).all():
            raise OptimizerError(f"neither side is finite at step {step}")
        after = self.runners.torch.values()
        if not self.at_zero:
            self._weights = after
        # An update is only as accurate as the weights, which some optimizers round to float32.
        dtype = "float32" if (after == after.astype(np.float32)).all() else "float64"
        return self._compared(step, torch, optax, 4 * EPS[dtype] * np.abs(at))

    def _compared(
        self, step: int, torch: np.ndarray, optax: np.ndarray, slack: np.ndarray
    ) -> StepResult:
        layout = self.layout
        difference = np.maximum(np.abs(torch - optax) - slack, 0)
        if self.tolerance > 1e-2:  # In half precision a sign can flip, so ignore one weight in 64.
            for part in (difference[leaf] for leaf in layout.slices):
                part[np.argsort(part)[-(1 + part.size // 64) :]] = 0
        torch_norms = layout.norms(torch)
        norms = np.maximum(torch_norms, layout.norms(optax))
        self._longest = np.fmax(self._longest, norms)
        gaps = layout.norms(difference) / (norms + _SHORT * self._longest + 1e-300)
        gaps = np.nan_to_num(gaps, nan=np.inf)
        worst = np.argmax(gaps * np.sqrt(layout.sizes) if gaps.any() else torch_norms)
        factors = layout.sums(torch * optax) / torch_norms**2
        moved = layout.broadcast(torch_norms > 0)
        residual = np.where(moved, optax - layout.broadcast(factors) * torch, 0)
        return StepResult(
            step,
            gaps,
            differs=bool(gaps.max() > self.tolerance),
            factor=float(factors[worst]),
            is_parallel=bool(np.linalg.norm(residual) < 0.3 * np.linalg.norm(optax - torch)),
            is_long=bool(torch_norms[worst] > _SHORT * self._longest[worst]),
        )

    def leaves(self, result: StepResult) -> list[str]:
        """Return the leaves that differ, or none if all do."""
        return self.layout.confined_to(result.gaps > self.tolerance / 10)
