"""Variants that are read off JAX's run: a factor, an offset, or a value that uses no weight."""

import fractions
import itertools
import math
import typing
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from parity_tests._report import Kind, factor_text

from .._locate import Matching, Region
from .._runs import ModelTrial, Operand, Operation, factor_or_offset, is_nontrivial
from .._torch import TorchSide, map_tensors, tensors_in
from ._causes import Variant, arguments, on_result, rounding_advice
from ._relations import arrangements, relation, unlikeness

_NEAR = 400  # JAX's counterparts are sought among so many activations after the last match.
_CLOSE, _MAX_FITS, _MAX_CONSTANTS, _MAX_ARRAYS = 3e-7, 4, 10, 64


def _simple(number: float) -> float | None:
    """Return the short decimal or the small fraction that a measured number stands for."""
    ratio = fractions.Fraction(min(abs(number), 1 / abs(number))).limit_denominator(256)
    fraction = math.copysign(ratio if abs(number) < 1 or not ratio else 1 / ratio, number)
    guesses = float(f"{number:.3g}"), fraction
    return next((x for x in guesses if math.isclose(x, number, rel_tol=_CLOSE)), None)


def _fits(ours: np.ndarray, theirs: np.ndarray) -> Iterator[tuple[Kind, float]]:
    """Yield a factor or an offset that takes one fingerprint's extremes and mean to another's."""
    for word, number in factor_or_offset(ours, theirs, _CLOSE):
        # Any two scalars differ by a factor, so there only a simple one is worth a run.
        if (simple := _simple(number)) or is_nontrivial(ours):
            yield Kind.SCALE if word == "times" else Kind.CONSTANT, simple or number


def _rounded_factor(operation: Operation, factor: float) -> str:
    """Say so if a factor comes from rounding the number that an operation multiplies by."""
    given = (x.unwrapped() if isinstance(x, Operand) else x for _, x in arguments(operation))
    number = next((x for x in given if isinstance(x, float)), 0.0)
    return rounding_advice(number, number / factor if "div" in operation.name else number * factor)


def factors_and_offsets(matching: Matching, region: Region) -> Iterator[Variant]:
    """JAX has a suspect's numbers, but for a constant factor or offset."""
    for operation in region.suspects:
        if (ours := operation.outputs[0].fingerprint) is None or len(operation.outputs) > 1:
            continue
        size, start = math.prod(operation.outputs[0].shape), matching.last_match_before(operation)
        later = matching.jax_run.activations[start + 1 :]
        near = itertools.islice((x for x in later if x.size == size or is_nontrivial(ours)), _NEAR)
        fits = dict.fromkeys(fit for value in near for fit in _fits(ours, value.fingerprint))
        for kind, number in itertools.islice(fits, _MAX_FITS):
            word, function = ("times", torch.mul) if kind is Kind.SCALE else ("plus", torch.add)
            tried = f"with the result of this {operation.name} {word} {factor_text(number)}"
            advice = _rounded_factor(operation, number) if kind is Kind.SCALE else ""
            yield Variant(kind, tried, {operation: on_result(function, number)}, 2, advice)


def _swapped(old: Tensor, new: Tensor) -> Any:
    """Return the edit that swaps an argument. It leaves the other values of another batch alone."""

    def swap(x: Tensor) -> Tensor:
        if (x.shape, x.dtype, x.layout) != (old.shape, old.dtype, old.layout):
            return x
        if not x.is_floating_point():
            return new.clone() if torch.equal(x, old) else x
        # The runs that measure the tolerance round the old value, and the new one keeps that error.
        change = (x - old).nan_to_num(0)
        return new + change if change.norm() <= 1e-2 * old.nan_to_num(0, 0, 0).norm() else x

    return lambda call, *args, **kwargs: call(*map_tensors(swap, args), **map_tensors(swap, kwargs))


def _jax_constants(
    matching: Matching, other: ModelTrial, sizes: set[int], stop: int
) -> list[tuple[np.ndarray, str | None]]:
    """Return JAX's arrays of some sizes that are the same with other weights, and their lines."""
    trial = matching.comparison.trial
    theirs = {value.fingerprint.tobytes() for value in other.jax_run.activations}
    values = enumerate(matching.jax_run.activations[:stop])
    positions = [i for i, x in values if x.size in sizes and x.fingerprint.tobytes() in theirs]
    computed = trial.jax_arrays(set(positions[-_MAX_ARRAYS:])) if positions else {}
    found = [(array, matching.jax_line(position)) for position, array in computed.items()]
    return found + [(x, None) for x in trial.models.jax.fixed_arrays() if x.size in sizes]


def _buffers(matching: Matching) -> dict[str, Tensor]:
    side = typing.cast(TorchSide, matching.comparison.trial.torch)
    return dict(side.model.named_buffers(remove_duplicate=False))


def _name(matching: Matching, operation: Operation, operand: Operand) -> tuple[str, Operation]:
    """Return what to call a constant, and the operation that defines it or else first uses it."""
    if operand.value and (maker := operand.value.operation):
        return f"the result of this {maker.name}", maker
    for name, buffer in _buffers(matching).items():
        if buffer is operand.constant:
            return f"the buffer {name}", operation
    return f"the argument of shape {operand.shape}", operation


def other_buffers(matching: Matching, region: Region) -> Iterator[Variant]:
    """The JAX model has a leaf that is named like a buffer, and holds other values in it."""
    models = matching.comparison.trial.models
    buffers = _buffers(matching)
    for name in (x for x in models.jax.other_buffers if x in buffers):
        buffer, array = buffers[name], models.jax.other_buffers[name]
        users = [
            operation
            for operation in sorted(region.upstream + region.suspects, key=lambda x: x.position)
            for x in tensors_in((operation.args, operation.kwargs), Operand)
            if x.constant is buffer
        ]
        if users:
            edit = _swapped(buffer.clone(), torch.from_numpy(array.copy()).to(buffer))
            how = relation(buffer.numpy(force=True), array) if array.any() else "is all zeros"
            tried = f"with JAX's value for the buffer {name}"
            advice = f"It depends on no weight, and JAX's {how or 'differs'}."
            yield Variant(Kind.CONSTANT, tried, dict.fromkeys(users, edit), 1, advice, users[0])


def other_constants(matching: Matching, region: Region, other: ModelTrial) -> Iterator[Variant]:
    """A value that depends on no weight differs. It is never a suspect, but what uses it is."""
    uses: dict[Tensor, list[tuple[Operation, Operand]]] = {}
    for operation in sorted(region.upstream + region.suspects, key=lambda each: each.position):
        for x in tensors_in((operation.args, operation.kwargs), Operand):
            is_copy = x.value and x.value.origin is not x.value and x.value.origin.operation
            if x.constant is not None and x.constant.numel() > 1 and not is_copy:
                uses.setdefault(x.constant, []).append((operation, x))
    stop = matching.last_match_before(region.suspects[0]) + _NEAR
    arrays = _jax_constants(matching, other, {x.numel() for x in uses}, stop)
    found = []
    for constant, users in uses.items():
        ours = constant.numpy(force=True)
        candidates = [
            (x, line)
            for array, line in arrays
            if array.size == ours.size and (array.dtype.kind == "f") == (ours.dtype.kind == "f")
            for x in arrangements(array, ours.shape)
            if ours.dtype.kind != "c" and not np.allclose(x, ours, 1e-6, 1e-9)
        ]
        if candidates:
            # The same numbers in another order are likely too, however little they correlate.
            ranks = [
                (not np.allclose(np.sort(x, None), np.sort(ours, None)), unlikeness(ours, x))
                for x, _ in candidates
            ]
            best = sorted(range(len(ranks)), key=ranks.__getitem__)[:_MAX_FITS]
            found.append((constant, users, [candidates[i] for i in best]))
    for constant, users, candidates in found[-_MAX_CONSTANTS:]:
        name, place = _name(matching, *users[0])
        for array, line in candidates:
            edit = _swapped(constant.clone(), torch.from_numpy(array.copy()).to(constant))
            how = relation(constant.numpy(force=True), array)
            advice = f"It depends on no weight, and JAX's {how or 'differs'}."
            edits = {operation: edit for operation, _ in users}
            tried = f"with JAX's value for {name}"
            yield Variant(Kind.CONSTANT, tried, edits, 1, advice, place, line)
