"""Lion, from Chen et al. 2023, "Symbolic Discovery of Optimization Algorithms"."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from torch_ref import _checks as check
from torch_ref import _foreach as each
from torch_ref._foreach import Tensors
from torch_ref._optimizer import Closure, Group, Reference, with_gradients
from torch_ref._paths import Paths, Row
from torch_ref._rounding import DROPPED_BITS, rounding_rule, seed_of
from torch_ref._state_request import answers_state_request
from torch_ref._tensors import Scalar, add, average_, count_, descend_, sign_, wide


def _lion(param: Tensor, grad: Tensor, m: Tensor, n: Scalar | None, group: Group) -> None:
    beta1, beta2 = group["betas"]
    g = -wide(grad) if group["maximize"] else wide(grad)
    blend = add(g, m, beta1 / (1 - beta1))  # It has the sign of β₁m + (1−β₁)g.
    average_(m, g, beta2)
    del g  # It may be a copy.
    descend_(param, sign_(blend), group["lr"], group["weight_decay"], seed_of(group, grad, n))


def _lion_foreach(
    params: Tensors, grads: Tensors, ms: Tensors, ns: list[Scalar | None], group: Group
) -> None:
    beta1, beta2 = group["betas"]
    gs = each.gradients(grads, group["maximize"])
    blends = each.add(gs, ms, beta1 / (1 - beta1))
    each.average_(ms, gs, beta2)
    signs = torch._foreach_sign(blends)
    us = each.clamp_(blends, signs, signs)
    each.descend_(params, us, group["lr"], group["weight_decay"], seed_of(group, grads, ns))


_STEP = Paths(_lion, _lion_foreach)


def _counted(rows: Sequence[Row], group: Group) -> list[int]:
    """Which rows need a step count for their rounding. The others keep the source's state."""
    dtypes = DROPPED_BITS if group["rounding"] == "stochastic" else ()
    return [i for i, row in enumerate(rows) if row[0].dtype in dtypes]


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
    rows = ((*row, None) for row in zip(params, grads, exp_avgs, strict=True))
    _STEP.run(rows, {"params": params}, group | {"rounding": "nearest"})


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
    _rules: ClassVar = {
        "lr": check.non_negative,
        "betas": check.betas,
        "weight_decay": check.non_negative,
        "maximize": check.flag,
        "foreach": check.optional(check.flag),
        "rounding": rounding_rule,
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
        defaults = dict(
            lr=lr,
            betas=betas,
            weight_decay=weight_decay,
            maximize=maximize,
            foreach=foreach,
            rounding=rounding,
        )
        super().__init__(params, defaults)

    @answers_state_request
    @torch.no_grad()
    def step(self, closure: Closure | None = None) -> Any:
        """Take one step, and return the closure's loss if there is a closure."""
        loss = self._begin(closure)
        for group in self.param_groups:
            _STEP.run(self._counted_rows(group), group, group)
        return loss

    def _counted_rows(self, group: Group) -> list[Row]:
        leaves = with_gradients([group])
        rows: list[Row] = [(p, g, self._slot("exp_avg", p, group), None) for p, g in leaves]
        counted = _counted(leaves, group)
        counts = count_([self._counter(rows[i][0], group, torch.float64) for i in counted])
        for i, n in zip(counted, counts, strict=True):
            rows[i] = (*rows[i][:3], n)
        return rows

    def _state_of(self, param: Tensor, group: Group) -> None:
        self._slot("exp_avg", param, group)
        if _counted([(param,)], group):
            self._counter(param, group, torch.float64)
