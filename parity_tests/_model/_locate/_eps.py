"""A wrong eps, whose effect is often so small that there is no suspect.

So other values of eps are tried at each operation whose result is much further from JAX's than its
inputs are.
"""

from .._record import ModelTrial, Operation, TorchRun, Value
from ._causes import Region, eps_variants
from ._fault import Fault, fault_at
from ._matching import Matching
from ._proof import NO_ERROR, holds_on_any, size_of_change
from ._region import region_of

_USUAL_GROWTH = 3  # Of the error, in one operation that is right.


def _activations_in(operation: Operation) -> list[Value]:
    return [x.origin for x in operation.inputs if x.uses_params and not x.is_weight]


def inherited_error(matching: Matching, operation: Operation) -> float | None:
    """Return the error that an operation's inputs account for, or None if one has no match."""
    inputs = _activations_in(operation)
    if not all(x in matching.matches for x in inputs):
        return None
    return max([NO_ERROR, *(_USUAL_GROWTH * matching.error(x) for x in inputs)])


def _holds_again(new: Matching, operation: Operation, draws: list[ModelTrial]) -> bool:
    """Whether the operation adds no error of its own with other weights either."""
    inputs, result = _activations_in(operation), operation.outputs[0]

    def holds(trial: ModelTrial, run: TorchRun) -> bool:
        def error(value: Value) -> float:  # A variance may have too few entries for `error_of`.
            found = getattr(run.activations.get(value.key), "fingerprint", None)
            return 1.0 if found is None else trial.jax_run.forward.nearest(found, 0)[1]

        inherited = max((_USUAL_GROWTH * error(x) for x in inputs if x.operation), default=0)
        return inherited < 1e-3 and error(result) <= max(NO_ERROR, inherited)

    return holds_on_any(draws, new.edits, new.window_around([*inputs, result]), holds)


def wrong_eps(matching: Matching, draws: list[ModelTrial], *, exactly: bool) -> Fault | None:
    """Return the first eps that differs. With `exactly`, inherited error is not allowed for."""
    first = matching.first_suspect  # A parallel branch must not take the search past it.
    stop = max(x.position for x in region_of(matching, first).suspects) + 1 if first else None
    for operation in matching.operations[:stop]:
        result, position = operation.outputs[0], operation.position
        inherited, error = inherited_error(matching, operation), matching.error(result)
        if inherited is None or not error > inherited or not result.uses_params:
            continue
        goal = NO_ERROR if exactly else min(inherited, error / 10)
        fits = []
        for variant in eps_variants(Region([operation], [], matching.jax_scalars(operation))):
            new = matching.rerun([variant.edits], range(position, position + 1))
            if new and new.error(result) <= goal:
                fits.append((variant, new))
        if not fits:
            continue
        variant, new = min(fits, key=lambda fit: fit[1].error(result))
        if _holds_again(new, operation, draws):
            line = matching.jax_line(new.nearest[new.activations[result.key]].jax_position)
            text, size = variant.sentence("result"), size_of_change(matching, new, position)
            fault = fault_at(operation, "forward", variant.kind, text, size, line, variant.edits)
            return fault._replace(is_default=True)
    return None
