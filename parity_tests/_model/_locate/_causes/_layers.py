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

from ..._record import RECURRENT, Edit, Operation, map_tensors, tensors_in
from ._variant import Region, Variant, changed, instead, on_argument, on_input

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
        "rms": "JAX does not subtract the mean, as in an RMSNorm.",
        "centred": "JAX subtracts the mean, as in a LayerNorm.",
        "unbiased": "JAX divides the variance by n - 1, and PyTorch by n.",
        "outside": "JAX adds eps to the standard deviation, and PyTorch to the variance.",
        "unbiased, outside": "JAX divides by the unbiased standard deviation plus eps.",
    }
    for operation in region.find("(layer|rms)_norm"):
        in_torch = operation.options.get("eps") or torch.finfo(torch.float32).eps
        for (form, text), eps in itertools.product(forms.items(), dict.fromkeys((in_torch, 1e-6))):
            edits = instead(operation, functools.partial(_normalised, form, eps))
            also = f" Its eps is {eps:g}, and PyTorch's {in_torch:g}." if eps != in_torch else ""
            yield Variant(Kind.NORMALISATION, text + also, edits)
        edits = changed(operation, weight=lambda options: 1 + options["weight"])
        yield Variant(Kind.NORMALISATION, "JAX multiplies by 1 + scale, not by scale.", edits)


def _activations(region: Region) -> Iterator[Variant]:
    for operation in region.find("|".join(filter(str.isidentifier, ACTIVATIONS))):
        name, options = operation.name, operation.options
        if name == "gelu":
            is_exact = options.get("approximate", "none") == "none"
            text = (
                "JAX uses the tanh approximation of GELU, which is jax.nn.gelu's default. Pass "
                "approximate=False."
                if is_exact
                else "PyTorch uses the tanh approximation of GELU, and JAX the exact form."
            )
            edits = changed(operation, approximate="tanh" if is_exact else "none")
            yield Variant(Kind.ACTIVATION, text, edits)
        text = f"JAX leaves out this {name}."
        yield Variant(Kind.ACTIVATION, text, {operation: on_input(Tensor.clone)}, layers=2)
        for other, function in ACTIVATIONS.items():
            text = f"JAX uses {other} where PyTorch uses {name}."
            yield Variant(Kind.ACTIVATION, text, {operation: on_input(function)}, layers=1)


def _activation_modules(region: Region) -> Iterator[Variant]:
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

    for name, function in ACTIVATIONS.items():
        edits: dict[Operation, Edit] = {
            inside[0]: hold,
            inside[-1]: lambda *_, f=function, **k: f(held[0]),
        }
        text = f"JAX uses {'exact gelu' if name == 'gelu' else name} in place of this module."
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
        text = (
            f"JAX pads as 'SAME', which is Flax's default and puts an odd row at the end. PyTorch "
            f"has padding={in_torch!r} on both sides: give Flax those numbers."
        )
        yield Variant(Kind.PADDING, text, _with_padding(operation, "SAME"))
        for style in ("circular", "reflect", "replicate", "causal"):
            text = f"JAX's padding is {style}, and PyTorch pads both sides with a constant."
            yield Variant(Kind.PADDING, text, _with_padding(operation, style))
    for operation in region.find("conv"):
        flip = on_argument(1, lambda kernel: kernel.flip(tuple(range(2, kernel.ndim))))
        text = "JAX's kernel is flipped. Compare transpose_kernel, or flip it in layouts."
        yield Variant(Kind.LAYOUT, text, {operation: flip})
        swap = on_argument(1, lambda kernel: kernel.mT)
        yield Variant(Kind.AXES, "JAX has the height and width exchanged.", {operation: swap})


def _pooled(name: str, **options: Any) -> Tensor:
    x, kernel, padding = options["input"], options["kernel_size"], options.get("padding", 0)
    return getattr(functional, name)(x, kernel, options.get("stride") or kernel, padding)


def _pooling(region: Region) -> Iterator[Variant]:
    for operation in region.find("(max|avg)_pool"):
        in_torch, other = ("max", "avg") if "max" in operation.name else ("avg", "max")
        edits = instead(operation, functools.partial(_pooled, other + operation.name[3:10]))
        yield Variant(Kind.OPERATION, f"JAX uses {other}_pool, and PyTorch {in_torch}_pool.", edits)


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
            text = f"PyTorch's gates are in the order {', '.join(names)}, and JAX's {in_jax}."
            yield Variant(Kind.ORDER, text, {operation: edit})
        if names == "ifgo":  # PyTorch has two biases, so each gets half of the 1.
            edit = _on_gates(lambda x: [x[0], x[1] + 0.5 * (x[1].ndim == 1), *x[2:]], 4)
            yield Variant(Kind.CONSTANT, "JAX adds 1 to the forget gate.", {operation: edit})
        if names == "rzn":
            edit = _on_gates(lambda x: [x[0], -x[1], x[2]], 3)
            text = "JAX's update gate weights the new state, and PyTorch's the old one."
            yield Variant(Kind.OPERATION, text, {operation: edit})


CAUSES = (_activations, _activation_modules, _convolutions, _pooling, _norms, _cells)
