"""Step both sides in float64 from the same weights, and compare one step at a time."""

from typing import NamedTuple

import numpy as np

from .._judge import epsilon
from .._problem import axis_scales
from .._stepping._runners import OptaxRunner, TorchRunner

GRADIENT_NORM = 0.1  # Below any limit that gradients are clipped to.
_SHORT = 0.01  # A step shorter than this share of the longest is judged against that.


class Visit(NamedTuple):
    """One step on both sides."""

    step: int  # Counted from 1.
    gaps: np.ndarray  # Each leaf's difference, as a share of its step.
    factor: float  # The multiple of PyTorch's step that is nearest to Optax's, in the worst leaf.
    is_parallel: bool  # Whether a factor for each leaf accounts for the difference.
    is_long: bool  # Whether PyTorch's step is long enough for the factor to be exact.

    @property
    def gap(self) -> float:
        """The worst leaf's difference."""
        return float(self.gaps.max())


class Trial:
    """Two runners, and the gap below which their steps count as equal.

    With `at_zero` the weights are put back to zero before each step, which removes decay.
    """

    def __init__(
        self, torch: TorchRunner, optax: OptaxRunner, tolerance: float, *, at_zero: bool = False
    ) -> None:
        self.torch, self.optax, self.layout = torch, optax, torch.layout
        self.tolerance, self.at_zero = tolerance, at_zero
        rng = np.random.default_rng(0)
        scales = {name: axis_scales(shape, rng) for name, shape in self.layout.shapes.items()}
        self._scales = self.layout.flatten(scales)
        self._scales *= GRADIENT_NORM / np.linalg.norm(self._scales)
        self._start = rng.normal(0, 0.3, len(self._scales)) * (not at_zero)
        # In low precision a sign can fall either way, so a few weights of a leaf are excused.
        self._excused = (1 + self.layout.sizes // 64) * (tolerance > 1e-2)

    def reset(self) -> None:
        """Begin again, with the same weights and gradients."""
        self._weights, self._rng = self._start, np.random.default_rng(1)
        self._longest = np.zeros(len(self.layout.names))
        self.torch.reset(self._start)
        self.optax.reset(self._start)

    def step(self, step: int, scale: float = 1.0) -> Visit:
        """Take what both sides hold to be step number `step`, counted from 1."""
        at = self._weights
        noise = self._rng.uniform(-1, 1, len(at))
        gradient = scale * self._scales * (noise + np.copysign(0.5, noise))
        for runner in (self.torch, self.optax):
            runner.step(step - 1, gradient, lambda point: gradient * (1 + np.tanh(point - at)))
        after = self.torch.values()
        torch, optax = after - at, self.optax.values() - at
        # Some optimizers pass the weights through float32.
        kept_in = "float32" if (after == after.astype(np.float32)).all() else "float64"
        if self.at_zero:
            self.torch.move_to(at)
        else:
            self._weights = after
        self.optax.move_to(self._weights)  # So that rounding cannot compound.
        return self._compared(step, torch, optax, 4 * epsilon(kept_in) * np.abs(at))

    def _compared(
        self, step: int, torch: np.ndarray, optax: np.ndarray, slack: np.ndarray
    ) -> Visit:
        layout = self.layout
        if not np.isfinite(torch).all() and not np.isfinite(optax).all():
            raise FloatingPointError(f"neither side is finite at step {step}")
        difference = np.maximum(np.abs(torch - optax) - slack, 0)
        for leaf in np.flatnonzero(self._excused):
            part = difference[layout.slices[leaf]]
            part[np.argsort(part)[-self._excused[leaf] :]] = 0
        own = layout.norms(torch)
        sizes = np.maximum(own, layout.norms(optax))
        self._longest = np.fmax(self._longest, sizes)
        gaps = layout.norms(difference) / (sizes + _SHORT * self._longest + 1e-300)
        gaps = np.nan_to_num(gaps, nan=np.inf)
        worst = np.argmax(gaps * np.sqrt(layout.sizes)) if gaps.any() else np.argmax(own)
        factors = np.add.reduceat(torch * optax, layout.offsets) / own**2
        fitted = np.where(np.repeat(own > 0, layout.sizes), np.repeat(factors, layout.sizes), 0)
        rest = np.where(np.repeat(own > 0, layout.sizes), optax - fitted * torch, 0)
        is_parallel = np.linalg.norm(rest) < 0.3 * np.linalg.norm(optax - torch)
        is_long = own[worst] > _SHORT * self._longest[worst]
        return Visit(step, gaps, float(factors[worst]), bool(is_parallel), bool(is_long))

    def differs(self, visit: Visit) -> bool:
        """Whether the sides took different steps."""
        return visit.gap > self.tolerance

    def leaves(self, visit: Visit) -> list[str]:
        """Return the leaves that differ, or none if all do."""
        chosen = visit.gaps > self.tolerance / 10
        return [] if chosen.all() else [self.layout.names[i] for i in np.flatnonzero(chosen)]
