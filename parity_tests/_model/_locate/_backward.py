"""The place and the cause of a difference in the gradients, when the activations match."""

import numpy as np

from parity_tests._report import Kind

from .._record import (
    WHOLE_RUN,
    Edit,
    ModelTrial,
    Operation,
    Site,
    TorchRun,
    Value,
    norm,
    relative_error,
)
from ._budget import runs_allowed
from ._causes import Region, Variant, backward_variants
from ._fault import Fault, fault_at, repeated_at
from ._matching import Matching, first_arithmetic
from ._proof import allowed_error, holds_on_any
from ._region import MAX_SUSPECTS, routed_block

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


def _fixed_gradients(old: Matching, new: Matching | None) -> set[object]:
    """Return the gradients that a run fixes, if it fixes the first and breaks no parameter's."""
    if not new or old.gradient_suspects[0].key in {value.key for value in new.gradient_suspects}:
        return set()
    broken = (old.matched_gradients - new.matched_gradients) & set(old.run.gradients)
    return set() if broken else new.matched_gradients - old.matched_gradients


def _closes_gap(old: Matching, new: Matching, name: str, draws: list[ModelTrial]) -> bool:
    """Whether the edits of `new` close the gap in a parameter's gradient, on two draws."""

    def error(trial: ModelTrial, run: TorchRun) -> float:
        return relative_error(run.gradients[name], trial.jax_run.gradients[name])

    trial = old.comparison.trial
    allowed = allowed_error(old, error(trial, old.run), error(trial, new.run))
    return error(trial, new.run) <= allowed and holds_on_any(
        draws,
        new.edits,
        WHOLE_RUN[len(new.operations) :],
        lambda *x: error(*x) <= allowed,
        backward=True,
    )


def _proven(old: Matching, variant: Variant, draws: list[ModelTrial]) -> dict[Operation, Edit]:
    """Return a variant's edits if they fix a parameter's gradient: in all layers, if that helps."""
    block = routed_block(old.operations, next(iter(variant.edits)).position)
    edits = repeated_at(block, variant.edits) | dict(variant.edits)  # For each expert.
    if not (fixed := _fixed_gradients(old, new := old.rerun([edits], WHOLE_RUN, backward=True))):
        return {}
    unedited = (each for each in old.operations if each.key not in old.edits)
    if (repeated := repeated_at(unedited, edits) | edits) != edits:
        whole = old.rerun([repeated], WHOLE_RUN, backward=True)
        if len(more := _fixed_gradients(old, whole)) > len(fixed):
            edits, fixed, new = repeated, more, whole
    in_torch, in_jax = old.run.gradients, old.jax_run.gradients
    names = [name for name in in_torch if name in fixed]
    name = max(names, key=lambda x: norm(in_torch[x] - in_jax[x]), default=None)
    return edits if new and name and _closes_gap(old, new, name, draws) else {}


def _first_nan(matching: Matching, suspects: list[Operation]) -> Site | None:
    """Return where JAX's backward pass gives NaN, after the last gradients that match."""
    matches = (matching.gradient_matches.get(x) for each in suspects for x in each.outputs)
    start = min((match.jax_position for match in matches if match), default=0)
    values = matching.jax_run.backward_values
    sites = (x.site for x in values[start:] + values[:start] if np.isnan(x.fingerprint).any())
    return next(sites, None)


def _jax_line(matching: Matching, operation: Operation) -> str | None:
    found = (matching.matches[x].jax_position for x in operation.outputs if x in matching.matches)
    return matching.jax_line(next(found, matching.last_match_before(operation) + 1))


def explain_backward(matching: Matching, draws: list[ModelTrial]) -> Fault | None:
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

    block = routed_block(operations, suspects[0].position)
    region = Region(suspects, [], [], operations, block, detaches[:_MAX_DETACHES])
    for variant in backward_variants(region)[: runs_allowed(matching, WHOLE_RUN) // 2]:
        if edits := _proven(matching, variant, draws):
            place = min(edits, key=lambda each: each.position)
            text, line = variant.sentence("gradient"), _jax_line(matching, place)
            return fault_at(place, "backward", variant.kind, text, size, line, edits)

    # A sum passes a gradient on unchanged, so it is the last to be blamed.
    place = first_arithmetic(sorted(suspects, key=lambda x: "add" in x.name))
    whose = f"of {first.key}" if first.operation is None else "at this operation's input"
    kind, text = Kind.UNKNOWN, f"the values and later gradients agree, but not that {whose}."
    line = _jax_line(matching, place)
    if not all(np.isfinite(gradient).all() for gradient in in_jax.values()):
        kind, text = Kind.NOT_FINITE, "from here back, JAX's gradient is not finite."
        if site := _first_nan(matching, suspects):
            kind, line = Kind.NAN, site.line or line
            text = (
                f"the values agree, but JAX's backward pass gives NaN in a {site.name} for this "
                "line, and PyTorch's does not. Look for a norm, a root or a logarithm at 0, also "
                "in the branch that a `where` does not take."
            )
    return fault_at(place, "backward", kind, text, size, line)
