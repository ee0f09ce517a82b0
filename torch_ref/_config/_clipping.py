"""Gradient clipping as a hook on an optimizer's step, so that its class and state do not change."""

import weakref
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from torch_ref._distributed import local, refuse_flat_shards
from torch_ref._fast import norm, pieces
from torch_ref._optimizer import with_gradients


def add_clipping(optimizer: Optimizer, max_norm: float) -> Optimizer:
    """Make each step begin with g ← g·min(1, max_norm / (‖g‖ + 1e-6)), in place."""
    # `optax_ext.interop` reads the limit from this keyword.
    optimizer.register_step_pre_hook(partial(_before_step, max_norm=max_norm))
    # PyTorch leaves the hooks out of a copy or a pickle, which would then train unclipped.
    vars(optimizer)["__reduce_ex__"] = partial(_reduce, weakref.ref(optimizer), max_norm)
    return optimizer


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any, *, max_norm: float) -> Any:
    """A closure computes the gradients inside the step, so they are then clipped after it."""
    closure = args[1] if len(args) > 1 else kwargs.get("closure")  # args[0] is the optimizer.
    if closure is None:
        return _clip(optimizer, max_norm)

    def clipping_closure() -> Any:
        loss = closure()
        _clip(optimizer, max_norm)
        return loss

    if len(args) > 1:
        return (optimizer, clipping_closure, *args[2:]), kwargs
    return args, kwargs | {"closure": clipping_closure}


@torch.no_grad()
def _clip(optimizer: Optimizer, max_norm: float) -> None:
    """As ``clip_grad_norm_``, but with a norm in at least float32, where it cannot overflow."""
    refuse_flat_shards("the gradient's norm", optimizer.param_groups)
    grads = [grad for _, grad in with_gradients(optimizer.param_groups)]
    length = norm(pieces(grads, optimizer.param_groups[0]))
    # A GradScaler leaves it to a fused optimizer to unscale the gradients, by this attribute.
    if (loss_scale := getattr(optimizer, "grad_scale", None)) is not None:
        length = length / loss_scale
    factor = (max_norm / (length + 1e-6)).clamp(max=1)
    for grad in grads:
        local(grad).mul_(factor.to(grad.device))


def _reduce(reference: Any, max_norm: float, protocol: int) -> Any:
    return _restore, (type(reference()), reference().__getstate__(), max_norm)


def _restore(cls: type[Optimizer], state: dict[str, Any], max_norm: float) -> Optimizer:
    """Pickles name this function."""
    optimizer = cls.__new__(cls)
    optimizer.__setstate__(state)
    return add_clipping(optimizer, max_norm)
