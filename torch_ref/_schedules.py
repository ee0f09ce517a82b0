"""XAdam's six schedules, and the scheduler that the config factory builds."""

import math

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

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


def xadam_factor(name: str, t: int, total: int, warmup: float, ends: float) -> float:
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


class WarmupLR(LRScheduler):
    """A linear warm-up, then the named decay. Its ``state_dict`` holds only plain values."""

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
        super().__init__(optimizer)

    def get_lr(self) -> list[float | Tensor]:
        return [self._rate(base, self.last_epoch) for base in self.base_lrs]

    def _rate(self, base: float | Tensor, t: int) -> float | Tensor:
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
