"""AdamW with its rate divided by the norm of the parameters."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from torch_ref import _checks as check
from torch_ref import _foreach as each
from torch_ref._distributed import refuse_flat_shards
from torch_ref._foreach import Tensors
from torch_ref._norms import combined, norms_of
from torch_ref._optimizer import Closure, Group, Reference, group_option, with_gradients
from torch_ref._paths import Paths, Row
from torch_ref._rounding import rounding_rule, seed_of
from torch_ref._state_request import answers_state_request
from torch_ref._tensors import (
    Scalar,
    average_square_,
    count_,
    debias,
    descend_by_ratio_,
    interpolate_,
    number,
    shift_,
    stacked,
    wide,
)


def _adamw(
    param: Tensor,
    grad: Tensor,
    m: Tensor,
    v: Tensor,
    largest: Tensor,
    n: Scalar,
    lr: Scalar,
    group: Group,
) -> None:
    beta1, beta2 = group["betas"]
    g = -wide(grad) if group["maximize"] else wide(grad)
    interpolate_(m, g, beta1)
    average_square_(v, g, beta2)
    del g  # It may be a copy.
    if group["differentiable"]:  # Autograd needs the operands as they are now.
        m, v = m.clone(), v.clone()
    if group["amsgrad"]:
        v = largest.clamp_(min=v)
    # m̂ / (√v̂ + eps) = c·u. The bias corrections go into scalars, which saves two passes.
    root = debias(beta2, n) ** 0.5
    c = root / debias(beta1, n)
    denominator = shift_(v.sqrt(), root * group["eps"])
    seed = seed_of(group, grad, n)
    descend_by_ratio_(param, m, denominator, c * lr, group["weight_decay"] / c, seed)


def _adamw_foreach(
    params: Tensors,
    grads: Tensors,
    ms: Tensors,
    vs: Tensors,
    largest: Tensors,
    ns: list[Scalar],
    lr: Scalar,
    group: Group,
) -> None:
    beta1, beta2 = map(number, group["betas"])
    gs = each.gradients(grads, group["maximize"])
    each.average_(ms, gs, beta1)
    each.average_square_(vs, gs, beta2)
    if group["amsgrad"]:
        torch._foreach_maximum_(largest, vs)
        vs = largest
    roots = [debias(beta2, n) ** 0.5 for n in ns]
    cs: list[Any] = [root / debias(beta1, n) for root, n in zip(roots, ns, strict=True)]
    us = each.quotients(ms, each.roots(vs), [root * group["eps"] for root in roots])
    torch._foreach_mul_(us, cs)
    each.descend_(params, us, lr, group["weight_decay"], seed_of(group, grads, ns))


_STEP = Paths(_adamw, _adamw_foreach)


def _factor(group: Group) -> Tensor:
    """min(1, 1/‖θ‖)."""
    params = [param for param, _ in with_gradients([group])]
    if group["differentiable"]:
        params = [param.clone() for param in params]  # Autograd needs them as they are now.
    return 1 / combined(norms_of(params, group)).clamp(min=1)


def _factors(groups: list[Group]) -> list[Scalar]:
    """Each group's factor, or its running product, which the group keeps as ``lr_factor``."""
    factors: list[Any] = [1.0] * len(groups)
    to_read = []
    for index, group in enumerate(groups):
        if not group["scale_lr"]:
            continue
        with torch.set_grad_enabled(group["differentiable"]):
            factors[index] = factor = _factor(group)
            if not group["compound"]:
                continue
            product = group.get("lr_factor", 1.0)
            if group["differentiable"]:
                group["lr_factor"] = product * factor
            elif group["capturable"] or torch.compiler.is_compiling():
                # A graph that is run again sees only changes made in place.
                product = torch.as_tensor(product, dtype=factor.dtype, device=factor.device)
                group["lr_factor"] = product.mul_(factor)
            else:
                to_read.append((group, factor))
    if to_read:
        values = stacked([factor for _, factor in to_read]).tolist()
        for (group, _), value in zip(to_read, values, strict=True):
            group["lr_factor"] = group.get("lr_factor", 1.0) * value
    return [
        group["lr_factor"] if group["scale_lr"] and group["compound"] else factor
        for group, factor in zip(groups, factors, strict=True)
    ]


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
        foreach: Step many tensors with each kernel. None chooses as ``torch.optim`` does.
        capturable: Keep every scalar on the parameter's device, for CUDA graphs.
        differentiable: Let autograd record the step.
        fused: Accepted, with no effect.
        scale_lr: If False, this is plain AdamW. The attribute of this name sets it in every group.
        compound: Multiply by the product of all the factors so far, as the original does. Training
            soon stops if ‖θ‖ > 1, so use it only to reproduce an old run.
        rounding: How a bfloat16 or float16 weight takes its step: ``"stochastic"``, so that small
            steps add up, or ``"nearest"``, as in the source.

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
        "rounding": rounding_rule,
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
        rounding: str = "stochastic",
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
            rounding=rounding,
        )
        super().__init__(params, defaults)

    def add_param_group(self, param_group: Group) -> None:
        """Add a group. A distributed checkpoint loads only the keys that it has from the start."""
        super().add_param_group(param_group)
        param_group.setdefault("lr_factor", 1.0)

    def state_dict(self) -> dict[str, Any]:
        """The checkpoint. ``lr_factor`` is a number there, even if the step keeps a tensor."""
        saved = super().state_dict()
        for group in saved["param_groups"]:
            factor = group.get("lr_factor", 1.0)
            group["lr_factor"] = factor.item() if isinstance(factor, Tensor) else factor
        return saved

    @answers_state_request
    def step(self, closure: Closure | None = None) -> Any:
        """Take one step, and return the closure's loss if there is a closure."""
        refuse_flat_shards(
            "their norm", [group for group in self.param_groups if group["scale_lr"]]
        )
        loss = self._begin(closure)
        groups = [group for group in self.param_groups if with_gradients([group])]
        for group, factor in zip(groups, _factors(groups), strict=True):
            with torch.set_grad_enabled(group["differentiable"]):
                _STEP.run(self._counted_rows(group), group, number(group["lr"] * factor), group)
        return loss

    def _counted_rows(self, group: Group) -> list[Row]:
        rows = [(p, g, *self._state_of(p, group)) for p, g in with_gradients([group])]
        counts = count_([row[-1] for row in rows])
        return [(*row[:-1], n) for row, n in zip(rows, counts, strict=True)]

    def _state_of(self, param: Tensor, group: Group) -> tuple[Tensor, Tensor, Any, Tensor]:
        n = self._counter(param, group)
        m, v = self._slot("exp_avg", param, group), self._slot("exp_avg_sq", param, group)
        return m, v, self._slot("max_exp_avg_sq", param, group) if group["amsgrad"] else None, n
