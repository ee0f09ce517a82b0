"""How much error a right operation may show, and so what a cause may leave of a gap.

A wrong eps often changes so little that there is no suspect. So it is sought at each operation
whose result is much further from JAX's than its inputs are.
"""

import itertools
from collections.abc import Iterator

import numpy as np

from .._runs import TIGHT, UNIT_ROUNDOFF, ModelTrial, Operation, TorchRun, Value, is_rounded
from ._matching import Matching
from ._region import region_of

NO_ERROR = TIGHT * UNIT_ROUNDOFF  # 6e-11, which is more than float64's rounding leaves.
_GAP_LEFT = 1e-3  # The share of a gap that a constant held in float32 may leave.
_USUAL_GROWTH = 3  # Of the error, in one operation that is right.


def activations_in(operation: Operation) -> list[Value]:
    return [x.origin for x in operation.inputs if x.uses_params and not x.is_weight]


def inherited_error(matching: Matching, operation: Operation) -> float | None:
    """Return the error that an operation's inputs account for, or None if one has no match."""
    inputs = activations_in(operation)
    if not all(x in matching.matches for x in inputs):
        return None
    return max([NO_ERROR, *(_USUAL_GROWTH * matching.error(x) for x in inputs)])


def eps_suspects(matching: Matching, *, exactly: bool) -> Iterator[tuple[Operation, float]]:
    """Yield the operations that add error, each with the most that another eps may leave.

    With `exactly`, inherited error is not allowed for.
    """
    first = matching.first_suspect  # A parallel branch must not take the search past it.
    stop = max(x.position for x in region_of(matching, first).suspects) + 1 if first else None
    for operation in matching.operations[:stop]:
        result = operation.outputs[0]
        inherited, error = inherited_error(matching, operation), matching.error(result)
        if inherited is not None and error > inherited and result.uses_params:
            yield operation, NO_ERROR if exactly else min(inherited, error / 10)


def adds_no_error(
    trial: ModelTrial, run: TorchRun, operation: Operation, result: np.ndarray | None
) -> bool:
    """Whether a result is as near to JAX's as the operation's inputs in another run allow."""

    def error(fingerprint: np.ndarray | None) -> float:
        return 1.0 if fingerprint is None else trial.jax_run.forward.nearest(fingerprint, 0)[1]

    inputs = (run.activations.get(x.key) for x in activations_in(operation) if x.operation)
    inherited = max(
        (_USUAL_GROWTH * error(x.fingerprint if x else None) for x in inputs), default=0
    )
    return inherited < 1e-3 and error(result) <= max(NO_ERROR, inherited)


def _has_float32_constants(matching: Matching) -> bool:
    trial = matching.comparison.trial
    scalars = {x for value in trial.jax_run.activations for x in value.scalars}
    in_jax = itertools.chain(scalars, trial.models.jax.fixed_arrays())
    return matching.run.has_float32_constants or any(map(is_rounded, in_jax))


def allowed_error(matching: Matching, gap: float, error: float, inherited: float = 0) -> float:
    """Return the most that may be left of a gap, given the error that is left on the first draw.

    That is float64's rounding, unless a side holds constants in float32. These leave an error of
    their own, and so does the one that the inputs have `inherited` from them.
    """
    gap, allowed = min(gap, 1), max(NO_ERROR, 3 * inherited)
    if error > NO_ERROR / 100 and _has_float32_constants(matching):
        allowed = max(allowed, min(_GAP_LEFT * gap, max(16 * UNIT_ROUNDOFF, 10 * error)))
    return min(allowed, gap / 30)
