"""The cause of a difference in the forward pass."""

import itertools
import math
from collections.abc import Iterator

from ._blame import Blame
from ._causes import Scene, Variant, forward_variants
from ._confirm import attempt, change, closes_gap, with_siblings
from ._fault import Fault, fault_at, likeness
from ._torch_tape import Edit, Operation, Value
from ._trials import COARSE, EVERYTHING, EXACT

MOST_SUSPECTS, _MOST_SOURCES, _LAYERS_WATCHED = 24, 120, 3


def suspects_from(blame: Blame, first: Value) -> list[Operation]:
    """Return the operations that may hold a fault, up to the next with weights."""
    found: dict[Operation, None] = {}
    for value in blame.suspects():
        if value.position >= first.position:
            found[operation := blame.operations[value.position]] = None
            if len(found) == MOST_SUSPECTS or (operation.has_weights and len(found) > 1):
                break
    return list(found)


def _sources(suspects: list[Operation]) -> list[Operation]:
    found: list[Operation] = []
    pending = [value for operation in suspects for value in operation.inputs]
    for value in pending:
        operation = value.operation
        if operation and operation not in (*found, *suspects) and len(found) < _MOST_SOURCES:
            found.append(operation)
            pending += [] if operation.has_weights else operation.inputs
    return sorted(found, key=lambda operation: -operation.position)


def _gained_twin(old: Blame, new: Blame, start: int) -> Value | None:
    had = {match.position for match in old.matches.values() if match.is_twin}
    gained = (x for x in new.matches if new.has_twin(x) and new.matches[x].position not in had)
    return next((x for x in gained if x.depends and x.position >= start), None)


def _confirmed(
    blames: list[Blame], first: Value, variants: list[Variant], watch: range
) -> Iterator[tuple[float, Variant, Blame]]:
    """Yield the variants that close the gap, each with the error that is left.

    One that closes it exactly ends the search. After a coarse fit, the rest of its kind are tried.
    """
    kind = None
    for variant in variants:
        if kind not in (None, variant.kind):
            return
        tried = attempt(blames[0], variant.edits, watch)
        for blame in blames if tried else ():
            assert tried
            if closes_gap(new := blame.of(tried.run), first, variant.edits, variant.layers):
                twin = _gained_twin(blame, new, watch.start)
                yield new.matches[twin].error if twin else 0, variant, new
                if blame.grain == EXACT:
                    return
                kind = variant.kind
                break


def _in_every_layer(blame: Blame, first: Value, variant: Variant) -> dict[Operation, Edit]:
    """Return the variant's edits, and the same in other layers as far as the twins go on."""
    edits = with_siblings(blame, variant, min(each.position for each in variant.edits))
    new = edits != variant.edits and attempt(blame, edits, EVERYTHING[first.position :])
    if not new or not closes_gap(new, first, variant.edits, variant.layers):
        return variant.edits
    end = math.inf
    if bad := next(new.suspects(), None):
        end = max((x.position for x in new.operations[: bad.position] if x.has_weights), default=0)
    return {each: edit for each, edit in edits.items() if each.position <= end} | variant.edits


def explain_forward(blame: Blame, first: Value) -> Fault | None:
    """Return the cause of the first difference, if one is confirmed."""
    suspects = suspects_from(blame, first)
    scene = Scene(suspects, _sources(suspects), blame.numbers(suspects[0]), blame.operations)
    blames = [blame]
    if blame.grain == EXACT and not (coarse := Blame(blame.comparison, COARSE)).is_harmless(first):
        blames.append(coarse)
    later = (x.position + 1 for x in blame.operations[suspects[-1].position + 1 :] if x.has_weights)
    watch = EVERYTHING[
        first.position : next(itertools.islice(later, _LAYERS_WATCHED - 1, None), None)
    ]
    if not (found := list(_confirmed(blames, first, forward_variants(scene), watch))):
        return None
    _, variant, new = min(found, key=lambda each: each[0])
    place = next((each for each in suspects if each in variant.edits), blame.culprit(suspects))
    twin = _gained_twin(blame, new, place.position)
    line = blame.jax_line(new.matches[twin].position if twin else blame.anchor(place) + 1)
    edits = _in_every_layer(blames[-1], first, variant)
    modules = [each.module for each in edits if likeness(each) == likeness(place)]
    size = change(blame, new, place.position)
    return fault_at(place, "forward", variant.kind, variant.text, size, line, modules, edits)
