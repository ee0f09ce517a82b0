"""Language models that differ in whether they compute the last position, which no loss reads.

One feeds all tokens and drops the last logits, and the other drops the last token first. Then no
value would have a twin, so the longer side's fingerprints leave that position out.
"""

from typing import Any

import numpy as np

from ._batches import is_numeric, mapped
from ._trials import COARSE, GIVEN, ROUNDING, Bench, Lengths, Trial
from ._twins import is_telling

_FIRST_OPERATIONS = range(100)


def _starts_alike(trial: Trial) -> bool:
    values = trial.torch({}, _FIRST_OPERATIONS, backward=False).values.values()
    first = next((x.summary for x in values if x.depends and is_telling(x.summary)), None)
    return first is None or trial.jax.forward.nearest(first, 0)[1] < COARSE * ROUNDING


def aligned_trial(bench: Bench, batch: Any, number: int) -> Trial:
    """Return the trial of the given weights, with the lengths at which its first values agree."""
    leaves: list[Any] = []
    mapped(leaves.append, batch)
    tokens = (x for x in leaves if is_numeric(x) and np.issubdtype(x.dtype, np.integer))
    length = next((x.shape[1] for x in tokens if x.ndim == 2), 0)
    plain = Trial(bench, GIVEN, batch, number, Lengths())
    if length < 3 or _starts_alike(plain):
        return plain
    others = (
        Trial(bench, GIVEN, batch, number, x) for x in (Lengths(length, 0), Lengths(0, length))
    )
    return next(filter(_starts_alike, others), plain)
