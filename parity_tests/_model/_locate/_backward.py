"""The place and the cause of a difference in the gradients, when the activations match."""

import numpy as np

from parity_tests._report import Kind

from .._record import WHOLE_RUN, Edit, Operation, Value, relative_error
from ._causes import Region, Variant, backward_variants
from ._confirm import in_all_layers
from ._fault import Fault, fault_at
from ._forward import MAX_SUSPECTS
from ._matching import Matching, first_arithmetic

_MAX_DETACHES = 8


def _suspect_operations(matching: Matching, first: Value) -> list[Operation]:
    """Return the operations that a wrong gradient came back through, since the last right one."""

    def consumers(value: Value) -> list[Operation]:
        return [each for each in matching.operations if any(x.origin is value for x in each.inputs)]

    found, matched = consumers(first), matching.matched_gradients
    for operation in found:
        for output in operation.outputs:
            is_unmatched = output.gradient_fingerprint is not None and output.key not in matched
            if is_unmatched and len(found) < MAX_SUSPECTS:
                found += [each for each in consumers(output) if each not in found]
    return [each for each in found if not each.rearranges] or found


def _fixed_gradients(old: Matching, edits: dict[Operation, Edit]) -> set[object]:
    """Return the gradients that edits fix, if they fix the first and break no parameter's."""
    new = old.rerun(edits, WHOLE_RUN, backward=True)
    if not new or old.gradient_suspects[0].key in {value.key for value in new.gradient_suspects}:
        return set()
    broken = (old.matched_gradients - new.matched_gradients) & set(old.run.gradients)
    return set() if broken else new.matched_gradients - old.matched_gradients


def _confirmed(matching: Matching, variant: Variant) -> dict[Operation, Edit]:
    """Return a variant's edits if they fix a parameter's gradient: in all layers, if that helps."""
    edits, repeated = variant.edits, in_all_layers(matching, variant, 0)
    fixed = _fixed_gradients(matching, edits)
    more = _fixed_gradients(matching, repeated) if fixed and repeated != edits else fixed
    if len(more) > len(fixed):
        edits, fixed = repeated, more
    return edits if fixed & set(matching.run.gradients) else {}


def _jax_line(matching: Matching, operation: Operation) -> str | None:
    found = (matching.matches[x].jax_position for x in operation.outputs if x in matching.matches)
    return matching.jax_line(next(found, matching.last_match_before(operation) + 1))


def explain_backward(matching: Matching) -> Fault | None:
    """Return the first fault of the backward pass, if it can be placed, with or without a cause."""
    first = next(iter(matching.gradient_suspects), None)
    if first is None or not (suspects := _suspect_operations(matching, first)):
        return None
    in_torch, in_jax = matching.run.gradients, matching.jax_run.gradients
    params = [value.key for value in matching.gradient_suspects if value.key in in_torch]
    size = max((relative_error(in_torch[name], in_jax[name]) for name in params), default=0.0)
    operations = matching.operations
    detaches = [x for x in operations if x.name in ("detach", "data") and x.outputs[0].uses_params]
    detaches.sort(key=lambda each: abs(each.position - suspects[0].position))

    for variant in backward_variants(Region(suspects, detaches[:_MAX_DETACHES], [], operations)):
        if edits := _confirmed(matching, variant):
            place = min(edits, key=lambda each: each.position)
            line = _jax_line(matching, place)
            return fault_at(place, "backward", variant.kind, variant.text, size, line, edits)

    # A sum passes a gradient on unchanged, so it is the last to be blamed.
    place = first_arithmetic(sorted(suspects, key=lambda x: "add" in x.name))
    whose = f"of {first.key}" if first.operation is None else "at this operation's input"
    kind, text = Kind.UNKNOWN, f"the values and later gradients agree, but not that {whose}."
    if not all(np.isfinite(gradient).all() for gradient in in_jax.values()):
        kind, text = Kind.NOT_FINITE, "from here back, JAX's gradient is NaN or infinite."
    return fault_at(place, "backward", kind, text, size, _jax_line(matching, place))
