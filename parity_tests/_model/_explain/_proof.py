"""Whether a variant is proven: it closes the gap to JAX, on two draws of the weights.

The gap is measured at a *witness*, an activation that the variant turns into a match, or else at
the loss.
"""

import math
from collections.abc import Callable, Collection, Iterable, Sequence

from .._locate import Matching, allowed_error, edited_run
from .._runs import Edits, ModelTrial, Operation, TorchRun, Value, is_nontrivial, relative_error
from ._patch import edits_for

# These mix their inputs as thoroughly as a layer does, so they count as layers here.
ATTENTION = ("softmax", "matmul", "bmm", "einsum", "scaled_dot_product_attention")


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
        is_layer = operation.applies_weights or operation.name in ATTENTION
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


def size_of_change(old: TorchRun, new: TorchRun, start: int) -> float:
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
