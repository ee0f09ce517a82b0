"""Whether the loss and the gradients of a trial agree, within a measured tolerance.

The tolerance is a margin times the rounding error, which is how far a result moves when PyTorch
runs again with every operation's result rounded as in float32.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ._fingerprints import norm
from ._operations import Edits
from ._reference import FLOAT32_BITS, UNIT_ROUNDOFF, RoundingErrors, TorchRun
from ._trials import ModelTrial

# The two margins. The verdict's lets a right port hold constants in float32. A port that holds none
# agrees within the tight one, at which a small fault shows in the very operation that has it.
LOOSE = 16.0
TIGHT = LOOSE / 2**14
_NEAR_MISS = 1e-2


class Comparison:
    """A trial's JAX run, beside its PyTorch run with the edits that have been confirmed so far."""

    def __init__(self, trial: ModelTrial, edits: Edits, *, backward: bool = True) -> None:
        self.trial, self.edits = trial, edits
        is_plain = backward and not edits
        self.run = trial.torch_run if is_plain else trial.run_torch(edits, backward=backward)
        self._rounding_errors: dict[int, RoundingErrors] = {}

    def rounding_errors(self, bits: int = FLOAT32_BITS) -> RoundingErrors:
        """Return what changes in PyTorch's run if every result is rounded."""
        if bits not in self._rounding_errors:
            trial = self.trial
            self._rounding_errors[bits] = trial.torch.rounding_errors(trial, self.run, bits)
        return self._rounding_errors[bits]

    def _agrees(
        self, read: Callable[[Any], Any], run: TorchRun, margin: float, least_error: float = 0
    ) -> bool:
        """Whether `run` and JAX agree on what `read` takes from a run, or from rounding errors."""
        distance, size = norm(read(run) - read(self.trial.jax_run)), norm(read(run))
        if distance == np.inf:
            return False
        if distance <= margin * max(UNIT_ROUNDOFF * size, least_error):
            return True  # Most right ports end here, with no rounded run.
        # Rounding errors can cancel by chance, so a near miss is measured twice more, with one and
        # two bits fewer and the result scaled back.
        for fewer in range(3 if margin == LOOSE and distance < _NEAR_MISS * size else 1):
            error = read(self.rounding_errors(FLOAT32_BITS - fewer)) / 2**fewer
            if distance <= margin * error < np.inf:
                return True
        return False

    def loss_agrees(self, margin: float, run: TorchRun | None = None) -> bool:
        """Whether JAX's loss is that of `run`, which by default is the comparison's own."""
        return self._agrees(lambda each: each.loss, run or self.run, margin)

    @functools.cached_property
    def _least_error(self) -> float:
        """The rounding error allowed to a gradient that should be zero, as a key's bias has."""
        return 1e-3 * UNIT_ROUNDOFF * max(map(norm, self.run.gradients.values()))

    def gradient_agrees(self, name: str, margin: float, run: TorchRun | None = None) -> bool:
        """Likewise for the gradient of a parameter."""
        return self._agrees(lambda x: x.gradients[name], run or self.run, margin, self._least_error)

    def agrees(self, margin: float) -> bool:
        """Whether the loss and every gradient agree. With `LOOSE`, this is the verdict."""
        gradients = (self.gradient_agrees(name, margin) for name in self.run.gradients)
        return self.loss_agrees(margin) and all(gradients)
