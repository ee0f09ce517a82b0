"""Optax schedules that the user gives in place of a scheduler."""

import math
from collections.abc import Iterable
from typing import Any

import jax

from optax_ext._runs import parts

from .._arrays import plain
from .._problems import Problems
from ._adapter import SchedulerAdapter, Timing, other_rate, set_rates
from ._closed_forms import GroupSchedule


class OptaxSchedules(SchedulerAdapter):
    """The user's own schedule for all groups, or a list of one for each."""

    def problems(self) -> Iterable[str]:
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

    def locate(self, count: int | None, step: int | None, problems: Problems) -> Timing:
        remark = f", every {self.period} steps" if self.period > 1 else ""
        position = self.counted_position(count, step, problems)
        if self.check_rates and not problems:
            problems.extend(self._other_rates(position))
        return Timing(list(map(GroupSchedule, self._each())), position, self.period, remark)

    def _other_rates(self, position: int) -> Iterable[str]:
        for index, (group, schedule) in enumerate(zip(self.groups, self._each(), strict=True)):
            # A scheduler has set the next step's rate. The user's loop may still hold the last
            # step's, and before the first step it may not have set any.
            by_loop = "initial_lr" not in group
            if group["lr"] is None or (by_loop and not position):
                continue
            steps = (position, position - 1) if by_loop else (position,)
            rate, atol = plain(group["lr"]), 1e-7 * plain(group.get("initial_lr", 0))
            wanted = [self._rate_at(schedule, step) for step in steps]
            if not any(math.isclose(x, rate, rel_tol=1e-5, abs_tol=atol) for x in wanted):
                yield (
                    f"{other_rate(index, rate, wanted[0], position // self.period)} To follow the "
                    "schedule from here on all the same, pass check_rates=False"
                )

    def seek(self, position: int) -> None:
        set_rates(self.groups, [self._rate_at(schedule, position) for schedule in self._each()])

    def _rate_at(self, schedule: Any, position: int) -> float:
        with jax.enable_x64(True):
            return float(parts.every(self.period, schedule)(position))

    def _each(self) -> list[Any]:
        return [self.scheduler] * len(self.groups) if callable(self.scheduler) else self.scheduler
