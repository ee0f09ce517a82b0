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
from ._variant import Region, Variant, changed, first_shape, instead, on_argument, on_input

_NORMS = ("layer_norm", "rms_norm", "batch_norm", "group_norm", "instance_norm", "normalize")
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    **{name: getattr(functional, name) for name in ("relu", "relu6", "gelu", "silu", "elu")},
    **{name: getattr(functional, name) for name in ("leaky_relu", "selu", "mish", "softplus")},
    **{name: getattr(functional, name) for name in ("hardswish", "hardsigmoid", "hardtanh")},
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "the tanh approximation of gelu": functools.partial(functional.gelu, approximate="tanh"),
    "x * sigmoid(1.702 * x)": lambda x: x * torch.sigmoid(1.702 * x),
}


def other_eps(region: Region) -> Iterator[Variant]:
    for operation in region.find(*_NORMS):
        in_torch = operation.options.get("eps") or torch.finfo(torch.float32).eps
        for eps in region.alternatives(in_torch, 1e-30, 0.02, 1e-6, 1e-5):
            text = f"PyTorch's eps is {in_torch:g}, and JAX's is {eps:g}."
            yield Variant(Kind.EPS, text, changed(operation, eps=eps))


def _normalised(form: str, eps: float, **options: Any) -> Tensor:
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
    for operation in region.find("layer_norm", "rms_norm"):
        in_torch = operation.options.get("eps") or torch.finfo(torch.float32).eps
        for (form, text), eps in itertools.product(forms.items(), dict.fromkeys((in_torch, 1e-6))):
            function = functools.partial(_normalised, form)
            edits = instead(operation, lambda f=function, e=eps, **o: f(**o | {"eps": e}))
            also = f" Its eps is {eps:g}, and PyTorch's {in_torch:g}." if eps != in_torch else ""
            yield Variant(Kind.NORMALISATION, text + also, edits)
        edits = changed(operation, weight=lambda options: 1 + options["weight"])
        yield Variant(Kind.NORMALISATION, "JAX multiplies by 1 + scale, not by scale.", edits)
    for operation in region.find("batch_norm"):
        uses = ["its running statistics", "those of the batch"]
        training = bool(operation.options.get("training"))
        text = (
            f"PyTorch normalises by {uses[training]}, and JAX by {uses[not training]}. Compare "
            "model.train() with use_running_average."
        )
        yield Variant(Kind.NORMALISATION, text, changed(operation, training=not training))
    for operation in region.find("group_norm"):
        if (in_torch := operation.options.get("num_groups")) is None:
            continue
        channels = first_shape(operation)[1]
        for groups in (n for n in range(1, channels + 1) if channels % n == 0 and n != in_torch):
            text = f"PyTorch has {in_torch} groups, and JAX {groups}."
            yield Variant(Kind.NORMALISATION, text, changed(operation, num_groups=groups))
    for operation in region.find("var", "std"):
        for correction, divisor in enumerate(("n", "n - 1")):
            edit = functools.partial(_with_correction, correction)
            text = f"JAX divides the variance by {divisor}, and PyTorch does not."
            yield Variant(Kind.NORMALISATION, text, {operation: edit})


def _with_correction(correction: int, call: Any, *args: Any, **kwargs: Any) -> Any:
    kwargs.pop("unbiased", None)
    return call(*args, **kwargs | {"correction": correction})


def _activations(region: Region) -> Iterator[Variant]:
    for operation in region.find(*ACTIVATIONS):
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
        if name == "leaky_relu":
            in_torch = options.get("negative_slope", 0.01)
            for slope in region.alternatives(in_torch, 1e-3, 0.99):
                edit = on_input(functools.partial(functional.leaky_relu, negative_slope=slope))
                text = f"PyTorch's negative slope is {in_torch:g}, and JAX's is {slope:g}."
                yield Variant(Kind.ACTIVATION, text, {operation: edit})
        text = f"JAX leaves out this {name}."
        yield Variant(Kind.ACTIVATION, text, {operation: on_input(Tensor.clone)}, layers=2)
        for other, function in ACTIVATIONS.items():
            text = f"JAX uses {other} where PyTorch uses {name}."
            yield Variant(Kind.ACTIVATION, text, {operation: on_input(function)}, layers=1)


def _activation_modules(region: Region) -> Iterator[Variant]:
    """Replace a whole module that spells out an activation function, as transformers' GELUs do."""
    first = region.suspects[0]

    def is_inside(operation: Operation) -> bool:
        return operation.module == first.module

    before = list(itertools.takewhile(is_inside, reversed(region.operations[: first.position])))
    inside = before[::-1] + list(
        itertools.takewhile(is_inside, region.operations[first.position :])
    )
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


def _options(region: Region) -> Iterator[Variant]:
    """Options that have only a few likely values."""
    resizing = [{"mode": x, "align_corners": None} for x in ("nearest", "linear", "bilinear")]
    likely: dict[str, list[dict[str, Any]]] = {
        "linear": [{"bias": None}],
        "conv": [{"bias": None}, {"dilation": 1, "padding": "same"}],
        "interpolate": [*resizing, {"align_corners": False}, {"antialias": True}],
        "normalize": [{"dim": axis} for axis in (0, 1, -1)],
        "huber_loss": [{"delta": x} for x in region.alternatives(0, 1e-3, 1e3, 1)],
        "smooth_l1_loss": [{"beta": x} for x in region.alternatives(0, 1e-3, 1e3, 1)],
    }
    for name, choices in likely.items():
        for operation, changes in itertools.product(region.find(name), choices):
            key, in_jax = next(iter(changes.items()))
            in_torch = operation.options.get(key)
            text = f"{key} is {in_torch!r} in PyTorch, and {in_jax!r} in JAX."
            text = "JAX adds no bias." if key == "bias" else text
            if in_torch != in_jax:
                yield Variant(Kind.OPERATION, text, changed(operation, **changes), layers=1)


def _same_padding(x: Tensor, kernel: Any, stride: Any, dilation: Any = 1) -> list[int]:
    """Return XLA's `SAME` padding, in the order that `functional.pad` takes."""
    sizes = np.array(x.shape[-len(kernel) :])
    reach = (np.array(kernel) - 1) * dilation + 1
    totals = np.maximum((-(-sizes // np.array(stride)) - 1) * stride + reach - sizes, 0)
    return [int(n) for total in totals[::-1] for n in (total // 2, total - total // 2)]


def _padded_convolution(operation: Operation, style: str) -> Any:
    def padded(options: dict[str, Any]) -> Tensor:
        x, kernel = options["input"], options["weight"].shape[2:]
        sides = _same_padding(
            x, kernel, options.get("stride", 1), np.array(options.get("dilation", 1))
        )
        if style == "SAME":
            return functional.pad(x, sides)
        if not isinstance(in_torch := options.get("padding", 0), str):
            sides = np.repeat(np.broadcast_to(in_torch, len(kernel))[::-1], 2).tolist()
        if style == "causal":
            return functional.pad(x, [n for i in sides[::2] for n in (2 * i, 0)])
        return functional.pad(x, sides, style)

    return changed(operation, input=padded, padding=0)


def _convolutions(region: Region) -> Iterator[Variant]:
    for operation in region.find("conv1d", "conv2d", "conv3d"):
        in_torch = operation.options.get("padding", 0)
        text = (
            f"JAX pads as 'SAME', which is Flax's default and puts an odd row at the end. PyTorch "
            f"has padding={in_torch!r} on both sides: give Flax those numbers."
        )
        yield Variant(Kind.PADDING, text, _padded_convolution(operation, "SAME"))
        for style in ("circular", "reflect", "replicate", "causal"):
            text = f"JAX's padding is {style}, and PyTorch pads both sides with zeros."
            yield Variant(Kind.PADDING, text, _padded_convolution(operation, style))
    for operation in region.find("conv"):
        flip = on_argument(1, lambda kernel: kernel.flip(tuple(range(2, kernel.ndim))))
        text = "JAX's kernel is flipped. Compare transpose_kernel, or flip it in layouts."
        yield Variant(Kind.LAYOUT, text, {operation: flip})
        swap = on_argument(1, lambda kernel: kernel.mT)
        yield Variant(Kind.AXES, "JAX has the height and width exchanged.", {operation: swap})
    for operation in region.find("pad", upstream=True):
        for mode in ("constant", "circular", "reflect", "replicate"):
            in_torch = operation.options.get("mode", "constant")
            text = f"PyTorch's padding is {in_torch}, and JAX's is {mode}."
            if mode != in_torch:
                yield Variant(Kind.PADDING, text, changed(operation, mode=mode))


def _pooled(kind: str, rank: int, is_same: bool, **options: Any) -> Tensor:
    x, kernel = options["input"], np.broadcast_to(options["kernel_size"], rank).tolist()
    stride, padding = options.get("stride") or kernel, options.get("padding", 0)
    if is_same:
        fill = -math.inf if kind == "max" else 0
        x, padding = functional.pad(x, _same_padding(x, kernel, stride), value=fill), 0
    return getattr(functional, f"{kind}_pool{rank}d")(x, kernel, stride, padding)


def _pooling(region: Region) -> Iterator[Variant]:
    for operation in region.find("max_pool", "avg_pool"):
        in_torch, rank = operation.name[:3], int(operation.name[8])
        text = f"JAX pads as 'SAME', and PyTorch has padding={operation.options.get('padding', 0)}."
        yield Variant(
            Kind.PADDING, text, instead(operation, functools.partial(_pooled, in_torch, rank, True))
        )
        other = "avg" if in_torch == "max" else "max"
        edits = instead(operation, functools.partial(_pooled, other, rank, False))
        yield Variant(Kind.OPERATION, f"JAX uses {other}_pool, and PyTorch {in_torch}_pool.", edits)
        if in_torch == "avg":
            counts = operation.options.get("count_include_pad", True)
            text = f"count_include_pad is {counts} in PyTorch, and {not counts} in JAX."
            yield Variant(Kind.PADDING, text, changed(operation, count_include_pad=not counts))


def _on_gates(function: Callable[[list[Tensor]], list[Tensor]], gates: int) -> Edit:
    """Return the edit that passes each weight of a cell to a function, as a list of gates."""

    def rearranged(x: Tensor) -> Tensor:
        is_weight = isinstance(x, torch.nn.Parameter)
        return torch.cat(function(list(x.chunk(gates)))) if is_weight else x

    return lambda call, *args: call(*map_tensors(rearranged, args))


def _cells(region: Region) -> Iterator[Variant]:
    for operation in region.find(*RECURRENT):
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


CAUSES = (
    other_eps,
    _activations,
    _activation_modules,
    _options,
    _convolutions,
    _pooling,
    _norms,
    _cells,
)
