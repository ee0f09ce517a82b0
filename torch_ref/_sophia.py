"""SophiaG, from Liu et al. 2023, "Sophia: A Scalable Stochastic Second-order Optimizer for
Language Model Pre-training", and the variant called Sophia."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from torch_ref import _checks as check
from torch_ref import _foreach as each
from torch_ref._distributed import gathered
from torch_ref._foreach import Tensors
from torch_ref._optimizer import Closure, Group, Reference, check_gradients, with_gradients
from torch_ref._paths import Paths
from torch_ref._rounding import rounding_rule, seed_of
from torch_ref._state_request import answers_state_request
from torch_ref._tensors import (
    Scalar,
    average_,
    average_square_,
    count_,
    debias,
    descend_,
    number,
    scale_,
    shift_,
    stacked,
    wide,
)


def _sophia_g(param: Tensor, grad: Tensor, m: Tensor, h: Tensor, n: Scalar, group: Group) -> None:
    average_(m, wide(grad), group["betas"][0], -1.0 if group["maximize"] else 1.0)
    denominator = shift_(scale_(h.clamp(min=0), group["rho"] * group["bs"]), 1e-15)
    u = (m / denominator).clamp_(-1, 1)  # sign(m)·min(|m|/…, 1), but NaN stays NaN.
    descend_(param, u, group["lr"], group["weight_decay"], seed_of(group, grad, n))


def _sophia(param: Tensor, grad: Tensor, m: Tensor, h: Tensor, n: Scalar, group: Group) -> None:
    beta1, rho = group["betas"][0], group["rho"]
    average_(m, wide(grad), beta1, -1.0 if group["maximize"] else 1.0)
    root = wide(h).abs().clamp_(min=1e-8).sqrt_()
    u = (m / root).div_(debias(beta1, n)).clamp_(-rho, rho)
    descend_(param, u, group["lr"], group["weight_decay"], seed_of(group, grad, n))


def _estimate(h: Tensor, grad: Tensor, beta2: float) -> None:
    average_square_(h, wide(grad), beta2)


def _sophia_g_foreach(
    params: Tensors, grads: Tensors, ms: Tensors, hs: Tensors, ns: list[Scalar], group: Group
) -> None:
    each.average_(ms, each.wide(grads), group["betas"][0], -1.0 if group["maximize"] else 1.0)
    curvatures = each.scale_(list(torch._foreach_clamp_min(hs, 0)), group["rho"] * group["bs"])
    us = each.clamp_(each.quotients(ms, curvatures, 1e-15), -1, 1)
    each.descend_(params, us, group["lr"], group["weight_decay"], seed_of(group, grads, ns))


def _sophia_foreach(
    params: Tensors, grads: Tensors, ms: Tensors, hs: Tensors, ns: list[Scalar], group: Group
) -> None:
    beta1, rho = number(group["betas"][0]), group["rho"]
    each.average_(ms, each.wide(grads), beta1, -1.0 if group["maximize"] else 1.0)
    roots = torch._foreach_abs(each.wide(hs))
    torch._foreach_clamp_min_(roots, 1e-8)
    torch._foreach_sqrt_(roots)
    us = list(torch._foreach_div(ms, roots))
    corrections: list[Any] = [debias(beta1, n) for n in ns]
    torch._foreach_div_(us, corrections)
    each.clamp_(us, -rho, rho)
    each.descend_(params, us, group["lr"], group["weight_decay"], seed_of(group, grads, ns))


def _estimate_foreach(hs: Tensors, grads: Tensors, beta2: float) -> None:
    each.average_square_(hs, each.wide(grads), beta2)


_SOPHIA_G = Paths(_sophia_g, _sophia_g_foreach)
_SOPHIA = Paths(_sophia, _sophia_foreach)
_ESTIMATE = Paths(_estimate, _estimate_foreach)


@torch.no_grad()
def sophia(
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    exp_avgs: Sequence[Tensor],
    hessians: Sequence[Tensor],
    state_steps: Sequence[Tensor],
    capturable: bool = False,
    *,
    beta1: float,
    beta2: float,
    rho: float,
    lr: Scalar,
    weight_decay: float,
    maximize: bool = False,
) -> None:
    """Take one step of :class:`Sophia`, changing ``params``, ``exp_avgs`` and ``state_steps``.

    ``hessians`` is only read, so ``beta2`` has no effect. Nor has ``capturable``, since no
    tensor is ever read back to the host. It rounds to the nearest, as its source does.

    >>> import torch, torch_ref
    >>> p, m, n = torch.zeros(1), torch.zeros(1), torch.zeros(())
    >>> g, h = torch.ones(1), torch.ones(1)
    >>> options = dict(beta1=0.5, beta2=0.99, rho=0.25, lr=1.0, weight_decay=0.0)
    >>> torch_ref.sophia([p], [g], [m], [h], [n], **options)
    >>> p.item(), n.item()
    (-0.25, 1.0)
    """
    check.step_options(beta1=beta1, beta2=beta2, rho=rho, lr=lr, weight_decay=weight_decay)
    check.flag("capturable", capturable)
    check.leaves(params, grads, exp_avgs=exp_avgs, hessians=hessians, state_steps=state_steps)
    if not all(isinstance(n, Tensor) for n in state_steps):
        raise TypeError(f"state_steps must be one-element tensors, got {state_steps!r}")
    group = dict(betas=(beta1, beta2), rho=rho, lr=lr, weight_decay=weight_decay, maximize=maximize)
    rows = zip(params, grads, exp_avgs, hessians, count_(state_steps), strict=True)
    _SOPHIA.run(rows, {"params": params}, group | {"rounding": "nearest"})


class _SophiaBase(Reference):
    """All that the two variants share: they differ only in ``_step``."""

    _step: ClassVar[Paths]
    _slots = ("exp_avg", "hessian")
    _rules: ClassVar = {
        "lr": check.non_negative,
        "betas": check.betas,
        "rho": check.non_negative,
        "weight_decay": check.non_negative,
        "maximize": check.flag,
        "capturable": check.flag,
        "bs": check.positive,
        "foreach": check.optional(check.flag),
        "rounding": rounding_rule,
        "skipped_estimates": check.integer(0),
    }

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 1e-4,
        betas: tuple[float, float] = (0.965, 0.99),
        rho: float = 0.04,
        weight_decay: float = 0.1,
        *,
        maximize: bool = False,
        capturable: bool = False,
        bs: float = 5120,
        foreach: bool | None = None,
        rounding: str = "stochastic",
    ) -> None:
        defaults = dict(
            lr=lr,
            betas=betas,
            rho=rho,
            weight_decay=weight_decay,
            maximize=maximize,
            capturable=capturable,
            bs=bs,
            foreach=foreach,
            rounding=rounding,
            skipped_estimates=0,
        )
        super().__init__(params, defaults)

    @torch.no_grad()
    def update_hessian(self) -> None:
        """h ← β₂h + (1−β₂)·``p.grad``², for each parameter that has a gradient.

        If any entry of that estimate is not finite, every h is left as it was and
        ``skipped_estimates`` goes up by one in each group.
        """
        check_gradients(self.param_groups)
        grads = (grad for _, grad in with_gradients(self.param_groups))
        # 0·g² is NaN where g² is not finite, and a sum keeps a NaN on every device and rank.
        zeros = [gathered(wide(grad).square().mul_(0).sum()) for grad in grads]
        if zeros and stacked(zeros).sum().isnan():
            skipped = self.param_groups[0]["skipped_estimates"] + 1
            for group in self.param_groups:
                group["skipped_estimates"] = skipped
            return
        for group in self.param_groups:
            rows = [(self._state_of(p, group)[1], grad) for p, grad in with_gradients([group])]
            _ESTIMATE.run(rows, group, group["betas"][1])

    @answers_state_request
    @torch.no_grad()
    def step(self, closure: Closure | None = None, bs: Scalar | None = None) -> Any:
        """Take one step, and return the closure's loss if there is a closure.

        ``bs`` replaces the constructor's ``bs`` (5120 unless given) for this step.
        """
        if bs is not None and not isinstance(bs, Tensor):
            check.positive("bs", bs)
        loss = self._begin(closure)
        for group in self.param_groups:
            leaves = [(p, grad, *self._state_of(p, group)) for p, grad in with_gradients([group])]
            counts = count_([leaf[-1] for leaf in leaves])
            rows = [(*leaf[:-1], n) for leaf, n in zip(leaves, counts, strict=True)]
            self._step.run(rows, group, group if bs is None else group | {"bs": bs})
        return loss

    def _state_of(self, param: Tensor, group: Group) -> tuple[Tensor, Tensor, Tensor]:
        n = self._counter(param, group)
        return self._slot("exp_avg", param, group), self._slot("hessian", param, group), n


class SophiaG(_SophiaBase):
    """Sophia as published: momentum over a Hessian diagonal, clipped per coordinate.

    ::

        m ← β₁m + (1−β₁)g
        θ ← θ − γ·(sign(m)·min(|m| / (ρ·bs·max(h, 0) + 1e-15), 1) + λθ)

    h changes only in :meth:`update_hessian`. Call that every ten steps or so, after a backward
    pass of the mean loss on labels sampled from the model.

    Args:
        params: Parameters, or groups of them.
        lr: γ.
        betas: (β₁, β₂). β₂ averages the Hessian estimates.
        rho: ρ. A larger value clips fewer coordinates.
        weight_decay: λ.
        maximize: Ascend the gradient.
        capturable: Keep the step count on the parameter's device, for CUDA graphs.
        bs: The number of examples or tokens in the mean loss behind the Hessian estimate.
        foreach: Step many tensors with each kernel. None chooses as ``torch.optim`` does.
        rounding: How a bfloat16 or float16 weight takes its step: ``"stochastic"``, so that small
            steps add up, or ``"nearest"``, as in the source.

    >>> import torch, torch_ref
    >>> p = torch.zeros(1, requires_grad=True)
    >>> optimizer = torch_ref.SophiaG([p], lr=1.0, betas=(0.5, 0.5), rho=1.0)
    >>> p.grad = torch.ones(1)
    >>> optimizer.update_hessian()
    >>> optimizer.step(bs=4)
    >>> p.item()
    -0.25
    """

    _step = _SOPHIA_G


class Sophia(_SophiaBase):
    """A variant of :class:`SophiaG` that divides by the Hessian's square root.

    ::

        m ← β₁m + (1−β₁)g
        θ ← θ − γ·(clip(m/(1−β₁ⁿ) / √max(|h|, 1e-8), −ρ, ρ) + λθ)

    The paper's results do not apply to it, and at its defaults nearly every coordinate is
    clipped. Use it to continue a run that began with it, and :class:`SophiaG` otherwise.
    The arguments are :class:`SophiaG`'s, but ρ is the clipping bound and ``bs`` has no effect.

    >>> import torch, torch_ref
    >>> p = torch.zeros(1, requires_grad=True)
    >>> optimizer = torch_ref.Sophia([p], lr=1.0, rho=0.25)
    >>> p.grad = torch.ones(1)
    >>> optimizer.update_hessian()
    >>> optimizer.step()
    >>> p.item()
    -0.25
    """

    _step = _SOPHIA
