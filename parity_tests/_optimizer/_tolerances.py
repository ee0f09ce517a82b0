"""Tolerances that are measured during a run, where rounding alone can make the sides differ."""

import collections

import numpy as np

from ._errors import ErrorMeter
from ._flat import Both
from ._stepping import EPS, GradientAt, TorchRunner

# Optax computes scalars in float32. This is the error of √(1 − β₂ᵗ) there, when β₂ = 0.9999.
SCALAR_ROUNDING = 5e-4
_MARGIN = 8  # A tolerance is this many times the rounding error that PyTorch shows by itself.
_PERTURBATION = 1e-6  # About 10 eps of float32, in which both frameworks sum half-precision arrays.


class LowPrecisionTolerance:
    """For weights in float32 or below: a multiple of PyTorch's distance from its float64 run.

    `worst_multiple` is the largest multiple of that distance that any leaf has needed so far.
    """

    def __init__(self, meter: ErrorMeter, dtype: str) -> None:
        self.meter, self.previous, self.eps = meter, meter.start, EPS[dtype]
        self.torch_error = self.optax_error = self.longest_update = np.zeros_like(meter.travelled)
        self.worst_multiple = 0.0

    @np.errstate(all="ignore")
    def __call__(self, narrow: Both, wide: Both, wide_precision: str) -> np.ndarray:
        """Return each leaf's tolerance, given the weights of this run and of the float64 one.

        `wide_precision` is a dtype that PyTorch rounds to even in its float64 run.
        """
        layout, distance = self.meter.layout, self.meter.distance
        # A small leaf can round luckily for a while, so count at least one rounding of it.
        one_rounding = self.eps / 2 * layout.norms(wide.torch)
        error = np.maximum(layout.norms(narrow.torch - wide.torch), one_rounding)
        self.torch_error = np.fmax(self.torch_error, error)
        rounding_error = np.maximum(self.torch_error / distance, EPS[wide_precision] / 4)

        # The sign of a value near zero can come out either way. That is too rare to measure, so
        # one weight in 256, and at least one, may have taken a step in the opposite direction.
        update, self.previous = wide.torch - self.previous, wide.torch
        self.longest_update = np.fmax(self.longest_update, layout.maxima(update))
        difference = narrow.torch - narrow.optax
        one_flip = np.fmin(layout.maxima(difference), 2 * self.longest_update)
        flips = np.sqrt(1 + layout.sizes // 256) * one_flip / distance
        multiples = (layout.norms(difference) / distance - flips) / rounding_error
        self.worst_multiple = float(np.maximum(self.worst_multiple, multiples.max()))

        self.optax_error = np.fmax(self.optax_error, layout.norms(narrow.optax - wide.optax))
        scalars = np.fmin(self.optax_error / distance, SCALAR_ROUNDING)
        return _MARGIN * rounding_error + flips + scalars


class MixedPrecisionTolerance:
    """For float64 weights where both sides round to `dtype` inside a step, as Muon does.

    A value halfway between two bfloat16 numbers may be rounded either way, so equal formulas can
    differ. But they do so in a few weights or for one step, where a wrong formula affects most
    weights at every step. So each leaf starts with a wide tolerance, and loses it once a quarter
    of its weights differ by more than rounding explains. What rounding explains is measured on a
    second PyTorch optimizer, whose gradients are slightly perturbed.

    `persistent` marks the leaves that have just lost it by differing in all of the `recent` steps.
    """

    def __init__(self, torch: TorchRunner, meter: ErrorMeter, dtype: str, steps: int) -> None:
        self.meter, self.eps = meter, max(EPS[dtype], _PERTURBATION)
        self.perturbed = TorchRunner(torch.sides, torch.layout, torch.dtype, torch.device)
        self.perturbed.reset(meter.start)
        self.rng = np.random.default_rng(0)
        self.previous = [meter.start] * 3  # The weights of PyTorch, Optax and the perturbed copy.
        self.recent: collections.deque[np.ndarray] = collections.deque(maxlen=min(3, steps))
        self.expected_gap = self.drift = np.zeros_like(meter.travelled)
        self.is_wide = np.ones(len(self.drift), bool)
        self.persistent = ~self.is_wide

    def _quartile_gaps(self, own: np.ndarray, other: np.ndarray, slack: np.ndarray) -> np.ndarray:
        """Return the upper quartile of |own − other| in each leaf, over the RMS of its update."""
        layout = self.meter.layout
        differences = np.maximum(np.abs(own - other) - slack, 0)
        quartiles = [np.quantile(differences[part], 0.75, method="lower") for part in layout.slices]
        rms = np.maximum(layout.norms(own), layout.norms(other)) / np.sqrt(layout.sizes)
        return np.where(layout.sizes > 1, quartiles / np.maximum(rms, 1e-300), 0)

    @np.errstate(all="ignore")
    def __call__(
        self, step: int, now: Both, gradient: np.ndarray, gradient_at: GradientAt
    ) -> np.ndarray:
        """Return each leaf's tolerance after `step` steps, the last of them on `gradient`."""
        noise = 1 + _PERTURBATION * self.rng.uniform(-1, 1, gradient.shape)
        self.perturbed.step(step, gradient * noise, gradient_at)
        weights = [*now, self.perturbed.values()]
        torch, *others = (new - old for new, old in zip(weights, self.previous, strict=True))
        # Weight decay passes up to a tenth of an earlier difference on to this update.
        slack = 0.1 * np.abs(self.previous[0] - self.previous[1])
        slack += 4 * EPS["float64"] * np.abs(now.torch)
        self.previous = weights
        optax_gap, copy_gap = (self._quartile_gaps(torch, other, slack) for other in others)
        self.is_wide &= optax_gap <= 16 * np.maximum(self.eps, copy_gap)  # Too much for one step.
        self.recent.append(np.array([optax_gap, copy_gap]))
        if len(self.recent) == self.recent.maxlen:
            optax_gap, copy_gap = np.min(self.recent, axis=0)
            self.expected_gap = np.fmax(self.expected_gap, copy_gap)
            limit = _MARGIN * np.fmax(self.expected_gap, _PERTURBATION)
            self.persistent = self.is_wide & (optax_gap > limit)
            self.is_wide &= ~self.persistent
        self.drift = np.fmax(self.drift, self.meter.layout.norms(now.torch - weights[2]))
        return np.where(self.is_wide, 4 * self.eps + self.drift / self.meter.distance, 0)
