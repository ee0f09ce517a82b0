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

from torch_ref import _checks as check
from torch_ref._distributed import is_dtensor, local

Seed = tuple[Any, Any] | None
"""The gradient and the step's number, or a list of each. None rounds to the nearest."""

rounding_rule = check.one_of(("stochastic", "nearest"))
DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}  # Those of float32 that the dtype lacks.
_SMALLEST_NORMAL = torch.finfo(torch.float16).smallest_normal
# For `nan_to_num_`, to make each NaN the usual one: one with every bit set would carry into a zero.
_NOT_FINITE = math.nan, math.inf, -math.inf


def seed_of(group: Mapping[str, Any], grad: Any, n: Any) -> Seed:
    """What the noise of step n is drawn from, if the group rounds stochastically."""
    return (grad, n) if group["rounding"] == "stochastic" else None


def store_(param: Tensor, target: Tensor, seed: Seed, spare: Tensor) -> None:
    """θ ← target, in the parameter's dtype. It overwrites the target, and a spare one like it."""
    if seed is None or param.dtype not in DROPPED_BITS:
        param.copy_(target)
        return
    grad, n = seed
    if _is_ordinary(param, grad, n):
        _round_bfloat16_(param, target, grad, n, spare)
        return
    if not (is_dtensor(param) or torch.is_grad_enabled()):
        _round_(param, target, grad, _coefficients(n))
        return
    if is_dtensor(param):
        grad = grad.redistribute(placements=param.placements)
    # A differentiable step passes gradients through the rounding unchanged.
    weight, rounded = local(param.detach()).clone(), target.clone()
    values = local(rounded.detach())
    _round_(weight, values, local(grad.detach()), _coefficients(n))
    values.copy_(weight)
    param.copy_(rounded)


def store_foreach_(params: list[Tensor], targets: list[Tensor], seed: Seed) -> None:
    """``store_`` on lists. No foreach kernel works on bits, so the tensors are joined."""
    if seed is not None and params[0].dtype in DROPPED_BITS:
        grads, ns = seed
        sizes = [param.numel() for param in params]
        weight, target, grad = map(_joined, (params, targets, grads))
        if isinstance(ns[0], Tensor) or len(set(ns)) > 1:
            _round_(weight, target, grad, _spread(ns, sizes, weight.device))
        else:
            store_(weight, target, (grad, ns[0]), torch.empty_like(target))
        targets = list(map(Tensor.view_as, weight.split(sizes), params))
    torch._foreach_copy_(params, targets)


def _is_ordinary(param: Tensor, grad: Tensor, n: Any) -> bool:
    """Whether both are plain bfloat16 tensors, in a step that is neither compiled nor recorded."""
    return (
        param.dtype is grad.dtype is torch.bfloat16
        and type(grad) is Tensor
        and type(n) in (int, float)
        and not torch.is_grad_enabled()
    )


def _round_(weight: Tensor, target: Tensor, grad: Tensor, coefficients: Sequence[Any]) -> None:
    """The definition. It overwrites the target."""
    a, b, c = coefficients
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


def _coefficients(n: float | Tensor) -> Sequence[Any]:
    """The a, b and c of step n."""
    if isinstance(n, Tensor):
        return [_hashed(3 * n.long() + k).int() for k in range(3)]
    return [_hashed(3 * int(n) + k) for k in range(3)]


def _spread(ns: list[Any], sizes: list[int], device: torch.device) -> Sequence[Any]:
    """The coefficients of each entry of joined tensors, whose step numbers may differ."""
    if isinstance(ns[0], Tensor):
        counts = torch.stack(ns)
    else:
        counts = torch.tensor(ns, dtype=torch.int64, device=device)
    columns = torch.stack(list(_coefficients(counts))).split(1, dim=1)
    return torch.cat(
        [x.expand(3, size) for x, size in zip(columns, sizes, strict=True)], 1
    ).unbind()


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


def _joined(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])
