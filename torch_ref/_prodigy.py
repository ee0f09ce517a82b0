"""Prodigy, from Mishchenko and Defazio 2023, "Prodigy: An Expeditiously Adaptive Parameter-Free
Learner". It replaces ``prodigyopt.Prodigy``."""

import math
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from torch_ref import _checks as check
from torch_ref._compiling import on_host
from torch_ref._distributed import copies, is_dtensor, local, sharded_like, sum_over_ranks
from torch_ref._optimizer import Closure, Group, Reference, with_gradients
from torch_ref._tensors import average_, descend_, wide

# These define the one d that serves all groups, so they are read from the first group.
_SHARED = ("betas", "beta3", "decouple", "use_bias_correction", "d_coef", "growth_rate", "d0")
_Leaf = tuple[Tensor, Tensor, dict[str, Any], Group]  # With its gradient, state and options.
_Sums = tuple[Tensor, Tensor]


def _sliced(x: Tensor, slice_p: int) -> Tensor:
    """[x]: every ``slice_p``-th entry, row-major."""
    if not is_dtensor(x):
        return x.flatten()[::slice_p]
    if slice_p == 1:
        return x
    # Flattening would gather the shards, so the other entries are zeroed instead.
    keep = torch.zeros(x.shape, dtype=torch.bool, device=x.device)
    keep.view(-1)[::slice_p] = True
    return x * sharded_like(keep, x)


def _gradient(param: Tensor, grad: Tensor, group: Group) -> Tensor:
    if group["decouple"] or group["weight_decay"] == 0:
        return wide(grad)
    return wide(grad) + group["weight_decay"] * wide(param)


def _accumulate(
    param: Tensor, g: Tensor, state: dict[str, Any], group: Group, d: float, a: float
) -> _Sums:
    """Update m, v and s. Return this rank's Σ [g]·[θ₀ − θ] and Σ|s| for the leaf."""
    beta1, beta2 = group["betas"]
    if beta1 > 0:
        average_(state["exp_avg"], d * g, beta1)
    average_(state["exp_avg_sq"], (d * g).square(), beta2)
    sliced_g, sliced_param = _sliced(g, group["slice_p"]), _sliced(wide(param), group["slice_p"])
    weight = d / group["d0"] * (d if group["safeguard_warmup"] else a)
    s = state["s"].mul_(_beta3(group))
    if torch.compiler.is_compiling():  # Each new `alpha` would be compiled anew.
        s.add_(weight * sliced_g)
    else:
        s.add_(sliced_g, alpha=weight)
    return local(sliced_g * (state["p0"] - sliced_param)).sum(), local(s).abs().sum()


def _estimate(group: Group, a: float, progress: float, s_norm: float) -> Group:
    """The next d, with the running values behind it."""
    d = float(group["d"])
    r = _beta3(group) * float(group["d_numerator"]) + d / group["d0"] * a * progress
    d_hat = group["d_coef"] * r / s_norm
    # `max` and `min` return a first argument that is NaN, so a NaN d̂ is not hidden.
    if d == group["d0"]:
        d = max(d_hat, d)
    d_max = max(d_hat, float(group["d_max"]))
    d = min(d_max, d * group["growth_rate"])
    return dict(d=d, d_max=d_max, d_numerator=r, d_denom=s_norm, d_hat=d_hat, k=group["k"] + 1)


def _descend(
    param: Tensor, grad: Tensor, state: dict[str, Any], group: Group, d: float, a: float
) -> None:
    m = state["exp_avg"] if group["betas"][0] > 0 else d * _gradient(param, grad, group)
    u = m / (state["exp_avg_sq"].sqrt() + d * group["eps"])
    descend_(param, u, a, group["weight_decay"] if group["decouple"] else 0)


def _beta3(group: Group) -> float:
    return math.sqrt(group["betas"][1]) if group["beta3"] is None else group["beta3"]


class Prodigy(Reference):
    """Adam that finds its own rate, by estimating the distance d to the solution.

    ::

        a = d·γ                                    (times Adam's bias correction, if asked)
        m ← β₁m + (1−β₁)·d·g;   v ← β₂v + (1−β₂)·d²·g²
        s ← β₃s + (d/d0)·a·g;   r ← β₃r + (d/d0)·a·⟨g, θ₀ − θ⟩
        d ← max(d, d_coef·r / ‖s‖₁)
        θ ← θ − a·(m / (√v + d·eps) + λθ)

    One d serves all groups, and each reports it as ``group["d"]``. So ``betas``, ``beta3``,
    ``decouple``, ``use_bias_correction``, ``d0``, ``d_coef`` and ``growth_rate`` are read from the
    first group, and a group's ``lr`` is either the common one or 0, which freezes the group.

    Args:
        params: Parameters, or groups of them.
        lr: γ. Leave it at 1, and let a scheduler lower it.
        betas: (β₁, β₂). With β₁ = 0, m is not stored.
        beta3: β₃; √β₂ if None.
        eps: Added to the denominator, times d.
        weight_decay: λ.
        decouple: Decay as AdamW does. If False, λθ is added to the gradient.
        use_bias_correction: Apply Adam's bias correction.
        safeguard_warmup: Put d for a in s, so that a warm-up does not inflate d.
        d0: The first d.
        d_coef: Scales the estimate. Tune this rather than ``lr``.
        growth_rate: The most that d is multiplied by in one step.
        fsdp_in_use: Each rank holds different parameters, so the sums are added over ranks.
            FSDP's parameters and ``DTensor``s are detected without it.
        slice_p: Estimate d from every ``slice_p``-th entry of each tensor, to save memory.

    >>> import torch, torch_ref
    >>> p = torch.ones(3, requires_grad=True)
    >>> optimizer = torch_ref.Prodigy([p])
    >>> for _ in range(200):
    ...     p.grad = p.detach().clone()
    ...     optimizer.step()
    >>> bool(p.abs().max() < 0.01)
    True
    """

    _slots = ("exp_avg", "exp_avg_sq")
    _rules: ClassVar = {
        "lr": check.non_negative,
        "betas": check.betas,
        "beta3": check.optional(check.beta),
        "eps": check.positive,
        "weight_decay": check.non_negative,
        "decouple": check.flag,
        "use_bias_correction": check.flag,
        "safeguard_warmup": check.flag,
        "d0": check.positive,
        "d_coef": check.positive,
        "growth_rate": check.number("a number >= 1", lambda x: x >= 1),
        "fsdp_in_use": check.flag,
        "slice_p": check.integer(1),
    }

    # What fairseq asks of an optimizer before it wraps it.
    supports_flat_params = True
    supports_memory_efficient_fp16 = False

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1.0,
        betas: tuple[float, float] = (0.9, 0.999),
        beta3: float | None = None,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        decouple: bool = True,
        use_bias_correction: bool = False,
        safeguard_warmup: bool = False,
        d0: float = 1e-6,
        d_coef: float = 1.0,
        growth_rate: float = math.inf,
        fsdp_in_use: bool = False,
        slice_p: int = 1,
    ) -> None:
        defaults = dict(
            lr=lr,
            betas=betas,
            beta3=beta3,
            eps=eps,
            weight_decay=weight_decay,
            decouple=decouple,
            use_bias_correction=use_bias_correction,
            safeguard_warmup=safeguard_warmup,
            d0=d0,
            d_coef=d_coef,
            growth_rate=growth_rate,
            fsdp_in_use=fsdp_in_use,
            slice_p=slice_p,
        )
        super().__init__(params, defaults)

    @cached_property
    def d0(self) -> float:
        """The first d. As in prodigyopt, a step reads the groups' and not this attribute."""
        return self.param_groups[0]["d0"]

    def add_param_group(self, param_group: Group) -> None:
        """Add a group. It joins the others at their present d."""
        super().add_param_group(param_group)
        first = self.param_groups[0]
        d0 = first["d0"]
        start = dict(d=d0, d_max=d0, d_numerator=0.0, d_denom=0.0, d_hat=d0, k=0)
        param_group.update({key: first.get(key, value) for key, value in start.items()})

    def step(self, closure: Closure | None = None) -> Any:
        """Take one step, and return the closure's loss if there is a closure."""
        loss = self._begin(closure)
        with torch.no_grad():  # torch.compile passes over a method whose body never names torch.
            leaves, d, a = on_host(self._plan)
            sums = [
                _accumulate(param, _gradient(param, grad, group), state, group, d, a)
                for param, grad, state, group in leaves
            ]
            estimate = on_host(self._advance, [param for param, *_ in leaves], a, sums)
            if estimate is not None:
                for param, grad, state, group in leaves:
                    _descend(param, grad, state, group, estimate["d"], a)
        return loss

    def _plan(self) -> tuple[list[_Leaf], float, float]:
        """The parameters that will move, then d and a."""
        rates = [float(group["lr"]) for group in self.param_groups]
        if len(set(rates) - {0.0}) > 1:
            raise ValueError(f"lr must be the same in every group, or 0 to freeze one, got {rates}")
        first = self.param_groups[0]
        shared = {key: first[key] for key in _SHARED}
        d, n, (beta1, beta2) = float(first["d"]), first["k"] + 1, first["betas"]
        a = d * max(rates)
        if first["use_bias_correction"]:
            a *= math.sqrt(1 - beta2**n) / (1 - beta1**n)
        groups = [group | shared for group in self.param_groups if group["lr"] != 0]
        leaves = [
            (param, grad, self._state_of(param, group), group)
            for group in groups
            for param, grad in with_gradients([group])
        ]
        return leaves, d, a

    def _advance(self, params: list[Tensor], a: float, sums: list[_Sums]) -> Group | None:
        """Store the next d and count the step, unless there is nothing to estimate d from."""
        if not any(group["lr"] for group in self.param_groups):
            return None
        progress, s_norm = self._totals(params, sums)
        if s_norm == 0:
            return None
        estimate = _estimate(self.param_groups[0], a, progress, s_norm)
        for group in self.param_groups:
            group.update(estimate)
        for param in params:
            self.state[param]["step"] += 1
        return estimate

    def _totals(self, params: list[Tensor], sums: list[_Sums]) -> list[float]:
        """The two sums, over leaves and ranks."""
        # A rank with no gradients must still join the sum, so this looks at every parameter.
        everything = [param for group in self.param_groups for param in group["params"]]
        plain_shards = any(group["fsdp_in_use"] for group in self.param_groups) or any(
            hasattr(param, "_fsdp_flattened") for param in everything
        )
        sharded = plain_shards or any(is_dtensor(param) for param in everything)

        progress = s_norm = 0.0
        for param, (leaf_progress, leaf_norm) in zip(params, sums, strict=True):
            may_repeat = is_dtensor(param) or (sharded and not plain_shards)
            holders = copies(param) if may_repeat else 1
            progress += leaf_progress.item() / holders
            s_norm += leaf_norm.item() / holders
        return sum_over_ranks(progress, s_norm) if sharded else [progress, s_norm]

    def _state_of(self, param: Tensor, group: Group) -> dict[str, Any]:
        state = self.state[param]
        if "step" not in state:
            p0 = _sliced(wide(param), group["slice_p"]).clone()
            state.update(step=0, s=torch.zeros_like(p0), p0=p0)
        if group["betas"][0] > 0:
            self._slot("exp_avg", param, group)
        self._slot("exp_avg_sq", param, group)
        return state

    def _loaded(self, key: str, value: Any, param: Tensor, group: Group) -> Any:
        value = super()._loaded(key, value, param, group)
        if key not in ("s", "p0"):
            return value
        like = _sliced(param.detach(), group["slice_p"])
        if key == "p0" and value.ndim == 0:  # How prodigyopt stores an all-zero tensor.
            return torch.zeros_like(like, dtype=value.dtype) + value
        if value.numel() != like.numel():
            raise ValueError(
                f"{key} in state_dict must have {like.numel()} entries, got {value.numel()}"
            )
        return value.reshape(like.shape)  # Before `slice_p`, prodigyopt did not flatten them.
