"""The cause of a difference in the forward pass: the variant that brings the matches back."""

import math

from .._record import WHOLE_RUN, Edit, Operation, Value
from ._causes import Region, Variant, forward_variants
from ._confirm import NO_ERROR, in_all_layers, restores_matches, size_of_change
from ._fault import Fault, fault_at
from ._matching import Matching, ancestors, first_arithmetic, is_layer_result

MAX_SUSPECTS, _MAX_UPSTREAM = 24, 120
_LAYERS_RUN = 3  # A variant is run only so far past the suspects, to save time.


def suspect_operations(matching: Matching, first: Value) -> list[Operation]:
    """Return the operations that give this suspect and the later ones, up to the next layer.

    Any of them may hold the fault. Those before the faulty one are then right, but are done
    otherwise in JAX, and the fault keeps them from being cleared.
    """
    found: dict[Operation, None] = {}
    for value in matching.suspects():
        if value.position >= first.position:
            found[operation := matching.operations[value.position]] = None
            if len(found) == MAX_SUSPECTS or (operation.applies_weights and len(found) > 1):
                break
    return list(found)


def _upstream(suspects: list[Operation]) -> list[Operation]:
    """Return what the suspects are computed from, back to the last layers, the latest first."""
    values = ancestors((x for operation in suspects for x in operation.inputs), is_layer_result)
    found = [x for x in dict.fromkeys(x.operation for x in values) if x and x not in suspects]
    return sorted(found[:_MAX_UPSTREAM], key=lambda operation: -operation.position)


def _first_new_match(old: Matching, new: Matching, start: int) -> Value | None:
    had = {match.jax_position for match in old.matches.values()}
    gained = (x for x, match in new.matches.items() if match.jax_position not in had)
    return next((x for x in gained if x.uses_params and x.position >= start), None)


def _best_variant(
    matching: Matching, first: Value, variants: list[Variant], window: range
) -> tuple[Variant, Matching] | None:
    """Return the first variant that restores the matches, and the matching of its run.

    If it leaves an error, the rest of its kind are tried too: a nearby constant may fit better.
    """
    best, least = None, math.inf
    for variant in variants:
        if best and (least <= NO_ERROR or variant.kind != best[0].kind):
            break
        new = matching.rerun(variant.edits, window)
        if new and restores_matches(new, first, variant.edits, variant.layers):
            gained = _first_new_match(matching, new, window.start)
            if (error := new.error(gained) if gained else 0) < least:
                best, least = (variant, new), error
    return best


def _extended(matching: Matching, first: Value, variant: Variant) -> dict[Operation, Edit]:
    """Return the variant's edits, repeated in later layers for as long as those then match."""
    edits = in_all_layers(matching, variant, min(each.position for each in variant.edits))
    new = edits != variant.edits and matching.rerun(edits, WHOLE_RUN[first.position :])
    if not new or not restores_matches(new, first, variant.edits, variant.layers):
        return variant.edits
    end = math.inf
    if new.first_suspect:
        before = new.operations[: new.first_suspect.position]
        end = max((x.position for x in before if x.applies_weights), default=0)
    return {each: edit for each, edit in edits.items() if each.position <= end} | variant.edits


def explain_forward(matching: Matching, first: Value) -> Fault | None:
    """Return the fault at the first suspect, if some variant is confirmed as its cause."""
    suspects, operations = suspect_operations(matching, first), matching.operations
    region = Region(suspects, _upstream(suspects), matching.jax_scalars(suspects[0]), operations)
    ends = [x.position + 1 for x in operations[suspects[-1].position + 1 :] if x.applies_weights]
    window = WHOLE_RUN[first.position : ends[_LAYERS_RUN - 1] if len(ends) >= _LAYERS_RUN else None]
    if not (found := _best_variant(matching, first, forward_variants(region), window)):
        return None
    variant, new = found
    place = next((each for each in suspects if each in variant.edits), first_arithmetic(suspects))
    if gained := _first_new_match(matching, new, place.position):
        line = matching.jax_line(new.matches[gained].jax_position)
    else:
        line = matching.jax_line(matching.last_match_before(place) + 1)
    edits = _extended(matching, first, variant)
    size = size_of_change(matching, new, place.position)
    return fault_at(place, "forward", variant.kind, variant.text, size, line, edits)
