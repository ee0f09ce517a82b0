"""Adafactor as changed by Zhai et al. 2021, "Scaling Vision Transformers". It replaces
``timm.optim.AdafactorBigVision``."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from torch_ref import _checks as check
from torch_ref._optimizer import Closure, Group, Reference, with_gradients
from torch_ref._tensors import Scalar, average_, beside, wide

_DTYPES = {
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "float32": torch.float32,
    "float64": torch.float64,
}


def _momentum_dtype(name: str, value: Any) -> torch.dtype:
    return value if value in _DTYPES.values() else _DTYPES[check.one_of(_DTYPES)(name, value)]


def _factored_axes(shape: Sequence[int], least: int) -> tuple[int, int] | None:
    """The second largest axis i and the largest axis j, if the leaf is factored."""
    axes = sorted(range(len(shape)), key=lambda axis: (shape[axis], axis))
    return (axes[-2], axes[-1]) if len(axes) >= 2 and shape[axes[-2]] >= least else None


def _normalized(g: Tensor, eps: float, state: dict[str, Tensor], group: Group) -> Tensor:
    """Update the second moment, and divide g by its root."""
    n = state["step"].add_(1) - (0 if group["legacy"] else group["decay_offset"])
    beta = (1 - n.clamp(min=1) ** -group["decay_rate"]).clamp(max=group["beta2_cap"])
    q = g.square() + eps
    axes = _factored_axes(g.shape, group["min_dim_size_to_factor"])
    if axes is None:
        return g * average_(state["exp_avg_sq"], q, beta).rsqrt()
    i, j = axes
    rows = average_(state["exp_avg_sq_r"], q.mean(j, keepdim=True), beta)
    columns = average_(state["exp_avg_sq_c"], q.mean(i, keepdim=True), beta)
    row_mean = rows.mean(i - 1 if group["legacy"] and i > j else i, keepdim=True)
    # The roots are taken apart because R / mean R underflows for a zero row beside huge ones.
    return g * rows.rsqrt() * row_mean.sqrt() * columns.rsqrt()


def _clipped(u: Tensor, threshold: float, legacy: bool) -> Tensor:
    rms = u.square().mean().sqrt()
    if legacy:
        return u / torch.where(rms == 0, 1.0, (rms * threshold).clamp(max=1))
    return u / (rms / threshold).clamp(min=1)


def _adafactor(param: Tensor, grad: Tensor, state: dict[str, Tensor], group: Group) -> None:
    g, eps = wide(grad), group["eps"]
    if eps is None:
        eps = 1e-7 if grad.dtype == torch.float16 else 1e-30
    u = _normalized(g, eps, state, group)
    if group["clipping_threshold"] is not None:
        u = _clipped(u, group["clipping_threshold"], group["legacy"])
    if group["momentum"] is not None:
        m = state["exp_avg"]
        m.copy_(wide(m).lerp(wide(u.to(m.dtype)), 1 - group["momentum"]))
        u = m.to(g.dtype)
        if group["caution"]:
            agrees = (u * g > 0).to(u.dtype)
            u = u * agrees / agrees.mean().clamp(min=1e-3)
    lr = beside(group["lr"], param)
    update = lr * u
    if group["weight_decay"] != 0:
        update += (1 if group["unscaled_wd"] else lr) * group["weight_decay"] * wide(param)
    param.sub_(update)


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
        foreach: Accepted, with no effect.
        legacy: Reproduce older timm releases: their axis for R's mean, their inverted clipping
            and their ignoring of ``decay_offset``.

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
        )
        super().__init__(params, defaults)

    @torch.no_grad()
    def step(self, closure: Closure | None = None) -> Any:
        """Take one step, and return the closure's loss if there is a closure."""
        loss = self._begin(closure)
        for group in self.param_groups:
            for param, grad in with_gradients([group]):
                _adafactor(param, grad, self._state_of(param, group), group)
        return loss

    def _state_of(self, param: Tensor, group: Group) -> dict[str, Tensor]:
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
