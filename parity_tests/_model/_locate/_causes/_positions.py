"""Variants of positions: rotary pairs, the base of the angles, and the indices themselves."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from parity_tests._report import Kind

from ..._record import Edit, Operation, Value
from ._variant import Region, Variant, constants, on_argument, on_result

_BASES = (1e4, 1e2, 1e3, 5e4, 1e5, 5e5, 1e6, 5e6, 1e7)
_OTHER_BASE = "the base of the angles is {:g} in PyTorch, and {:g} in JAX."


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
            text = f"JAX's pairs are {in_jax}, and PyTorch's {in_torch}."
            if width == 4:  # The two changes are then the same.
                text = f"one side's pairs are {in_jax}, and the other's {in_torch}."
            edits = {x: on_result(_reordered, order, i) for x, i in roots.items()}
            if edits:
                yield Variant(Kind.POSITIONS, text, edits)


def _base_of(frequencies: Tensor) -> float | None:
    """Return b if these are the numbers b ** (-i / n), for i from 0 to n - 1."""
    x = frequencies.flatten().double()
    if len(x) < 2 or len(x) != max(frequencies.shape) or x[0] != 1 or not 0 < x[-1] < x[0]:
        return None
    base = float(x[-1] ** (-len(x) / (len(x) - 1)))
    steps = torch.arange(len(x), device=x.device) / len(x)
    return float(f"{base:.4g}") if torch.allclose(x, base**-steps, rtol=1e-4, atol=0) else None


def _with_base(x: Tensor, base: float) -> Tensor:
    return (base ** (-torch.arange(x.numel(), device=x.device) / x.numel())).view_as(x)


def _rotary_base(region: Region) -> Iterator[Variant]:
    """Another base, where PyTorch computes the angles from frequencies during the run."""
    uses: dict[float, list[tuple[Operation, int | str]]] = {}
    for operation in region.upstream:
        for place, x in constants(operation):
            is_product = operation.name in ("mul", "matmul", "outer", "einsum")
            if is_product and x.is_floating_point() and (base := _base_of(x)):
                uses.setdefault(base, []).append((operation, place))
    for in_torch, places in uses.items():
        for base in region.alternatives(in_torch, 50, 1e8, *_BASES):
            edits = {x: on_argument(at, _with_base, base) for x, at in places}
            yield Variant(Kind.POSITIONS, _OTHER_BASE.format(in_torch, base), edits)


def _waves(base: float, rows: int, count: int) -> Tensor:
    """Return a column for each cosine, each sine and each e^(i angle) of `count` frequencies."""
    steps = torch.arange(count, device="cpu") / count
    angles = torch.outer(torch.arange(rows, device="cpu"), base**-steps)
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


def _tables(region: Region) -> Iterator[Variant]:
    """Another base or order, where PyTorch has a table of sines and cosines made in advance."""
    uses: dict[tuple[float, int], list[tuple[Operation, int | str, Tensor]]] = {}
    for operation in region.find("mul|i?add", upstream=True):
        for place, x in constants(operation):
            if (x.is_floating_point() or x.is_complex()) and (read := _read_table(x)):
                uses.setdefault(read[:2], []).append((operation, place, read[2]))

    def edits(base: float, count: int, places: Any, order: Any) -> dict[Operation, Edit]:
        return {x: on_argument(at, _table, base, count, i[order]) for x, at, i in places}

    for (in_torch, count), places in uses.items():
        for base in region.alternatives(in_torch, 50, 1e8, *_BASES):
            text = _OTHER_BASE.format(in_torch, base)
            yield Variant(Kind.POSITIONS, text, edits(base, count, places, slice(None)))
        if all(len(columns) == 2 * count for _, _, columns in places):
            halves = torch.arange(2 * count, device="cpu").view(-1, 2).T.flatten()
            text = "one side's table alternates its features, and the other's keeps two halves."
            for order in (halves, halves.argsort()):
                yield Variant(Kind.POSITIONS, text, edits(in_torch, count, places, order))


def _indices(region: Region) -> Iterator[Variant]:
    for operation in region.find("embedding"):
        if (weight := operation.options.get("weight")) is None:
            continue
        for shift in (1, -1, 2, -2):
            edit = on_argument(0, lambda x, n, rows: (x + n) % rows, shift, weight.shape[0])
            yield Variant(Kind.INPUT, f"JAX's indices are PyTorch's {shift:+}.", {operation: edit})


CAUSES = (_rotary_pairs, _rotary_base, _tables, _indices)
