"""The `scheduler` argument: each group's rate as a function of the step, and where it stands.

There is an adapter for each thing that the argument may be: nothing (`_adapter`), Optax schedules,
a PyTorch scheduler, one of timm's, or `ReduceLROnPlateau`. Each gives a `Call` that makes
a schedule. That is the scheduler's twin where it has one (`_closed_forms`, `_huggingface`), and
otherwise a table that is sampled from copies of the scheduler (`_sampling`).
"""

from typing import Any

from torch.optim import Optimizer, lr_scheduler

from optax_ext._core import flag

from .._arguments import step_count
from ._adapter import SchedulerAdapter, Timing
from ._closed_forms import GroupSchedule
from ._optax_schedules import OptaxSchedules
from ._plateau import Plateau
from ._timm import TimmScheduler, is_timms
from ._torch import UNKNOWN_PERIOD, TorchScheduler


def adapt_scheduler(
    optimizer: Optimizer,
    scheduler: Any,
    steps_per_epoch: int | None,
    total_steps: int | None,
    check_rates: bool,
) -> SchedulerAdapter:
    total_steps = step_count("total_steps", total_steps, 1)
    check_rates = flag("check_rates", check_rates)
    adapter = SchedulerAdapter
    if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau):
        adapter = Plateau
    elif isinstance(scheduler, lr_scheduler.LRScheduler):
        adapter = TorchScheduler
    elif is_timms(scheduler):
        adapter = TimmScheduler
    elif all(map(callable, scheduler if isinstance(scheduler, list | tuple) else [scheduler])):
        adapter = OptaxSchedules
    elif scheduler is not None:
        raise TypeError(
            "scheduler must be a PyTorch scheduler, one of timm's, an Optax schedule or a list of "
            f"Optax schedules, got {scheduler!r}"
        )
    return adapter(optimizer, scheduler, steps_per_epoch, total_steps, check_rates)
