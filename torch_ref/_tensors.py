"""The few tensor operations that every optimizer shares."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_ref._distributed import gathered

Scalar = float | Tensor


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of arithmetic and state: at least float32."""
    return torch.promote_types(dtype, torch.float32)


def wide(tensor: Tensor) -> Tensor:
    """``tensor`` in at least float32. It may be ``tensor`` itself: do not write to it."""
    return tensor.to(wide_dtype(tensor.dtype))


def beside(scalar: Scalar, tensor: Tensor) -> Scalar:
    """``scalar`` where ``tensor`` can use it. One that is on the host can be used anywhere."""
    if isinstance(scalar, Tensor) and scalar.device.type != "cpu":
        return scalar.to(tensor.device)
    return scalar


def average_(mean: Tensor, value: Tensor, beta: Scalar) -> Tensor:
    """mean ← β·mean + (1−β)·value, in place."""
    if isinstance(beta, Tensor):  # `alpha` would read it back to the host.
        return mean.mul_(beta).add_((1 - beta) * value)
    return mean.mul_(beta).add_(value, alpha=1 - beta)


def descend_(param: Tensor, direction: Tensor, lr: Scalar, weight_decay: float) -> None:
    """θ ← θ − γ·(u + λθ), in place, rounded once to the parameter's dtype."""
    if weight_decay != 0:
        direction = direction.add(wide(param), alpha=weight_decay)
    param.sub_(beside(lr, param) * direction)


def total_norm(tensors: Sequence[Tensor]) -> Tensor:
    """The Euclidean norm of all entries together, in at least float32."""
    if not tensors:
        return torch.zeros(())
    norms = [gathered(torch.linalg.vector_norm(wide(tensor))) for tensor in tensors]
    return torch.linalg.vector_norm(torch.stack([norm.to(norms[0].device) for norm in norms]))


def debias(beta: Scalar, step: Tensor) -> Tensor:
    """1 − βⁿ, without reading n back to the host. float32 would lose three digits of it."""
    return 1 - beta ** step.reshape(()).double()
