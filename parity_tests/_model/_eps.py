"""A wrong eps, whose effect is often so small that later values still have twins.

So it is looked for in another way: at each operation that makes the error jump.
"""

import math

from ._blame import Blame, origin
from ._causes import Scene, eps_variants
from ._confirm import attempt, change, with_siblings
from ._fault import Fault, fault_at
from ._torch_tape import Operation
from ._trials import EVERYTHING, EXACT, ROUNDING

_JUMP = 3


def _allowed(blame: Blame, operation: Operation) -> float | None:
    """Return the error that an operation's inputs account for, or None if one has no twin."""
    inputs = [origin(x) for x in operation.inputs if x.depends and not x.is_weight]
    if not all(map(blame.has_twin, inputs)):
        return None
    return max([EXACT * ROUNDING, *(_JUMP * blame.matches[x].error for x in inputs)])


def _error(blame: Blame, operation: Operation) -> float:
    match = blame.matches.get(blame.by_key.get(operation.outputs[0].key, operation.outputs[0]))
    return match.error if match else math.nan


def wrong_eps(blame: Blame, *, exactly: bool) -> Fault | None:
    """Return the first eps that differs. `exactly` asks that the other eps leaves no error."""
    for operation in blame.operations:
        allowed, error = _allowed(blame, operation), _error(blame, operation)
        if allowed is None or not error > allowed or not operation.outputs[0].depends:
            continue
        enough = EXACT * ROUNDING if exactly else min(allowed, error / 10)
        watch, tried = range(operation.position, operation.position + 1), []
        for variant in eps_variants(Scene([operation], [], blame.numbers(operation), [])):
            if (new := attempt(blame, variant.edits, watch)) and _error(new, operation) <= enough:
                tried.append((_error(new, operation), variant, new))
        if not tried:
            continue
        _, variant, new = min(tried, key=lambda each: each[0])
        edits = with_siblings(blame, variant, operation.position)
        everywhere = edits != variant.edits and attempt(blame, edits, EVERYTHING)
        edits = variant.edits | {
            each: edit
            for each, edit in edits.items()
            if everywhere and _is_mended(everywhere, everywhere.operations[each.position])
        }
        line = blame.jax_line(new.matches[new.by_key[operation.outputs[0].key]].position)
        size, modules = change(blame, new, operation.position), [each.module for each in edits]
        return fault_at(
            operation, "forward", variant.kind, variant.text, size, line, modules, edits
        )
    return None


def _is_mended(blame: Blame, operation: Operation) -> bool:
    return _error(blame, operation) <= (_allowed(blame, operation) or -1)
