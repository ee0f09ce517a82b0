"""The closed form of a PyTorch scheduler, for one group."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from optax_ext import torch_optim
from optax_ext._config import get_schedule
from optax_ext.interop._call import Call
from optax_ext.interop._classes import recognize
from optax_ext.interop._kind import Group, plain
from optax_ext.interop._problems import Problems

_REMEDY = "pass an Optax schedule as scheduler, or a list of one for each group"


class Curves(NamedTuple):
    rate: Any  # A number, a schedule, or a Call that makes one.
    momentum: Call | None = None


def curves(scheduler: Any, index: int, problems: Problems) -> Curves | None:
    """None if there is no closed form."""
    name = recognize(scheduler, [*_PLAIN, *_SPECIAL], _REMEDY, problems)
    if name in _SPECIAL:
        return _SPECIAL[name](scheduler, index, problems)
    if name is None:
        return None
    # A twin's arguments are named after the scheduler's attributes.
    _, *keys = inspect.signature(_PLAIN[name]).parameters
    options = {key: plain(getattr(scheduler, key)) for key in keys}
    if "milestones" in options:
        options["milestones"] = sorted(scheduler.milestones.elements())
    return Curves(Call(_PLAIN[name], (plain(scheduler.base_lrs[index]),), options))


def _sequential(scheduler: Any, index: int, problems: Problems) -> Curves | None:
    stages = [curves(stage, index, problems) for stage in scheduler._schedulers]
    if any(stage and stage.momentum for stage in stages):
        problems.append(
            "a stage of SequentialLR cycles the momentum, which has no closed form here"
        )
    rates = [stage.rate for stage in stages if stage]
    if len(rates) < len(stages):
        return None
    return Curves(Call(torch_optim.sequential_lr, (rates, list(scheduler._milestones))))


def _cyclic(scheduler: Any, index: int, problems: Problems) -> Curves | None:
    if scheduler._scale_fn_custom is not None:
        problems.append(f"CyclicLR's scale_fn is Python code that JAX may not trace; {_REMEDY}")
        return None
    up = round(scheduler.total_size * scheduler.step_ratio, 6)
    shape = dict(
        step_size_up=up,
        step_size_down=scheduler.total_size - up,
        mode=scheduler.mode,
        gamma=scheduler.gamma,
    )
    ends = plain((scheduler.base_lrs[index], scheduler.max_lrs[index]))
    rate = Call(torch_optim.cyclic_lr, ends, shape)
    if not scheduler.cycle_momentum:
        return Curves(rate)
    momenta = dict(
        base_momentum=scheduler.base_momentums[index], max_momentum=scheduler.max_momentums[index]
    )
    return Curves(rate, Call(torch_optim.cyclic_momentum, (), momenta | shape))


def _one_cycle(scheduler: Any, index: int, problems: Problems) -> Curves:
    group: Group = scheduler.optimizer.param_groups[index]
    total, phases = scheduler.total_steps, scheduler._schedule_phases
    # The share is not kept. Its short decimal is used where that gives the very same corner.
    share = (phases[0]["end_step"] + 1) / total
    short = round(share, 12)
    shape = dict(
        pct_start=short if short * total - 1 == phases[0]["end_step"] else share,
        anneal_strategy=scheduler._anneal_func_type,
        three_phase=len(phases) == 3,
    )
    first, peak, last = plain([group[key] for key in ("initial_lr", "max_lr", "min_lr")])
    divisors = dict(div_factor=_ratio(peak, first), final_div_factor=_ratio(first, last))
    rate = Call(torch_optim.one_cycle_lr, (peak, total), shape | divisors)
    if not scheduler.cycle_momentum:
        return Curves(rate)
    momenta = {key: plain(group[key]) for key in ("base_momentum", "max_momentum")}
    return Curves(rate, Call(torch_optim.one_cycle_momentum, (total,), momenta | shape))


def _ratio(top: float, bottom: float) -> float:
    return float(f"{top / bottom:.15g}") if bottom else float("inf")


def _from_config(scheduler: Any, index: int, problems: Problems) -> Curves:
    config = dict(
        learning_rate=plain(scheduler.base_lrs[index]),
        lr_scheduler=scheduler.name,
        warmup_steps=scheduler.warmup_steps,
        total_steps=scheduler.warmup_steps + scheduler.decay_steps,
        lr_scheduler_kwargs=dict(eta_min=scheduler.eta_min, power=scheduler.power),
    )
    return Curves(Call(get_schedule, (config,)))


_PLAIN: dict[str, Callable[..., Any]] = {
    "torch.optim.lr_scheduler.StepLR": torch_optim.step_lr,
    "torch.optim.lr_scheduler.MultiStepLR": torch_optim.multi_step_lr,
    "torch.optim.lr_scheduler.ConstantLR": torch_optim.constant_lr,
    "torch.optim.lr_scheduler.LinearLR": torch_optim.linear_lr,
    "torch.optim.lr_scheduler.ExponentialLR": torch_optim.exponential_lr,
    "torch.optim.lr_scheduler.PolynomialLR": torch_optim.polynomial_lr,
    "torch.optim.lr_scheduler.CosineAnnealingLR": torch_optim.cosine_annealing_lr,
    "torch.optim.lr_scheduler.CosineAnnealingWarmRestarts": (
        torch_optim.cosine_annealing_warm_restarts
    ),
}
_SPECIAL: dict[Any, Callable[[Any, int, Problems], Curves | None]] = {
    "torch.optim.lr_scheduler.SequentialLR": _sequential,
    "torch.optim.lr_scheduler.CyclicLR": _cyclic,
    "torch.optim.lr_scheduler.OneCycleLR": _one_cycle,
    "torch_ref._schedules.WarmupLR": _from_config,
}
