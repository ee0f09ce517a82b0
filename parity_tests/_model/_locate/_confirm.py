"""Judging a run with a variant in it, and extending the variant to the other layers."""

import re
from collections.abc import Collection

from .._record import (
    TIGHT,
    UNIT_ROUNDOFF,
    Edit,
    Operand,
    Operation,
    Value,
    map_tensors,
    relative_error,
)
from ._causes import Variant
from ._matching import Matching

NO_ERROR = TIGHT * UNIT_ROUNDOFF  # All that float64's rounding may leave.
# These count as layers too, though they have no weights.
_ATTENTION = ("softmax", "matmul", "bmm", "einsum", "scaled_dot_product_attention")


def restores_matches(
    new: Matching, suspect: Value, edited: Collection[Operation], layers: int
) -> bool:
    """Whether an edited run clears a suspect, and so many of the layers computed from it."""
    if (value := new.activations.get(suspect.key)) is None or value.fingerprint is None:
        return False
    last = max(edited, key=lambda operation: operation.position)
    if not layers and value in new.cleared:
        results = (new.activations.get(each.key) for each in last.outputs)
        if last.position < suspect.position or new.cleared.intersection(results):
            return True
    descendants, cleared_layers = {value}, 0
    for operation in new.operations:
        if descendants.intersection(operation.inputs):
            descendants.update(operation.outputs)
        is_layer = operation.applies_weights or operation.name in _ATTENTION
        if is_layer and operation.position > last.position:
            cleared_layers += any(x in descendants and x in new.cleared for x in operation.outputs)
    # Near the end of the model there are too few layers left, and the loss stands in for them.
    return cleared_layers >= max(layers, 1) or (new.loss_agrees and not new.first_suspect)


def call_site(operation: Operation) -> str:
    """Return what an operation has in common with itself in another layer or time step."""
    options = map_tensors(lambda x: len(x.shape), (operation.args, operation.kwargs), Operand)
    module = re.sub(r"(?<![^.])\d+(?![^.])", "*", operation.module)  # As in "blocks.*.attn".
    return repr((module, operation.name, operation.line, options))


def in_all_layers(matching: Matching, variant: Variant, start: int) -> dict[Operation, Edit]:
    """Return a variant's edits, repeated at the same call sites from a position on."""
    edits = {call_site(operation): edit for operation, edit in variant.edits.items()}
    names = {operation.name for operation in variant.edits}
    unedited = (x for x in matching.operations[start:] if x.key not in matching.comparison.edits)
    alike = (x for x in unedited if x.name in names and call_site(x) in edits)
    return {x: edits[call_site(x)] for x in alike} | variant.edits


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
