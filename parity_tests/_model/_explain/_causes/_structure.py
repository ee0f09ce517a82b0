"""Variants that fit any operation: another constant, order or axis, or a step left out or added."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from parity_tests._report import Kind

from ..._locate import Region
from ..._runs import RESHAPES, Operand, Operation
from ._layers import ACTIVATIONS
from ._variant import (
    Variant,
    argument_name,
    arguments,
    first_shape,
    on_argument,
    on_input,
    on_result,
    rounding_advice,
)


def other_constants(region: Region) -> Iterator[Variant]:
    for operation in region.find("[ir]?(add|sub|mul|div|truediv)|clamp|clip|pow|hardtanh"):
        for place, argument in arguments(operation):
            in_torch = argument.unwrapped() if isinstance(argument, Operand) else argument
            if type(in_torch) not in (int, float):
                continue
            if "mul" in operation.name or "div" in operation.name:
                kind, verb = (
                    Kind.SCALE,
                    "dividing by " if "div" in operation.name else "scaling by ",
                )
                others = [1.0, *region.factors(in_torch, 1e-6, 1e6)]
            elif 0 < in_torch <= 1e-3:
                kind, verb, others = (
                    Kind.EPS,
                    "with eps=",
                    region.alternatives(in_torch, 1e-30, 0.02),
                )
            else:
                kind, verb, others = (
                    Kind.CONSTANT,
                    "with ",
                    region.alternatives(in_torch, -1e6, 1e6),
                )
            for other in dict.fromkeys(others):
                edit = on_argument(place, lambda x, new: x * 0 + new, other)
                text = f"{verb}{other:.6g} in place of {in_torch:.6g}"
                advice = rounding_advice(in_torch, other)
                yield Variant(kind, text, {operation: edit}, int(kind is not Kind.EPS), advice)


def _split_backwards(x: Tensor) -> Tensor:
    """Redo a split into two last axes, such as (heads, width), with the two exchanged."""
    return x.reshape(*x.shape[:-2], x.shape[-1], x.shape[-2]).mT.contiguous()


def _axes(region: Region) -> Iterator[Variant]:
    alike: dict[tuple[Any, ...], list[Operation]] = {}  # Such as the reshapes of q, k and v.
    for operation in region.upstream:
        if operation.name in RESHAPES and operation.outputs[0].uses_params:
            shapes = first_shape(operation), operation.outputs[0].shape
            alike.setdefault(shapes, []).append(operation)
    for (before, after), operations in alike.items():
        place = f"at {operations[0].line}"
        if len(after) > len(before):
            text = f"with the split into {after[-2:]} {place} made the other way round"
            yield Variant(Kind.AXES, text, dict.fromkeys(operations, on_result(_split_backwards)))
        elif len(after) < len(before) <= 6:
            # A batch axis stays in front, and no more than five axes are permuted.
            kept = max(int(before[:1] == after[:1]), len(before) - 5)
            for rest in list(itertools.permutations(range(kept, len(before))))[1:]:
                order = (*range(kept), *rest)
                is_image = order == (0, 2, 3, 1) and len(after) == 2
                hint = ", that is (H, W, C) for (C, H, W)," if is_image else ""
                text = f"flattening the shape {before} {place} in the order {order}{hint}"
                advice = "Transpose first, or state the next weight's order in layouts=."
                edit = on_argument(0, lambda x, i: x.permute(i).contiguous().view(x.shape), order)
                yield Variant(Kind.AXES, text, dict.fromkeys(operations, edit), advice=advice)
    for operation in region.find("linear"):
        shape: Any = getattr(operation.options.get("weight"), "shape", ())
        if len(shape) == 2 and shape[0] == shape[1]:
            text = "with this square weight transposed"
            advice = "Check the product, and the converter or layouts."
            yield Variant(Kind.LAYOUT, text, {operation: on_argument(1, Tensor.t)}, advice=advice)


def _picked(parts: Any, order: tuple[int, ...]) -> tuple[Any, ...]:
    return tuple(parts[i] for i in order)


def _order(region: Region) -> Iterator[Variant]:
    for operation in region.find("chunk|split|unbind|cat|concat", upstream=True):
        joins = "cat" in operation.name
        count = len(operation.inputs if joins else operation.outputs)
        if count <= 4 and operation.outputs[0].uses_params:
            for order in list(itertools.permutations(range(count)))[1:]:
                edit = on_argument(0, _picked, order) if joins else on_result(_picked, order)
                text = f"with the order {order} for the {operation.name} at {operation.line}"
                yield Variant(Kind.ORDER, text, {operation: edit}, layers=1)


def _missing_steps(region: Region) -> Iterator[Variant]:
    """JAX leaves out an operation or a term of a sum, or has another reduction."""

    def guess(text: str, operation: Operation, edit: Any) -> Variant:
        return Variant(Kind.OPERATION, text, {operation: edit}, layers=2)

    for operation in region.suspects:
        name, shape = operation.name, operation.outputs[0].shape
        if name.endswith("add") and all(isinstance(x, Operand) for x in operation.args[:2]):
            for kept in (0, 1):
                text = f"without the {('second', 'first')[kept]} term of this sum"
                yield guess(text, operation, lambda _, *x, i=kept, **k: x[i].clone())
        elif name == "mul" and all(isinstance(x, Operand) for x in operation.args[:2]):
            for kept in (i for i, x in enumerate(operation.args[:2]) if x.shape == shape):
                text = f"without the {('second', 'first')[kept]} factor of this product"
                yield guess(text, operation, lambda _, *x, i=kept, **k: x[i].clone())
        elif first_shape(operation) == shape:
            yield guess(f"without this {name}", operation, on_input(Tensor.clone))
        if name in ("mean", "sum"):
            for other in (x for x in ("mean", "sum", "amax") if x != name):
                text = f"with the {other.lstrip('a')} in place of this {name}"
                yield guess(text, operation, lambda _, *x, f=other, **k: getattr(torch, f)(*x, **k))


def _added_steps(region: Region) -> Iterator[Variant]:
    """JAX applies an activation function or a factor to an input, where the difference begins."""
    firsts = dict.fromkeys((region.suspects[0], min(region.suspects, key=lambda x: x.position)))
    for first, (place, argument) in ((each, x) for each in firsts for x in arguments(each)):
        value = argument.value if isinstance(argument, Operand) else None
        if not value or not value.uses_params or value.is_weight:
            continue
        which = f"{argument_name(place)} of this {first.name}"
        for name, function in ACTIVATIONS.items():
            text = f"with {name} applied to {which}"
            edit = on_argument(place, function)
            yield Variant(Kind.OPERATION, text, {first: edit}, layers=2, adds_a_step=True)
        for factor in region.factors(1, 1e-3, 1e3, math.sqrt(max(value.shape[-1:], default=1))):
            text = f"with {which} scaled by {factor:.6g}"
            edit = on_argument(place, torch.mul, factor)
            yield Variant(Kind.SCALE, text, {first: edit}, layers=1, adds_a_step=True)


CAUSES = (other_constants, _axes, _order, _missing_steps, _added_steps)
