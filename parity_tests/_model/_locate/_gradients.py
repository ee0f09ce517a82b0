"""The place of a difference in the gradients, when the activations match."""

from collections.abc import Mapping

import numpy as np

from parity_tests._report import Kind

from .._runs import Edit, Operation, Site, Value, relative_error
from ._fault import Fault, fault_at
from ._matching import Matching, first_arithmetic
from ._region import MAX_SUSPECTS, Region, routed_block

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


def gradient_region(matching: Matching) -> Region | None:
    """Return where the first fault of the backward pass lies, if it can be placed."""
    first = next(iter(matching.gradient_suspects), None)
    if first is None or not (suspects := _suspect_operations(matching, first)):
        return None
    operations = matching.operations
    detaches = [x for x in operations if x.name in ("detach", "data") and x.outputs[0].uses_params]
    detaches.sort(key=lambda each: abs(each.position - suspects[0].position))
    block = routed_block(operations, suspects[0].position)
    return Region(suspects, [], [], operations, block, detaches[:_MAX_DETACHES])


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


def gradient_fault(
    matching: Matching,
    place: Operation,
    kind: Kind,
    text: str,
    edits: Mapping[Operation, Edit] | None = None,
    line: str | None = None,
) -> Fault:
    """Describe a fault of the backward pass. Its size is that of the worst suspect gradient."""
    in_torch, in_jax = matching.run.gradients, matching.jax_run.gradients
    params = [value.key for value in matching.gradient_suspects if value.key in in_torch]
    size = max((relative_error(in_torch[name], in_jax[name]) for name in params), default=0.0)
    return fault_at(place, "backward", kind, text, size, line or _jax_line(matching, place), edits)


def unexplained_gradient(matching: Matching, region: Region) -> Fault:
    """Return the fault in a region, when no variant explains it."""
    first, suspects = matching.gradient_suspects[0], region.suspects
    # A sum passes a gradient on unchanged, so it is the last to be blamed.
    place = first_arithmetic(sorted(suspects, key=lambda x: "add" in x.name))
    whose = f"of {first.key}" if first.operation is None else "at this operation's input"
    kind, text = Kind.UNKNOWN, f"the values and later gradients agree, but not that {whose}."
    line = None
    if not all(np.isfinite(gradient).all() for gradient in matching.jax_run.gradients.values()):
        kind, text = Kind.NOT_FINITE, "from here back, JAX's gradient is not finite."
        if site := _first_nan(matching, suspects):
            kind, line = Kind.NAN, site.line
            text = (
                f"the values agree, but JAX's backward pass gives NaN in a {site.name} for this "
                "line, and PyTorch's does not. Look for a norm, a root or a logarithm at 0, also "
                "in the branch that a `where` does not take."
            )
    return gradient_fault(matching, place, kind, text, line=line)
