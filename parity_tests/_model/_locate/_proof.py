"""Whether a variant is proven: it closes the gap to JAX, on two draws of the weights.

The gap is measured at a *witness*, an activation that the variant turns into a match, or else at
the loss.
"""

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import numpy as np

from .._record import (
    TIGHT,
    UNIT_ROUNDOFF,
    Edits,
    ModelTrial,
    Operand,
    Operation,
    TorchRun,
    Value,
    is_nontrivial,
    relative_error,
    tensors_in,
)
from ._matching import Matching, edited_run
from ._patch import edits_for

NO_ERROR = TIGHT * UNIT_ROUNDOFF  # 6e-11, which is more than float64's rounding leaves.
_GAP_LEFT = 1e-3  # The share of a gap that a constant held in float32 may leave.
_SAMPLE = 4096
# These mix their inputs as thoroughly as a layer does, so they count as layers here.
_ATTENTION = ("softmax", "matmul", "bmm", "einsum", "scaled_dot_product_attention")


def witness(
    old: Matching, new: Matching, suspect: Value, past: Collection[Operation], layers: int
) -> Value | None:
    """Return the first new match that is computed from a suspect, or None if there is none.

    It must come after the operations in `past`, and after a number of `layers` that are cleared.
    """
    if (start := new.activations.get(suspect.key)) is None or start.fingerprint is None:
        return None
    last, descendants = max(operation.position for operation in past), {start}
    for operation in new.operations[start.position :]:
        if descendants.intersection(operation.inputs):
            descendants.update(operation.outputs)
        results = {x: old.activations.get(x.key) for x in operation.outputs if x in descendants}
        is_layer = operation.applies_weights or operation.name in _ATTENTION
        if is_layer and operation.position > last:
            layers -= any(x in new.cleared and was not in old.cleared for x, was in results.items())
        if layers <= 0 and operation.position >= last:
            for value, was in results.items():
                if value in new.convincing and was not in old.matches:
                    return value
    # Near the end of the model there are too few layers left, and the loss stands in for them.
    return new.run.loss_value if new.loss_agrees and not new.first_suspect else None


def error_of(trial: ModelTrial, run: TorchRun, value: Value) -> float:
    """Return the error that a value of another run has in this one, or NaN if it tells nothing."""
    if run.loss_value and run.loss_value.key == value.key:
        return relative_error(run.loss, trial.jax_run.loss)
    found = run.activations.get(value.key)
    if found is None or found.fingerprint is None or not is_nontrivial(found.fingerprint):
        return math.nan
    return trial.jax_run.forward.nearest(found.fingerprint, 0)[1]


def _is_rounded(numbers: Any) -> bool:
    """Whether some numbers were rounded to float32: they fit in one, but not in half its bits."""
    with np.errstate(all="ignore"):
        significands = np.frexp(np.ravel(numbers)[:_SAMPLE].astype(float))[0]
        return bool(((significands * 2**24 % 1 == 0) & (significands * 2**12 % 1 != 0)).any())


def _has_float32_constants(matching: Matching) -> bool:
    """Whether either side holds a constant in float32, such as a table of positions."""
    trial = matching.comparison.trial
    operands = tensors_in([(x.args, x.kwargs) for x in matching.operations], Operand)
    # The batch is the same on both sides, whatever its dtype was.
    tensors = {x.constant for x in operands if not x.value or x.value.operation}
    in_torch = (x.numpy(force=True).real for x in tensors if x is not None)
    scalars = {x for value in trial.jax_run.activations for x in value.scalars}
    in_jax = itertools.chain(scalars, trial.models.jax.fixed_arrays())
    return any(map(_is_rounded, itertools.chain(in_torch, in_jax)))


def allowed_error(matching: Matching, gap: float, error: float, inherited: float = 0) -> float:
    """Return the most that may be left of a gap, given the error that is left on the first draw.

    That is float64's rounding, unless a side holds constants in float32. These leave an error of
    their own, and so does the one that the inputs have `inherited` from them.
    """
    gap, allowed = min(gap, 1), max(NO_ERROR, 3 * inherited)
    if error > NO_ERROR / 100 and _has_float32_constants(matching):
        allowed = max(allowed, min(_GAP_LEFT * gap, max(16 * UNIT_ROUNDOFF, 10 * error)))
    return min(allowed, gap / 30)


def holds_on_any(
    trials: Iterable[ModelTrial],
    edits: Edits,
    window: range,
    holds: Callable[[ModelTrial, TorchRun], bool],
    *,
    backward: bool = False,
) -> bool:
    """Whether a run with the edits passes a test on one of these trials.

    One is enough, since another may hide the value behind zero weights, or show an earlier fault.
    """
    for trial in trials:
        run = edited_run(trial, edits_for(trial, edits), window, backward=backward)
        if run and holds(trial, run):
            return True
    return False


def closes_gap(
    old: Matching, new: Matching, value: Value, suspect: Value, retrials: Sequence[list[ModelTrial]]
) -> bool:
    """Whether the edits of `new` close the gap at a witness, there and in each list of trials."""
    trial, inputs = old.comparison.trial, old.operations[suspect.position].inputs
    gap, error = error_of(trial, old.run, value), error_of(trial, new.run, value)
    gap = 1 if math.isnan(gap) else gap  # There was no such value before.
    inherited = max((old.error(x) for x in old.last_matches(inputs)), default=0)
    allowed = allowed_error(old, gap, error, inherited)

    def holds(other: ModelTrial, run: TorchRun) -> bool:
        return error_of(other, run, value) <= allowed

    return (
        gap > 0
        and error <= allowed
        and all(
            holds_on_any(trials, new.edits, new.window_around([value]), holds)
            for trials in retrials
        )
    )


def size_of_change(old: Matching, new: Matching, start: int) -> float:
    """Return the relative change in the first activation that differs, from a position on."""
    for value in new.activations.values():
        was = old.activations.get(value.key)
        if was and value.uses_params and value.position >= start:
            field = "sketch" if was.shape == value.shape else "fingerprint"
            one, other = getattr(was, field), getattr(value, field)
            size = 0 if one is None or other is None else relative_error(one, other)
            if size > 1e-14:
                return min(size, 2.0)
    return 0.0
