"""A wrong eps, whose effect is often so small that there is no suspect.

So other values of eps are tried at each operation whose result is much further from JAX's than its
inputs are.
"""

from .._record import WHOLE_RUN, Operation
from ._causes import Region, eps_variants
from ._confirm import NO_ERROR, in_all_layers, size_of_change
from ._fault import Fault, fault_at
from ._matching import Matching

_USUAL_GROWTH = 3  # Of the error, in one operation that is right.


def _inherited_error(matching: Matching, operation: Operation) -> float | None:
    """Return the error that an operation's inputs account for, or None if one has no match."""
    inputs = [x.origin for x in operation.inputs if x.uses_params and not x.is_weight]
    if not all(x in matching.matches for x in inputs):
        return None
    return max([NO_ERROR, *(_USUAL_GROWTH * matching.error(x) for x in inputs)])


def _adds_no_error(matching: Matching, operation: Operation) -> bool:
    """Whether an operation of another run adds no error of its own in this one."""
    result = matching.activations.get(operation.outputs[0].key)
    inherited = result and result.operation and _inherited_error(matching, result.operation)
    return bool(result and inherited and matching.error(result) <= inherited)


def wrong_eps(matching: Matching, *, exactly: bool) -> Fault | None:
    """Return the first eps that differs. With `exactly`, the other eps must leave no error."""
    for operation in matching.operations:
        result, position = operation.outputs[0], operation.position
        inherited, error = _inherited_error(matching, operation), matching.error(result)
        if inherited is None or not error > inherited or not result.uses_params:
            continue
        goal = NO_ERROR if exactly else min(inherited, error / 10)
        fits = []
        for variant in eps_variants(Region([operation], [], matching.jax_scalars(operation), [])):
            new = matching.rerun(variant.edits, range(position, position + 1))
            if new and new.error(result) <= goal:
                fits.append((variant, new))
        if not fits:
            continue
        variant, new = min(fits, key=lambda fit: fit[1].error(result))
        edits, repeated = variant.edits, in_all_layers(matching, variant, position)
        if repeated != edits and (whole := matching.rerun(repeated, WHOLE_RUN)):
            edits = edits | {x: edit for x, edit in repeated.items() if _adds_no_error(whole, x)}
        line = matching.jax_line(new.nearest[new.activations[result.key]].jax_position)
        size = size_of_change(matching, new, position)
        return fault_at(operation, "forward", variant.kind, variant.text, size, line, edits)
    return None
