"""How far from the wide run JAX may land: a few times as far as PyTorch does, in as few bits."""

import numpy as np

from .._runs import norm
from ._programs import SINGLE
from ._record import AS_TRAINED, LOSS, PrecisionRecord

MARGIN = 4.0
_FEW = 8  # The error of so few numbers may be small by chance, so their margin is twice as wide.


class Tolerance:
    """The errors that are expected of a port whose arithmetic has this rounding.

    They are the larger of PyTorch's as trained and with that rounding. So a port in bfloat16 is not
    held to the errors of PyTorch in float32 or float16. A port in float32 is held to float32's.
    """

    def __init__(self, record: PrecisionRecord, rounding: int, *, is_exact: bool) -> None:
        runs = [str(rounding)] if is_exact and rounding == SINGLE else [str(rounding), AS_TRAINED]
        self._wide = {LOSS: np.array(record.loss), **record.gradients}
        sizes = np.array(list(map(norm, self._wide.values())))
        # One that should be zero, as that of a key's bias, is measured against the others.
        self._sizes = dict(zip(self._wide, np.maximum(sizes, 1e-3 * sizes[1:].max()), strict=True))
        errors = np.max([_finite(record.errors[run]) for run in runs], 0)
        self._expected = {
            name: max(error, 2.0 ** -(rounding + 1) * self._sizes[name])
            for name, error in zip(self._wide, errors, strict=True)
        }
        summaries = np.max([_finite(record.summary_errors[run]) for run in runs], 0)
        # Float32 needs no margin here. A fault then shows where it begins, and not a layer later.
        margin = 1 if runs == [str(SINGLE)] else MARGIN
        self.summaries = margin * np.maximum(summaries, [2.0**-rounding, 2e-6])

    def expected(self, name: str) -> float:
        """Return the error that is expected of a gradient, as a share of its size."""
        return float(self._expected[name] / (self._sizes[name] or 1))

    def allowed(self, name: str) -> float:
        """Likewise for the error that is allowed."""
        return MARGIN * (1 + _FEW / max(self._wide[name].size, 1)) * self.expected(name)

    def errors(self, loss: float, gradients: dict[str, np.ndarray]) -> dict[str, float]:
        """Return the errors of JAX's run likewise, in the order of the weights' first use."""
        found = {LOSS: loss, **gradients}
        distances = {name: norm(found[name] - x) for name, x in self._wide.items() if name in found}
        return {name: float(x / (self._sizes[name] or 1)) for name, x in distances.items()}

    def failing(self, errors: dict[str, float]) -> list[str]:
        return [name for name, error in errors.items() if not error <= self.allowed(name)]


def _finite(errors: np.ndarray) -> np.ndarray:
    """An overflow in PyTorch, as in float16, excuses nothing."""
    return np.nan_to_num(errors, nan=0, posinf=0)
