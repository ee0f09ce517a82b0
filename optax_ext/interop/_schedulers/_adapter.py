"""What each kind of `scheduler` argument tells: its schedules, its position, and how to seek."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from torch import Tensor
from torch.optim import Optimizer

from _optax_ext_common import some
from optax_ext._core import LAST_STEP
from optax_ext.torch_optim import PlateauState

from .._arrays import plain
from .._copying import copy_optimizer, copy_scheduler
from .._problems import Problems
from ._closed_forms import GroupSchedule

UNLESS_FINAL = "If nothing else will change the rates from here on, pass check_rates=False"


class Timing(NamedTuple):
    schedules: list[GroupSchedule]  # One for each group.
    position: int | None  # In optimizer steps. None if nothing is scheduled.
    period: int  # The optimizer steps in one step of the schedule.
    remark: str = ""  # For the printed run: how the schedule is stepped.
    progress: Mapping[str, Any] | None = None  # The best metric and the counts of a plateau.


@dataclass
class SchedulerAdapter:
    """The base is for no scheduler, where every rate is constant."""

    optimizer: Optimizer
    scheduler: Any = None
    steps_per_epoch: int | None = None
    total_steps: int | None = None
    check_rates: bool = True

    @property
    def groups(self) -> list[dict[str, Any]]:
        return self.optimizer.param_groups

    @property
    def period(self) -> int:
        return self.steps_per_epoch or 1

    def has_position(self) -> bool:
        return self.scheduler is not None

    def problems(self) -> Iterable[str]:
        """What rules out this argument in both directions."""
        if self.check_rates and any("initial_lr" in group for group in self.groups):
            yield (
                "a scheduler has set this optimizer's rate; pass it as scheduler, or pass an "
                f"Optax schedule. {UNLESS_FINAL}"
            )

    def constant(self) -> Timing:
        return Timing([GroupSchedule(plain(group["lr"])) for group in self.groups], None, 1)

    def locate(self, count: int | None, step: int | None, problems: Problems) -> Timing:
        """`count` is the optimizer's steps, if known, and `step` is the user's argument."""
        # A group's first rate is not kept, so the optimizer's default is the only sign of a change.
        first = plain(self.optimizer.defaults.get("lr"))  # A class may have none.
        rates = [plain(group["lr"]) for group in self.groups]
        is_kept = not first or any(math.isclose(x, first, rel_tol=1e-6) for x in rates)
        if self.check_rates and not is_kept:
            problems.append(
                f"the optimizer was made with lr={first:.6g}, but its groups have "
                f"{some([f'{rate:.6g}' for rate in rates])}. Pass what sets them as scheduler: a "
                f"ReduceLROnPlateau, or an Optax schedule for your own loop. {UNLESS_FINAL}"
            )
        return self.constant()

    def counted_position(self, count: int | None, step: int | None, problems: Problems) -> int:
        """The position of a schedule that keeps none of its own."""
        if count is None and step is None:
            problems.append("this optimizer does not count its steps; pass the schedule's step")
        return (count or 0) if step is None else step

    def with_plateaus(
        self, states: Mapping[int, Sequence[PlateauState | None]], problems: Problems
    ) -> Self:
        """The adapter for `to_torch`, given the plateau around each Optax state of each group."""
        if any(state for own in states.values() for state in own):
            problems.append(
                "opt_state cuts its rate on a plateau; pass a ReduceLROnPlateau as scheduler"
            )
        return self

    def seek(self, position: int) -> None:
        """Go to a position, from wherever the scheduler and its groups are."""

    def advance(self, position: int) -> None:
        """Go on to a position that is not behind."""
        self.seek(position)

    def end(self) -> float:
        """The position past which the schedule is not meant to be used."""
        return self.total_steps or math.inf

    def later_steps(self, position: int) -> list[int]:
        """Later steps at which to compare this schedule with another that equals it now."""
        ahead = {position + 2**power for power in (*range(3, 18), 20, 24, 30)}
        return sorted(int(x) for x in ahead | {self.end() - 1} if x < self.end())

    def copied_to(self, optimizer: Optimizer) -> Self:
        return replace(self, optimizer=optimizer)

    def copy(self) -> Self:
        """A copy over groups without parameters, which can be stepped freely."""
        return self.copied_to(copy_optimizer(self.optimizer, [[] for _ in self.groups]))

    def timing(self, count: int | None, step: int | None, problems: Problems) -> Timing:
        """After a problem the rates are constant, so that the search for others can go on."""
        found = Problems(self.problems())
        timing = self.constant() if found else self.locate(count, step, found)
        if (timing.position or 0) > LAST_STEP:
            found.append(f"the schedule is past step {LAST_STEP}, where Optax's counts stop")
        problems.extend(found)
        return self.constant() if found else timing


class SchedulerObject(SchedulerAdapter):
    """An object that sets the rates in the groups of its optimizer."""

    def problems(self) -> Iterable[str]:
        if list(map(id, self.scheduler.optimizer.param_groups)) != list(map(id, self.groups)):
            yield "scheduler belongs to another optimizer"
        elif self.known_groups() != len(self.groups):
            yield "the optimizer has groups that were added after the scheduler was made"

    def known_groups(self) -> int:
        raise NotImplementedError

    def copied_to(self, optimizer: Optimizer) -> Self:
        scheduler = copy_scheduler(self.scheduler, optimizer)
        return replace(self, optimizer=optimizer, scheduler=scheduler)


def other_rate(index: int, rate: float, wanted: float, epoch: int) -> str:
    return (
        f"group {index} has lr={rate:.6g}, but the schedule gives {wanted:.6g} at {epoch}. Was the "
        "rate set by hand, or by a second scheduler, or was only one of the two loaded from a "
        "checkpoint?"
    )


def set_rates(groups: list[dict[str, Any]], rates: list[Any]) -> None:
    for group, rate in zip(groups, rates, strict=True):
        group["lr"] = group["lr"].fill_(rate) if isinstance(group["lr"], Tensor) else rate
