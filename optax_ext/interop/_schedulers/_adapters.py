"""For each kind of `scheduler` argument: its curves, its position, and how to seek another."""

import copy
import math
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from torch import Tensor
from torch.optim import Optimizer, lr_scheduler

from optax_ext._options import integer

from .. import _internals
from .._arrays import plain
from .._call import built
from .._problems import Problems
from ._closed_forms import Curves, closed_form


class Timing(NamedTuple):
    curves: list[Curves]  # One for each group.
    position: int | None  # In optimizer steps. None if nothing is scheduled.
    period: int  # The optimizer steps in one step of the schedule.


def evaluate(schedule: Any, position: Any, period: int) -> Any:
    """A schedule's value. Given an int32, Optax's own would be float32 even under x64."""
    return schedule(jnp.asarray(position).astype(int) // period)


@dataclass
class SchedulerAdapter:
    """The base is for no scheduler, where every rate is constant."""

    groups: list[dict[str, Any]]
    scheduler: Any
    steps_per_epoch: int | None

    @property
    def period(self) -> int:
        return self.steps_per_epoch or 1

    def faults(self) -> Iterable[str]:
        """What rules out this argument in both directions."""
        if any("initial_lr" in group for group in self.groups):
            yield (
                "a scheduler has set this optimizer's rate; pass it as scheduler, or pass an "
                "Optax schedule"
            )

    def locate(self, count: int | None, step: int | None, problems: Problems) -> tuple[list, Any]:
        """Each group's curves, and the position in optimizer steps."""
        return [Curves(plain(group["lr"])) for group in self.groups], None

    def seek(self, position: int, problems: Problems) -> None:
        """Go to a position. If that fails, the scheduler and its groups are left as they were."""

    def timing(self, count: int | None, step: int | None, problems: Problems) -> Timing:
        """`count` is the optimizer's, or None if it has taken steps without counting them.

        After a problem the rates are constant, so that the search for other problems can go on.
        """
        found = Problems(self.faults())
        curves, position = ([], None) if found else self.locate(count, step, found)
        if position is not None and not found:
            for index, group in enumerate(self.groups):
                self._check_rate(index, group, curves[index].rate, position, found)
        problems.extend(found)
        if found:
            curves, position = SchedulerAdapter.locate(self, count, step, found)
        return Timing(curves, position, self.period)

    def rate_at(self, schedule: Any, position: int) -> float:
        with jax.enable_x64(True):
            return float(evaluate(built(schedule), position, self.period))

    def _check_rate(
        self, index: int, group: dict[str, Any], schedule: Any, position: int, problems: Problems
    ) -> None:
        """Most PyTorch schedulers multiply the rate that they find, so it must be their own."""
        if "initial_lr" not in group:
            return
        try:
            value = self.rate_at(schedule, position)
        except (TypeError, ValueError) as error:
            problems.append(f"the schedule of group {index} cannot be evaluated: {error}")
            return
        rate, floor = plain(group["lr"]), 1e-7 * plain(group["initial_lr"])
        if not math.isclose(value, rate, rel_tol=1e-5, abs_tol=floor):
            problems.append(
                f"group {index} has lr={rate:.6g}, but the schedule gives {value:.6g} at "
                f"{position // self.period}. Was the rate set by hand, or by a second scheduler, "
                "or was only one of the two loaded from a checkpoint?"
            )


class _OptaxSchedules(SchedulerAdapter):
    """The user's own schedule for all groups, or a list of one for each."""

    def faults(self) -> Iterable[str]:
        if any(group.get("max_momentum") != group.get("base_momentum") for group in self.groups):
            yield (
                "the momentum is cycled, which a schedule of the rate does not carry; to hold it "
                "still, set each group's max_momentum to its base_momentum"
            )
        rates = sorted({plain(group.get("initial_lr", group["lr"])) for group in self.groups})
        if callable(self.scheduler) and len(rates) > 1:
            yield f"the groups have different rates, {rates}; pass a schedule for each"
        if len(self._each()) != len(self.groups):
            yield f"scheduler must hold {len(self.groups)} schedules, got {len(self.scheduler)}"

    def locate(self, count: int | None, step: int | None, problems: Problems) -> tuple[list, Any]:
        if count is None and step is None:
            problems.append("this optimizer does not count its steps; pass the schedule's step")
        return list(map(Curves, self._each())), count if step is None else step

    def seek(self, position: int, problems: Problems) -> None:
        _set_rates(self.groups, [self.rate_at(schedule, position) for schedule in self._each()])

    def _each(self) -> list[Any]:
        return [self.scheduler] * len(self.groups) if callable(self.scheduler) else self.scheduler


class _TorchScheduler(SchedulerAdapter):
    def faults(self) -> Iterable[str]:
        if list(map(id, self.scheduler.optimizer.param_groups)) != list(map(id, self.groups)):
            yield "scheduler belongs to another optimizer"
        elif len(self.scheduler.get_last_lr()) != len(self.groups):
            yield "the optimizer has groups that were added after the scheduler was made"

    def locate(self, count: int | None, step: int | None, problems: Problems) -> tuple[list, Any]:
        curves = [closed_form(self.scheduler, index, problems) for index in range(len(self.groups))]
        if problems:
            return curves, None
        epoch, period = self.scheduler.last_epoch, self.period
        if step is not None and step // period != epoch:
            problems.append(
                f"step={step} is at {step // period} in the scheduler, which is at {epoch}"
            )
        # Stepped once per epoch, it would be at most half as far as the optimizer.
        if self.steps_per_epoch is None and step is None and count and epoch <= count // 2:
            problems.append(
                f"the scheduler is at {epoch} and the optimizer at step {count}. If the scheduler "
                "steps once per epoch, pass steps_per_epoch; if it only began late, pass "
                "steps_per_epoch=1"
            )
        return curves, epoch * period + (count or 0) % period if step is None else step

    def seek(self, position: int, problems: Problems) -> None:
        """Most schedulers are recursive, so this steps there."""
        scheduler, epoch = self.scheduler, position // self.period
        if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau | lr_scheduler.ChainedScheduler):
            cause = f"a {type(scheduler).__name__} has no position to set"
            return problems.append(f"{cause}; pass an Optax schedule instead")
        saved = [(g, copy.deepcopy({k: g[k] for k in g if k != "params"})) for g in self.groups]
        saved += [(vars(stage), dict(vars(stage))) for stage in _internals.with_stages(scheduler)]
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", r".*`lr_scheduler\.step\(\)`")
                if scheduler.last_epoch > epoch:
                    _set_rates(self.groups, [group["initial_lr"] for group in self.groups])
                    _internals.restart(scheduler)
                for _ in range(epoch - scheduler.last_epoch):
                    scheduler.step()
        except Exception as error:  # A scheduler may run the user's code.
            problems.append(f"the scheduler cannot go to {epoch}: {error}")
            for changed, old in saved:
                changed.update(old)


def _set_rates(groups: list[dict[str, Any]], rates: list[Any]) -> None:
    for group, rate in zip(groups, rates, strict=True):
        group["lr"] = group["lr"].fill_(rate) if isinstance(group["lr"], Tensor) else rate


def adapt_scheduler(
    optimizer: Optimizer, scheduler: Any, steps_per_epoch: int | None
) -> SchedulerAdapter:
    if steps_per_epoch is not None:
        steps_per_epoch = integer("steps_per_epoch", steps_per_epoch, 1)
    adapter = SchedulerAdapter
    if isinstance(scheduler, lr_scheduler.LRScheduler):
        adapter = _TorchScheduler
    elif all(map(callable, scheduler if isinstance(scheduler, list | tuple) else [scheduler])):
        adapter = _OptaxSchedules
    elif scheduler is not None:
        raise TypeError(
            "scheduler must be a PyTorch scheduler, an Optax schedule or a list of Optax "
            f"schedules, got {scheduler!r}"
        )
    return adapter(optimizer.param_groups, scheduler, steps_per_epoch)
