"""Writing a float32 target into a bfloat16 or float16 weight, by stochastic rounding.

The new weight is one of the target's two neighbours, and the nearer is the likelier, so that steps
too small for the dtype still add up. The noise is a hash of the step's number and of the bits of
the weight and its gradient. It needs no generator, and does not depend on layout or sharding.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_ref._distributed import is_dtensor, local

DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}  # Those of float32 that the dtype lacks.
_SMALLEST_NORMAL = torch.finfo(torch.float16).smallest_normal
# For `nan_to_num_`, to make each NaN the usual one: one with every bit set would carry into a zero.
_NOT_FINITE = math.nan, math.inf, -math.inf


def is_stochastic(dtype: torch.dtype, group: Mapping[str, Any]) -> bool:
    return dtype in DROPPED_BITS and group["rounding"] == "stochastic"


def round_(weight: Tensor, target: Tensor, grad: Any, n: Any, spare: Tensor) -> None:
    """weight ← target, at step n. It overwrites the target, and a spare tensor like it."""
    is_number = type(n) in (int, float)
    if is_dtensor(weight) or torch.is_grad_enabled():
        if is_dtensor(weight):
            grad = grad.redistribute(placements=weight.placements)
        # A differentiable step passes gradients through the rounding unchanged.
        own, rounded = local(weight.detach()).clone(), target.clone()
        values = local(rounded.detach())
        _round_(own, values, local(grad.detach()), n)
        values.copy_(own)
        weight.copy_(rounded)
    elif weight.dtype is grad.dtype is torch.bfloat16 and type(grad) is Tensor and is_number:
        _round_bfloat16_(weight, target, grad, n, spare)
    else:
        _round_(weight, target, grad, n)


def _round_(weight: Tensor, target: Tensor, grad: Tensor, n: Any) -> None:
    """The definition. It overwrites the target."""
    a, b, c = _coefficients(n)
    w, dropped = weight.float(), DROPPED_BITS[weight.dtype]
    noise = (grad.float().view(torch.int32) * b).add_(w.view(torch.int32) * c).add_(a)
    noise.bitwise_right_shift_(32 - dropped).bitwise_and_(2**dropped - 1)  # The best mixed bits.
    target.nan_to_num_(*_NOT_FINITE)
    if weight.dtype == torch.float16:  # Subnormal numbers are spaced like the smallest normal ones.
        shift = target.abs().lt_(_SMALLEST_NORMAL).mul_(_SMALLEST_NORMAL).copysign_(target)
        target.add_(shift)
    target.view(torch.int32).add_(noise).bitwise_and_(-(2**dropped))
    if weight.dtype == torch.float16:
        target.sub_(shift)
    # The weight is moved by a rounded update, as `optax.apply_updates` moves it.
    weight.add_(target.sub_(w).to(weight.dtype))


def _round_bfloat16_(weight: Tensor, target: Tensor, grad: Tensor, n: float, spare: Tensor) -> None:
    """``_round_`` in half the time: the low 16 bits of the weight and gradient are zero."""
    a, b, c, kept = _short_operands(n)
    top = torch.add(a, grad.view(torch.int16), alpha=b).add_(weight.view(torch.int16), alpha=c)
    noise = spare.view(torch.int32).copy_(top.view(torch.uint16))
    target.nan_to_num_(*_NOT_FINITE).view(torch.int32).add_(noise).bitwise_and_(kept)
    weight.add_(top.view(torch.bfloat16).copy_(target).sub_(weight))


@functools.lru_cache(maxsize=64)
def _short_operands(n: float) -> tuple[Tensor, int, int, Tensor]:
    """As tensors where PyTorch would make one in each call, which costs a small leaf too much."""
    a, b, c = _coefficients(n)
    with torch.inference_mode(False):
        top = torch.tensor(a >> 16, dtype=torch.int16, device="cpu")
        kept = torch.tensor(-(2**16), dtype=torch.int32, device="cpu")
    return top, _signed(b, 16), _signed(c, 16), kept


def _coefficients(n: float | Tensor | list[tuple[Tensor, int]]) -> Sequence[Any]:
    """The a, b and c of step n. For tensors that were joined, n may list each one's n and size."""
    if isinstance(n, list):
        counts, sizes = zip(*n, strict=True)
        columns = torch.stack(list(_coefficients(torch.stack(counts)))).split(1, dim=1)
        spread = [x.expand(3, size) for x, size in zip(columns, sizes, strict=True)]
        return torch.cat(spread, 1).unbind()
    if isinstance(n, Tensor):
        return [_hashed(3 * n.long() + k).int() for k in range(3)]
    return [_hashed(3 * int(n) + k) for k in range(3)]


def _hashed(x: Any) -> Any:
    """MurmurHash3's finalizer, made odd, of an int or an int64 tensor. No product overflows."""
    x = x & 0xFFFFFFFF
    x = ((x ^ (x >> 16)) * _signed(0x85EBCA6B, 32)) & 0xFFFFFFFF
    x = ((x ^ (x >> 13)) * _signed(0xC2B2AE35, 32)) & 0xFFFFFFFF
    return _signed((x ^ (x >> 16)) | 1, 32)


def _signed(x: Any, width: int) -> Any:
    """The low bits of x, read in two's complement."""
    half = 1 << (width - 1)
    return ((x + half) & (2 * half - 1)) - half
