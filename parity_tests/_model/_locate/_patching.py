"""A forward difference that no variant explains, and activation patching to get past it.

The suspect has no match, so its counterpart in JAX has to be guessed. Each JAX activation of the
right size is written over it in turn, and the one that restores the later matches is kept.
"""

import itertools
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from parity_tests._report import Kind

from .._record import (
    WHOLE_RUN,
    Edit,
    Operation,
    Value,
    is_nontrivial,
    relative_error,
    tensors_in,
    without_last,
)
from ._confirm import restores_matches
from ._fault import Fault, fault_at
from ._forward import suspect_operations
from ._matching import Matching, first_arithmetic

_MAX_FETCHED, _MAX_BYTES, _MAX_TRIED = 48, 2**28, 16


class _Patch(NamedTuple):
    """A JAX activation in the shape of a PyTorch one, and how far it is from that one."""

    correlation_distance: float
    error: float
    jax_position: int
    array: np.ndarray

    def edit(self, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Overwrite the operation's first result, and keep its gradient."""
        result = call(*args, **kwargs)
        first = tensors_in(result)[0]
        new = first.detach().clone()
        new[tuple(map(slice, self.array.shape))] = torch.from_numpy(self.array.copy()).to(first)
        new = first + (new - first).detach()
        return new if result is first else (new, *result[1:])


def _arrangements(array: np.ndarray, shape: tuple[int, ...]) -> list[np.ndarray]:
    """Return a JAX array in PyTorch's shape: transposed if that is enough, or else reshaped too."""

    def orders(rank: int) -> Iterator[tuple[int, ...]]:
        return itertools.islice(itertools.permutations(range(rank)), 24)

    array, sizes = array.squeeze(), tuple(size for size in shape if size > 1)
    transposed = [array.transpose(order) for order in orders(array.ndim)]
    if fitting := [x.reshape(shape) for x in transposed if x.shape == sizes]:
        return fitting
    reshaped = (
        array.reshape([sizes[i] for i in x]).transpose(np.argsort(x)) for x in orders(len(sizes))
    )
    return [x.reshape(shape) for x in (*transposed, *reshaped)]


def _correlation_distance(one: np.ndarray, other: np.ndarray) -> float:
    """Return 0 for arrays that differ by a scale and a shift, and about 1 for unrelated ones."""
    with warnings.catch_warnings(action="ignore"):  # A constant has no correlation.
        return round(1 - float(np.nan_to_num(np.corrcoef(one.ravel(), other.ravel())[0, 1])), 9)


def _candidates(matching: Matching, operation: Operation, last_match: int) -> list[_Patch]:
    """Return the patches for an operation, from after JAX's `last_match`, the most alike first."""
    trial, results = matching.comparison.trial, []

    def keep(call: Any, *args: Any, **kwargs: Any) -> Any:
        results.append(tensors_in(result := call(*args, **kwargs))[0].numpy(force=True).copy())
        return result

    matching.rerun({operation: keep}, range(operation.position, operation.position + 1))
    if not results:
        return []
    result = results[0][without_last(results[0].shape, trial.torch_trim)]
    values = enumerate(matching.jax_run.activations)
    positions = [i for i, value in values if i > last_match and value.size == result.size]
    if not positions:
        return []
    count = min(_MAX_FETCHED, 1 + _MAX_BYTES // (8 * result.size))
    found: list[_Patch] = []
    for position, array in trial.jax_arrays(set(positions[:count])).items():
        for x in _arrangements(array, result.shape):
            distances = _correlation_distance(result, x), relative_error(result, x)
            found.append(_Patch(*distances, position, x))
        found = sorted(found, key=lambda each: each[:3])[:_MAX_TRIED]
    return found


def _best(matching: Matching, operation: Operation, candidates: list[_Patch]) -> _Patch | None:
    """Return the patch after which the matches go on furthest, if any restores them."""
    best, furthest = None, -1
    for patch in candidates:
        new = matching.rerun({operation: patch.edit}, WHOLE_RUN[operation.position :])
        if new and restores_matches(new, operation.outputs[0], [operation], layers=1):
            if new.first_suspect is None:
                return patch
            if new.first_suspect.position > furthest:
                best, furthest = patch, new.first_suspect.position
    return best


def _hint_at_constant(matching: Matching, operation: Operation) -> str:
    """Point to an input with no match that depends on no parameter, and so is never a suspect."""
    for value in (each.origin for each in operation.inputs):
        is_unmatched = is_nontrivial(value.fingerprint) and value not in matching.matches
        if (maker := value.operation) and is_unmatched and not value.uses_params:
            return f" Check its input from {maker.name} at {maker.line}, too."
    return ""


def unexplained(matching: Matching, first: Value) -> Fault:
    """Return the fault at the first suspect, with no cause. Its edit, if it has one, is a patch."""
    suspects = suspect_operations(matching, first)
    place, last = first_arithmetic(suspects), suspects[-1]
    last_match = matching.last_match_before(suspects[0])
    size = matching.error(place.outputs[0] if place.outputs[0] in matching.nearest else first)
    jax_position, edits = last_match + 1, dict[Operation, Edit]()
    kind, text = Kind.UNKNOWN, "this is the first result that JAX lacks, and no known cause fits."
    text += _hint_at_constant(matching, place)

    # JAX may have no counterpart of the first suspect, so the last and its inputs are tried too.
    inputs = [x for x in suspects if any(x.outputs[0] is each.origin for each in last.inputs)]
    for target in dict.fromkeys(x for x in (place, *inputs, last) if x.outputs[0].shape):
        candidates = _candidates(matching, target, last_match)
        patch = _best(matching, target, candidates)
        if target is place and candidates:
            _, size, jax_position, _ = patch or candidates[0]
        if patch:
            edits[target] = patch.edit
            if target is not place:
                text += f" The fault lies no later than {target.name} at {target.line}."
            break
    else:
        text += " If the port only takes another route here, the fault lies further on."

    in_torch, in_jax = matching.run.loss, matching.jax_run.loss
    if not np.isfinite(in_jax):
        kind, text = Kind.NOT_FINITE, f"JAX's loss is {in_jax}. This is the first result it lacks."
    elif not any(each.applies_weights for each in matching.operations[first.position :]):
        text += f" The loss is {in_torch:.9g} in PyTorch and {in_jax:.9g} in JAX."
        size = relative_error(in_torch, in_jax)
    return fault_at(place, "forward", kind, text, size, matching.jax_line(jax_position), edits)
