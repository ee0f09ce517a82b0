"""What each kind of `scheduler` argument must tell: its curves, its position, and how to seek."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import jax
import torch
from torch import Tensor
from torch.optim import Optimizer

from optax_ext._runs._call import built
from optax_ext._runs._parts import every
from optax_ext.torch_optim._plateau import PlateauState

from .._arrays import plain
from .._copying import copy_scheduler
from .._problems import Problems
from ._closed_forms import Curves


class Timing(NamedTuple):
    curves: list[Curves]  # One for each group.
    position: int | None  # In optimizer steps. None if nothing is scheduled.
    period: int  # The optimizer steps in one step of the schedule.
    cadence: str = ""  # For the printed run: how the schedule is taken to be stepped.
    progress: Mapping[str, Any] | None = None  # The best metric and the counts of a plateau.


@dataclass
class SchedulerAdapter:
    """The base is for no scheduler, where every rate is constant."""

    optimizer: Optimizer
    scheduler: Any = None
    steps_per_epoch: int | None = None
    total_steps: int | None = None

    @property
    def groups(self) -> list[dict[str, Any]]:
        return self.optimizer.param_groups

    @property
    def period(self) -> int:
        return self.steps_per_epoch or 1

    def has_position(self) -> bool:
        return self.scheduler is not None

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

    def counted_position(
        self, count: int, is_counted: bool, step: int | None, problems: Problems
    ) -> int:
        """The position of a schedule that keeps none of its own."""
        if count and not is_counted and step is None:
            problems.append("this optimizer does not count its steps; pass the schedule's step")
        return count if step is None else step

    def following(
        self, states: Mapping[int, Sequence[PlateauState | None]], problems: Problems
    ) -> Self:
        """The adapter that seeks an Optax run, given the plateaus around each group's states."""
        if not any(state for own in states.values() for state in own):
            return self
        if self.scheduler is None:
            problems.doubts.append(
                "opt_state cuts its rate on a plateau, but no scheduler was passed, so the "
                "optimizer keeps the rate that it has."
            )
        else:
            problems.append("opt_state cuts its rate on a plateau; pass a ReduceLROnPlateau")
        return self

    def seek(self, position: int) -> None:
        """Go to a position, from wherever the scheduler and its groups are."""

    def advance(self, position: int) -> None:
        """Go on to a position that is not behind."""
        self.seek(position)

    def end(self) -> float:
        """The position past which the schedule is not meant to be used."""
        return self.total_steps or math.inf

    def copied_to(self, optimizer: Optimizer) -> Self:
        return replace(self, optimizer=optimizer)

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
            return float(every(self.period, built(schedule))(position))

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
        if math.isclose(value, rate, rel_tol=1e-5, abs_tol=floor):
            return
        drift = position // self.period * rate_rounding(group)
        if math.isclose(value, rate, rel_tol=drift, abs_tol=floor):
            problems.doubts.append(
                f"The rate of group {index} is a tensor, whose rounding has taken it to "
                f"{rate:.6g}. Optax follows the schedule's formula, which gives {value:.6g}."
            )
        else:
            problems.append(
                f"group {index} has lr={rate:.6g}, but the schedule gives {value:.6g} at "
                f"{position // self.period}. Was the rate set by hand, or by a second scheduler, "
                "or was only one of the two loaded from a checkpoint?"
            )


class SchedulerObject(SchedulerAdapter):
    """An object that sets the rates in the groups of its optimizer."""

    def faults(self) -> Iterable[str]:
        if list(map(id, self.scheduler.optimizer.param_groups)) != list(map(id, self.groups)):
            yield "scheduler belongs to another optimizer"
        elif self.known_groups() != len(self.groups):
            yield "the optimizer has groups that were added after the scheduler was made"

    def known_groups(self) -> int:
        raise NotImplementedError

    def copied_to(self, optimizer: Optimizer) -> Self:
        scheduler = copy_scheduler(self.scheduler, optimizer)
        return replace(self, optimizer=optimizer, scheduler=scheduler)


def rate_rounding(group: dict[str, Any]) -> float:
    """The share of a group's rate that may be lost each time it is set. torchao's is float32."""
    return torch.finfo(group["lr"].dtype).eps if isinstance(group["lr"], Tensor) else 0.0


def set_rates(groups: list[dict[str, Any]], rates: list[Any]) -> None:
    for group, rate in zip(groups, rates, strict=True):
        group["lr"] = group["lr"].fill_(rate) if isinstance(group["lr"], Tensor) else rate
