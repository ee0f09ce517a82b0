"""Language models that differ in whether they compute the last position, which no loss reads.

One feeds all tokens and drops the last logits, and the other drops the last token first. Then no
activation would have a match. So before the longer side takes a fingerprint, it trims the last
entry from each axis that is as long as the sequence.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from ._batches import is_numeric, map_batch
from ._comparison import LOOSE
from ._fingerprints import is_nontrivial
from ._reference import UNIT_ROUNDOFF
from ._trials import ModelTrial


def _first_activation_matches(trial: ModelTrial) -> bool:
    values = trial.run_torch({}, window=range(100), backward=False).activations.values()
    usable = (x.fingerprint for x in values if x.uses_params and is_nontrivial(x.fingerprint))
    first = next(usable, None)
    return first is None or trial.jax_run.forward.nearest(first, 0)[1] < LOOSE * UNIT_ROUNDOFF


def sequence_length(batch: Any) -> int:
    """Return that of the batch's tokens, or 0 if it has none to trim."""
    leaves: list[Any] = []
    map_batch(leaves.append, batch)
    tokens = (x for x in leaves if is_numeric(x) and np.issubdtype(x.dtype, np.integer))
    length = next((x.shape[1] for x in tokens if x.ndim == 2), 0)
    return length if length >= 3 else 0


def aligned(plain: ModelTrial) -> ModelTrial:
    """Return the trial, with one side trimmed if only that makes them match."""
    if not (length := sequence_length(plain.batch)):
        return plain
    options = plain, replace(plain, torch_trim=length), replace(plain, jax_trim=length)
    return next(filter(_first_activation_matches, options), plain)
