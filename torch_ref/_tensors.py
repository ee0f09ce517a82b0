"""The few tensor operations that every optimizer shares. A trailing underscore means in place."""

import functools
from collections.abc import Sequence
from typing import TypeGuard

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from torch_ref._rounding import Seed, store_

Scalar = float | Tensor
_WIDE = (torch.float32, torch.float64)


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of arithmetic and state: at least float32."""
    return torch.promote_types(dtype, torch.float32)


def wide(tensor: Tensor) -> Tensor:
    """``tensor`` in at least float32. It may be ``tensor`` itself: do not write to it."""
    return tensor if tensor.dtype in _WIDE else tensor.float()


def beside(scalar: Scalar, tensor: Tensor) -> Scalar:
    """``scalar`` where ``tensor`` can use it. One that is on the host can be used anywhere."""
    if isinstance(scalar, Tensor) and not scalar.is_cpu:
        return scalar.to(tensor.device)
    return scalar


def number(scalar: Scalar) -> Scalar:
    """A Python number, which is quicker to compute with, if that costs no wait and no gradient."""
    if isinstance(scalar, Tensor) and scalar.is_cpu:
        return scalar if scalar.requires_grad or is_compiling() else scalar.item()
    return scalar


def _is_plain(scalar: Scalar) -> TypeGuard[float]:
    """As an ``alpha``, a tensor would be read back, and each new number would be compiled anew."""
    return type(scalar) is float and not is_dynamo_compiling()


@functools.lru_cache(maxsize=64)
def _constant(value: float, dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(value, dtype=dtype, device="cpu")


def operand(scalar: Scalar, x: Tensor) -> Scalar:
    """``scalar``, to be multiplied with x or added to it.

    On a CPU, PyTorch makes two tensors of a number in each call, which takes longer than the
    arithmetic on a small leaf. So the tensor is made once.
    """
    if type(x) is Tensor and x.is_cpu and x.dtype in _WIDE and _is_plain(scalar):
        return _constant(scalar, x.dtype)
    return beside(scalar, x)


def add(x: Tensor, y: Tensor, scale: Scalar) -> Tensor:
    """x + scale·y."""
    return x.add(y, alpha=scale) if _is_plain(scale) else x + beside(scale, y) * y


def add_(x: Tensor, y: Tensor, scale: Scalar) -> Tensor:
    """x ← x + scale·y."""
    return x.add_(y, alpha=scale) if _is_plain(scale) else x.add_(beside(scale, y) * y)


def scale_(x: Tensor, scale: Scalar) -> Tensor:
    """x ← scale·x."""
    return x.mul_(operand(scale, x))


def shift_(x: Tensor, shift: Scalar) -> Tensor:
    """x + shift, in x's memory unless autograd needs that."""
    return x + operand(shift, x) if x.requires_grad else x.add_(operand(shift, x))


def sign_(x: Tensor) -> Tensor:
    """x ← sign(x), except that NaN stays NaN."""
    sign = x.sign()
    return x.clamp_(sign, sign)


def average_(mean: Tensor, x: Tensor, beta: Scalar, scale: Scalar = 1.0) -> Tensor:
    """mean ← β·mean + (1−β)·scale·x. ``lerp_`` would turn an infinite mean into NaN."""
    return add_(scale_(mean, beta), x, (1 - beta) * scale)


def interpolate_(mean: Tensor, x: Tensor, beta: Scalar) -> Tensor:
    """``average_`` in one pass, where an infinite mean would end in NaN anyway."""
    if _is_plain(beta) and x.dtype == mean.dtype:
        return mean.lerp_(x, 1 - beta)
    return average_(mean, x, beta)


def average_square_(mean: Tensor, x: Tensor, beta: Scalar, scale: Scalar = 1.0) -> Tensor:
    """mean ← β·mean + (1−β)·(scale·x)²."""
    weight = (1 - beta) * scale * scale
    if _is_plain(weight):
        return scale_(mean, beta).addcmul_(x, x, value=weight)
    return scale_(mean, beta).addcmul_(beside(weight, x) * x, x)


def descend_(param: Tensor, u: Tensor, lr: Scalar, weight_decay: Scalar, seed: Seed) -> None:
    """θ ← θ − γ·(u + λθ), rounded once to the parameter's dtype. It overwrites u."""
    theta = wide(param)
    if type(weight_decay) is Tensor or weight_decay != 0:
        add_(u, theta, weight_decay)
    add_(theta, u, -lr)
    if theta is not param:
        store_(param, theta, seed, u)


def descend_by_ratio_(
    param: Tensor, m: Tensor, root: Tensor, lr: Scalar, weight_decay: Scalar, seed: Seed
) -> None:
    """``descend_`` with u = m / root, and no temporary for it. It overwrites the root."""
    if type(weight_decay) is Tensor or weight_decay != 0 or not _is_plain(lr):
        u = m / root if torch.is_grad_enabled() else torch.div(m, root, out=root)
        descend_(param, u, lr, weight_decay, seed)
    elif (theta := wide(param).addcdiv_(m, root, value=-lr)) is not param:
        store_(param, theta, seed, root)


def count_(steps: Sequence[Tensor]) -> list[Scalar]:
    """Add one to each step count, and return the new counts."""
    if is_compiling():
        return [step.add_(1) for step in steps]
    kinds = {(step.is_cpu, step.dtype) for step in steps}
    if len(kinds) > 1 or torch.is_grad_enabled():
        for step in steps:
            step.add_(1)
    elif steps and steps[0].is_cpu:
        # With a number, or without `alpha`, PyTorch would make a tensor of the 1 for each count.
        torch._foreach_add_(list(steps), steps[0].new_ones(()), alpha=1)
    elif steps:
        torch._foreach_add_(list(steps), 1)
    return [step.item() if step.is_cpu else step.reshape(()) for step in steps]


def debias(beta: Scalar, n: Scalar) -> Scalar:
    """1 − βⁿ, without reading n back to the host. float32 would lose three digits of it."""
    if isinstance(n, Tensor):
        return 1 - beta ** n.reshape(()).double()
    return 1 - (beta.double() if isinstance(beta, Tensor) else beta) ** n


def stacked(scalars: Sequence[Tensor]) -> Tensor:
    """0-d tensors from any devices as one vector, which can be read back at once."""
    device = scalars[0].device
    return torch.stack([x if x.device == device else x.to(device) for x in scalars])
