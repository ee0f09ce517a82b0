"""Schedule-free AdamW and SGD, from Defazio et al. 2024, "The Road Less Scheduled". They replace
``schedulefree.AdamWScheduleFree`` and ``schedulefree.SGDScheduleFree``."""

from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from torch_ref import _checks as check
from torch_ref import _fast as fast
from torch_ref._fast import Leaf, Scalar, add, add_, average_square_, debias, scale_, wide
from torch_ref._optimizer import (
    Closure,
    Group,
    Reference,
    check_gradients,
    evaluated,
    with_gradients,
)
from torch_ref._state_request import answers_state_request


def schedule_free_step(y: Tensor, g: Tensor, z: Tensor, v: Tensor | None, group: Group) -> None:
    """The whole step of one parameter y, in place, after ``advance``. For SGD, v is None."""
    lr, c = group["scheduled_lr"], group["c"]
    if v is None:
        beta, u = group["momentum"], g
    else:
        beta, beta2 = group["betas"]
        average_square_(v, g, beta2)  # v ← β₂v + (1−β₂)g²
        u = g / scale_(v.sqrt(), debias(beta2, group["k"]) ** -0.5).add_(group["eps"])
    if group["weight_decay"] != 0:
        u = add(u, y, group["weight_decay"])  # u ← u + λy
    # x ← (1−c)·x + c·(z − γu), written for y = βx + (1−β)z.
    add_(add_(y, z - y, c), u, lr * (beta * (1 - c) - 1))
    add_(z, u, -lr)  # z ← z − γu


def advance(group: Group) -> float:
    """Count a step and set its rate. Return c, the share of its z in the average x."""
    k, warmup = group["k"], group["warmup_steps"]
    lr = float(group["lr"]) * ((k + 1) / warmup if k < warmup else 1.0)
    lr_max = max(lr, group["lr_max"])
    weight = (k + 1) ** group["r"] * lr_max ** group["weight_lr_power"]
    group.update(k=k + 1, scheduled_lr=lr, lr_max=lr_max, weight_sum=group["weight_sum"] + weight)
    return weight / group["weight_sum"] if weight else 0.0


def _unrounded(leaves: Iterable[Leaf], group: Group) -> Iterator[Leaf]:
    """Pieces of leaves that end in a residual, with θ in at least float32 for the caller to change.

    A half-precision θ gets its residual added, and what its rounding leaves out is the next one.
    """
    for theta, *rest, residual in fast.Leaves(leaves, group):
        if (y := wide(theta)) is theta:
            yield y, *rest
            continue
        yield y if residual is None else y.add_(residual), *rest
        theta.store_(y, spare=y)
        if residual is not None:
            add_(residual.copy_(y), wide(theta), -1.0)


_share = check.number("a number in (0, 1)", lambda x: 0 < x < 1)  # x is recovered by dividing by β.


def _betas(name: str, value: Any) -> tuple[Any, ...]:
    beta1, beta2 = check.betas(name, value)
    return _share(f"{name}[0]", beta1), beta2


class _ScheduleFree(Reference):
    _slots = ("z", "exp_avg_sq", "residual")
    _rules: ClassVar = Reference._rules | {
        "weight_decay": check.non_negative,
        "warmup_steps": check.non_negative,
        "r": check.non_negative,
        "weight_lr_power": check.non_negative,
        "rounding": check.one_of(("compensated", "nearest")),
    }

    def add_param_group(self, param_group: Group) -> None:
        """Add a group, in the mode of the others. It has its own warm-up and its own average."""
        super().add_param_group(param_group)
        mode = self.param_groups[0].get("train_mode", False)
        start = dict(k=0, train_mode=mode, weight_sum=0.0, lr_max=-1.0, scheduled_lr=0.0)
        param_group.update(start | param_group)

    def train(self) -> None:
        """Set the parameters to y, where gradients are taken. Call it before any step."""
        self._set_mode(True)

    def eval(self) -> None:
        """Set the parameters to x, the average. Call it to evaluate or export the model."""
        self._set_mode(False)

    @torch.no_grad()
    def _set_mode(self, training: bool) -> None:
        for group in self.param_groups:
            if group["train_mode"] != training and group["k"]:
                beta = group["betas"][0] if "betas" in self._rules else group["momentum"]
                states = ((p, self.state.get(p, {})) for p in group["params"])
                leaves = ((p, x["z"].to(p.device), x.get("residual")) for p, x in states if x)
                for theta, z in _unrounded(leaves, group):
                    add_(theta, z - theta, 1 - beta if training else 1 - 1 / beta)
            group["train_mode"] = training

    @answers_state_request
    def step(self, closure: Closure | None = None) -> Any:
        """Take one step, and return the closure's loss if there is a closure."""
        fast.on_host(self._check_mode)
        loss = evaluated(closure)
        with torch.no_grad():
            for group, leaves in fast.on_host(self._plan, torch.compiler.is_compiling()):
                with fast.without_autograd([group]):
                    for y, g, z, v in _unrounded(leaves, group):
                        schedule_free_step(y, g, z, v, group)
        return loss

    def _check_mode(self) -> None:
        if not all(group["train_mode"] for group in self.param_groups):
            raise RuntimeError(
                "the optimizer is in eval mode. Call optimizer.train() before training, and "
                "optimizer.eval() before evaluating or exporting the model"
            )

    def _plan(self, compiled: bool) -> list[tuple[Group, list[Leaf]]]:
        """Each group's options for this step, and its leaves. The step is counted."""
        # Not in `step`: compiled code that looks at the groups is compiled again when k changes.
        check_gradients(self.param_groups)
        parts = []
        for group in self.param_groups:
            leaves = [(p, g, *self._state_of(p, group)) for p, g in with_gradients([group])]
            changing = {"c": advance(group)} | {key: group[key] for key in ("k", "scheduled_lr")}
            changing = {key: fast.varying(x, compiled) for key, x in changing.items()}
            parts.append((group | changing, leaves))
        return parts

    def _state_of(self, param: Tensor, group: Group) -> Leaf:
        state = self.state[param]
        # z is the weight at its first step: others may be loaded after the state is made.
        if "z" not in state or not group["k"]:
            state["z"] = wide(param).clone()
        v = self._slot("exp_avg_sq", param, group) if "betas" in self._rules else None
        if param.element_size() < 4 and group["rounding"] == "compensated":
            return state["z"], v, self._slot("residual", param, group)
        state.pop("residual", None)  # From a checkpoint of other weights or another rounding.
        return state["z"], v, None


class AdamWScheduleFree(_ScheduleFree):
    """AdamW that averages its weights in place of a decay of the rate.

    ::

        v ← β₂v + (1−β₂)g²;   z ← z − γ·(g / (√(v / (1−β₂ⁿ)) + eps) + λy)
        w = n^r·(the highest γ so far)^weight_lr_power;   c = w / Σw
        x ← (1−c)·x + c·z;   y = β₁x + (1−β₁)·z

    The parameters hold y after ``train()``, and x after ``eval()``. It starts in eval mode.

    Args:
        params: Parameters, or groups of them.
        lr: γ. It needs no scheduler.
        betas: (β₁, β₂).
        eps: Added to the root.
        weight_decay: λ.
        warmup_steps: Until this step, γ is multiplied by n / warmup_steps.
        r: The power of the step's number in its weight.
        weight_lr_power: The power of the rate in a step's weight.
        foreach: Step many tensors with each kernel. None chooses as ``torch.optim`` does.
        rounding: ``"compensated"`` keeps what rounding leaves out of a bfloat16 or float16 weight
            in the state, so that x is as exact as in float32. ``"nearest"`` drops it, as the
            source does.

    >>> import torch, torch_ref
    >>> p = torch.zeros((), requires_grad=True)
    >>> optimizer = torch_ref.AdamWScheduleFree([p], lr=1.0)
    >>> optimizer.train()
    >>> for _ in range(3):  # z goes to -1, -2 and -3.
    ...     p.grad = torch.ones(())
    ...     optimizer.step()
    >>> optimizer.eval()
    >>> round(p.item(), 4)
    -2.0
    """

    _rules: ClassVar = _ScheduleFree._rules | {"betas": _betas, "eps": check.non_negative}

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 0.0025,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        warmup_steps: int = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        foreach: bool | None = True,
        *,
        rounding: str = "compensated",
    ) -> None:
        super().__init__(params, locals())


class SGDScheduleFree(_ScheduleFree):
    """SGD that averages its weights in place of a decay of the rate.

    ::

        z ← z − γ·(g + λy)

    All else is as in :class:`AdamWScheduleFree`, whose β₁ is ``momentum`` here.

    >>> import torch, torch_ref
    >>> p = torch.zeros((), requires_grad=True)
    >>> optimizer = torch_ref.SGDScheduleFree([p], lr=0.5)
    >>> optimizer.train()
    >>> p.grad = torch.tensor(3.0)
    >>> optimizer.step()
    >>> p.item()
    -1.5
    """

    _rules: ClassVar = _ScheduleFree._rules | {"momentum": _share}

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 1.0,
        momentum: float = 0.9,
        weight_decay: float = 0,
        warmup_steps: int = 0,
        r: float = 0.0,
        weight_lr_power: float = 2,
        foreach: bool | None = True,
        *,
        rounding: str = "compensated",
    ) -> None:
        super().__init__(params, locals())
