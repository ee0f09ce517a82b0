"""Running PyTorch with an edit, and judging whether that closes the gap."""

import contextlib
import warnings
from collections.abc import Collection, Mapping

from ._blame import Blame
from ._causes import Variant
from ._fault import likeness, with_edits
from ._torch_tape import Edit, Operation, Value
from ._twins import gap

_MIXING = ("softmax", "matmul", "bmm", "einsum", "scaled_dot_product_attention")


def attempt(
    blame: Blame, edits: Mapping[Operation, Edit], watch: range, *, backward: bool = False
) -> Blame | None:
    """Run PyTorch with more edits. Return None if they do not fit its tensors."""
    comparison, more = blame.comparison, {each.key: edit for each, edit in edits.items()}
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
        run = comparison.trial.torch(with_edits(comparison.edits, more), watch, backward=backward)
        return blame.of(run)
    return None


def closes_gap(new: Blame, first: Value, edited: Collection[Operation], layers: int) -> bool:
    """Whether an edited run has twins again, from the first bad value to some layers further on."""
    if (value := new.by_key.get(first.key)) is None or value.summary is None:
        return False
    last = max(edited, key=lambda operation: operation.position)
    if not layers and value in new.vouched:
        results = (new.by_key.get(each.key) for each in last.outputs)
        if last.position < first.position or new.vouched.intersection(results):
            return True
    computed, agreeing = {value}, 0
    for operation in new.operations:
        if computed.intersection(operation.inputs):
            computed.update(operation.outputs)
        if operation.position > last.position and (
            operation.has_weights or operation.name in _MIXING
        ):
            agreeing += any(x in computed and x in new.vouched for x in operation.outputs)
    return agreeing >= max(layers, 1) or (new.loss_agrees and not any(new.suspects()))


def with_siblings(blame: Blame, variant: Variant, start: int) -> dict[Operation, Edit]:
    """Extend a variant to the same operations in other layers and time steps."""
    edits = {likeness(operation): edit for operation, edit in variant.edits.items()}
    names = {operation.name for operation in variant.edits}
    fresh = (x for x in blame.operations[start:] if x.key not in blame.comparison.edits)
    alike = (x for x in fresh if x.name in names and likeness(x) in edits)
    return {x: edits[likeness(x)] for x in alike} | variant.edits


def change(old: Blame, new: Blame, start: int) -> float:
    """Return how much some edits changed the first value that they changed, from a position on."""
    for value in new.values:
        was = old.by_key.get(value.key)
        if was and value.depends and value.position >= start:
            field = "sketch" if was.shape == value.shape else "summary"
            one, other = getattr(was, field), getattr(value, field)
            if one is not None and other is not None and (size := gap(one, other)) > 1e-14:
                return min(size, 2.0)
    return 0.0
