"""A forward difference that no variant explains: how JAX's value differs, and a patch past it.

The suspect has no match, so its counterpart in JAX has to be guessed. Each JAX activation of the
right size is written over it in turn, and the one that restores the later matches is kept.
"""

import itertools
from collections.abc import Iterator

import numpy as np
import torch

from .._locate import (
    Fault,
    Matching,
    Region,
    first_arithmetic,
    first_difference,
    is_in_caller,
    region_of,
    window_of,
)
from .._runs import Operation, Value, relative_error, without_last
from .._torch import tensors_in
from ._budget import calls_of, runs_allowed
from ._patch import Patch
from ._proof import witness
from ._relations import arrangements, relation, unlikeness

_MAX_FETCHED, _MAX_BYTES, _MAX_TRIED = 48, 2**27, 16


def _targets(matching: Matching, region: Region, first: Value) -> list[Operation]:
    """Return the operations to patch, in the order in which to try them."""
    suspects = [each for each in region.suspects if each.position >= first.position]
    place, last = first_arithmetic(suspects), suspects[-1]
    # An input may be at fault though it is cleared, or has a match with the numbers out of order.
    origins = (x.origin for x in place.inputs if x.uses_params and not x.is_weight)
    before = [x.operation for x in origins if x.operation and x.position < first.position]
    # JAX may have no counterpart of the first suspect, so the last and its inputs are tried too.
    inputs = [x for x in suspects if any(x.outputs[0] is each.origin for each in last.inputs)]
    found = dict.fromkeys((*before, place, *inputs, last))
    return [x for x in found if x.outputs[0].shape and x.outputs[0].fingerprint is not None]


def _positions(matching: Matching, target: Operation, size: int) -> list[int]:
    """Return the positions of the JAX activations that may be a target's counterpart."""
    result, values = target.outputs[0], matching.jax_run.activations
    match = matching.matches.get(result)
    start = match.jax_position if match else matching.last_match_before(target)
    later = (i for i in range(start + 1, len(values)) if values[i].size == size)
    return list(itertools.islice(later, min(_MAX_FETCHED, 1 + _MAX_BYTES // (8 * size))))


def _candidates(
    matching: Matching, targets: list[Operation]
) -> Iterator[tuple[Operation, np.ndarray, list[Patch]]]:
    """Yield each target with its result and its possible patches, the most alike first."""
    trial, results = matching.comparison.trial, {}
    for target, (call, args, kwargs) in calls_of(matching, targets).items():
        with torch.no_grad():
            result = tensors_in(call(*args, **kwargs))[0].numpy(force=True)
        results[target] = result[without_last(result.shape, trial.torch_trim)]
    positions = {x: _positions(matching, x, result.size) for x, result in results.items()}
    wanted = {position for each in positions.values() for position in each}
    arrays = trial.jax_arrays(wanted) if wanted else {}
    for target in (each for each in targets if each in results):
        result = results[target]
        patches = [
            Patch(trial, position, nth, array)
            for position in positions[target]
            for nth, array in enumerate(arrangements(arrays[position], result.shape))
        ]
        patches.sort(key=lambda patch: unlikeness(result, patch.array))
        if target.outputs[0] in matching.matches:  # It is patched only to show a relation.
            size = np.abs(result).sum()
            reordered = (x for x in patches if np.isclose(np.abs(x.array).sum(), size, 1e-6))
            likely = [*itertools.islice(reordered, 4), *patches[:4]]
            patches = [patch for patch in likely if relation(result, patch.array)]
        if patches:
            yield target, result, patches[:_MAX_TRIED]


def _best(
    matching: Matching, first: Value, target: Operation, patches: list[Patch], stop: int
) -> Patch | None:
    """Return the patch after which the matches go on furthest, if any restores them."""
    best, furthest = None, -1
    start = min(first.position, target.position)
    suspect = first if target.position < first.position else target.outputs[0]
    for patch in patches:
        new = matching.rerun([{target: patch}], range(start, stop))
        if new and witness(matching, new, suspect, [target], layers=1):
            if new.first_suspect is None:
                return patch
            if new.first_suspect.position > furthest:
                best, furthest = patch, new.first_suspect.position
    return best


def _is_shared(matching: Matching, target: Operation) -> bool:
    """Whether a result is right as it is and has several users, some of which a patch may spoil."""
    result = target.outputs[0]
    later = (x for x in matching.operations[target.position :] if not x.rearranges)
    users = sum(any(x.origin is result for x in each.inputs) for each in later)
    return result in matching.matches and users > 1


def unexplained(matching: Matching, first: Value) -> Fault:
    """Return the fault at the first suspect, with no cause. Its edit, if it has one, is a patch."""
    region, found = region_of(matching, first), first_difference(matching, first)
    place, jax_position, size, seen = found.place, found.jax_position, found.size, ""
    window = window_of(region)
    is_input_seen = False
    runs, targets = runs_allowed(matching, window), _targets(matching, region, first)
    for target, result, patches in _candidates(matching, targets) if targets else ():
        patch = _best(matching, first, target, patches[: 1 + runs // len(targets)], window.stop)
        if patch and target.outputs[0] not in matching.matches and target.position < first.position:
            place = target
        if patch or target is place:
            nearest = patch or patches[0]
            if target is place:
                size, jax_position = relative_error(result, nearest.array), nearest.jax_position
            what = "value" if target.position >= place.position else "input to it"
            if not is_input_seen and (how := relation(result, nearest.array)):
                seen = f" JAX's {what}, from {matching.jax_line(nearest.jax_position)}, {how}."
        if patch:
            # A dense layer or a convolution does nothing to its input first, so its caller did.
            is_input = target.position < place.position and is_in_caller(target, place)
            if is_input and place.name.startswith(("linear", "conv")):
                place, jax_position = target, patch.jax_position
                seen = seen.replace("input to it", "value")
            elif _is_shared(matching, target):
                is_input_seen = True  # It tells what JAX does, but a later result is patched.
                continue
            end = patch.jax_position + 1
            found = found._replace(edits={target: patch}, suspects=[place, target], end=end)
            break
    return found._replace(place=place, jax_position=jax_position, size=size).fault(seen)
