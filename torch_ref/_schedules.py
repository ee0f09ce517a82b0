"""XAdam's six schedules, and the scheduler that the config factory builds."""

import math
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from torch_ref._fast import Scalar

XADAM_SCHEDULES = (
    "warmup_constant",
    "warmup_cosine",
    "warmup_linear",
    "warmup_linear_shift",
    "warmup_linear_cosine",
    "warmup_cyclic_linear_cosine",
)
CYCLES = 4


def _half_cosine(x: float) -> float:
    return (1 + math.cos(math.pi * x)) / 2


def xadam_factor(name: str, t: int, total: float, warmup: float, ends: float) -> float:
    """What the rate is multiplied by at step t. ``warmup`` is a fraction of ``total``."""
    x = (t if name == "warmup_cyclic_linear_cosine" else t % total) / total
    if x < warmup:
        return x / warmup
    y = (x - warmup) / (1 - warmup)
    match name:
        case "warmup_constant":
            return 1.0
        case "warmup_cosine":
            return _half_cosine(x)
        case "warmup_linear":
            height = 1 - x
        case "warmup_linear_shift":
            height = 1 - y
        case "warmup_linear_cosine":
            height = _half_cosine(y)
        case _:
            remaining = total - int(total * warmup)
            period = remaining // CYCLES
            k, r = divmod(t - int(remaining * warmup), period)
            height = max(0.0, 1 - (k + 1 - _half_cosine(r / period)) / CYCLES)
    return ends + (1 - ends) * height


def _for_groups(saved: dict[str, Any], count: int) -> dict[str, Any]:
    """A stored position may have rates for the empty groups that the config factory leaves out."""
    rates = {key: saved[key] for key in ("base_lrs", "_last_lr")}
    for key, values in rates.items():
        if len(values) < count or (len(values) > count and any(x != values[0] for x in values)):
            raise ValueError(
                f"{key} in state_dict must have a rate for each of {count} groups, got {values}: "
                "delete those of groups that had no parameters"
            )
    return saved | {key: values[:count] for key, values in rates.items()}


class WarmupLR(LRScheduler):
    """A linear warm-up, then the named decay. Its ``state_dict`` holds only plain values.

    A rate that was set by hand is carried on along the curve, as by PyTorch's own schedulers. As
    in their ``SequentialLR``, a decay that follows a warm-up starts from the base rate.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        name: str,
        warmup_steps: int,
        decay_steps: int,
        eta_min: float = 0.0,
        power: float = 1.0,
    ) -> None:
        self.name, self.warmup_steps, self.decay_steps = name, warmup_steps, decay_steps
        self.eta_min, self.power = eta_min, power
        # Loading a checkpoint replaces an optimizer's groups. Until this scheduler has stepped or
        # been loaded too, the rates that come with them are another position's, not the user's.
        self._first_groups: list[dict[str, Any]] | None = optimizer.param_groups
        self._planned: list[Scalar] = []  # The curve's own rates at the last step.
        super().__init__(optimizer)

    def step(self, epoch: int | None = None) -> None:
        super().step(epoch)
        self._planned = self._get_closed_form_lr()
        if self.last_epoch > 0:
            self._first_groups = None

    def state_dict(self) -> dict[str, Any]:
        saved = super().state_dict()
        return {key: saved[key] for key in saved if key not in ("_first_groups", "_planned")}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load the position. A group that is still at this scheduler's rate gets the saved one."""
        ours = self._planned
        super().load_state_dict(_for_groups(state_dict, len(self.optimizer.param_groups)))
        self._first_groups, self._planned = None, self._get_closed_form_lr()
        for group, old, new in zip(
            self.optimizer.param_groups, ours, self.get_last_lr(), strict=True
        ):
            if group["lr"] == old:
                group["lr"] = group["lr"].fill_(new) if isinstance(group["lr"], Tensor) else new

    def get_lr(self) -> list[Scalar]:
        t, groups, curve = self.last_epoch, self.optimizer.param_groups, self._get_closed_form_lr()
        restarts = t == 0 or (t == self.warmup_steps and self.name != "constant")
        if restarts or not (self._first_groups is None or self._first_groups is groups):
            return curve
        return [
            now
            if group["lr"] == planned
            else self._carried(group["lr"], self._rate(base, t - 1), now)
            for group, base, planned, now in zip(
                groups, self.base_lrs, self._planned, curve, strict=True
            )
        ]

    def _get_closed_form_lr(self) -> list[Scalar]:
        return [self._rate(base, self.last_epoch) for base in self.base_lrs]

    def _carried(self, rate: Scalar, before: Scalar, now: Scalar) -> Scalar:
        """What becomes of a rate while the curve goes from ``before`` to ``now``."""
        in_cosine = self.name == "cosine" and self.last_epoch > self.warmup_steps
        floor = self.eta_min if in_cosine else 0.0
        if before == floor:
            return rate + (now - before)
        return floor + (rate - floor) * (now - floor) / (before - floor)

    def _rate(self, base: Scalar, t: int) -> Scalar:
        if t < self.warmup_steps:
            return base * (1e-8 + (1 - 1e-8) * t / self.warmup_steps)
        if self.name == "constant":
            return base
        done = (t - self.warmup_steps) / self.decay_steps
        if self.name == "cosine":
            return self.eta_min + (base - self.eta_min) * _half_cosine(done)
        if self.name == "linear":
            return base * (1 - 0.9 * min(done, 1))
        return base * (1 - min(done, 1)) ** self.power
