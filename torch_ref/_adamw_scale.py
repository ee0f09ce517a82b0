"""AdamW with its rate divided by the norm of the parameters."""

from collections.abc import Iterable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from torch_ref import _checks as check
from torch_ref import _fast as fast
from torch_ref._distributed import refuse_flat_shards
from torch_ref._fast import Leaf, Scalar, average_, average_square_, debias, descend_, norm, number
from torch_ref._optimizer import Closure, Group, Reference
from torch_ref._state_request import answers_state_request


def adamw_scale_step(params: Iterable[Tensor], leaves: Iterable[Leaf], group: Group) -> None:
    """The whole step of one group, in place. ``params`` are the θ of its ``leaves``."""
    lr, eps, weight_decay = number(group["lr"]), group["eps"], group["weight_decay"]
    beta1, beta2 = map(number, group["betas"])
    if group["scale_lr"]:
        factor = 1 / norm(params).clamp(min=1)  # min(1, 1/‖θ‖)
        lr = lr * number(_running_product(factor, group) if group["compound"] else factor)

    for theta, g, m, v, v_max, n in leaves:
        g = -g if group["maximize"] else g
        average_(m, g, beta1)  # m ← β₁m + (1−β₁)g
        average_square_(v, g, beta2)  # v ← β₂v + (1−β₂)g²
        if group["differentiable"]:  # Autograd needs them as they are before the next step.
            m, v = m.clone(), v.clone()
        if group["amsgrad"]:
            v = v_max.clamp_min_(v)
        # With m̂ = m/(1−β₁ⁿ) and v̂ = v/(1−β₂ⁿ), Adam's m̂ / (√v̂ + eps) is c·u.
        root = debias(beta2, n) ** 0.5
        c = root / debias(beta1, n)
        u = m / (v.sqrt() + root * eps)
        descend_(theta, u, c * lr, weight_decay / c)  # θ ← θ − γ·(c·u + λθ)


def _running_product(factor: Tensor, group: Group) -> Scalar:
    """The product of every factor so far, which the group keeps as ``lr_factor``."""
    product = group.get("lr_factor", 1.0)
    if (group["capturable"] or torch.compiler.is_compiling()) and not group["differentiable"]:
        # A graph that is run again sees only changes made in place.
        product = torch.as_tensor(product, dtype=factor.dtype, device=factor.device).mul_(factor)
    else:
        product = product * number(factor)
    group["lr_factor"] = product
    return product


def _group_option(name: str) -> Any:
    """An attribute that reads an option from the first group, and sets it in all of them."""
    return property(
        lambda self: self.param_groups[0][name],
        lambda self, value: self._set_everywhere(name, value),
    )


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
    _rules: ClassVar = Reference._rules | {
        "betas": check.betas,
        "eps": check.non_negative,
        "weight_decay": check.non_negative,
        "amsgrad": check.flag,
        "maximize": check.flag,
        "capturable": check.flag,
        "differentiable": check.flag,
        "fused": check.optional(check.flag),
        "scale_lr": check.flag,
        "compound": check.flag,
    }

    scale_lr = _group_option("scale_lr")
    compound = _group_option("compound")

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
        super().__init__(params, locals())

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
        for group in self.param_groups:
            with torch.set_grad_enabled(group["differentiable"]):
                if leaves := self._counted_leaves(group):
                    params = fast.pieces([leaf[0] for leaf in leaves], group)
                    with fast.without_autograd([group]):
                        adamw_scale_step(params, fast.Leaves(leaves, group), group)
        return loss

    def _state_of(self, param: Tensor, group: Group) -> tuple[Tensor, Tensor, Any, Tensor]:
        n = self._counter(param, group)
        m, v = self._slot("exp_avg", param, group), self._slot("exp_avg_sq", param, group)
        return m, v, self._slot("max_exp_avg_sq", param, group) if group["amsgrad"] else None, n
