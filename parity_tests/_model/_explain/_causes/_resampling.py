"""Variants of the operations that make an image larger: resizing and transposed convolutions."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from parity_tests._report import Kind

from ..._locate import Region
from ..._runs import by_name, host, replaced
from ._variant import Variant, first_shape

_METHODS = {
    "nearest": "It rounds as PyTorch's 'nearest-exact' does.",
    "linear": "",
    "cubic": "Its cubic coefficient is -0.5, and that of PyTorch's 'bicubic' is -0.75.",
    "lanczos3": "",
    "lanczos5": "",
}


@functools.lru_cache(64)
def _resizing_matrix(old: int, new: int, method: str, antialias: bool) -> np.ndarray:
    with host(), jax.ensure_compile_time_eval():
        return np.array(jax.image.resize(np.eye(old), (old, new), method, antialias))


def _resized(
    method: str, antialias: bool, call: Any, x: Tensor, /, *args: Any, **kwargs: Any
) -> Any:
    for new in call(x, *args, **kwargs).shape[2:]:  # Each axis moves to the end in its turn.
        matrix = _resizing_matrix(x.shape[2], new, method, antialias)
        x = x.movedim(2, -1) @ torch.from_numpy(matrix).to(x)
    return x


def _resizing(region: Region) -> Iterator[Variant]:
    for operation in region.find("interpolate", upstream=True):
        sizes = zip(first_shape(operation), operation.outputs[0].shape, strict=False)
        shrinks = any(new < old for old, new in sizes)  # Only then does antialiasing matter.
        for (method, advice), antialias in itertools.product(_METHODS.items(), {True, not shrinks}):
            option = f", antialias={antialias}" if shrinks and method != "nearest" else ""
            tried = f"with the kernel of jax.image.resize(method={method!r}{option})"
            edits = {operation: functools.partial(_resized, method, antialias)}
            yield Variant(Kind.RESIZING, tried, edits, advice=advice, place=operation)


def _cropped(
    function: Any, start: int, flips: bool, call: Any, /, *args: Any, **kwargs: Any
) -> Tensor:
    """Do a transposed convolution, and take its result from `start` on in the unpadded one."""
    options, shape = by_name(function, args, kwargs), call(*args, **kwargs).shape
    weight, bias = options["weight"], options.get("bias")
    axes = tuple(range(2, weight.ndim))
    changes = {"weight": weight.flip(axes) if flips else weight, "bias": None}
    args, kwargs = replaced(function, args, kwargs, padding=0, output_padding=0, **changes)
    whole, sizes = call(*args, **kwargs), shape[-len(axes) :]
    sides = [
        (-start, start + new - old)
        for new, old in zip(sizes, whole.shape[-len(axes) :], strict=True)
    ]
    result = functional.pad(whole, [side for pair in reversed(sides) for side in pair])
    return result if bias is None else result + bias.view(-1, *[1] * len(axes))


def _transposed_padding(region: Region) -> Iterator[Variant]:
    for operation in region.find("conv_transpose"):
        options = operation.options
        if (weight := options.get("weight")) is None:
            continue
        padding, dilation = (
            int(np.max(options.get(x, y))) for x, y in (("padding", 0), ("dilation", 1))
        )
        reach = (max(weight.shape[2:]) - 1) * dilation
        for start, flips in itertools.product(range(reach + 1), (False, True)):
            tried = f"with {start} rows cut from the start of the result in place of {padding}"
            advice = (
                "Flax's padding counts what it adds to the input, so for PyTorch's padding p give "
                "it (k - 1 - p, k - 1 - p + output_padding), where k is the kernel's size."
            )
            if flips:
                tried += ", and a flipped kernel,"
                advice += " Compare transpose_kernel too."
            if start != padding:
                edit = functools.partial(_cropped, operation.function, start, flips)
                yield Variant(Kind.PADDING, tried, {operation: edit}, advice=advice)


CAUSES = (_resizing, _transposed_padding)
