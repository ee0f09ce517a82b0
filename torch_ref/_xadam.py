"""The Adam variant that trained DeBERTa. It replaces ``DeBERTa.optims.XAdam``."""

import math
from collections.abc import Iterable
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import ParamsT

from torch_ref import _checks as check
from torch_ref import _fast as fast
from torch_ref._distributed import refuse_flat_shards, sum_over_ranks, world_size
from torch_ref._fast import Leaf, Leaves, Scalar, average_, average_square_, descend_, scale_
from torch_ref._optimizer import Closure, Group, Reference, with_gradients
from torch_ref._schedules import CYCLES, XADAM_SCHEDULES, xadam_factor
from torch_ref._state_request import answers_state_request


def xadam_step(
    leaves: Iterable[Leaf], group: Group, n: Any, lr: Scalar, grad_scale: Any, norm: Any
) -> None:
    """The whole step n of a group, in place. ``lr`` is γ·lr_scale, and ``norm`` all groups' ‖g‖."""
    beta1, beta2, eps, limit = group["b1"], group["b2"], group["e"], group["max_grad_norm"]
    clip = max(norm / grad_scale / limit, 1.0) if limit > 0 else 1.0  # A NaN norm stays NaN.
    c: Scalar = 1.0
    if group["with_radam"]:
        n = torch.as_tensor(n, dtype=torch.float64, device="cpu")  # Where β₂⁻ⁿ may overflow.
        rho_inf = 2 / (1 - beta2) - 1
        rho = rho_inf - 2 * n / torch.expm1(-n * math.log(beta2))
        r = ((rho - 4) * (rho - 2) * rho_inf / ((rho_inf - 4) * (rho_inf - 2) * rho)).sqrt()
        c = (1 - beta2**n).sqrt() / (1 - beta1**n) * r
        c = fast.number(torch.where(rho > group["radam_th"], c, 0.0))

    for theta, g, m, v in leaves:
        g = g / (grad_scale * clip)
        average_(m, g, beta1)  # m ← β₁m + (1−β₁)g
        if group["opt_type"] == "admax":
            scale_(v, beta2).clamp_min_(g.abs())  # v ← max(β₂v, |g|)
            u = m / (v + eps)
        else:
            average_square_(v, g, beta2)  # v ← β₂v + (1−β₂)g²
            u = m / (v.sqrt() + eps)
        descend_(theta, u, lr * c, group["weight_decay_rate"])  # θ ← θ − γ·lr_scale·c·(u + λθ)


def _opt_type(name: str, value: Any) -> str:
    if value in (None, ""):
        return "adam"
    return "adam" if check.one_of(("adam", "admax", "adamax"))(name, value) == "adam" else "admax"


def _length(name: str, value: Any) -> float:
    """A number of steps, which is often a quotient and need not be whole."""
    rule = check.number("a finite number of steps, or -1", lambda x: -1 <= x < math.inf)
    length = float(rule(name, value))
    return int(length) if length.is_integer() else length


def _scales(grad_scale: Any, lr_scale: Any) -> tuple[float, Scalar]:
    return float(check.positive("grad_scale", grad_scale)), check.non_negative("lr_scale", lr_scale)


@torch.no_grad()
def adamw(
    data: Tensor,
    out_data: Tensor | None,
    next_m: Tensor,
    next_v: Tensor,
    grad: Tensor,
    lr: Scalar,
    beta1: float,
    beta2: float,
    eps: float,
    grad_scale: Scalar,
    step: int,
    eps_mode: int = 1,
    bias_correction: float = 0,
    weight_decay: float = 0,
) -> None:
    """Take one step of :class:`XAdam` on one tensor, changing ``data`` and both moments in place.

    It neither clips nor schedules, so ``step`` has no effect. A positive ``bias_correction``
    multiplies ``lr``. An ``eps_mode`` of 0, 1 or 2 makes the direction m / √(v + eps),
    m / (√v + eps) or m, and adding 16 selects ``"admax"``. An ``out_data`` that is not empty
    receives the result. It rounds to the nearest, as its source does.

    >>> import torch, torch_ref
    >>> p, m, v, g = torch.zeros(1), torch.zeros(1), torch.zeros(1), torch.tensor([4.0])
    >>> torch_ref.adamw(p, None, m, v, g, 0.25, 0.5, 0.75, 0.0, grad_scale=2, step=1)
    >>> p.item(), m.item(), v.item()
    (-0.25, 1.0, 1.0)
    """
    check.step_options(lr=lr, beta1=beta1, beta2=beta2, eps=eps, weight_decay=weight_decay)
    check.positive("grad_scale", grad_scale)
    check.leaves([data], [grad])
    admax, mode = divmod(check.integer(0)("eps_mode", eps_mode), 16)
    if admax > 1 or mode > 2:
        raise ValueError(f"eps_mode must be 0, 1 or 2, plus 16 for admax, got {eps_mode}")
    if bias_correction > 0:
        lr = lr * bias_correction
    group = {"params": [data], "rounding": "nearest"}
    for theta, g, m, v in Leaves([(data, grad, next_m, next_v)], group):
        g = g / grad_scale
        average_(m, g, beta1)
        if admax:
            u = m / (scale_(v, beta2).clamp_min_(g.abs()) + eps)
        elif mode == 1:
            u = m / (average_square_(v, g, beta2).sqrt() + eps)
        else:
            average_square_(v, g, beta2)
            u = m / (v + eps).sqrt() if mode == 0 else m.clone()
        descend_(theta, fast.wide(u), lr, weight_decay)
    if out_data is not None and out_data.numel() > 0:
        out_data.copy_(data)


def _gradient_norm(groups: list[Group]) -> Tensor:
    grads = ([grad for _, grad in with_gradients([group])] for group in groups)
    return fast.norm(x for pieces in map(fast.pieces, grads, groups) for x in pieces)


def _apply(leaves: Leaves, group: Group, *scalars: Scalar) -> None:
    with fast.without_autograd([group]):
        xadam_step(leaves, group, *scalars)
    for param, *_ in leaves.leaves:
        if (out_data := getattr(param, "out_data", None)) is not None:
            out_data.copy_(param)


class XAdam(Reference):
    """Adam without bias correction, with clipping, decoupled decay and a built-in schedule.

    ::

        g ← g / grad_scale;   g ← g / max(1, ‖g‖ / max_grad_norm)
        m ← β₁m + (1−β₁)g
        "adam":   v ← β₂v + (1−β₂)g²;   u = m / (√v + e)
        "admax":  v ← max(β₂v, |g|);    u = m / (v + e)
        θ ← θ − γ·lr_scale·c·(u + λθ)

    ‖g‖ covers all groups, and c is 1 unless ``with_radam``. If a parameter has a tensor as its
    ``out_data`` attribute, each step copies the new value there. Each group reports the number of
    steps as ``group["global_step"]``.

    Args:
        params: Parameters, or groups of them. A group may name the ``rank`` that owns it.
        lr: The rate that the schedule multiplies to give γ.
        warmup: The fraction of ``t_total`` spent warming up, or -1 for none.
        t_total: The schedule's length in steps, whole or not, or -1 for a constant rate.
        schedule: ``warmup_constant``, ``warmup_cosine``, ``warmup_linear``,
            ``warmup_linear_shift``, ``warmup_linear_cosine`` or ``warmup_cyclic_linear_cosine``.
        b1: β₁.
        b2: β₂.
        e: Added to the denominator.
        weight_decay_rate: λ.
        lr_ends: The last factor of the four schedules with ``linear`` in their name.
        max_grad_norm: The largest gradient norm, or -1 for no clipping.
        with_radam: Make c RAdam's rectification, which is 0 for the first few steps.
        radam_th: c is 0 until RAdam's ρ passes this.
        opt_type: ``"adam"`` (or None or ``""``), or ``"admax"`` (or ``"adamax"``).
        rank: This process's rank. If it is not -1, a group with a ``rank`` is updated by that
            rank alone, which alone holds its state, and is then broadcast.
        foreach: Step many tensors with each kernel. None chooses as ``torch.optim`` does.
        rounding: How a bfloat16 or float16 weight takes its step: ``"stochastic"``, so that small
            steps add up, or ``"nearest"``, as in the source.

    >>> import torch, torch_ref
    >>> p = torch.zeros(2, requires_grad=True)
    >>> optimizer = torch_ref.XAdam([p], lr=0.1, warmup=0.5, t_total=4)
    >>> p.grad = torch.ones(2)
    >>> [optimizer.step() for _ in range(4)]
    [0.0, 0.5, 0.5, 0.25]
    """

    _slots = ("next_m", "next_v")
    _rules: ClassVar = Reference._rules | {
        "warmup": check.number("a number in [0, 1), or -1", lambda x: 0 <= x < 1 or x == -1),
        "t_total": _length,
        "schedule": check.one_of(XADAM_SCHEDULES),
        "b1": check.beta,
        "b2": check.beta,
        "e": check.non_negative,
        "weight_decay_rate": check.non_negative,
        "lr_ends": check.fraction,
        "max_grad_norm": check.number("a number (-1 for none)", lambda x: not math.isnan(x)),
        "with_radam": check.flag,
        "radam_th": check.number("a finite number >= 4", lambda x: 4 <= x < math.inf),
        "opt_type": _opt_type,
        "rank": check.integer(-1),
    }

    last_grad_scale: float = 1
    """The last step's ``grad_scale``."""

    _given_opt_type = ""

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar,
        warmup: float = -1,
        t_total: float = -1,
        schedule: str = "warmup_linear",
        b1: float = 0.9,
        b2: float = 0.999,
        e: float = 1e-8,
        weight_decay_rate: float = 0.01,
        lr_ends: float = 0.0,
        max_grad_norm: float = 1.0,
        with_radam: bool = False,
        radam_th: float = 4,
        opt_type: str | None = None,
        rank: int = -1,
        *,
        foreach: bool | None = None,
        rounding: str = "stochastic",
    ) -> None:
        self.rank: int = check.integer(-1)("rank", rank)
        super().__init__(params, locals() | {"rank": -1})  # A group's rank is its owner's.
        self._given_opt_type = (opt_type or "").lower()

    def __getstate__(self) -> dict[str, Any]:
        own = {key: getattr(self, key) for key in ("rank", "last_grad_scale", "_given_opt_type")}
        return super().__getstate__() | own

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # DeBERTa counts here, where a distributed checkpoint allows only parameters.
        counted = int(self.state.pop("global_step", 0))  # type: ignore[call-overload]
        for group in self.param_groups:
            group["global_step"] = group.get("global_step", 0) + counted

    def add_param_group(self, param_group: Group) -> None:
        """Add a group. It joins the others at their place in the schedule."""
        super().add_param_group(param_group)
        param_group["global_step"] = self.param_groups[0].get("global_step", 0)

    def state_dict(self) -> dict[str, Any]:
        """The checkpoint. It lists the groups whose state another rank holds, if there are any."""
        saved = super().state_dict()
        if others := [i for i, group in enumerate(self.param_groups) if not self._is_mine(group)]:
            saved["held_elsewhere"] = others
        return saved

    @property
    def opt_type(self) -> str:
        """The option in lower case, or ``""`` if there was none. Setting it sets every group's."""
        kind = self.param_groups[0]["opt_type"]
        return self._given_opt_type if _opt_type("opt_type", self._given_opt_type) == kind else kind

    @opt_type.setter
    def opt_type(self, value: str | None) -> None:
        self._set_everywhere("opt_type", value)
        self._given_opt_type = (value or "").lower()

    @answers_state_request
    @torch.no_grad()
    def step(  # type: ignore[override]
        self,
        grad_scale: Scalar | Closure | None = 1,
        lr_scale: Scalar = 1,
        *,
        closure: Closure | None = None,
    ) -> float:
        """Take one step, and return the schedule's factor (the last group's, if they differ).

        Args:
            grad_scale: Divides the gradients, to undo loss scaling. Other optimizers take their
                closure in this place, so a function or None here is taken for ``closure``.
            lr_scale: Multiplies the rate for this step.
            closure: Computes the gradients.
        """
        if callable(grad_scale):
            if closure is not None:
                raise TypeError("step takes one closure, got one in first place and one by name")
            closure = grad_scale
        is_scale = not (grad_scale is None or callable(grad_scale))
        scales = fast.on_host(_scales, grad_scale if is_scale else 1, lr_scale)
        owned = self._owned_groups()
        self._begin(closure)
        updates, factor = fast.on_host(self._plan, owned, *scales, torch.compiler.is_compiling())
        for update in updates:
            _apply(*update)
        for group in owned:
            for param in group["params"]:
                out_data = getattr(param, "out_data", None)
                dist.broadcast(param if out_data is None else out_data, src=group["rank"])
        return factor

    def get_group_lr_sch(self, group: Group, steps: int) -> float:
        """The schedule's factor after ``steps`` steps, which is 1 without ``t_total``."""
        if group["t_total"] <= 0:
            return 1.0
        warmup = max(group["warmup"], 0.0)
        return xadam_factor(group["schedule"], steps, group["t_total"], warmup, group["lr_ends"])

    def get_state(self, param: Tensor) -> dict[str, Any]:
        """A parameter's state, which is created if it has none."""
        self.state[param].setdefault("step", 0)
        for key in self._slots:
            self._slot(key, param, self.defaults)
        return self.state[param]

    @torch.no_grad()
    def update_param(
        self, group: Group, param: Tensor, grad_scale: Scalar, lr_scale: Scalar
    ) -> None:
        """Step one parameter with no clipping, at its own count's place in the schedule."""
        grad_scale, lr_scale = _scales(grad_scale, lr_scale)
        if (grad := param.grad) is not None:
            check.dense_and_real("gradients", [grad])
            t = int(self.get_state(param)["step"])
            lr = group["lr"] * self.get_group_lr_sch(group, t) * lr_scale
            leaves = Leaves([self._counted_leaf(param, grad)], group, step=t + 1)
            _apply(leaves, group, t + 1, lr, grad_scale, 0.0)

    def _plan(
        self, owned: list[Group], grad_scale: float, lr_scale: Scalar, compiled: bool
    ) -> tuple[list[tuple[Any, ...]], float]:
        """Count the step. Return each ``xadam_step``'s arguments, and the schedule's factor."""
        t, norm, updates = self.param_groups[0]["global_step"], self._norm(owned), []
        for group in self.param_groups:
            factor = self.get_group_lr_sch(group, t)
            group["global_step"] = t + 1
            by_count: dict[int, list[Leaf]] = {}  # Only RAdam depends on a parameter's own count.
            for param, grad in with_gradients([group] if self._is_mine(group) else []):
                leaf = self._counted_leaf(param, grad)
                n = self.state[param]["step"] if group["with_radam"] else 0
                by_count.setdefault(n, []).append(leaf)
            for n, leaves in by_count.items():
                scalars = t + 1, n, group["lr"] * factor * lr_scale, grad_scale, norm
                step, *rest = (fast.varying(x, compiled) for x in scalars)
                updates.append((Leaves(leaves, group, step), group, *rest))
        self.last_grad_scale = grad_scale
        return updates, factor

    def _counted_leaf(self, param: Tensor, grad: Tensor) -> Leaf:
        state = self.get_state(param)
        state["step"] = int(state["step"]) + 1
        return param, grad, state["next_m"], state["next_v"]

    def _make_state(self) -> None:
        for param, _ in with_gradients(filter(self._is_mine, self.param_groups)):
            self.get_state(param)

    def _prepare(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        prepared = super()._prepare(state_dict)
        for index, group in enumerate(prepared["param_groups"]):
            if not self._is_mine(group) or not group.get("global_step"):
                continue
            # What a gathered distributed checkpoint lacks, PyTorch fills with a new state.
            counts = {
                int(state_dict["state"].get(key, {}).get("step", -1)) for key in group["params"]
            }
            is_new = self._owner(group) is not None and max(counts, default=-1) == 0
            if is_new or index in state_dict.get("held_elsewhere", ()):
                raise ValueError(
                    f"state_dict lacks the state of group {index}, which rank {group['rank']} "
                    "holds: give each rank the state_dict that it saved, or use a distributed "
                    "checkpoint with full_state_dict=False"
                )
        return prepared

    def _is_mine(self, group: Group) -> bool:
        return self._owner(group) in (None, self.rank)

    def _owner(self, group: Group) -> int | None:
        return group["rank"] if self.rank >= 0 and group["rank"] >= 0 else None

    def _owned_groups(self) -> list[Group]:
        """The groups that one rank updates for the others."""
        owned = [group for group in self.param_groups if self._owner(group) is not None]
        size = world_size()
        for group in owned:
            if group["rank"] >= size:
                raise ValueError(
                    f"a group's rank must be below the number of processes, {size}, "
                    f"got {group['rank']}"
                )
        if owned and self.rank != (actual := dist.get_rank() if size > 1 else 0):
            raise ValueError(f"rank must be this process's rank, {actual}, or -1, got {self.rank}")
        return owned if size > 1 else []

    def _norm(self, owned: list[Group]) -> float:
        """‖g‖. An owned group's gradient counts as its owner has it: others may have none."""
        if not any(group["max_grad_norm"] > 0 for group in self.param_groups):
            return 0.0
        refuse_flat_shards("the norm for max_grad_norm", self.param_groups)
        if not owned:
            return _gradient_norm(self.param_groups).item()
        mine = _gradient_norm([group for group in owned if group["rank"] == self.rank])
        common = _gradient_norm([group for group in self.param_groups if group["rank"] < 0])
        return fast.norm([sum_over_ranks(mine.double().square()).sqrt(), common]).item()

    def _checked(self, group: Group) -> Group:
        options = super()._checked(group)
        warmup, total, b2 = options["warmup"], options["t_total"], options["b2"]
        if warmup > 0 and total <= 0:
            raise ValueError(f"warmup={warmup} needs t_total > 0, got t_total={total}")
        cyclic = options["schedule"] == "warmup_cyclic_linear_cosine"
        if cyclic and total > 0 and total - int(total * max(warmup, 0)) < CYCLES:
            raise ValueError(
                f"t_total must leave the cyclic schedule {CYCLES} steps after warm-up, got {total}"
            )
        threshold = options["radam_th"]
        if options["with_radam"] and 2 / (1 - b2) - 1 <= threshold:
            raise ValueError(
                f"b2 must be above {1 - 2 / (threshold + 1):g} for RAdam to pass "
                f"radam_th={threshold:g} and start moving, got {b2}"
            )
        return options
