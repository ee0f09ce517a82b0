"""Prodigy, from Mishchenko and Defazio 2023, "Prodigy: An Expeditiously Adaptive Parameter-Free
Learner". It replaces ``prodigyopt.Prodigy``."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from torch_ref import _checks as check
from torch_ref import _foreach as each
from torch_ref._compiling import on_host, varying
from torch_ref._distributed import (
    copies,
    gathered,
    has_flat_shards,
    is_dtensor,
    local,
    sharded_like,
    sharded_vector,
    sum_over_ranks,
    world_size,
)
from torch_ref._foreach import Tensors
from torch_ref._optimizer import (
    Closure,
    Group,
    Reference,
    check_gradients,
    evaluated,
    with_gradients,
)
from torch_ref._paths import Paths, Row
from torch_ref._rounding import rounding_rule, seed_of
from torch_ref._state_request import answers_state_request
from torch_ref._tensors import (
    Scalar,
    add,
    add_,
    average_,
    average_square_,
    descend_by_ratio_,
    scale_,
    shift_,
    stacked,
    wide,
)

# These define the one d that serves all groups, so they are read from the first group.
_SHARED = ("betas", "beta3", "decouple", "use_bias_correction", "d_coef", "growth_rate", "d0")
_SLICED = ("s", "p0")
_Sums = tuple[Tensor, Tensor]
_Scales = tuple[Any, Any, Any]  # d, the next d or None if there is no estimate, and a.


def _sliced(x: Tensor, slice_p: int) -> Tensor:
    """[x]: every ``slice_p``-th entry, row-major."""
    if not is_dtensor(x):
        return x.flatten() if slice_p == 1 else x.flatten()[::slice_p]
    if slice_p == 1:
        return x
    # Flattening would gather the shards, so the other entries are zeroed instead.
    keep = torch.zeros(x.shape, dtype=torch.bool, device=x.device)
    keep.view(-1)[::slice_p] = True
    return x * sharded_like(keep, x)


def _flat(x: Any, slice_p: int) -> Tensor:
    """[x] of a ``DTensor`` as a sharded vector. One tensor at a time is gathered for it."""
    return sharded_vector(_sliced(gathered(x), slice_p).contiguous(), x)


def _gradient(param: Tensor, grad: Tensor, group: Group) -> Tensor:
    if group["decouple"] or group["weight_decay"] == 0:
        return wide(grad)
    return add(wide(grad), wide(param), group["weight_decay"])


def _moments(param: Tensor, grad: Tensor, m: Tensor, v: Tensor, group: Group, d: Scalar) -> None:
    beta1, beta2 = group["betas"]
    g = _gradient(param, grad, group)
    if beta1 > 0:
        average_(m, g, beta1, d)
    average_square_(v, g, beta2, d)


def _sums(param: Tensor, grad: Tensor, s: Tensor, p0: Tensor, group: Group, w: Scalar) -> _Sums:
    """s ← β₃s + w·g, on sliced tensors. Return this rank's ⟨g, θ₀ − θ⟩ and ‖s‖₁."""
    moved, g = p0 - param, _gradient(param, grad, group)
    add_(scale_(s, _beta3(group)), g, w)
    progress = local(moved.mul_(g)).sum()
    del moved  # |s| can then take its memory, which is in the cache.
    return progress, local(s).abs().sum()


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
    param: Tensor, grad: Tensor, m: Tensor, v: Tensor, group: Group, d: Scalar, a: Scalar
) -> None:
    if group["betas"][0] == 0:
        m = d * _gradient(param, grad, group)
    denominator = shift_(v.sqrt(), d * group["eps"])
    decay = group["weight_decay"] if group["decouple"] else 0
    descend_by_ratio_(param, m, denominator, a, decay, seed_of(group, grad, group["n"]))


def _adam(param: Tensor, grad: Tensor, m: Tensor, v: Tensor, group: Group, scales: _Scales) -> None:
    """The moments wait for the estimate, so that the descent finds them in the cache."""
    d, next_d, a = scales
    _moments(param, grad, m, v, group, d)
    if next_d is not None:
        _descend(param, grad, m, v, group, next_d, a)


def _beta3(group: Group) -> float:
    return math.sqrt(group["betas"][1]) if group["beta3"] is None else group["beta3"]


def _gradients(params: Tensors, grads: Tensors, group: Group) -> Tensors:
    if group["decouple"] or group["weight_decay"] == 0:
        return each.wide(grads)
    return each.add(each.wide(grads), each.wide(params), group["weight_decay"])


def _moments_foreach(
    params: Tensors, grads: Tensors, ms: Tensors, vs: Tensors, group: Group, d: float
) -> None:
    beta1, beta2 = group["betas"]
    gs = _gradients(params, grads, group)
    if beta1 > 0:
        each.average_(ms, gs, beta1, d)
    each.average_square_(vs, gs, beta2, d)


def _sums_foreach(
    params: Tensors, grads: Tensors, ss: Tensors, p0s: Tensors, group: Group, w: float
) -> _Sums:
    def joined(tensors: Sequence[Tensor]) -> Tensor:  # No foreach kernel takes a plain sum.
        return torch.cat([tensor.flatten() for tensor in tensors])

    gs = _gradients(params, grads, group)
    each.add_(each.scale_(ss, _beta3(group)), gs, w)
    products = torch._foreach_sub(p0s, each.wide(params))
    torch._foreach_mul_(products, gs)
    return joined(products).sum(), joined(ss).abs_().sum()


def _descend_foreach(
    params: Tensors, grads: Tensors, ms: Tensors, vs: Tensors, group: Group, d: float, a: float
) -> None:
    if group["betas"][0] == 0:
        ms = each.mul(_gradients(params, grads, group), d)
    us = each.quotients(ms, each.roots(vs), d * group["eps"])
    decay = group["weight_decay"] if group["decouple"] else 0
    each.descend_(params, us, a, decay, seed_of(group, grads, [group["n"]] * len(grads)))


def _adam_foreach(
    params: Tensors, grads: Tensors, ms: Tensors, vs: Tensors, group: Group, scales: _Scales
) -> None:
    d, next_d, a = scales
    _moments_foreach(params, grads, ms, vs, group, d)
    if next_d is not None:
        _descend_foreach(params, grads, ms, vs, group, next_d, a)


_SUMS = Paths(_sums, _sums_foreach)
_ADAM = Paths(_adam, _adam_foreach)


class _Part(NamedTuple):
    """The parameters of one group that will move, and that equally many ranks hold."""

    group: Group
    holders: float
    rows: list[Row]  # θ, g, m and v.
    states: list[dict[str, Any]]

    def sliced_rows(self) -> Iterator[Row]:
        """[θ], [g], s and [θ₀]."""
        slice_p = self.group["slice_p"]
        for (param, grad, _, _), state in zip(self.rows, self.states, strict=True):
            yield _sliced(param, slice_p), _sliced(grad, slice_p), state["s"], state["p0"]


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
    ``group["k"]`` counts the steps that estimated d, and ``group["idle_steps"]`` the others.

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
        foreach: Step many tensors with each kernel. None chooses as ``torch.optim`` does.
        rounding: How a bfloat16 or float16 weight takes its step: ``"stochastic"``, so that small
            steps add up, or ``"nearest"``, as in the source.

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
        "foreach": check.optional(check.flag),
        "rounding": rounding_rule,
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
        *,
        foreach: bool | None = None,
        rounding: str = "stochastic",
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
            foreach=foreach,
            rounding=rounding,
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
        start = dict(d=d0, d_max=d0, d_numerator=0.0, d_denom=0.0, d_hat=d0, k=0, idle_steps=0)
        param_group.update({key: first.get(key, value) for key, value in start.items()})

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:
            group.setdefault("idle_steps", 0)  # prodigyopt does not count them.

    def state_dict(self) -> dict[str, Any]:
        """The checkpoint. With ``DTensor``s, every rank must call this.

        Their ``s`` and ``p0`` are saved flat and sliced, like a plain tensor's, so that any number
        of ranks can load them.
        """
        saved = super().state_dict()
        for group in saved["param_groups"]:
            for index in group["params"]:
                state = saved["state"].get(index)
                if state and is_dtensor(state["s"]):
                    flat = {key: _flat(state[key], group["slice_p"]) for key in _SLICED}
                    saved["state"][index] = state | flat
        return saved

    @answers_state_request
    def step(self, closure: Closure | None = None) -> Any:
        """Take one step, and return the closure's loss if there is a closure."""
        loss = evaluated(closure)
        with torch.no_grad():  # torch.compile passes over a method whose body never names torch.
            compiled = torch.compiler.is_compiling()
            parts, d, a = on_host(self._plan, compiled)
            sums = []
            for part in parts:
                group = part.group
                w = d / group["d0"] * (d if group["safeguard_warmup"] else a)
                sums.append(_SUMS.run(part.sliced_rows(), group, group, w))
            next_d = on_host(self._advance, parts, a, sums, compiled)
            for part in parts:
                _ADAM.run(part.rows, part.group, part.group, (d, next_d, a))
        return loss

    def _plan(self, compiled: bool) -> tuple[list[_Part], Scalar, Scalar]:
        """The parameters that will move, then d and a."""
        # Not in `step`: compiled code that looks at the groups is compiled again when d changes.
        check_gradients(self.param_groups)
        rates = [float(group["lr"]) for group in self.param_groups]
        if len(set(rates) - {0.0}) > 1:
            raise ValueError(f"lr must be the same in every group, or 0 to freeze one, got {rates}")
        first = self.param_groups[0]
        shared = {key: first[key] for key in _SHARED}
        shared["n"] = varying(first["k"] + first["idle_steps"] + 1, compiled)  # It seeds rounding.
        d, n, (beta1, beta2) = float(first["d"]), first["k"] + 1, first["betas"]
        a = d * max(rates)
        if first["use_bias_correction"]:
            a *= math.sqrt(1 - beta2**n) / (1 - beta1**n)
        for group, rate in zip(self.param_groups, rates, strict=True):
            if (
                not rate
            ):  # As in prodigyopt. A distributed checkpoint needs every parameter's state.
                for param, _ in with_gradients([group]):
                    self._state_of(param, group)
        moving = [g | shared for g, rate in zip(self.param_groups, rates, strict=True) if rate]
        plain_holders = world_size() if self._sharding() == "dtensor" else 1
        parts = [part for group in moving for part in self._parts(group, plain_holders)]
        return parts, varying(d, compiled), varying(a, compiled)

    def _parts(self, group: Group, plain_holders: int) -> Iterable[_Part]:
        parts: dict[float, _Part] = {}
        for param, grad in with_gradients([group]):
            holders = copies(param) if is_dtensor(param) else plain_holders
            if holders not in parts:
                parts[holders] = _Part(group, holders, [], [])
            state = self._state_of(param, group)
            parts[holders].rows.append((param, grad, state.get("exp_avg"), state["exp_avg_sq"]))
            parts[holders].states.append(state)
        return parts.values()

    def _advance(
        self, parts: list[_Part], a: Scalar, sums: list[list[_Sums]], compiled: bool
    ) -> Scalar | None:
        """Count the step and return the next d, unless there is nothing to estimate it from."""
        has_rate = parts or any(group["lr"] for group in self.param_groups)
        progress, s_norm = self._totals(parts, sums) if has_rate else (0.0, 0.0)
        if s_norm == 0:
            for group in self.param_groups:
                group["idle_steps"] += 1
            return None
        estimate = _estimate(self.param_groups[0], float(a), progress, s_norm)
        for group in self.param_groups:
            group.update(estimate)
        for part in parts:
            for state in part.states:
                state["step"] += 1
        return varying(estimate["d"], compiled)

    def _sharding(self) -> str | None:
        """How the ranks divide the parameters. One with no gradients must still join the sums."""
        if world_size() == 1:
            return None
        params = [param for group in self.param_groups for param in group["params"]]
        flagged = any(group["fsdp_in_use"] for group in self.param_groups)
        if flagged or has_flat_shards(self.param_groups):
            return "plain"
        return "dtensor" if any(map(is_dtensor, params)) else None

    def _totals(self, parts: list[_Part], sums: list[list[_Sums]]) -> list[float]:
        """The two sums, over leaves and ranks. This is the step's one read from the device."""
        scalars = [
            x if part.holders == 1 else x.double() / part.holders
            for part, pairs in zip(parts, sums, strict=True)
            for pair in pairs
            for x in pair
        ]
        table = stacked(scalars).view(-1, 2) if scalars else torch.zeros(0, 2, device="cpu")
        if self._sharding():
            return sum_over_ranks(table.double().sum(0)).tolist()
        return table.cpu().double().sum(0).tolist()

    def _state_of(self, param: Tensor, group: Group) -> dict[str, Any]:
        state = self.state[param]
        # θ₀ is the weight at its first move: others may be loaded after the state is made.
        if "step" not in state or (state["step"] == 0 and group["lr"]):
            p0 = _sliced(wide(param), group["slice_p"]).clone()
            state.update(step=0, s=torch.zeros_like(p0), p0=p0)
        for key in self._slots if self.param_groups[0]["betas"][0] > 0 else self._slots[1:]:
            if key not in state:
                self._slot(key, param, group)
        return state

    def _loaded(self, key: str, value: Any, param: Tensor, group: Group) -> Any:
        value = super()._loaded(key, value, param, group)
        if key not in _SLICED:
            return value
        value, slice_p = gathered(value), group["slice_p"]
        size = len(range(0, param.numel(), slice_p))
        if key == "p0" and value.ndim == 0:  # How prodigyopt stores an all-zero tensor.
            value = value.repeat(size)
        elif value.shape == param.shape:  # Before `slice_p`, prodigyopt did not flatten them.
            value = _sliced(value, slice_p).contiguous()
        if value.shape != (size,):
            raise ValueError(
                f"{key} in state_dict must have {size} entries, got shape {tuple(value.shape)}"
            )
        if not is_dtensor(param):
            return value
        whole = value.new_zeros(param.shape)
        whole.view(-1)[::slice_p] = value
        return sharded_like(whole, param).clone()
