"""Going on past a difference that has no known cause, by giving PyTorch the value that JAX has."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from parity_tests._report import Kind

from ._blame import Blame, origin
from ._confirm import attempt, closes_gap
from ._fault import Fault, fault_at
from ._forward import suspects_from
from ._torch_tape import Edit, Operation, Value, tensors_in
from ._trials import EVERYTHING
from ._twins import gap, is_telling, without_last

_MOST_FETCHED, _MOST_BYTES, _MOST_TRIED = 48, 2**28, 16


class _Candidate(NamedTuple):
    unlikeness: float
    error: float
    position: int
    array: np.ndarray


def _arrangements(array: np.ndarray, shape: tuple[int, ...]) -> list[np.ndarray]:
    """Return a JAX array in PyTorch's shape: transposed if that is enough, or else reshaped too."""

    def orders(rank: int) -> Iterator[tuple[int, ...]]:
        return itertools.islice(itertools.permutations(range(rank)), 24)

    array, long = array.squeeze(), tuple(size for size in shape if size > 1)
    turned = [array.transpose(order) for order in orders(array.ndim)]
    cut = (array.reshape([long[i] for i in x]).transpose(np.argsort(x)) for x in orders(len(long)))
    return [x.reshape(shape) for x in [x for x in turned if x.shape == long] or [*turned, *cut]]


def _unlikeness(one: np.ndarray, other: np.ndarray) -> float:
    """Return 0 for arrays that differ by a scale and a shift, and about 1 for unrelated ones."""
    with np.errstate(all="ignore"):
        a, b = one - one.mean(), other - other.mean()
        cosine = np.vdot(a, b) / np.sqrt(np.vdot(a, a) * np.vdot(b, b))
    return round(1 - float(np.nan_to_num(cosine)), 9)


def _candidates(blame: Blame, operation: Operation, anchor: int) -> list[_Candidate]:
    """Return the JAX values that may stand for an operation's result, the most alike first."""
    trial, shape, kept = blame.comparison.trial, operation.outputs[0].shape, []

    def keep(call: Any, *args: Any, **kwargs: Any) -> Any:
        kept.append(tensors_in(result := call(*args, **kwargs))[0].numpy(force=True).copy())
        return result

    attempt(blame, {operation: keep}, range(operation.position, operation.position + 1))
    if not kept:
        return []
    ours = kept[0][without_last(shape, trial.lengths.torch)]
    shape, size = ours.shape, ours.size
    alike = (i for i, value in enumerate(trial.jax.values) if i > anchor and value.size == size)
    positions = set(itertools.islice(alike, min(_MOST_FETCHED, 1 + _MOST_BYTES // (8 * size))))
    found: list[_Candidate] = []
    for position, array in trial.jax_arrays(positions).items() if positions else ():
        options = _arrangements(array, shape)
        found += [_Candidate(_unlikeness(ours, x), gap(ours, x), position, x) for x in options]
        found = sorted(found, key=lambda each: each[:3])[:_MOST_TRIED]
    return found


def _graft(array: np.ndarray, call: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = call(*args, **kwargs)
    first = tensors_in(result)[0]
    new = first.detach().clone()
    new[tuple(map(slice, array.shape))] = torch.from_numpy(array.copy()).to(first)
    new = first + (new - first).detach()
    return new if result is first else (new, *result[1:])


def _bridge(blame: Blame, operation: Operation, candidates: list[_Candidate]) -> _Candidate | None:
    """Return the candidate after which the twins go on furthest, if they come back at all."""
    best, furthest = None, -1
    for candidate in candidates:
        edits = {operation: functools.partial(_graft, candidate.array)}
        new = attempt(blame, edits, EVERYTHING[operation.position :])
        if new and closes_gap(new, operation.outputs[0], edits, layers=1):
            if (bad := next(new.suspects(), None)) is None:
                return candidate
            if bad.position > furthest:
                best, furthest = candidate, bad.position
    return best


def _odd_input(blame: Blame, operation: Operation) -> str:
    """Point to an input that depends on no parameter, if it has no twin."""
    for value in map(origin, operation.inputs):
        maker = value.operation
        if maker and not value.depends and is_telling(value.summary) and not blame.has_twin(value):
            return f" Check its input from {maker.name} at {maker.line}, too."
    return ""


def unexplained(blame: Blame, first: Value) -> Fault:
    """Describe a forward difference with no known cause. Its edits, if any, bridge it."""
    suspects = suspects_from(blame, first)
    place, last, anchor = blame.culprit(suspects), suspects[-1], blame.anchor(suspects[0])
    match = blame.matches.get(place.outputs[0], blame.matches[first])
    size, position = match.error, anchor + 1
    kind, text = Kind.UNKNOWN, "this is the first result that JAX lacks, and no known cause fits."
    text += _odd_input(blame, place)

    edits: dict[Operation, Edit] = {}
    feeds = [x for x in suspects if x.outputs[0] in map(origin, last.inputs)]
    for target in dict.fromkeys(x for x in (place, *feeds, last) if x.outputs[0].shape):
        candidates = _candidates(blame, target, anchor)
        bridge = _bridge(blame, target, candidates)
        if target is place and candidates:
            _, size, position, _ = bridge or candidates[0]
        if bridge:
            edits = {target: functools.partial(_graft, bridge.array)}
            text += f" The fault lies no later than {target.name} at {target.line}." * (
                target is not place
            )
            break
    else:
        text += " If the port only takes another route here, the fault lies further on."

    ours, theirs = blame.run.loss, blame.comparison.trial.jax.loss
    if not np.isfinite(theirs):
        kind, text = Kind.NOT_FINITE, f"JAX's loss is {theirs}. This is the first result it lacks."
    elif not any(each.has_weights for each in blame.operations[first.position :]):
        text += f" The loss is {ours:.9g} in PyTorch and {theirs:.9g} in JAX."
        size = gap(np.array(ours), np.array(theirs))
    return fault_at(place, "forward", kind, text, size, blame.jax_line(position), (), edits)
