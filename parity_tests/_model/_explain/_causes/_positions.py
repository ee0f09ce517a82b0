"""Variants of positions: rotary pairs, the angles, the features that turn, and the indices."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from parity_tests._report import Kind

from ..._locate import Region
from ..._runs import Edit, Operation, Value
from ._variant import Variant, constants, first_shape, on_argument, on_input, on_result

_BASES = (1e4, 1e2, 1e3, 5e4, 1e5, 5e5, 1e6, 5e6, 1e7)
_FUSED = "scaled_dot_product_attention"
_OTHER_BASE = "with the base {1:g} in place of {0:g} for its angles"


def _before_rotation(value: Value, width: int) -> Value | None:
    """Trace a factor of a rotation back to the whole queries or keys, which are `width` wide."""
    chain = [value]
    while (operation := chain[-1].operation) and not operation.applies_weights:
        if not (inputs := [x for x in operation.inputs if x.uses_params]):
            break
        chain.append(inputs[0])
    found = None
    for each in reversed(chain):
        if each.shape[-1:] == (width,) and each.operation and not each.is_weight:
            found = each
        elif found:
            break
    return found


def _reordered(result: Any, order: Tensor, indices: set[int]) -> Any:
    if isinstance(result, Tensor):
        return result[..., order].contiguous()
    return tuple(x[..., order] if i in indices else x for i, x in enumerate(result))


def _rotary_pairs(region: Region) -> Iterator[Variant]:
    """JAX rotates other pairs of features. Reordering those of q and k has the same effect."""
    rotations = [
        (value, table.shape[-1])
        for operation in region.find("mul", upstream=True)
        for _, table in constants(operation)
        for value in operation.inputs
        if value.uses_params
        and table.ndim > 1
        and (table.is_floating_point() or table.is_complex())
    ]
    for width in {n * factor for _, n in rotations for factor in (1, 2) if n * factor % 2 == 0}:
        roots: dict[Operation, set[int]] = {}
        for value, _ in rotations:
            if (root := _before_rotation(value, width)) and root.operation:
                roots.setdefault(root.operation, set()).add(root.key[1])
        halves = torch.arange(width, device="cpu").view(-1, 2).T.flatten()
        forms = "interleaved neighbours (0 with 1)", f"halves (0 with {width // 2})"
        for order, (in_jax, in_torch) in ((halves, forms), (halves.argsort(), forms[::-1])):
            text = f"rotating pairs of {in_jax} in place of {in_torch}"
            if width == 4:  # The two changes are then the same.
                text = f"exchanging pairs of {in_jax} and of {in_torch}"
            edits = {x: on_result(_reordered, order, i) for x, i in roots.items()}
            if edits:
                yield Variant(Kind.POSITIONS, text, edits)


def _plain(base: float, count: int) -> Tensor:
    """Return the frequencies that have no scaling."""
    return base ** (-torch.arange(count, device="cpu") / count)


def _frequencies(region: Region) -> Iterator[tuple[Operation, int | str, Tensor, float]]:
    """Yield each product that makes angles, its falling frequencies with their place, and the base.

    Scaling leaves the highest frequencies in proportion, so the base is read from those.
    """
    for operation in region.find("mul|matmul|outer|einsum", upstream=True):
        for place, x in constants(operation):
            is_vector = x.is_floating_point() and 1 < x.numel() == max(x.shape)
            if is_vector and not operation.outputs[0].uses_params:
                x = x.flatten().double().cpu()
                if 0 < x[-1] < x[0] <= 1 and (x.diff() < 0).all():
                    yield operation, place, x, float(f"{(x[0] / x[1]) ** len(x):.4g}")


def _other_frequencies(region: Region) -> Iterator[Variant]:
    """Another base or scaling, where PyTorch computes the angles during the run."""
    # YaRN also multiplies the cosines and the sines by a factor.
    waves = set(region.find("cos$|sin$", upstream=True))
    products = (x for x in region.find("mul", upstream=True) if len(x.inputs) == 1)
    unscaled = {x: on_input(Tensor.clone) for x in products if x.inputs[0].operation in waves}
    for operation, place, in_torch, base in _frequencies(region):
        count, others = len(in_torch), region.alternatives(base, 50, 1e8, *_BASES)
        guesses = {_OTHER_BASE.format(base, x): _plain(x, count) for x in others}
        if torch.allclose(in_torch, _plain(base, count), rtol=1e-3, atol=0):
            for factor in region.alternatives(1, 1.1, 128, 2, 4, 8):
                guesses[f"with its positions divided by {factor:g}"] = in_torch / factor
        else:
            text = "without the scaling of its rotary frequencies, at the base {:g},"
            guesses = {text.format(x): _plain(x, count) for x in (base, *others)}
        for text, new in guesses.items():
            edit = on_argument(place, lambda x, y: y.to(x).view(x.shape), new)
            yield Variant(Kind.POSITIONS, text, {operation: edit} | unscaled, place=operation)


def _rotated(x: Tensor, frequencies: Tensor, *, is_interleaved: bool) -> Tensor:
    """Rotate the first features of (..., positions, features), a pair for each frequency."""
    n = len(frequencies)
    angles = torch.outer(torch.arange(x.shape[-2], device="cpu"), frequencies).to(x)
    first, axis = x[..., : 2 * n], -1 if is_interleaved else -2
    a, b = first.unflatten(-1, (n, 2) if is_interleaved else (2, n)).unbind(axis)
    turned = a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()
    return torch.cat([torch.stack(turned, axis).flatten(-2), x[..., 2 * n :]], -1)


def _rotated_anew(old: Tensor, new: Tensor, is_interleaved: bool, is_fused: bool) -> Edit:
    """Return the edit that undoes the rotation of the queries and keys, and does another."""
    rotated = functools.partial(_rotated, is_interleaved=is_interleaved)

    def edit(call: Any, q: Tensor, k: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        q, k = (rotated(rotated(x, -old), new) for x in (q, k if is_fused else k.mT))
        return call(q, k if is_fused else k.mT, *args, **kwargs)

    return edit


def _rotated_features(region: Region) -> Iterator[Variant]:
    """JAX rotates more or fewer of each head's features, or the other way round."""
    known = [(x, base) for _, _, x, base in _frequencies(region)]
    known += [(_plain(base, count), base) for base, count in _table_uses(region)]
    later = region.operations[region.suspects[0].position :]
    products = (x for x in later if x.name in (_FUSED, "matmul", "bmm") and not x.applies_weights)
    attention = next((x for x in products if x.outputs[0].uses_params), None)
    if not known or not attention or len(shape := first_shape(attention)) < 2:
        return
    (old, base), width = known[0], shape[-1]
    count = len(old)
    guesses = {"rotating the other way round": -old}
    for n in sorted({width * eighths // 8 for eighths in range(5)} - {count}):
        text = f"rotating {2 * n} of each head's {width} features in place of {2 * count}"
        guesses[text] = _plain(base, n)
        if 0 < n < count:
            guesses[f"{text}, at the same frequencies,"] = old[:n]
    if 2 * count < width:
        text = f"with frequencies made for all {width} features in place of {2 * count}"
        guesses[text] = _plain(base, width // 2)[:count]
    for (text, new), is_interleaved in itertools.product(guesses.items(), (False, True)):
        edit = _rotated_anew(old, new, is_interleaved, attention.name == _FUSED)
        yield Variant(Kind.POSITIONS, text, {attention: edit})


def _waves(base: float, rows: int, count: int) -> Tensor:
    """Return a column for each cosine, each sine and each e^(i angle) of `count` frequencies."""
    angles = torch.outer(torch.arange(rows, device="cpu"), _plain(base, count))
    return torch.cat([angles.cos(), angles.sin(), torch.exp(1j * angles)], 1)


def _read_table(x: Tensor) -> tuple[float, int, Tensor] | None:
    """If a table holds columns of `_waves`, return their base, their `count` and their indices."""
    table = x.squeeze().cpu()
    if table.ndim != 2 or table.abs().max() > 1.001 or len(table) < 3:
        return None
    rows, width = min(len(table), 64), table.shape[1]
    for base, count in itertools.product(_BASES, (max(width // 2, 1), width)):
        waves = _waves(base, rows, count)
        best = torch.stack([(waves - x[:, None]).abs().amax(0) for x in table[:rows].T]).min(1)
        if best.values.max() < 2e-5:
            return base, count, best.indices
    return None


def _table(x: Tensor, base: float, count: int, columns: Tensor) -> Tensor:
    table = _waves(base, len(x.squeeze()), count)[:, columns]
    return (table if x.is_complex() else table.real).to(x).view(x.shape)


def _table_uses(region: Region) -> dict[tuple[float, int], list[tuple[Operation, Any, Tensor]]]:
    """Return where tables of sines and cosines are used, by their base and `count`."""
    uses: dict[tuple[float, int], list[tuple[Operation, int | str, Tensor]]] = {}
    for operation in region.find("mul|i?add", upstream=True):
        for place, x in constants(operation):
            if (x.is_floating_point() or x.is_complex()) and (read := _read_table(x)):
                uses.setdefault(read[:2], []).append((operation, place, read[2]))
    return uses


def _tables(region: Region) -> Iterator[Variant]:
    """Another base or order, where PyTorch has a table of sines and cosines made in advance."""

    def edits(base: float, count: int, places: Any, order: Any) -> dict[Operation, Edit]:
        return {x: on_argument(at, _table, base, count, i[order]) for x, at, i in places}

    for (in_torch, count), places in _table_uses(region).items():
        for base in region.alternatives(in_torch, 50, 1e8, *_BASES):
            text = _OTHER_BASE.format(in_torch, base)
            yield Variant(Kind.POSITIONS, text, edits(base, count, places, slice(None)))
        if all(len(columns) == 2 * count for _, _, columns in places):
            halves = torch.arange(2 * count, device="cpu").view(-1, 2).T.flatten()
            text = "with the table's features changed between two halves and alternating ones"
            for order in (halves, halves.argsort()):
                yield Variant(Kind.POSITIONS, text, edits(in_torch, count, places, order))


def _indices(region: Region) -> Iterator[Variant]:
    for operation in region.find("embedding"):
        if (weight := operation.options.get("weight")) is None:
            continue
        for shift in (1, -1, 2, -2):
            edit = on_argument(0, lambda x, n, rows: (x + n) % rows, shift, weight.shape[0])
            yield Variant(Kind.INPUT, f"with these indices moved by {shift:+}", {operation: edit})


CAUSES = (_rotary_pairs, _other_frequencies, _tables, _rotated_features, _indices)
