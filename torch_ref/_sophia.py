"""SophiaG, from Liu et al. 2023, "Sophia: A Scalable Stochastic Second-order Optimizer for
Language Model Pre-training", and the variant called Sophia."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from torch_ref import _checks as check
from torch_ref import _fast as fast
from torch_ref._distributed import gathered
from torch_ref._fast import Leaves, Scalar, average_, average_square_, debias, descend_, wide
from torch_ref._optimizer import Closure, Group, Reference, check_gradients, with_gradients
from torch_ref._state_request import answers_state_request


def sophia_g_step(theta: Tensor, g: Tensor, m: Tensor, h: Tensor, n: Scalar, group: Group) -> None:
    """The whole step n of one parameter θ, in place. The Hessian diagonal h is only read."""
    beta1, rho, bs = group["betas"][0], group["rho"], group["bs"]
    g = -g if group["maximize"] else g
    average_(m, g, beta1)  # m ← β₁m + (1−β₁)g
    # u = sign(m)·min(|m| / (ρ·bs·max(h, 0) + 1e-15), 1), in a form that keeps a NaN.
    u = (m / (h.clamp_min(0) * (rho * bs) + 1e-15)).clamp_(-1, 1)
    descend_(theta, u, group["lr"], group["weight_decay"])  # θ ← θ − γ·(u + λθ)


def sophia_step(theta: Tensor, g: Tensor, m: Tensor, h: Tensor, n: Scalar, group: Group) -> None:
    """The same for the variant, which divides by √h and clips at ρ."""
    beta1, rho = group["betas"][0], group["rho"]
    g = -g if group["maximize"] else g
    average_(m, g, beta1)  # m ← β₁m + (1−β₁)g
    # u = clip(m/(1−β₁ⁿ) / √max(|h|, 1e-8), −ρ, ρ)
    u = (m / h.abs().clamp_min_(1e-8).sqrt() / debias(beta1, n)).clamp_(-rho, rho)
    descend_(theta, u, group["lr"], group["weight_decay"])  # θ ← θ − γ·(u + λθ)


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
    columns = params, grads, exp_avgs, map(wide, hessians), fast.count_(state_steps)
    leaves = list(zip(*columns, strict=True))
    for theta, g, m, h, n in Leaves(leaves, {"params": params, "rounding": "nearest"}):
        sophia_step(theta, g, m, h, n, group)


class _SophiaBase(Reference):
    """All that the two variants share: they differ only in ``_step``."""

    _step: ClassVar[Callable[..., None]]
    _slots = ("exp_avg", "hessian")
    _rules: ClassVar = Reference._rules | {
        "betas": check.betas,
        "rho": check.non_negative,
        "weight_decay": check.non_negative,
        "maximize": check.flag,
        "capturable": check.flag,
        "bs": check.positive,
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
        super().__init__(params, locals() | {"skipped_estimates": 0})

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
        if zeros and fast.stacked(zeros).sum().isnan():
            skipped = self.param_groups[0]["skipped_estimates"] + 1
            for group in self.param_groups:
                group["skipped_estimates"] = skipped
            return
        for group in self.param_groups:
            leaves = [(self._state_of(p, group)[1], grad) for p, grad in with_gradients([group])]
            for h, g in Leaves(leaves, group):
                average_square_(h, g, group["betas"][1])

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
            leaves = Leaves(self._counted_leaves(group), group)
            options = group if bs is None else group | {"bs": bs}
            with fast.without_autograd([group]):
                for leaf in leaves:
                    type(self)._step(*leaf, options)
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

    _step = sophia_g_step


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

    _step = sophia_step
