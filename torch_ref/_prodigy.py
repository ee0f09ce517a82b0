"""Prodigy, from Mishchenko and Defazio 2023, "Prodigy: An Expeditiously Adaptive Parameter-Free
Learner". It replaces ``prodigyopt.Prodigy``."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from torch_ref import _checks as check
from torch_ref import _distributed as ranks
from torch_ref import _fast as fast
from torch_ref._fast import Leaf, add, add_, average_, average_square_, descend_, scale_, wide
from torch_ref._optimizer import (
    Closure,
    Group,
    Reference,
    check_gradients,
    evaluated,
    with_gradients,
)
from torch_ref._state_request import answers_state_request

Part = tuple[Group, Iterable[Leaf], Iterable[Leaf]]


def prodigy_step(parts: Sequence[Part], shared: Group, total: Callable[..., Any]) -> Group | None:
    """The whole step of all parameters, in place.

    It returns the new d, d_max, d_numerator (r), d_denom (‖s‖₁) and d_hat, or None if s is zero.

    Args:
        parts: For each group that moves: its options, a tuple ([θ], [g], s, [θ₀]) for each of its
            parameters, and a tuple (θ, g, m, v) for each. [x] is every ``slice_p``-th entry of x.
        shared: The options that all groups share, and what the last step returned.
        total: Adds up the terms of the two sums, over parameters and over ranks.
    """
    (beta1, beta2), d, d0, k = shared["betas"], shared["d"], shared["d0"], shared["k"]
    beta3 = math.sqrt(beta2) if shared["beta3"] is None else shared["beta3"]
    a = d * shared["lr"]
    if shared["use_bias_correction"]:
        a = a * ((1 - beta2 ** (k + 1)) ** 0.5 / (1 - beta1 ** (k + 1)))

    # Measure the progress Σ g·(θ₀ − θ) since the start, and Σ|s|.
    terms = []
    for group, slices, _ in parts:
        weight = d / d0 * (d if group["safeguard_warmup"] else a)
        for theta, g, s, theta0 in slices:
            if not shared["decouple"] and group["weight_decay"] != 0:
                g = add(g, wide(theta), group["weight_decay"])  # g ← g + λθ
            add_(scale_(s, beta3), g, weight)  # s ← β₃s + (d/d0)·a·g
            terms.append((group, (theta0 - wide(theta)).mul_(g).sum(), s.abs().sum()))
    progress, s_norm = total(terms)

    # Estimate the distance d to the solution. `max` and `min` keep a NaN that comes first.
    new = None
    if s_norm != 0:
        r = beta3 * shared["d_numerator"] + d / d0 * a * progress
        d_hat = shared["d_coef"] * r / s_norm
        d_max = max(d_hat, shared["d_max"])
        new_d = fast.where(d == d0, max(d_hat, d), d)  # Its first rise is not limited.
        new_d = min(d_max, new_d * shared["growth_rate"])
        new = dict(d=new_d, d_max=d_max, d_numerator=r, d_denom=s_norm, d_hat=d_hat)

    # Take Adam's step at the rate a. With no estimate, only the moments change.
    for group, _, leaves in parts:
        decay = group["weight_decay"] if shared["decouple"] else 0
        for theta, g, m, v in leaves:
            if not shared["decouple"] and group["weight_decay"] != 0:
                g = add(g, wide(theta), group["weight_decay"])  # g ← g + λθ
            if beta1 > 0:
                average_(m, g, beta1, d)  # m ← β₁m + (1−β₁)·d·g
            average_square_(v, g, beta2, d)  # v ← β₂v + (1−β₂)·d²·g²
            if new is not None:
                u = (m if beta1 > 0 else g * new_d) / (v.sqrt() + new_d * group["eps"])
                descend_(theta, u, a, decay)  # θ ← θ − a·(u + λθ)
    return new


def _sliced(x: Tensor, slice_p: int) -> Tensor:
    """[x]: every ``slice_p``-th entry, row-major."""
    if not ranks.is_dtensor(x):
        return x.flatten() if slice_p == 1 else x.flatten()[::slice_p]
    if slice_p == 1:
        return x
    # Flattening would gather the shards, so the other entries are zeroed instead.
    keep = torch.zeros(x.shape, dtype=torch.bool, device=x.device)
    keep.view(-1)[::slice_p] = True
    return x * ranks.sharded_like(keep, x)


@dataclass
class _Slices:
    """[θ], [g], s and [θ₀]. A slice may be a copy, so each is made only when it is reached."""

    found: list[Leaf]
    slice_p: int

    def __iter__(self) -> Iterator[Leaf]:
        for param, grad, state in self.found:
            yield _sliced(param, self.slice_p), _sliced(grad, self.slice_p), state["s"], state["p0"]


class Prodigy(Reference):
    """Adam that finds its own rate, by estimating the distance d to the solution.

    ::

        a = d·γ                                    (times Adam's bias correction, if asked)
        m ← β₁m + (1−β₁)·d·g;   v ← β₂v + (1−β₂)·d²·g²
        s ← β₃s + (d/d0)·a·g;   r ← β₃r + (d/d0)·a·⟨g, θ₀ − θ⟩
        d′ = max(d, d_coef·r / ‖s‖₁)               (at most growth_rate·d, after its first rise)
        θ ← θ − a·(m / (√v + d′·eps) + λθ);   d ← d′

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
        growth_rate: The most that d is multiplied by in one step, once it has left d0.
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
    _rules: ClassVar = Reference._rules | {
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
        *,
        foreach: bool | None = None,
        rounding: str = "stochastic",
    ) -> None:
        super().__init__(params, locals())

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
                if state and ranks.is_dtensor(state["s"]):
                    saved["state"][index] = state = dict(state)
                    for key in ("s", "p0"):
                        flat = _sliced(ranks.gathered(state[key]), group["slice_p"]).contiguous()
                        state[key] = ranks.sharded_vector(flat, state[key])
        return saved

    @answers_state_request
    def step(self, closure: Closure | None = None) -> Any:
        """Take one step, and return the closure's loss if there is a closure."""
        loss = evaluated(closure)
        with torch.no_grad():  # torch.compile passes over a method whose body never names torch.
            compiled = torch.compiler.is_compiling()
            parts, shared, states = fast.on_host(self._plan, compiled)
            total = partial(fast.on_host, self._total, compiled)
            with fast.without_autograd([group for group, *_ in parts]):
                new = prodigy_step(parts, shared, total)
            fast.on_host(self._record, new, states)
        return loss

    def _plan(self, compiled: bool) -> tuple[list[Part], Group, list[dict[str, Any]]]:
        """The arguments of ``prodigy_step``, and the states of the parameters that will move."""
        # Not in `step`: compiled code that looks at the groups is compiled again when d changes.
        check_gradients(self.param_groups)
        rates = [float(group["lr"]) for group in self.param_groups]
        if len(set(rates) - {0.0}) > 1:
            raise ValueError(f"lr must be the same in every group, or 0 to freeze one, got {rates}")
        first = self.param_groups[0] | {"lr": max(rates)}
        changing = ("lr", "d", "d_max", "d_numerator", "k")
        shared = first | {key: fast.varying(float(first[key]), compiled) for key in changing}
        step = fast.varying(first["k"] + first["idle_steps"] + 1, compiled)
        copies_if_not_dtensor = ranks.world_size() if self._sharding() == "dtensor" else 1
        parts: list[Part] = []
        states = []
        for group, rate in zip(self.param_groups, rates, strict=True):
            by_holders: dict[float, list[Leaf]] = {}  # By how many ranks hold each entry.
            for param, grad in with_gradients([group]):
                state = self._state_of(param, group)  # A checkpoint needs a frozen group's too.
                if rate:
                    holders = (
                        ranks.copies(param) if ranks.is_dtensor(param) else copies_if_not_dtensor
                    )
                    by_holders.setdefault(holders, []).append((param, grad, state))
                    states.append(state)
            for holders, found in by_holders.items():
                leaves = [(p, g, x.get("exp_avg"), x["exp_avg_sq"]) for p, g, x in found]
                options = group | {"holders": holders}
                slices = fast.Leaves(_Slices(found, group["slice_p"]), options)
                parts.append((options, slices, fast.Leaves(leaves, options, step)))
        return parts, shared, states

    def _total(self, compiled: bool, terms: list[tuple[Group, Tensor, Tensor]]) -> list[Any]:
        """The two sums, over leaves and ranks. This is the step's one read from the device."""
        scalars = [
            ranks.local(x) if group["holders"] == 1 else ranks.local(x).double() / group["holders"]
            for group, *pair in terms
            for x in pair
        ]
        table = fast.stacked(scalars).view(-1, 2) if scalars else torch.zeros(0, 2, device="cpu")
        if self._sharding() and any(group["lr"] for group in self.param_groups):
            sums = ranks.sum_over_ranks(table.double().sum(0))
        else:
            sums = table.cpu().double().sum(0)
        return [fast.varying(x, compiled) for x in sums.tolist()]

    def _record(self, new: Group | None, states: list[dict[str, Any]]) -> None:
        """Count the step, and keep the new d in every group."""
        for group in self.param_groups:
            group["idle_steps" if new is None else "k"] += 1
            group.update({key: float(value) for key, value in (new or {}).items()})
        if new is not None:
            for state in states:
                state["step"] += 1

    def _sharding(self) -> str | None:
        """How the ranks divide the parameters. One with no gradients must still join the sums."""
        if ranks.world_size() == 1:
            return None
        params = [param for group in self.param_groups for param in group["params"]]
        flagged = any(group["fsdp_in_use"] for group in self.param_groups)
        if flagged or ranks.has_flat_shards(self.param_groups):
            return "by rank"
        return "dtensor" if any(map(ranks.is_dtensor, params)) else None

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
        if key not in ("s", "p0"):
            return value
        value, slice_p = ranks.gathered(value), group["slice_p"]
        size = len(range(0, param.numel(), slice_p))
        if key == "p0" and value.ndim == 0:  # How prodigyopt stores an all-zero tensor.
            value = value.repeat(size)
        elif value.shape == param.shape:  # Before `slice_p`, prodigyopt did not flatten them.
            value = _sliced(value, slice_p).contiguous()
        if value.shape != (size,):
            raise ValueError(
                f"{key} in state_dict must have {size} entries, got shape {tuple(value.shape)}"
            )
        if not ranks.is_dtensor(param):
            return value
        whole = value.new_zeros(param.shape)
        whole.view(-1)[::slice_p] = value
        return ranks.sharded_like(whole, param).clone()
