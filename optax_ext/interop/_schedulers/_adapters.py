"""For each kind of `scheduler` argument: its curves, its position, and how to seek another."""

import math
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
from torch import Tensor
from torch.optim import Optimizer, lr_scheduler

from optax_ext._options import integer
from optax_ext._runs._call import built
from optax_ext._runs._parts import evaluate

from .. import _internals
from .._arrays import plain
from .._copying import copy_scheduler
from .._problems import Problems
from ._closed_forms import Curves, closed_form, is_stepped_per_batch


class Timing(NamedTuple):
    curves: list[Curves]  # One for each group.
    position: int | None  # In optimizer steps. None if nothing is scheduled.
    period: int  # The optimizer steps in one step of the schedule.
    cadence: str = ""  # For the printed run: how the schedule is taken to be stepped.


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

    def constant(self) -> Timing:
        return Timing([Curves(plain(group["lr"])) for group in self.groups], None, 1)

    def locate(self, count: int, is_counted: bool, step: int | None, problems: Problems) -> Timing:
        """An optimizer that does not count its steps has a `count` of 1 once it has any state."""
        return self.constant()

    def seek(self, position: int) -> None:
        """Go to a position, from wherever the scheduler and its groups are."""

    def advance(self, position: int) -> None:
        """Go on to a position that is not behind."""
        self.seek(position)

    def end(self) -> float:
        """The position past which the schedule is not meant to be used."""
        return math.inf

    def copied_to(self, optimizer: Optimizer) -> "SchedulerAdapter":
        return replace(self, groups=optimizer.param_groups)

    def rehearse(self, position: int, problems: Problems) -> list[list[Any]]:
        """Seek a copy. Gives the groups as they were for the last step, and are for the next."""
        recent = []
        try:
            for move, at in ((self.seek, max(position - 1, 0)), (self.advance, position)):
                move(at)
                recent.append([group | {"lr": plain(group["lr"])} for group in self.groups])
        except Exception as error:  # A scheduler may run the user's code.
            problems.append(f"the scheduler cannot go to {position // self.period}: {error}")
        return recent

    def timing(self, count: int, is_counted: bool, step: int | None, problems: Problems) -> Timing:
        """After a problem the rates are constant, so that the search for others can go on."""
        found = Problems(self.faults())
        timing = self.constant() if found else self.locate(count, is_counted, step, found)
        if timing.position is not None and not found:
            for index, group in enumerate(self.groups):
                self._check_rate(index, group, timing.curves[index].rate, timing.position, found)
        problems.extend(found)
        problems.doubts += found.doubts
        return self.constant() if found else timing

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

    def locate(self, count: int, is_counted: bool, step: int | None, problems: Problems) -> Timing:
        if count and not is_counted and step is None:
            problems.append("this optimizer does not count its steps; pass the schedule's step")
        cadence = f", every {self.period} steps" * (self.period > 1)
        position = count if step is None else step
        return Timing(list(map(Curves, self._each())), position, self.period, cadence)

    def seek(self, position: int) -> None:
        _set_rates(self.groups, [self.rate_at(schedule, position) for schedule in self._each()])

    def _each(self) -> list[Any]:
        return [self.scheduler] * len(self.groups) if callable(self.scheduler) else self.scheduler


class _TorchScheduler(SchedulerAdapter):
    def faults(self) -> Iterable[str]:
        if list(map(id, self.scheduler.optimizer.param_groups)) != list(map(id, self.groups)):
            yield "scheduler belongs to another optimizer"
        elif len(self.scheduler.get_last_lr()) != len(self.groups):
            yield "the optimizer has groups that were added after the scheduler was made"

    def locate(self, count: int, is_counted: bool, step: int | None, problems: Problems) -> Timing:
        curves: Any = [closed_form(self.scheduler, i, problems) for i in range(len(self.groups))]
        if problems:
            return self.constant()
        epoch, period = self.scheduler.last_epoch, self.period
        cadence = (
            f", every {period} steps" if period > 1 else ", stepped after every optimizer step"
        )
        if step is not None:
            if step // period != epoch:
                problems.append(
                    f"step={step} is at {step // period} in the scheduler, which is at {epoch}"
                )
            return Timing(curves, step, period, cadence)
        if is_counted and count:
            problems.extend(self._disagreements(epoch, count))
            return Timing(curves, epoch * period + count % period, period, cadence)
        if self.steps_per_epoch is None:
            cadence += " (assumed)"
        elif period > 1 and (count or epoch):
            cadence += ", at the start of an epoch (assumed)"
        problems.doubts.extend(self._doubts(epoch, count, is_counted))
        return Timing(curves, epoch * period, period, cadence)

    def _doubts(self, epoch: int, count: int, is_counted: bool) -> Iterable[str]:
        """What may be wrong where the optimizer has no count to check the scheduler against."""
        if epoch and is_counted:
            yield (
                f"The scheduler is at {epoch}, but the optimizer has taken no step. Was its "
                "checkpoint loaded? If it is meant to start afresh, pass step."
            )
        elif self.steps_per_epoch is None:
            if (count or epoch) and not is_stepped_per_batch(self.scheduler):
                yield (
                    "The scheduler is taken to be stepped after every optimizer step. That cannot "
                    "be checked, since this optimizer does not count its steps. If it is stepped "
                    "once per epoch, pass steps_per_epoch; if not, pass steps_per_epoch=1."
                )
        elif count and not epoch:
            yield (
                "The optimizer has taken steps, but the scheduler is at 0. Was its checkpoint "
                "loaded? If the run is in its first epoch, pass step."
            )

    def _disagreements(self, epoch: int, count: int) -> Iterable[str]:
        counts = (
            f"the counts disagree: the scheduler is at {epoch} and the optimizer at step {count}"
        )
        if self.period > 1 and count // self.period != epoch:
            yield (
                f"{counts}, which is in epoch {count // self.period} at steps_per_epoch="
                f"{self.period}. If steps were skipped, or the scheduler began late, pass step"
            )
        # A GradScaler skips some steps at first, and one in a few thousand later.
        elif self.period == 1 and epoch >= min(2 * count, 1.1 * count + 32):
            yield (
                f"{counts}. A scheduler that is stepped several times per optimizer step, as for "
                "each micro-batch or each process, has no twin; pass an Optax schedule. If the "
                f"optimizer only skipped steps, pass step={epoch}"
            )
        # Stepped once per epoch, it would be at most half as far as the optimizer.
        elif self.steps_per_epoch is None and epoch <= count // 2:
            yield (
                f"{counts}. If the scheduler steps once per epoch, pass steps_per_epoch; if it "
                "only began late, pass steps_per_epoch=1"
            )

    def seek(self, position: int) -> None:
        """Most schedulers multiply the rate that they find, so this replays from the start."""
        scheduler = self.scheduler
        if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau | lr_scheduler.ChainedScheduler):
            name = type(scheduler).__name__
            raise TypeError(f"a {name} has no position to set; pass an Optax schedule instead")
        # The user's own class may keep state that a restart would not put back.
        stages = _internals.with_stages(scheduler)
        is_known = all(x.get_lr.__module__.startswith(("torch.", "torch_ref.")) for x in stages)
        if is_known or scheduler.last_epoch > position // self.period:
            _set_rates(self.groups, [group["initial_lr"] for group in self.groups])
            _internals.restart(scheduler)
        self.advance(position)

    def advance(self, position: int) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r".*`lr_scheduler\.step\(\)`")
            for _ in range(position // self.period - self.scheduler.last_epoch):
                self.scheduler.step()

    def end(self) -> float:
        """PyTorch's cosine rises again after `T_max`, where Optax's own stays down."""
        last, start = self.scheduler, 0
        while isinstance(last, lr_scheduler.SequentialLR):
            start += max(_internals.milestones(last), default=0)
            last = _internals.stages(last)[-1]
        return self.period * (
            start + getattr(last, "T_max", getattr(last, "total_steps", math.inf))
        )

    def copied_to(self, optimizer: Optimizer) -> SchedulerAdapter:
        scheduler = copy_scheduler(self.scheduler, optimizer)
        return replace(self, groups=optimizer.param_groups, scheduler=scheduler)


def no_scheduler(optimizer: Optimizer) -> SchedulerAdapter:
    return SchedulerAdapter(optimizer.param_groups, None, None)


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
