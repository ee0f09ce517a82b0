"""Adafactor as changed by Zhai et al. 2021, "Scaling Vision Transformers". It replaces
``timm.optim.AdafactorBigVision``."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from torch_ref import _checks as check
from torch_ref._caution import caution_
from torch_ref._distributed import refuse_flat_shards
from torch_ref._fast import Leaf, Leaves, Scalar, average_, descend_, scale_, wide, without_autograd
from torch_ref._optimizer import Closure, Group, Reference
from torch_ref._state_request import answers_state_request


def adafactor_step(leaf: Leaf, group: Group) -> None:
    """The whole step n of one parameter θ, in place. It keeps either v, or both R and C.

    Axes count from the end, so that parameters of one ``shape`` can be stepped as a stack.
    """
    theta, g, m, v, R, C, shape, n = leaf
    lr, eps, threshold = group["lr"], group["eps"], group["clipping_threshold"]
    legacy, every_axis = group["legacy"], tuple(range(-len(shape), 0))
    if eps is None:
        eps = 1e-7 if g.dtype == torch.float16 else 1e-30
    offset = 0 if legacy else group["decay_offset"]
    beta = min(1 - max(n - offset, 1.0) ** -group["decay_rate"], group["beta2_cap"])

    q = wide(g).square().add_(eps)  # q = g² + eps. Below, u takes over its memory.
    if v is None:
        i, j = _largest_axes(shape)
        average_(R, q.mean(j, keepdim=True), beta)  # R ← βR + (1−β)·mean_j q
        average_(C, q.mean(i, keepdim=True), beta)  # C ← βC + (1−β)·mean_i q
        mean_R = R.mean(i - 1 if legacy and i > j else i, keepdim=True)
        # u = g / √(R / mean_i R) / √C. That quotient would underflow for a zero row.
        u = q.copy_(g).mul_(R.rsqrt() * mean_R.sqrt()).mul_(C.rsqrt())
    else:
        average_(v, q, beta)  # v ← βv + (1−β)·q
        u = q.copy_(v).rsqrt_().mul_(g)  # u = g / √v

    if threshold is not None:
        rms = u.square().mean(every_axis, keepdim=True).sqrt()
        if legacy:
            u /= torch.where(rms == 0, 1.0, (rms * threshold).clamp(max=1))
        else:
            u /= (rms / threshold).clamp(min=1)
    if group["momentum"] is not None:
        m.lerp_(u.to(m.dtype), 1 - group["momentum"])  # m ← m + (1−μ)·(u − m), in m's dtype
        u.copy_(m)
        if group["caution"]:
            caution_(u, g, every_axis)

    if group["unscaled_wd"]:
        descend_(theta, scale_(u, lr), 1.0, group["weight_decay"])  # θ ← θ − γu − λθ
    else:
        descend_(theta, u, lr, group["weight_decay"])  # θ ← θ − γ·(u + λθ)


def _largest_axes(shape: Sequence[int]) -> list[int]:
    """The second largest axis i and the largest axis j. Of two equal ones, the later is larger."""
    return sorted(range(-len(shape), 0), key=lambda axis: (shape[axis], axis))[-2:]


def _momentum_dtype(name: str, value: Any) -> torch.dtype:
    dtypes = {key: getattr(torch, key) for key in ("float16", "bfloat16", "float32", "float64")}
    return value if value in dtypes.values() else dtypes[check.one_of(dtypes)(name, value)]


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
    _rules: ClassVar = Reference._rules | {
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
        super().__init__(params, locals())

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
            leaves = Leaves(self._counted_leaves(group), group, whole=True)
            with without_autograd([group]):
                for leaf in leaves:
                    adafactor_step(leaf, group)
        return loss

    def _state_of(self, param: Tensor, group: Group) -> Leaf:
        n, shape = self._counter(param, group, torch.float64), param.shape
        m = None if group["momentum"] is None else self._slot("exp_avg", param, group)
        if len(shape) < 2 or sorted(shape)[-2] < group["min_dim_size_to_factor"]:
            return m, self._slot("exp_avg_sq", param, group), None, None, shape, n
        state = self.state[param]
        if "exp_avg_sq_r" not in state:
            i, j = _largest_axes(shape)
            self._slot("exp_avg_sq_r", param, group, like=param.narrow(j, 0, 1))
            self._slot("exp_avg_sq_c", param, group, like=param.narrow(i, 0, 1))
        return m, None, state["exp_avg_sq_r"], state["exp_avg_sq_c"], shape, n

    def _dtype(self, key: str, param: Tensor, group: Group) -> torch.dtype:
        return group["momentum_dtype"] if key == "exp_avg" else super()._dtype(key, param, group)
