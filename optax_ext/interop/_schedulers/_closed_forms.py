"""The closed form of a PyTorch scheduler, for one group."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from optax_ext import torch_optim
from optax_ext._config import get_schedule
from optax_ext._runs import Call

from .. import _internals
from .._arrays import plain
from .._recognition import NoTwinError, recognize
from . import _huggingface

USE_OPTAX = "pass an Optax schedule as scheduler, or a list of one for each group"
USE_SAMPLING = f"pass total_steps, the length of the run, to have it sampled, or {USE_OPTAX}"


class GroupSchedule(NamedTuple):
    rate: Any  # A number, a schedule, or a Call that makes one.
    momentum: Call | None = None
    plateau: dict[str, Any] | None = None  # The options with which a plateau cuts the rate.


def closed_form(scheduler: Any, index: int) -> GroupSchedule:
    """It raises `NoTwinError` if there is none."""
    return CLOSED_FORMS[recognize(scheduler, CLOSED_FORMS)](scheduler, index)


def users_functions(scheduler: Any) -> list[Callable[..., Any]]:
    """The functions that a scheduler was given, except those of transformers."""
    given = [*getattr(scheduler, "lr_lambdas", ()), _internals.own_scale_fn(scheduler)]
    return [each for each in given if each is not None and not _huggingface.schedule_name(each)]


def _twin(twin: Callable[..., Any], scheduler: Any, index: int) -> GroupSchedule:
    """For a twin whose arguments, after the rate, are named like the scheduler's attributes."""
    _, *keys = inspect.signature(twin).parameters
    options = {key: plain(getattr(scheduler, key)) for key in keys}
    if "milestones" in options:  # PyTorch never reaches one that lies between two steps.
        cuts = map(plain, scheduler.milestones.elements())
        options["milestones"] = sorted(cut for cut in cuts if cut % 1 == 0)
    return GroupSchedule(Call(twin, (plain(scheduler.base_lrs[index]),), options))


def _sequential(scheduler: Any, index: int) -> GroupSchedule:
    stages = [closed_form(stage, index) for stage in _internals.stages(scheduler)]
    if any(stage.momentum for stage in stages):
        raise NoTwinError("a stage of SequentialLR cycles the momentum")
    if any(map(_internals.stages, _internals.stages(scheduler))):
        raise NoTwinError("PyTorch runs a SequentialLR inside another a step ahead")
    if _internals.ran_an_empty_stage(scheduler):
        raise NoTwinError(
            "this SequentialLR has a milestone of 0 but began with its first stage, as older "
            "versions of PyTorch do, which its twin does not"
        )
    rates, milestones = [stage.rate for stage in stages], list(_internals.milestones(scheduler))
    return GroupSchedule(Call(torch_optim.sequential_lr, (rates, milestones)))


def _lambda(scheduler: Any, index: int) -> GroupSchedule:
    return GroupSchedule(
        _huggingface.twin(scheduler.lr_lambdas[index], plain(scheduler.base_lrs[index]))
    )


def _cyclic(scheduler: Any, index: int) -> GroupSchedule:
    if users_functions(scheduler):
        raise NoTwinError("CyclicLR's scale_fn is Python code that JAX may not trace")
    up = round(scheduler.total_size * scheduler.step_ratio, 6)
    shape = dict(step_size_up=up, step_size_down=scheduler.total_size - up)
    shape |= dict(mode=scheduler.mode, gamma=scheduler.gamma)
    ends = plain((scheduler.base_lrs[index], scheduler.max_lrs[index]))
    rate = Call(torch_optim.cyclic_lr, ends, shape)
    if not scheduler.cycle_momentum:
        return GroupSchedule(rate)
    momenta = dict(
        base_momentum=scheduler.base_momentums[index], max_momentum=scheduler.max_momentums[index]
    )
    return GroupSchedule(rate, Call(torch_optim.cyclic_momentum, (), momenta | shape))


def _one_cycle(scheduler: Any, index: int) -> GroupSchedule:
    group = scheduler.optimizer.param_groups[index]
    total, (phases, strategy) = scheduler.total_steps, _internals.one_cycle_shape(scheduler)
    # PyTorch does not keep `pct_start`, so it is worked out from the end of the first phase, and
    # rounded to a short decimal where that ends the phase at the very same step.
    share = (phases[0]["end_step"] + 1) / total
    short = round(share, 12)
    shape = dict(
        pct_start=short if short * total - 1 == phases[0]["end_step"] else share,
        anneal_strategy=strategy,
        three_phase=len(phases) == 3,
    )
    first, peak, last = plain([group[key] for key in ("initial_lr", "max_lr", "min_lr")])
    divisors = dict(div_factor=_ratio(peak, first), final_div_factor=_ratio(first, last))
    rate = Call(torch_optim.one_cycle_lr, (peak, total), shape | divisors)
    if not scheduler.cycle_momentum:
        return GroupSchedule(rate)
    momenta = {key: plain(group[key]) for key in ("base_momentum", "max_momentum")}
    return GroupSchedule(rate, Call(torch_optim.one_cycle_momentum, (total,), momenta | shape))


def _ratio(top: float, bottom: float) -> float:
    return float(f"{top / bottom:.15g}") if bottom else float("inf")


def _from_config(scheduler: Any, index: int) -> GroupSchedule:
    config = dict(
        learning_rate=plain(scheduler.base_lrs[index]),
        lr_scheduler=scheduler.name,
        warmup_steps=scheduler.warmup_steps,
        total_steps=scheduler.warmup_steps + scheduler.decay_steps,
        lr_scheduler_kwargs=dict(eta_min=scheduler.eta_min, power=scheduler.power),
    )
    return GroupSchedule(Call(get_schedule, (config,)))


_TORCH: dict[str, Callable[[Any, int], GroupSchedule]] = {
    "StepLR": partial(_twin, torch_optim.step_lr),
    "MultiStepLR": partial(_twin, torch_optim.multi_step_lr),
    "ConstantLR": partial(_twin, torch_optim.constant_lr),
    "LinearLR": partial(_twin, torch_optim.linear_lr),
    "ExponentialLR": partial(_twin, torch_optim.exponential_lr),
    "PolynomialLR": partial(_twin, torch_optim.polynomial_lr),
    "CosineAnnealingLR": partial(_twin, torch_optim.cosine_annealing_lr),
    "CosineAnnealingWarmRestarts": partial(_twin, torch_optim.cosine_annealing_warm_restarts),
    "LambdaLR": _lambda,
    "SequentialLR": _sequential,
    "CyclicLR": _cyclic,
    "OneCycleLR": _one_cycle,
}
CLOSED_FORMS = {f"torch.optim.lr_scheduler.{name}": form for name, form in _TORCH.items()}
CLOSED_FORMS["torch_ref._schedules.WarmupLR"] = _from_config
