"""Lion, from Chen et al. 2023, "Symbolic Discovery of Optimization Algorithms"."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from torch_ref import _checks as check
from torch_ref._fast import Leaves, Scalar, add, average_, descend_, sign_, without_autograd
from torch_ref._optimizer import Closure, Group, Reference
from torch_ref._rounding import is_stochastic
from torch_ref._state_request import answers_state_request


def lion_step(theta: Tensor, g: Tensor, m: Tensor, group: Group) -> None:
    """The whole step of one parameter θ, with gradient g and momentum m, in place."""
    beta1, beta2 = group["betas"]
    g = -g if group["maximize"] else g
    u = sign_(add(g, m, beta1 / (1 - beta1)))  # u = sign(β₁m + (1−β₁)g), divided through by 1−β₁
    descend_(theta, u, group["lr"], group["weight_decay"])  # θ ← θ − γ·(u + λθ)
    average_(m, g, beta2)  # m ← β₂m + (1−β₂)g


@torch.no_grad()
def lion(
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    exp_avgs: Sequence[Tensor],
    *,
    beta1: float,
    beta2: float,
    lr: Scalar,
    weight_decay: float,
    maximize: bool = False,
) -> None:
    """Take one step of :class:`Lion`, changing ``params`` and ``exp_avgs`` in place.

    It has no step count to draw noise from, so it rounds to the nearest, as its source does.

    >>> import torch, torch_ref
    >>> p, g, m = torch.zeros(2), torch.tensor([3.0, -4.0]), torch.zeros(2)
    >>> torch_ref.lion([p], [g], [m], beta1=0.9, beta2=0.99, lr=0.5, weight_decay=0.0)
    >>> p.tolist()
    [-0.5, 0.5]
    """
    check.step_options(beta1=beta1, beta2=beta2, lr=lr, weight_decay=weight_decay)
    check.leaves(params, grads, exp_avgs=exp_avgs)
    group = dict(betas=(beta1, beta2), lr=lr, weight_decay=weight_decay, maximize=maximize)
    leaves = list(zip(params, grads, exp_avgs, strict=True))
    for theta, g, m in Leaves(leaves, {"params": params, "rounding": "nearest"}):
        lion_step(theta, g, m, group)


class Lion(Reference):
    """Lion: every weight moves by the learning rate, along the sign of a blended momentum.

    ::

        θ ← θ − γ·(sign(β₁m + (1−β₁)g) + λθ)
        m ← β₂m + (1−β₂)g

    Args:
        params: Parameters, or groups of them.
        lr: γ. A third to a tenth of AdamW's rate is usual.
        betas: (β₁, β₂).
        weight_decay: λ.
        maximize: Ascend the gradient.
        foreach: Step many tensors with each kernel. None chooses as ``torch.optim`` does.
        rounding: How a bfloat16 or float16 weight takes its step: ``"stochastic"``, so that small
            steps add up, or ``"nearest"``, as in the source.

    >>> import torch, torch_ref
    >>> p = torch.zeros(2, requires_grad=True)
    >>> optimizer = torch_ref.Lion([p], lr=0.5)
    >>> p.grad = torch.tensor([3.0, -4.0])
    >>> optimizer.step()
    >>> p.tolist()
    [-0.5, 0.5]
    """

    _slots = ("exp_avg",)
    _rules: ClassVar = Reference._rules | {
        "betas": check.betas,
        "weight_decay": check.non_negative,
        "maximize": check.flag,
    }

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        maximize: bool = False,
        foreach: bool | None = None,
        *,
        rounding: str = "stochastic",
    ) -> None:
        super().__init__(params, locals())

    @answers_state_request
    @torch.no_grad()
    def step(self, closure: Closure | None = None) -> Any:
        """Take one step, and return the closure's loss if there is a closure."""
        loss = self._begin(closure)
        for group in self.param_groups:
            leaves = Leaves(self._counted_leaves(group), group)
            with without_autograd([group]):
                for theta, g, m, _ in leaves:
                    lion_step(theta, g, m, group)
        return loss

    def _state_of(self, param: Tensor, group: Group) -> tuple[Tensor, Tensor | None]:
        """m, and a step count only if the rounding needs one. The source keeps none."""
        m, is_counted = self._slot("exp_avg", param, group), is_stochastic(param.dtype, group)
        return m, self._counter(param, group, torch.float64) if is_counted else None
