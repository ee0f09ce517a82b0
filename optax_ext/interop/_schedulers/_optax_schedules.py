"""Optax schedules that the user gives in place of a scheduler."""

from collections.abc import Iterable
from typing import Any

from .._arrays import plain
from .._problems import Problems
from ._adapter import SchedulerAdapter, Timing, set_rates
from ._closed_forms import Curves


class OptaxSchedules(SchedulerAdapter):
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
        cadence = f", every {self.period} steps" * (self.period > 1)
        position = self.counted_position(count, is_counted, step, problems)
        return Timing(list(map(Curves, self._each())), position, self.period, cadence)

    def seek(self, position: int) -> None:
        set_rates(self.groups, [self.rate_at(schedule, position) for schedule in self._each()])

    def _each(self) -> list[Any]:
        return [self.scheduler] * len(self.groups) if callable(self.scheduler) else self.scheduler
