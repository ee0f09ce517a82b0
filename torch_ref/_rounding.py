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
from torch.compiler import is_compiling

from torch_ref import _checks as check
from torch_ref._distributed import is_dtensor, local

Seed = tuple[Any, Any] | None
"""The gradient and the step's number, or a list of each. None rounds to the nearest."""

rounding_rule = check.one_of(("stochastic", "nearest"))
DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}  # Those of float32 that the dtype lacks.
_SMALLEST_NORMAL = torch.finfo(torch.float16).smallest_normal


def seed_of(group: Mapping[str, Any], grad: Any, n: Any) -> Seed:
    """What the noise of step n is drawn from, if the group rounds stochastically."""
    return (grad, n) if group["rounding"] == "stochastic" else None


def store_(param: Tensor, target: Tensor, seed: Seed) -> None:
    """θ ← target, rounded to the parameter's dtype. It may overwrite the target."""
    if seed is None or param.dtype not in DROPPED_BITS:
        param.copy_(target)
        return
    grad, n = seed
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
        weights = _joined(params)
        _round_(weights, _joined(targets), _joined(grads), _spread(ns, sizes, weights.device))
        targets = list(map(Tensor.view_as, weights.split(sizes), params))
    torch._foreach_copy_(params, targets)


def _round_(weight: Tensor, target: Tensor, grad: Tensor, coefficients: Sequence[Any]) -> None:
    dtype = weight.dtype
    # A NaN with every bit set would be carried over into a zero.
    target.nan_to_num_(math.nan, math.inf, -math.inf)
    if dtype == torch.float16:  # Its subnormal numbers are spaced like its smallest normal ones.
        shift = target.abs().lt_(_SMALLEST_NORMAL).mul_(_SMALLEST_NORMAL).copysign_(target)
        target.add_(shift)
    kept = _operand(-(2 ** DROPPED_BITS[dtype]), torch.int32, target)
    target.view(torch.int32).add_(_noise(weight, grad, *coefficients)).bitwise_and_(kept)
    # The weight is moved by a rounded update, as `optax.apply_updates` moves it.
    if dtype == torch.float16:
        weight.add_(target.sub_(shift).sub_(weight).half())
    else:
        weight.add_(target.bfloat16().sub_(weight))


def _noise(weight: Tensor, grad: Tensor, a: Any, b: Any, c: Any) -> Tensor:
    """The top bits of a + b·bits(g) + c·bits(θ) modulo 2³², as many as the dtype drops."""
    if weight.dtype == grad.dtype == torch.bfloat16 and type(a) is int:
        # The low halves of bits(g) and bits(θ) are zero, so 16 bits give the same, twice as fast.
        top = torch.add(_operand(a >> 16, torch.int16, grad), _int16(grad), alpha=_signed(b, 16))
        return top.add_(_int16(weight), alpha=_signed(c, 16)).view(torch.uint16).int()
    dropped = DROPPED_BITS[weight.dtype]
    noise = (grad.float().view(torch.int32) * b).add_(weight.float().view(torch.int32).mul_(c))
    return noise.add_(a).bitwise_right_shift_(32 - dropped).bitwise_and_(2**dropped - 1)


def _coefficients(n: float | Tensor) -> Sequence[Any]:
    """The a, b and c of step n."""
    if isinstance(n, Tensor):
        return [_hashed(3 * n.long() + k).int() for k in range(3)]
    return _host_coefficients(n)


@functools.lru_cache(maxsize=64)
def _host_coefficients(n: float) -> tuple[int, ...]:
    return tuple(_hashed(3 * int(n) + k) for k in range(3))


def _spread(ns: list[Any], sizes: list[int], device: torch.device) -> Sequence[Any]:
    """The coefficients of each entry of joined tensors, whose step numbers may differ."""
    if isinstance(ns[0], Tensor):
        counts = torch.stack(ns)
    elif len(set(ns)) > 1:
        counts = torch.tensor(ns, dtype=torch.int64, device=device)
    else:
        return _coefficients(ns[0])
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


def _int16(x: Tensor) -> Tensor:
    return x.view(torch.int16)


def _joined(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])


def _operand(value: int, dtype: torch.dtype, x: Tensor) -> Any:
    """PyTorch would make a tensor of a number in each call, which costs a small leaf too much."""
    return _constant(value, dtype) if type(x) is Tensor and not is_compiling() else value


@functools.lru_cache(maxsize=64)
def _constant(value: int, dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(value, dtype=dtype, device="cpu")
