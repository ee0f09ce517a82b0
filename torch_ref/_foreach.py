"""The operations of ``_tensors``, on lists of tensors that share a device."""

from typing import Any, cast

import torch
from torch import Tensor

from torch_ref._rounding import Seed, store_foreach_
from torch_ref._tensors import Scalar, number, operand, wide_dtype

Tensors = list[Tensor]


def beside(scalar: Scalar, tensors: Tensors) -> Any:
    """``scalar`` as the foreach kernels want it: a number, or else a tensor like the others."""
    scalar = number(scalar)
    return scalar.to(tensors[0]).reshape(()) if isinstance(scalar, Tensor) else scalar


def wide(tensors: Tensors) -> Tensors:
    """``tensors`` in at least float32. It may be ``tensors`` itself: do not write to it."""
    dtypes = {tensor.dtype for tensor in tensors}
    if all(dtype == wide_dtype(dtype) for dtype in dtypes):
        return tensors
    if len(dtypes) > 1:
        return [tensor.to(wide_dtype(tensor.dtype), copy=True) for tensor in tensors]
    copies = [torch.empty_like(tensor, dtype=torch.float32) for tensor in tensors]
    torch._foreach_copy_(copies, tensors)
    return copies


def gradients(grads: Tensors, maximize: bool) -> Tensors:
    """The wide gradients of the loss that is to be minimized."""
    return list(torch._foreach_neg(wide(grads))) if maximize else wide(grads)


def mul(xs: Tensors, scale: Scalar) -> Tensors:
    """scale·x."""
    return list(torch._foreach_mul(xs, beside(scale, xs)))


def add(xs: Tensors, ys: Tensors, scale: Scalar) -> Tensors:
    """x + scale·y."""
    if isinstance(scale := number(scale), Tensor):
        ys, scale = mul(ys, scale), 1.0
    return list(torch._foreach_add(xs, ys, alpha=scale))


def add_(xs: Tensors, ys: Tensors, scale: Scalar) -> Tensors:
    """x ← x + scale·y."""
    if isinstance(scale := number(scale), Tensor):
        ys, scale = mul(ys, scale), 1.0
    torch._foreach_add_(xs, ys, alpha=scale)
    return xs


def scale_(xs: Tensors, scale: Scalar) -> Tensors:
    """x ← scale·x."""
    torch._foreach_mul_(xs, cast(Any, operand(beside(scale, xs), xs[0])))
    return xs


def average_(means: Tensors, xs: Tensors, beta: Scalar, scale: Scalar = 1.0) -> Tensors:
    """mean ← β·mean + (1−β)·scale·x."""
    return add_(scale_(means, beta), xs, (1 - beta) * scale)


def average_square_(means: Tensors, xs: Tensors, beta: Scalar, scale: Scalar = 1.0) -> Tensors:
    """mean ← β·mean + (1−β)·(scale·x)²."""
    weight = number((1 - beta) * scale * scale)
    if isinstance(weight, Tensor):
        torch._foreach_addcmul_(scale_(means, beta), mul(xs, weight), xs)
    else:
        torch._foreach_addcmul_(scale_(means, beta), xs, xs, weight)
    return means


def quotients(xs: Tensors, ys: Tensors, eps: Any) -> Tensors:
    """x / (y + eps), for one eps or a list of them. It overwrites y."""
    torch._foreach_add_(ys, eps)
    return list(torch._foreach_div(xs, ys))


def roots(xs: Tensors) -> Tensors:
    """√x."""
    return list(torch._foreach_sqrt(xs))


def clamp_(xs: Tensors, low: Any, high: Any) -> Tensors:
    """x ← min(max(x, low), high). NaN stays NaN."""
    torch._foreach_clamp_min_(xs, low)
    torch._foreach_clamp_max_(xs, high)
    return xs


def descend_(params: Tensors, us: Tensors, lr: Scalar, weight_decay: Scalar, seed: Seed) -> None:
    """θ ← θ − γ·(u + λθ), rounded once to the parameters' dtype. It overwrites u."""
    thetas = wide(params)
    if isinstance(weight_decay, Tensor) or weight_decay != 0:
        add_(us, thetas, weight_decay)
    add_(thetas, us, -lr)
    if thetas is not params:
        store_foreach_(params, thetas, seed)
