"""timm's schedulers. They keep no position: the loop tells them the epoch, or the update."""

from collections.abc import Iterable
from typing import Any

from .._problems import Problems
from ._adapter import Timing
from ._closed_forms import USE_SAMPLING
from ._sampling import SteppedScheduler, stepping_alone


def is_timms(scheduler: Any) -> bool:
    """By its attributes, since many projects hold their own copy of timm's files."""
    return all(hasattr(scheduler, name) for name in ("step_update", "base_values", "optimizer"))


class TimmScheduler(SteppedScheduler):
    """The loop is assumed to pass the number of epochs or updates done, as timm's script does."""

    @property
    def by_epochs(self) -> bool:
        return getattr(self.scheduler, "t_in_epochs", True)

    @property
    def period(self) -> int:
        return super().period if self.by_epochs else 1

    def known_groups(self) -> int:
        return len(self.scheduler.base_values)

    def problems(self) -> Iterable[str]:
        yield from super().problems()
        if self.follows_a_metric():
            yield f"{self.name} follows a metric, and has no twin; use PyTorch's ReduceLROnPlateau"
        elif self.by_epochs and self.steps_per_epoch is None:
            yield f"this {self.name} counts in epochs; pass steps_per_epoch"

    def locate(self, count: int | None, step: int | None, problems: Problems) -> Timing:
        position = self.counted_position(count, step, problems)
        remark = f", every {self.period} steps" if self.by_epochs else ""
        timing = Timing([], position, self.period, remark)
        if self.total_steps is None:
            problems.append(f"{self.name} has no Optax equivalent; {USE_SAMPLING}")
        return timing if problems else self.sampled(timing, problems)

    def likely_causes(self) -> str:
        return (
            f"If the loop tells it the {'epoch' if self.by_epochs else 'update'} that has just "
            f"ended, and not the next, pass a step that is {self.period} less than the optimizer's"
        )

    def restart(self) -> None:
        self.step_to(0)

    def step_to(self, epoch: int) -> None:
        (self.scheduler.step if self.by_epochs else self.scheduler.step_update)(epoch)

    def seek(self, position: int) -> None:
        with stepping_alone():
            self.step_to(position // self.period)
