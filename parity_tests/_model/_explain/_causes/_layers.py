"""Variants of single layers: norms, activations, convolutions, pooling and recurrent cells."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from parity_tests._report import Kind

from ..._locate import Region
from ..._runs import RECURRENT, Edit, Operand, Operation
from ..._torch import map_tensors, tensors_in
from ._variant import Variant, arguments, changed, instead, on_argument, on_input

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    **{name: getattr(functional, name) for name in ("relu", "relu6", "gelu", "silu", "elu")},
    **{name: getattr(functional, name) for name in ("leaky_relu", "selu", "mish", "softplus")},
    **{name: getattr(functional, name) for name in ("hardswish", "hardsigmoid", "hardtanh")},
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "the tanh approximation of gelu": functools.partial(functional.gelu, approximate="tanh"),
    "x * sigmoid(1.702 * x)": lambda x: x * torch.sigmoid(1.702 * x),
}


def _normalised(form: str, eps: float, /, **options: Any) -> Tensor:
    x, weight, bias = options["input"], options.get("weight"), options.get("bias")
    axes = tuple(range(-len(np.atleast_1d(options["normalized_shape"])), 0))
    x = x if form == "rms" else x - x.mean(axes, keepdim=True)
    variance = x.var(axes, keepdim=True) if "unbiased" in form else (x * x).mean(axes, keepdim=True)
    x = x / (variance.sqrt() + eps if "outside" in form else (variance + eps).sqrt())
    return x * (1 if weight is None else weight) + (0 if bias is None else bias)


def _norms(region: Region) -> Iterator[Variant]:
    forms = {
        "rms": "without subtracting the mean, as in an RMSNorm,",
        "centred": "with the mean subtracted, as in a LayerNorm,",
        "unbiased": "with the variance divided by n - 1 in place of n",
        "outside": "with eps added to the standard deviation in place of the variance",
        "unbiased, outside": "dividing by the unbiased standard deviation plus eps",
    }
    for operation in region.find("(layer|rms)_norm"):
        in_torch = operation.options.get("eps") or torch.finfo(torch.float32).eps
        for (form, text), eps in itertools.product(forms.items(), dict.fromkeys((in_torch, 1e-6))):
            edits = instead(operation, functools.partial(_normalised, form, eps))
            also = f" and with eps={eps:g} in place of {in_torch:g}" if eps != in_torch else ""
            yield Variant(Kind.NORMALISATION, text + also, edits)
        edits = changed(operation, weight=lambda options: 1 + options["weight"])
        yield Variant(Kind.NORMALISATION, "with 1 + weight in place of this weight", edits)
    for operation in region.find("mul"):  # In a norm that is written out.
        for place, x in arguments(operation):
            if isinstance(x, Operand) and x.value and x.value.is_weight:
                edits = {operation: on_argument(place, torch.add, 1)}
                yield Variant(
                    Kind.NORMALISATION, "with 1 + weight in place of this weight", edits, 1
                )


def _activations(region: Region) -> Iterator[Variant]:
    for operation in region.find("|".join(filter(str.isidentifier, ACTIVATIONS))):
        name = operation.name
        if name == "gelu" and operation.options.get("approximate", "none") == "none":
            advice = "That is jax.nn.gelu's default: pass approximate=False."
            edits = changed(operation, approximate="tanh")
            yield Variant(Kind.ACTIVATION, "with the tanh approximation of GELU", edits, 0, advice)
        elif name == "gelu":
            text = "with the exact GELU in place of its tanh approximation"
            yield Variant(Kind.ACTIVATION, text, changed(operation, approximate="none"))
        # This comes first, since some functions leave small or positive numbers as they are.
        edits = {operation: on_input(Tensor.clone)}
        yield Variant(Kind.ACTIVATION, f"without this {name}", edits, layers=1)
        for other, function in ACTIVATIONS.items():
            text = f"with {other} in place of this {name}"
            yield Variant(Kind.ACTIVATION, text, {operation: on_input(function)}, layers=1)


def _exchanged(function: Callable[[Tensor], Tensor], nth: int, _: Any, *factors: Tensor) -> Tensor:
    return factors[nth] * function(factors[1 - nth])


def _gates(region: Region) -> Iterator[Variant]:
    """A gated unit, `act(gate) * up`, whose port applies the activation to the other factor."""
    for product in (each for each in region.find("mul") if len(each.inputs) == 2):
        for nth, gate in enumerate(value.operation for value in product.inputs):
            if gate and gate.name in ACTIVATIONS:
                options = {key: x for key, x in gate.kwargs.items() if key != "inplace"}
                function = functools.partial(gate.function, **options)
                edit = functools.partial(_exchanged, function, nth)
                text = f"with the {gate.name} on the other factor, exchanging gate and up,"
                edits: dict[Operation, Edit] = {gate: on_input(Tensor.clone), product: edit}
                yield Variant(Kind.ORDER, text, edits, layers=1, place=product)


def activation_modules(region: Region) -> Iterator[Variant]:
    """Replace a whole module that spells out an activation function, as transformers' GELUs do."""
    first = region.suspects[0]
    calls = (list(x) for _, x in itertools.groupby(region.operations, lambda each: each.module))
    inside = next(call for call in calls if first in call)
    prefix = f"{first.module}.".lstrip(".")  # A block with layers in it is no activation.
    below = (each for each in region.operations if f"{each.module}.".startswith(prefix))
    if len(inside) < 2 or any(each.applies_weights for each in below):
        return
    held: list[Tensor] = []  # The module's input, from its first operation to its last.

    def hold(call: Any, *args: Any, **kwargs: Any) -> Any:
        held[:] = [x.clone() for x in tensors_in(args)[:1]]
        return call(*args, **kwargs)

    for name, function in ({"nothing": Tensor.clone} | ACTIVATIONS).items():
        edits: dict[Operation, Edit] = {
            inside[0]: hold,
            inside[-1]: lambda *_, f=function, **k: f(held[0]),
        }
        text = f"with {'exact gelu' if name == 'gelu' else name} in place of this module"
        yield Variant(Kind.ACTIVATION, text, edits, layers=1)


def _padded(style: str, rank: int, fill: float, options: dict[str, Any]) -> Tensor:
    """Return the input of a convolution or a pooling, padded in one of Flax's ways."""
    x, padding = options["input"], options.get("padding", 0)
    kernel = options["weight"].shape[2:] if "weight" in options else options["kernel_size"]
    kernel = np.broadcast_to(kernel, rank)
    if style == "SAME" or isinstance(padding, str):
        stride = np.array(options.get("stride") or (1 if "weight" in options else kernel))
        sizes, reach = np.array(x.shape[-rank:]), (kernel - 1) * options.get("dilation", 1) + 1
        totals = np.maximum((-(-sizes // stride) - 1) * stride + reach - sizes, 0)
    else:
        totals = 2 * np.broadcast_to(padding, rank)
    before = totals if style == "causal" else totals // 2
    sides = np.stack([before, totals - before], 1)[::-1].ravel().tolist()
    return functional.pad(x, sides, "constant" if style in ("SAME", "causal") else style, fill)


def _with_padding(operation: Operation, style: str) -> dict[Operation, Edit]:
    rank, fill = int(operation.name[-2]), -math.inf if operation.name.startswith("max") else 0
    return changed(operation, input=functools.partial(_padded, style, rank, fill), padding=0)


def _convolutions(region: Region) -> Iterator[Variant]:
    for operation in region.find("(conv|max_pool|avg_pool).d$"):
        in_torch = operation.options.get("padding", 0)
        text = f"with 'SAME' padding in place of padding={in_torch!r}"
        advice = "Flax's 'SAME' puts an odd row at the end: give it PyTorch's numbers."
        yield Variant(Kind.PADDING, text, _with_padding(operation, "SAME"), advice=advice)
        for style in ("circular", "reflect", "replicate", "causal"):
            text = f"with {style} padding"
            yield Variant(Kind.PADDING, text, _with_padding(operation, style))
    for operation in region.find("conv"):
        flip = on_argument(1, lambda kernel: kernel.flip(tuple(range(2, kernel.ndim))))
        advice = "Compare transpose_kernel, or flip it in layouts."
        yield Variant(Kind.LAYOUT, "with this kernel flipped", {operation: flip}, advice=advice)
        swap = on_argument(1, lambda kernel: kernel.mT)
        yield Variant(Kind.AXES, "with the kernel's height and width exchanged", {operation: swap})


def _pooled(name: str, **options: Any) -> Tensor:
    x, kernel, padding = options["input"], options["kernel_size"], options.get("padding", 0)
    return getattr(functional, name)(x, kernel, options.get("stride") or kernel, padding)


def _pooling(region: Region) -> Iterator[Variant]:
    for operation in region.find("(max|avg)_pool"):
        in_torch, other = ("max", "avg") if "max" in operation.name else ("avg", "max")
        edits = instead(operation, functools.partial(_pooled, other + operation.name[3:10]))
        yield Variant(Kind.OPERATION, f"with {other}_pool in place of {in_torch}_pool", edits)


def _on_gates(function: Callable[[list[Tensor]], list[Tensor]], gates: int) -> Edit:
    """Return the edit that passes each weight of a cell to a function, as a list of gates."""

    def rearranged(x: Tensor) -> Tensor:
        is_weight = isinstance(x, torch.nn.Parameter)
        return torch.cat(function(list(x.chunk(gates)))) if is_weight else x

    return lambda call, *args: call(*map_tensors(rearranged, args))


def _cells(region: Region) -> Iterator[Variant]:
    for operation in region.find("|".join(RECURRENT)):
        names = {"lstm": "ifgo", "gru": "rzn"}.get(operation.name.removesuffix("_cell"), "h")
        for order in list(itertools.permutations(range(len(names))))[1:]:
            edit = _on_gates(lambda gates, o=order: [gates[i] for i in o], len(names))  # type: ignore[misc]
            in_jax = ", ".join(names[order.index(i)] for i in range(len(names)))
            text = f"with its gates in the order {in_jax} in place of {', '.join(names)}"
            yield Variant(Kind.ORDER, text, {operation: edit})
        if names == "ifgo":  # PyTorch has two biases, so each gets half of the 1.
            edit = _on_gates(lambda x: [x[0], x[1] + 0.5 * (x[1].ndim == 1), *x[2:]], 4)
            yield Variant(Kind.CONSTANT, "with 1 added to the forget gate", {operation: edit})
        if names == "rzn":
            edit = _on_gates(lambda x: [x[0], -x[1], x[2]], 3)
            text = "with the update gate weighting the new state in place of the old one"
            yield Variant(Kind.OPERATION, text, {operation: edit})


CAUSES = (_activations, _gates, _convolutions, _pooling, _norms, _cells)
