"""The schedulers of `torch.optim`, and their subclasses: where one stands, and how to seek it."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
from torch import Tensor
from torch.optim import lr_scheduler

from optax_ext._runs import built

from .. import _internals
from .._arrays import plain, quick_jit
from .._problems import Problems
from .._recognition import NoTwinError
from ._adapter import Timing, other_rate, set_rates
from ._closed_forms import (
    USE_OPTAX,
    USE_SAMPLING,
    GroupSchedule,
    closed_form,
    users_functions,
)
from ._sampling import MOST_EPOCHS, SteppedScheduler, ignores_its_step, stepping_alone

UNKNOWN_PERIOD = (
    "nothing shows how often the scheduler is stepped; pass steps_per_epoch, the number of "
    "optimizer steps for each of its own, which is 1 if it follows every step"
)
_AHEAD = 2**17  # How far a scheduler is followed, unless it shows that the run goes further.
_LENGTHS = ("step_size", "total_iters", "T_max", "T_i", "total_size", "total_steps", "warmup_steps")


class TorchScheduler(SteppedScheduler):
    @property
    def stages(self) -> list[Any]:
        return _internals.with_stages(self.scheduler)

    @property
    def epoch(self) -> int:
        """A `ChainedScheduler` keeps none, so that of its first stage serves."""
        return next(stage.last_epoch for stage in self.stages if hasattr(stage, "last_epoch"))

    def known_groups(self) -> int:
        return min(len(getattr(stage, "base_lrs", self.groups)) for stage in self.stages)

    def problems(self) -> Iterable[str]:
        yield from super().problems()
        if not any(hasattr(x, "last_epoch") for x in self.stages):
            yield f"this {self.name} has no last_epoch to tell where it stands; {USE_OPTAX}"

    def locate(self, count: int | None, step: int | None, problems: Problems) -> Timing:
        epochs = (getattr(x, name, 0) for x in self.stages for name in ("last_epoch", "T_cur"))
        if any(isinstance(x, float) for x in epochs):  # As after `step(epoch + batch / batches)`.
            problems.append(
                f"the scheduler is given its epoch, and fractional epochs have no twin; {USE_OPTAX}"
            )
            return self.constant()
        period = self.period
        remark = f"every {period} steps" if period > 1 else "stepped after every optimizer step"
        timing = Timing([], self._position(count, step, problems), period, f", {remark}")
        try:
            timing.schedules.extend(closed_form(self.scheduler, i) for i in range(len(self.groups)))
            if not problems:
                self._check_twins(timing.schedules)
        except NoTwinError as error:
            if self.total_steps is None:
                problems.append(f"{error}; {USE_SAMPLING}")
            elif not problems:
                return self.sampled(timing, problems)
        return timing

    def _position(self, count: int | None, step: int | None, problems: Problems) -> int:
        epoch, period = self.epoch, self.period
        taken = count if step is None else step
        if period > 1 and taken == (epoch + 1) * period:
            problems.append(
                f"step {taken} ends an epoch for which the scheduler has not been stepped; call "
                "scheduler.step() first, as your loop would have"
            )
            return epoch * period
        if step is None and count:
            problems.extend(self._disagreements(epoch, count))
            return epoch * period + count % period
        has_state = count is None and any(self.optimizer.state.values())
        has_begun = epoch or count or has_state or _internals.was_stepped(self.scheduler.optimizer)
        if self.steps_per_epoch is None and not step:
            problems.append(UNKNOWN_PERIOD + (". If not 1, pass step too" if has_begun else ""))
        elif step is None and period > 1 and has_begun:
            problems.append(
                "the optimizer has counted no steps, so nothing shows how far the epoch has gone; "
                "pass step, the number of optimizer steps so far"
            )
        elif step is not None and step // period != epoch:
            problems.append(
                f"step={step} means {step // period} steps of the scheduler, which has taken "
                f"{epoch}. Is steps_per_epoch right, and was the scheduler's state loaded?"
            )
        return epoch * period if step is None else step

    def _check_twins(self, schedules: list[GroupSchedule]) -> None:
        """Raise if they differ from what a copy of the scheduler does from here on."""
        first, points = self.epoch, [0, *_breakpoints(self.scheduler)]
        last = min(max(first, 2 * max(points)), first + _AHEAD // len(schedules))
        if isinstance(self.scheduler, lr_scheduler.SequentialLR):  # Each stage must be seen.
            last = max([last, *_internals.milestones(self.scheduler)])
        last = int(max(first, min(last + 16, self._length(), self.end() / self.period)))
        if last - first > MOST_EPOCHS:
            raise NoTwinError(f"a milestone is over {MOST_EPOCHS:,} steps off, too far to check")
        formulas = [x.rate for x in schedules] + [x.momentum for x in schedules if x.momentum]
        try:
            with stepping_alone(), jax.enable_x64(True):
                real = self.copy().sample(first, last)[:, : len(formulas)]
                schedules = built(formulas)
                table = quick_jit(jax.vmap(lambda epoch: [each(epoch) for each in schedules]))
                ours = np.stack(table(np.arange(first, last + 1)), 1)
        except (ArithmeticError, TypeError, ValueError) as error:
            raise NoTwinError(f"this {self.name} does not fit its twin ({error})") from None
        # A rate in float32 drifts from the formula, since most schedulers multiply the last one.
        rtol = 1e-3 if any(isinstance(g["lr"], Tensor | np.float32) for g in self.groups) else 1e-5
        atol = 1e-7 * np.resize(plain([g["initial_lr"] for g in self.groups]), len(formulas))
        for row, column in np.argwhere(~np.isclose(real, ours, rtol, atol)):
            found = real[row, column], ours[row, column]
            if row == 0 and column < len(schedules):
                raise NoTwinError(f"{other_rate(column, *found, first)} If not, it has no twin")
            gap = f"{found[0]:.6g} at {first + row}, and its twin {found[1]:.6g}"
            raise NoTwinError(f"this {self.name} gives {gap}")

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
                f"{counts}. If its state was not loaded, load it; if it steps once per epoch, pass "
                "steps_per_epoch; if it only began late, pass steps_per_epoch=1"
            )

    def restart(self) -> None:
        set_rates(self.groups, [group["initial_lr"] for group in self.groups])
        _internals.restart(self.scheduler)

    def step_to(self, epoch: int) -> None:
        self.scheduler.step()

    def check_sample(self, is_replayed: bool) -> None:
        if not is_replayed:
            if _internals.last_rates(self.scheduler) not in (None, [g["lr"] for g in self.groups]):
                raise ValueError("the groups' rates are not those that it set")
            return
        for stage in self.stages:
            is_lambda = isinstance(stage, lr_scheduler.LambdaLR)
            if is_lambda and any(map(ignores_its_step, users_functions(stage))):
                raise ValueError("its function ignores the step, and reads a variable outside it")

    def seek(self, position: int) -> None:
        """Most schedulers multiply the rate that they find, so this replays from the start."""
        if max(self.epoch, position // self.period) > MOST_EPOCHS:
            raise ValueError(f"at most {MOST_EPOCHS:,} of its steps are replayed; {USE_OPTAX}")
        methods = (method for stage in self.stages for method in (stage.get_lr, stage.step))
        is_known = all(method.__module__.startswith(("torch.", "torch_ref.")) for method in methods)
        is_ahead = self.epoch > position // self.period
        # The user's own code may keep state that a restart would not put back.
        is_pure = is_known and not any(map(users_functions, self.stages))
        with stepping_alone():
            if any(isinstance(stage, lr_scheduler.ChainedScheduler) for stage in self.stages):
                self._check_chain()
            if is_pure or ((is_known or is_ahead) and self.replayed(self.epoch) is not None):
                self.restart()
            elif is_ahead:
                raise ValueError(
                    f"it is at {self.epoch}, with state that cannot be wound back; pass a new one"
                )
        self.advance(position)

    def _check_chain(self) -> None:
        """A chain's first rate depends on the order in which its parts were made, which is lost."""
        past, noted = self.replayed(self.epoch, 0), plain(self.scheduler.get_last_lr())
        if past is not None and not np.allclose(past[-1, : len(noted)], noted, 1e-5, 0):
            raise ValueError(
                "replayed from its start, it does not arrive at its present rate. Make it on a new "
                "optimizer, and its parts in the order of the chain"
            )

    def advance(self, position: int) -> None:
        with stepping_alone():
            for _ in range(position // self.period - self.epoch):
                self.scheduler.step()

    def end(self) -> float:
        return self.total_steps or self.period * self._length()

    def _length(self) -> float:
        """Its last epoch. After `T_max`, PyTorch's cosine rises again, unlike stock Optax's."""
        last, start = self.scheduler, 0
        while isinstance(last, lr_scheduler.SequentialLR):
            start += max(_internals.milestones(last), default=0)
            last = _internals.stages(last)[-1]
        return start + (getattr(last, "T_max", 0) or getattr(last, "total_steps", 0) or math.inf)

    def later_steps(self, position: int) -> list[int]:
        """Also those around its breakpoints. Their distance is bounded, since it steps to each."""
        epoch, period = position // self.period, self.period
        points = sorted({x for x in _breakpoints(self.scheduler) if x > epoch})[:16]
        steps = {*super().later_steps(position), *(x * period - i for x in points for i in (0, 1))}
        reach = max([epoch + _AHEAD, *points]) if self.end() == math.inf else math.inf
        last = min(period * min(reach, epoch + MOST_EPOCHS), self.end() - 1)
        return sorted(step for step in steps if step <= last)


def _breakpoints(scheduler: Any, start: int = 0) -> Iterator[int]:
    """The epochs at which a scheduler's attributes say that its formula changes."""
    lengths = [getattr(scheduler, name, None) for name in _LENGTHS]
    if isinstance(scheduler, lr_scheduler.MultiStepLR):
        lengths += scheduler.milestones
    is_sequential = isinstance(scheduler, lr_scheduler.SequentialLR)
    starts = [0, *_internals.milestones(scheduler)] if is_sequential else itertools.repeat(0)
    for stage, begins in zip(_internals.stages(scheduler), starts, strict=False):
        lengths += [begins, *_breakpoints(stage, begins)]
    numbers = (x for x in map(plain, lengths) if isinstance(x, int | float) and math.isfinite(x))
    return (start + math.ceil(x) for x in numbers)
