"""AdamW with its rate divided by the norm of the parameters."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from torch_ref import _checks as check
from torch_ref._optimizer import Closure, Group, Reference, group_option, with_gradients
from torch_ref._tensors import Scalar, average_, debias, descend_, total_norm, wide


def _adamw(param: Tensor, grad: Tensor, state: dict[str, Tensor], lr: Scalar, group: Group) -> None:
    g = -wide(grad) if group["maximize"] else wide(grad)
    beta1, beta2 = group["betas"]
    n = state["step"].add_(1)
    m = average_(state["exp_avg"], g, beta1)
    v = average_(state["exp_avg_sq"], g.square(), beta2)
    if group["amsgrad"]:
        largest = state["max_exp_avg_sq"]
        # Autograd, if it is recording, needs the operands as they are now.
        v = largest.copy_(torch.maximum(largest.clone(), v.clone()))
    u = (m / debias(beta1, n)) / ((v / debias(beta2, n)).sqrt() + group["eps"])
    descend_(param, u, lr, group["weight_decay"])


def _factor(params: list[Tensor], group: Group) -> Scalar:
    """min(1, 1/‖θ‖), or its running product, which the group keeps as ``lr_factor``."""
    if group["differentiable"]:
        params = [param.clone() for param in params]  # Autograd needs them as they are now.
    factor = 1 / total_norm(params).clamp(min=1)
    if not group["compound"]:
        return factor
    product = group.get("lr_factor", 1.0)
    if group["differentiable"]:
        group["lr_factor"] = product * factor
    elif group["capturable"]:  # A replayed graph sees only changes made in place.
        group["lr_factor"] = torch.as_tensor(product).to(factor).mul_(factor)
    else:
        group["lr_factor"] = product * factor.item()
    return group["lr_factor"]


class AdamWScale(Reference, torch.optim.AdamW):
    """``torch.optim.AdamW`` with its rate multiplied by min(1, 1/‖θ‖), in step and decay alike.

    ‖θ‖ covers one group's parameters that have gradients. The group's ``lr`` is never changed.

    Args:
        params: Parameters, or groups of them.
        lr: The rate before scaling.
        betas: The decay rates of the two moments.
        eps: Added to the denominator.
        weight_decay: Decoupled weight decay.
        amsgrad: Divide by the largest second moment so far.
        maximize: Ascend the gradient.
        foreach: Accepted, with no effect.
        capturable: Keep every scalar on the parameter's device, for CUDA graphs.
        differentiable: Let autograd record the step.
        fused: Accepted, with no effect.
        scale_lr: If False, this is plain AdamW. The attribute of this name sets it in every group.
        compound: Multiply by the product of all the factors so far, as the original does. Training
            soon stops if ‖θ‖ > 1, so use it only to reproduce an old run.

    >>> import torch, torch_ref
    >>> p = torch.tensor([6.0, 8.0], requires_grad=True)
    >>> optimizer = torch_ref.AdamWScale([p], lr=1.0, weight_decay=0.0)
    >>> p.grad = torch.ones(2)
    >>> optimizer.step()
    >>> [round(x, 4) for x in p.tolist()]
    [5.9, 7.9]
    """

    _slots = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
    _rules: ClassVar = {
        "lr": check.non_negative,
        "betas": check.betas,
        "eps": check.non_negative,
        "weight_decay": check.non_negative,
        "amsgrad": check.flag,
        "maximize": check.flag,
        "foreach": check.optional(check.flag),
        "capturable": check.flag,
        "differentiable": check.flag,
        "fused": check.optional(check.flag),
        "scale_lr": check.flag,
        "compound": check.flag,
    }

    scale_lr = group_option("scale_lr")
    compound = group_option("compound")

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 1e-3,
        betas: tuple[Scalar, Scalar] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        scale_lr: bool = True,
        compound: bool = False,
    ) -> None:
        defaults = dict(
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            maximize=maximize,
            foreach=foreach,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            scale_lr=scale_lr,
            compound=compound,
        )
        super().__init__(params, defaults)

    def step(self, closure: Closure | None = None) -> Any:
        """Take one step, and return the closure's loss if there is a closure."""
        loss = self._begin(closure)
        for group in self.param_groups:
            with torch.set_grad_enabled(group["differentiable"]):
                leaves, lr = with_gradients([group]), group["lr"]
                if leaves and group["scale_lr"]:
                    lr = lr * _factor([param for param, _ in leaves], group)
                for param, grad in leaves:
                    self._counter(param, group)
                    for key in self._slots if group["amsgrad"] else self._slots[:2]:
                        self._slot(key, param, group)
                    _adamw(param, grad, self.state[param], lr, group)
        return loss
