"""Adafactor as changed by Zhai et al. 2021, "Scaling Vision Transformers". It replaces
``timm.optim.AdafactorBigVision``."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from torch_ref import _checks as check
from torch_ref import _foreach as each
from torch_ref._distributed import refuse_flat_shards
from torch_ref._foreach import Tensors
from torch_ref._optimizer import Closure, Group, Reference, with_gradients
from torch_ref._paths import Paths
from torch_ref._rounding import rounding_rule, seed_of
from torch_ref._state_request import answers_state_request
from torch_ref._tensors import Scalar, average_, beside, count_, descend_, shift_, wide

_DTYPES = {
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "float32": torch.float32,
    "float64": torch.float64,
}
State = dict[str, Tensor]


def _momentum_dtype(name: str, value: Any) -> torch.dtype:
    return value if value in _DTYPES.values() else _DTYPES[check.one_of(_DTYPES)(name, value)]


def _factored_axes(shape: Sequence[int], least: int) -> tuple[int, int] | None:
    """The second largest axis i and the largest axis j, if the leaf is factored."""
    axes = sorted(range(len(shape)), key=lambda axis: (shape[axis], axis))
    return (axes[-2], axes[-1]) if len(axes) >= 2 and shape[axes[-2]] >= least else None


def _beta(n: Scalar, group: Group) -> Scalar:
    n = n - (0 if group["legacy"] else group["decay_offset"])
    if isinstance(n, Tensor):
        return (1 - n.clamp(min=1) ** -group["decay_rate"]).clamp(max=group["beta2_cap"])
    return min(1 - max(n, 1.0) ** -group["decay_rate"], group["beta2_cap"])


def _eps(grad: Tensor, group: Group) -> float:
    if group["eps"] is not None:
        return group["eps"]
    return 1e-7 if grad.dtype == torch.float16 else 1e-30


def _row_factor(rows: Tensor, i: int, j: int, group: Group) -> Tensor:
    """1 / √(R / mean R). The quotient itself would underflow for a zero row beside huge ones."""
    row_mean = rows.mean(i - 1 if group["legacy"] and i > j else i, keepdim=True)
    return rows.rsqrt().mul_(row_mean.sqrt_())


def _normalized(grad: Tensor, state: State, beta: Scalar, group: Group) -> Tensor:
    """Update the second moment, and divide g by its root. The result takes q's memory."""
    g = wide(grad)
    q = shift_(g * g, _eps(grad, group))
    axes = _factored_axes(g.shape, group["min_dim_size_to_factor"])
    if axes is None:
        return q.copy_(average_(state["exp_avg_sq"], q, beta)).rsqrt_().mul_(g)
    i, j = axes
    rows = average_(state["exp_avg_sq_r"], q.mean(j, keepdim=True), beta)
    columns = average_(state["exp_avg_sq_c"], q.mean(i, keepdim=True), beta)
    return q.copy_(g).mul_(_row_factor(rows, i, j, group)).mul_(columns.rsqrt())


def _clip_divisor(rms: Tensor, group: Group) -> Tensor:
    if group["legacy"]:
        return torch.where(rms == 0, 1.0, (rms * group["clipping_threshold"]).clamp(max=1))
    return (rms / group["clipping_threshold"]).clamp(min=1)


def _adafactor(param: Tensor, grad: Tensor, state: State, n: Scalar, group: Group) -> None:
    u = _normalized(grad, state, _beta(n, group), group)
    if group["clipping_threshold"] is not None:
        u /= _clip_divisor(u.square().mean().sqrt(), group)
    if group["momentum"] is not None:
        m = state["exp_avg"]
        u.copy_(m.lerp_(u.to(m.dtype), 1 - group["momentum"]))
        if group["caution"]:
            agrees = (u * grad).gt_(0)
            u.mul_(agrees).div_(agrees.mean().clamp(min=1e-3))
    lr = group["lr"]
    if group["unscaled_wd"]:
        u, lr = u.mul_(beside(lr, u)), 1.0
    descend_(param, u, lr, group["weight_decay"], seed_of(group, grad, n))


def _normalized_stack(grads: Tensors, states: list[State], beta: Scalar, group: Group) -> Tensor:
    """No foreach kernel takes a mean, so leaves of one shape are stacked along a first axis."""

    def averaged(key: str, values: Tensor) -> Tensor:
        return torch.stack(each.average_([x[key] for x in states], list(values.unbind()), beta))

    g = wide(torch.stack(grads))
    q = (g * g).add_(_eps(grads[0], group))
    axes = _factored_axes(grads[0].shape, group["min_dim_size_to_factor"])
    if axes is None:
        return g.mul_(averaged("exp_avg_sq", q).rsqrt_())
    i, j = (axis + 1 for axis in axes)
    rows = averaged("exp_avg_sq_r", q.mean(j, keepdim=True))
    columns = averaged("exp_avg_sq_c", q.mean(i, keepdim=True))
    return g.mul_(_row_factor(rows, i, j, group)).mul_(columns.rsqrt_())


def _leaf_means(stack: Tensor) -> Tensor:
    return stack.mean(tuple(range(1, stack.ndim)), keepdim=True) if stack.ndim > 1 else stack


def _adafactor_foreach(
    params: Tensors, grads: Tensors, states: list[State], ns: list[Scalar], group: Group
) -> None:
    u = _normalized_stack(grads, states, _beta(ns[0], group), group)
    us = list(u.unbind())
    if group["clipping_threshold"] is not None:
        u /= _clip_divisor(_leaf_means(u.square()).sqrt(), group)
    if group["momentum"] is not None:
        ms = [state["exp_avg"] for state in states]
        torch._foreach_lerp_(ms, u.to(ms[0].dtype).unbind(), 1 - group["momentum"])
        torch._foreach_copy_(us, ms)
        if group["caution"]:
            agrees = (u * torch.stack(grads)).gt_(0)
            u.mul_(agrees).div_(_leaf_means(agrees).clamp(min=1e-3))
    lr = group["lr"]
    if group["unscaled_wd"]:
        us, lr = each.scale_(us, lr), 1.0
    each.descend_(params, us, lr, group["weight_decay"], seed_of(group, grads, ns))


_STEP = Paths(
    _adafactor,
    _adafactor_foreach,
    by_shard=False,
    alike=lambda row: (row[1].shape, row[1].dtype, row[3]),  # The gradient's, and the count.
)


class AdafactorBigVision(Reference):
    """Adafactor with low-precision momentum and no scaling by the parameter's size.

    ::

        β = min(beta2_cap, 1 − max(n − decay_offset, 1)^(−decay_rate));   q = g² + eps
        factored:   R ← βR + (1−β)·mean_j q;   C ← βC + (1−β)·mean_i q
                    u = g / √(R / mean_i R) / √C
        otherwise:  v ← βv + (1−β)·q;   u = g / √v
        m ← m + (1−μ)·(u − m)
        θ ← θ − γ·(m + λθ)

    j is a tensor's largest axis and i its second largest. Every option can be set per group.

    Args:
        params: Parameters, or groups of them.
        lr: γ.
        min_dim_size_to_factor: Factor a tensor if axis i has at least this many entries.
        decay_rate: The exponent in β.
        decay_offset: The number of steps before β starts to rise.
        beta2_cap: The largest β.
        momentum: μ, or None to store no momentum.
        momentum_dtype: The dtype of m, or its name.
        eps: Added to g². None means 1e-30, or 1e-7 for a float16 gradient.
        weight_decay: λ.
        clipping_threshold: The largest root mean square of u in a tensor, or None.
        unscaled_wd: Decay by λθ rather than γλθ.
        caution: Drop the entries of m whose sign is not g's, and rescale the rest. It has no
            effect without momentum.
        foreach: Step the tensors of each shape together. None does so on a GPU.
        legacy: Reproduce older timm releases: their axis for R's mean, their inverted clipping
            and their ignoring of ``decay_offset``.
        rounding: How a bfloat16 or float16 weight takes its step: ``"stochastic"``, so that small
            steps add up, or ``"nearest"``, as in the source.

    >>> import torch, torch_ref
    >>> p = torch.zeros(20, 30, requires_grad=True)
    >>> optimizer = torch_ref.AdafactorBigVision([p], lr=0.01)
    >>> p.grad = torch.ones(20, 30)
    >>> optimizer.step()
    >>> [tuple(optimizer.state[p][key].shape) for key in ("exp_avg_sq_r", "exp_avg_sq_c")]
    [(20, 1), (1, 30)]
    """

    _slots = ("exp_avg", "exp_avg_sq")
    _rules: ClassVar = {
        "lr": check.non_negative,
        "min_dim_size_to_factor": check.integer(1),
        "decay_rate": check.positive,
        "decay_offset": check.non_negative,
        "beta2_cap": check.fraction,
        "momentum": check.optional(check.beta),
        "momentum_dtype": _momentum_dtype,
        "eps": check.optional(check.non_negative),
        "weight_decay": check.non_negative,
        "clipping_threshold": check.optional(check.positive),
        "unscaled_wd": check.flag,
        "caution": check.flag,
        "foreach": check.optional(check.flag),
        "rounding": rounding_rule,
        "legacy": check.flag,
    }

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 1.0,
        min_dim_size_to_factor: int = 16,
        decay_rate: float = 0.8,
        decay_offset: int = 0,
        beta2_cap: float = 0.999,
        momentum: float | None = 0.9,
        momentum_dtype: str | torch.dtype = torch.bfloat16,
        eps: float | None = None,
        weight_decay: float = 0.0,
        clipping_threshold: float | None = None,
        unscaled_wd: bool = False,
        caution: bool = False,
        *,
        foreach: bool | None = False,
        legacy: bool = False,
        rounding: str = "stochastic",
    ) -> None:
        defaults = dict(
            lr=lr,
            min_dim_size_to_factor=min_dim_size_to_factor,
            decay_rate=decay_rate,
            decay_offset=decay_offset,
            beta2_cap=beta2_cap,
            momentum=momentum,
            momentum_dtype=momentum_dtype,
            eps=eps,
            weight_decay=weight_decay,
            clipping_threshold=clipping_threshold,
            unscaled_wd=unscaled_wd,
            caution=caution,
            foreach=foreach,
            legacy=legacy,
            rounding=rounding,
        )
        super().__init__(params, defaults)

    def state_dict(self) -> dict[str, Any]:
        """The checkpoint. Under ``torch.no_grad``, ``momentum_dtype`` is given by its name."""
        saved = super().state_dict()
        # timm loads only a dtype. `get_state_dict`, which turns autograd off, cannot gather one.
        if not torch.is_grad_enabled():
            for group in saved["param_groups"]:
                group["momentum_dtype"] = str(group["momentum_dtype"]).removeprefix("torch.")
        return saved

    @answers_state_request
    @torch.no_grad()
    def step(self, closure: Closure | None = None) -> Any:
        """Take one step, and return the closure's loss if there is a closure."""
        refuse_flat_shards("a tensor's statistics", self.param_groups)
        loss = self._begin(closure)
        for group in self.param_groups:
            rows = [(p, g, self._state_of(p, group)) for p, g in with_gradients([group])]
            counts = count_([state["step"] for *_, state in rows])
            _STEP.run([(*row, n) for row, n in zip(rows, counts, strict=True)], group, group)
        return loss

    def _state_of(self, param: Tensor, group: Group) -> State:
        self._counter(param, group, torch.float64)
        axes = _factored_axes(param.shape, group["min_dim_size_to_factor"])
        if axes is None:
            self._slot("exp_avg_sq", param, group)
        elif "exp_avg_sq_r" not in self.state[param]:
            self._slot("exp_avg_sq_r", param, group, like=param.narrow(axes[1], 0, 1))
            self._slot("exp_avg_sq_c", param, group, like=param.narrow(axes[0], 0, 1))
        if group["momentum"] is not None:
            self._slot("exp_avg", param, group)
        return self.state[param]

    def _dtype(self, key: str, param: Tensor, group: Group) -> torch.dtype:
        return group["momentum_dtype"] if key == "exp_avg" else super()._dtype(key, param, group)
