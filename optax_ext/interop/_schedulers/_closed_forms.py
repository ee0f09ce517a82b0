"""The closed form of a PyTorch scheduler, for one group."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from optax_ext import torch_optim
from optax_ext._config import get_schedule
from optax_ext._runs._call import Call

from .. import _internals
from .._arrays import plain
from .._problems import Problems
from .._recognition import recognize
from . import _huggingface

BY_HAND = "pass an Optax schedule as scheduler, or a list of one for each group"
BY_SAMPLING = f"pass total_steps, the length of the run, to have it sampled, or {BY_HAND}"


class Curves(NamedTuple):
    rate: Any  # A number, a schedule, or a Call that makes one.
    momentum: Call | None = None
    plateau: dict[str, Any] | None = None  # The options with which a plateau cuts the rate.


def closed_form(scheduler: Any, index: int, problems: Problems) -> Curves | None:
    """None if there is no closed form."""
    name = recognize(scheduler, CLOSED_FORMS, BY_SAMPLING, problems)
    return None if name is None else CLOSED_FORMS[name](scheduler, index, problems)


def users_functions(scheduler: Any) -> list[Callable[..., Any]]:
    """The functions that a scheduler was given, but for those of transformers."""
    given = [*getattr(scheduler, "lr_lambdas", ()), _internals.own_scale_fn(scheduler)]
    return [each for each in given if each is not None and not _huggingface.schedule_name(each)]


def takes_fractions(scheduler: Any) -> bool:
    """Whether it may have been stepped as in `scheduler.step(epoch + batch / batches)`."""
    return any(isinstance(getattr(scheduler, name, 0), float) for name in ("last_epoch", "T_cur"))


def _twin(twin: Callable[..., Any], scheduler: Any, index: int, problems: Problems) -> Curves:
    """For a twin whose arguments, after the rate, are named like the scheduler's attributes."""
    _, *keys = inspect.signature(twin).parameters
    options = {key: plain(getattr(scheduler, key)) for key in keys}
    if "milestones" in options:  # PyTorch never reaches one that lies between two steps.
        cuts = map(plain, scheduler.milestones.elements())
        options["milestones"] = sorted(cut for cut in cuts if cut % 1 == 0)
    return Curves(Call(twin, (plain(scheduler.base_lrs[index]),), options))


def _sequential(scheduler: Any, index: int, problems: Problems) -> Curves | None:
    stages = [closed_form(stage, index, problems) for stage in _internals.stages(scheduler)]
    if any(stage and stage.momentum for stage in stages):
        problems.append(f"a stage of SequentialLR cycles the momentum; {BY_SAMPLING}")
    if any(map(_internals.stages, _internals.stages(scheduler))):
        problems.append(f"PyTorch runs a SequentialLR inside another a step ahead; {BY_SAMPLING}")
    if _internals.ran_an_empty_stage(scheduler):
        problems.append(
            "this SequentialLR has a milestone of 0 but began with its first stage, as older "
            f"versions of PyTorch do, which its twin does not; {BY_SAMPLING}"
        )
    rates = [stage.rate for stage in stages if stage]
    if len(rates) < len(stages):
        return None
    return Curves(Call(torch_optim.sequential_lr, (rates, _internals.milestones(scheduler))))


def _lambda(scheduler: Any, index: int, problems: Problems) -> Curves | None:
    factor = scheduler.lr_lambdas[index]
    if (name := _huggingface.schedule_name(factor)) is None:
        problems.append(f"this LambdaLR has no Optax equivalent; {BY_SAMPLING}")
        return None
    try:
        return Curves(_huggingface.twin(name, factor, plain(scheduler.base_lrs[index])))
    except (ArithmeticError, TypeError, ValueError) as error:
        problems.append(
            f"transformers' {name} schedule does not fit its twin ({error}); {BY_SAMPLING}"
        )
        return None


def _cyclic(scheduler: Any, index: int, problems: Problems) -> Curves | None:
    if users_functions(scheduler):
        problems.append(f"CyclicLR's scale_fn is Python code that JAX may not trace; {BY_SAMPLING}")
        return None
    up = round(scheduler.total_size * scheduler.step_ratio, 6)
    shape = dict(step_size_up=up, step_size_down=scheduler.total_size - up)
    shape |= dict(mode=scheduler.mode, gamma=scheduler.gamma)
    ends = plain((scheduler.base_lrs[index], scheduler.max_lrs[index]))
    rate = Call(torch_optim.cyclic_lr, ends, shape)
    if not scheduler.cycle_momentum:
        return Curves(rate)
    momenta = dict(
        base_momentum=scheduler.base_momentums[index], max_momentum=scheduler.max_momentums[index]
    )
    return Curves(rate, Call(torch_optim.cyclic_momentum, (), momenta | shape))


def _one_cycle(scheduler: Any, index: int, problems: Problems) -> Curves:
    group = scheduler.optimizer.param_groups[index]
    total, (ends, strategy) = scheduler.total_steps, _internals.phases(scheduler)
    # PyTorch does not keep `pct_start`, so it is worked out from the end of the first phase, and
    # rounded to a short decimal where that ends the phase at the very same step.
    share = (ends[0] + 1) / total
    short = round(share, 12)
    shape = dict(
        pct_start=short if short * total - 1 == ends[0] else share,
        anneal_strategy=strategy,
        three_phase=len(ends) == 3,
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


_TORCH: dict[str, Callable[[Any, int, Problems], Curves | None]] = {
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
