"""The place and the cause of a difference in the gradients, when the values agree."""

import numpy as np

from parity_tests._report import Kind

from ._blame import Blame
from ._causes import Scene, Variant, backward_variants
from ._confirm import attempt, with_siblings
from ._fault import Fault, fault_at
from ._forward import MOST_SUSPECTS
from ._torch_tape import Edit, Operation, Value
from ._trials import EVERYTHING
from ._twins import gap

_MOST_STOPS = 8


def _readers(blame: Blame, value: Value) -> list[Operation]:
    """Return the operations that a gradient came through, since the last that has a twin."""
    found = blame.consumers(value)
    for operation in found:
        for output in operation.outputs:
            is_unproven = output.gradient is not None and output.key not in blame.proven_gradients
            if is_unproven and len(found) < MOST_SUSPECTS:
                found += [each for each in blame.consumers(output) if each not in found]
    return [each for each in found if not each.rearranges] or found


def _mended(blame: Blame, edits: dict[Operation, Edit]) -> set[object]:
    """Return the gradients that some edits mend, if they mend the first and spoil no weight's."""
    new = attempt(blame, edits, EVERYTHING, backward=True)
    if not new or blame.wrong_gradients[0].key in {value.key for value in new.wrong_gradients}:
        return set()
    spoilt = (blame.proven_gradients - new.proven_gradients) & set(blame.run.gradients)
    return set() if spoilt else new.proven_gradients - blame.proven_gradients


def _confirmed(blame: Blame, variant: Variant) -> dict[Operation, Edit]:
    """Return a variant's edits, in every layer if that mends more, if they mend some weight."""
    if not (mended := _mended(blame, variant.edits)):
        return {}
    edits = with_siblings(blame, variant, 0)
    if edits != variant.edits and len(more := _mended(blame, edits)) > len(mended):
        return edits if more & set(blame.run.gradients) else {}
    return variant.edits if mended & set(blame.run.gradients) else {}


def _jax_line(blame: Blame, operation: Operation) -> str | None:
    twins = [blame.matches[x].position for x in operation.outputs if blame.has_twin(x)]
    return blame.jax_line(twins[0] if twins else blame.anchor(operation) + 1)


def explain_backward(blame: Blame) -> Fault:
    """Return the first fault of the backward pass, with its cause if one is confirmed."""
    ours, theirs = blame.run.gradients, blame.comparison.trial.jax.gradients
    weights = [value.key for value in blame.wrong_gradients if value.key in ours]
    size = max((gap(ours[name], theirs[name]) for name in weights), default=0.0)
    first = blame.wrong_gradients[0]
    suspects = _readers(blame, first)
    stops = [x for x in blame.operations if x.name in ("detach", "data") and x.outputs[0].depends]
    stops.sort(key=lambda each: abs(each.position - suspects[0].position))

    for variant in backward_variants(Scene(suspects, stops[:_MOST_STOPS], [], blame.operations)):
        if edits := _confirmed(blame, variant):
            place = min(edits, key=lambda each: each.position)
            line, modules = _jax_line(blame, place), [each.module for each in edits]
            return fault_at(
                place, "backward", variant.kind, variant.text, size, line, modules, edits
            )

    place = blame.culprit(
        sorted(suspects, key=lambda x: "add" in x.name)
    )  # A sum only passes it on.
    whose = f"of {first.key}" if first.operation is None else "at this operation's input"
    kind, text = (
        Kind.UNKNOWN,
        f"the values and later gradients agree, but not the gradient {whose}.",
    )
    if not all(np.isfinite(gradient).all() for gradient in theirs.values()):
        kind, text = Kind.NOT_FINITE, "from here back, JAX's gradient is NaN or infinite."
    return fault_at(place, "backward", kind, text, size, _jax_line(blame, place))
