"""The place of a forward difference that has no known cause, and what each side does there."""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from _optax_ext_common import some
from optax_ext._runs import positions
from parity_tests._report import Kind

from .._runs import Edit, Operation, Value, relative_error
from ._fault import Fault, fault_at, is_in_caller
from ._matching import Matching, ancestors, first_arithmetic, is_layer_result
from ._region import region_of, unmatched_ancestors

_MAX_LISTED, _MAX_LINES, _NEAR = 16, 6, 100
_SELECTING = ("gather", "slice", "dynamic_slice", "concatenate")


def _by_line(operations: Iterable[tuple[str, str | None]]) -> list[str]:
    """Return "file:line: names" for each line's operations."""
    lines = itertools.groupby(itertools.islice(operations, _MAX_LISTED), lambda each: each[1])
    texts = (f"{line or 'no line'}: {', '.join(name for name, _ in each)}" for line, each in lines)
    return list(itertools.islice(texts, _MAX_LINES))


def _with_operations(
    fault: Fault, matching: Matching, last: list[Operation], jax_positions: range
) -> Fault:
    """Add what each side runs from the last matching values to the first that differs."""
    in_torch = unmatched_ancestors(matching, [x for each in last for x in each.outputs])
    matched = {match.jax_position for match in matching.matches.values()}
    sites = (matching.jax_run.activations[i].site for i in jax_positions if i not in matched)
    finding = dataclasses.replace(
        fault.finding,
        torch_operations=_by_line((x.name, x.line) for x in in_torch),
        jax_operations=_by_line((x.name, x.line) for x in sites if x.feeds_loss),
    )
    return fault._replace(finding=finding)


def _not_finite(matching: Matching, place: Operation, start: int) -> Fault:
    """Return the fault of a JAX loss that is NaN or infinite."""
    for value in matching.jax_run.activations[start:]:
        if np.isnan(value.fingerprint).any():
            text = f"JAX's {value.site.name} gives NaN, and so does its loss. PyTorch's is finite."
            return fault_at(place, "forward", Kind.NAN, text, np.inf, value.site.line)
    text = f"JAX's loss is {matching.jax_run.loss}. This is the first result that it lacks."
    return fault_at(place, "forward", Kind.NOT_FINITE, text, np.inf, matching.jax_line(start))


def _next_selection(matching: Matching, start: int) -> int:
    """Return the position of JAX's next unmatched gather, slice or concatenation, or `start`."""
    matched = {match.jax_position for match in matching.matches.values()}
    near = enumerate(matching.jax_run.activations[start : start + _NEAR], start)
    return next((i for i, x in near if x.site.name in _SELECTING and i not in matched), start)


def destinations(matching: Matching, operation: Operation) -> str:
    """Say where a converter puts the weights of an operation, or of the last layers before it."""
    pieces = matching.comparison.trial.models.jax.mapping.placed
    results = filter(is_layer_result, ancestors(operation.outputs, is_layer_result))
    inputs = (x for result in results if result.operation for x in result.operation.inputs)
    weights = [x for x in ancestors(x for x in inputs if x.is_weight) if not x.operation]
    places = []
    for name in dict.fromkeys(x.key for x in sorted(weights, key=lambda x: len(x.shape) < 2)):
        own = sorted((x for x in pieces if x.name == name), key=lambda x: positions(x.source)[0])
        if own:
            places.append(f"{name} in {' + '.join(x.path for x in own)}")
    return f" The converter puts {some(places, 4)}." if places else ""


class Difference(NamedTuple):
    """Where the sides part. `start`, `end` and `jax_position` are positions in JAX's run.

    Attributes:
        suspects: The operations that may hold the fault.
        edits: A patch that gets past it, if one has been found.
    """

    matching: Matching
    first: Value
    suspects: list[Operation]
    place: Operation
    size: float
    start: int
    end: int
    jax_position: int
    edits: Mapping[Operation, Edit]

    def fault(self, seen: str = "") -> Fault:
        """Describe it. `seen` is what else is known of JAX's value."""
        matching, first, suspects, place, size, start, end, jax_position, edits = self
        in_torch, in_jax = matching.run.loss, matching.jax_run.loss
        if not edits and not np.isfinite(in_jax):
            return _not_finite(matching, place, start)
        text = "this is the first result that JAX lacks, and no known cause fits."
        if not edits:
            text += " If the port only takes another route here, the fault lies further on."
        elif suspects[-1].position > place.position:
            text += f" The fault lies no later than {suspects[-1].name} at {suspects[-1].line}."
        if not any(each.applies_weights for each in matching.operations[first.position :]):
            text += f" The loss is {in_torch:.9g} in PyTorch and {in_jax:.9g} in JAX."
            size = relative_error(in_torch, in_jax)
        seen += destinations(matching, place)
        line = matching.jax_line(jax_position)
        fault = fault_at(place, "forward", Kind.UNKNOWN, text + seen, size, line, edits)
        start = min(start, matching.last_match_before(place) + 1)
        return _with_operations(fault, matching, suspects, range(start, end))


def first_difference(matching: Matching, first: Value) -> Difference:
    """Place the difference at a suspect, going by the two runs alone."""
    suspects = [x for x in region_of(matching, first).suspects if x.position >= first.position]
    place, end = first_arithmetic(suspects), len(matching.jax_run.activations)
    start = jax_position = matching.last_match_before(suspects[0]) + 1
    if is_in_caller(suspects[0], place):  # The submodule is given an input that already differs.
        place, jax_position = suspects[0], _next_selection(matching, start)
    size = matching.error(place.outputs[0] if place.outputs[0] in matching.nearest else first)
    return Difference(matching, first, suspects, place, size, start, end, jax_position, {})
