"""The few operations that the steps share, each in as few passes over memory as PyTorch allows.

They take a ``TensorList`` for a tensor too. A trailing underscore means in place.
"""

import functools
from collections.abc import Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from torch_ref._fast._lists import TensorList

Scalar = float | Tensor
WIDE = (torch.float32, torch.float64)


def add(x: Tensor, y: Tensor, scale: Scalar) -> Tensor:
    """x + scale·y."""
    return x.add(y, alpha=scale) if _is_plain(scale) else x + y * _beside(scale, y)


def add_(x: Tensor, y: Tensor, scale: Scalar) -> Tensor:
    """x ← x + scale·y."""
    return x.add_(y, alpha=scale) if _is_plain(scale) else x.add_(y * _beside(scale, y))


def scale_(x: Tensor, scale: Scalar) -> Tensor:
    """x ← scale·x."""
    like = x.tensors[0] if isinstance(x, TensorList) else x
    if type(like) is Tensor and like.is_cpu and like.dtype in WIDE and _is_plain(scale):
        return x.mul_(_constant(scale, like.dtype))
    return x.mul_(_beside(scale, x))


def sign_(x: Tensor) -> Tensor:
    """x ← sign(x), except that NaN stays NaN."""
    sign = x.sign()
    return x.clamp_(sign, sign)


def average_(mean: Tensor, x: Tensor, beta: Scalar, scale: Scalar = 1.0) -> Tensor:
    """mean ← β·mean + (1−β)·scale·x. ``lerp_`` would turn an infinite mean into NaN."""
    return add_(scale_(mean, beta), x, (1 - beta) * scale)


def average_square_(mean: Tensor, x: Tensor, beta: Scalar, scale: Scalar = 1.0) -> Tensor:
    """mean ← β·mean + (1−β)·(scale·x)²."""
    weight = (1 - beta) * scale * scale
    if _is_plain(weight):
        return scale_(mean, beta).addcmul_(x, x, value=weight)
    return scale_(mean, beta).addcmul_(x * _beside(weight, x), x)


def descend_(theta: Any, u: Tensor, lr: Scalar, weight_decay: Scalar) -> None:
    """θ ← θ − γ·(u + λθ). It overwrites u. ``HalfWeights`` are rounded once, at the end."""
    target = wide(theta)
    if type(weight_decay) is Tensor or weight_decay != 0:
        add_(u, target, weight_decay)
    add_(target, u, -lr)
    if target is not theta:
        theta.store_(target, spare=u)


def debias(beta: Scalar, n: Any) -> Any:
    """1 − βⁿ, without reading n back to the host. float32 would lose three digits of it."""
    if isinstance(n, TensorList):
        return TensorList(debias(beta, torch.stack(list(n.tensors))).unbind())
    if isinstance(n, Tensor):
        return 1 - beta ** n.double()
    return 1 - (beta.double() if isinstance(beta, Tensor) else beta) ** n


def count_(steps: Sequence[Tensor]) -> list[Scalar]:
    """Add one to each step count, and return the new counts."""
    if is_compiling():
        return [step.add_(1).reshape(()) for step in steps]
    if len({(step.is_cpu, step.dtype) for step in steps}) != 1 or torch.is_grad_enabled():
        for step in steps:
            step.add_(1)
    elif steps[0].is_cpu:
        # With a number, or without `alpha`, PyTorch would make a tensor of the 1 for each count.
        torch._foreach_add_(list(steps), steps[0].new_ones(()), alpha=1)
    else:
        torch._foreach_add_(list(steps), 1)
    return [step.item() if step.is_cpu else step.reshape(()) for step in steps]


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of arithmetic and state: at least float32."""
    return torch.promote_types(dtype, torch.float32)


def wide(tensor: Tensor) -> Tensor:
    """``tensor`` in at least float32. It may be ``tensor`` itself: do not write to it."""
    return tensor if tensor.dtype in WIDE else tensor.float()


def number(scalar: Scalar) -> Scalar:
    """A Python number, which is quicker to compute with, if that costs no wait and no gradient."""
    if isinstance(scalar, Tensor) and scalar.is_cpu:
        return scalar if scalar.requires_grad or is_compiling() else scalar.item()
    return scalar


def stacked(scalars: Sequence[Tensor]) -> Tensor:
    """0-d tensors from any devices as one vector, which can be read back at once."""
    device = scalars[0].device
    return torch.stack([x if x.device == device else x.to(device) for x in scalars])


def _beside(scalar: Scalar, tensor: Tensor) -> Scalar:
    """``scalar`` where ``tensor`` can use it. One that is on the host can be used anywhere."""
    if isinstance(scalar, Tensor) and not scalar.is_cpu:
        return scalar.to(tensor.device)
    return scalar


def _is_plain(scalar: Scalar) -> TypeGuard[float]:
    """As an ``alpha``, a tensor would be read back, and each new number would be compiled anew."""
    return type(scalar) is float and not is_dynamo_compiling()


@functools.lru_cache(maxsize=64)
def _constant(value: float, dtype: torch.dtype) -> Tensor:
    """On a CPU, making a tensor of a number takes longer than the arithmetic on a small leaf."""
    with torch.inference_mode(False):
        return torch.tensor(value, dtype=dtype, device="cpu")
