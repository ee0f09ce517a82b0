"""The tolerance for weights below float64, where rounding alone makes the sides differ."""

import numpy as np

from ._errors import ErrorMeter
from ._flat import Both
from ._stepping import EPS

# Optax computes scalars in float32. This is the error of √(1 − β₂ᵗ) there, when β₂ = 0.9999.
SCALAR_ROUNDING = 5e-4
_MARGIN = 8  # A tolerance is this many times the rounding error that PyTorch shows by itself.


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

        `wide_precision` is a dtype that PyTorch rounds to even with float64 weights.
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
