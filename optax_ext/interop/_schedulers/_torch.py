"""The schedulers of `torch.optim`, and their subclasses: where one stands, and how to seek it."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
from torch import Tensor
from torch.optim import lr_scheduler

from optax_ext._runs._call import built

from .. import _internals
from .._arrays import plain, quick_jit
from .._problems import Problems
from ._adapter import Timing, other_rate, set_rates
from ._closed_forms import (
    BY_HAND,
    BY_SAMPLING,
    Curves,
    closed_form,
    takes_fractions,
    users_functions,
)
from ._sampling import MOST_EPOCHS, Playable, ignores_its_step, playing

CADENCE = (
    "nothing shows how often the scheduler is stepped; pass steps_per_epoch, the number of "
    "optimizer steps for each of its own, which is 1 if it follows every step"
)
_AHEAD = 2**17  # How far a scheduler is followed, unless it shows that the run goes further.
_LENGTHS = ("step_size", "total_iters", "T_max", "T_i", "total_size", "total_steps", "warmup_steps")


class TorchScheduler(Playable):
    @property
    def epoch(self) -> int:
        clocks = _internals.with_stages(self.scheduler)  # ChainedScheduler has none of its own.
        return next(each.last_epoch for each in clocks if hasattr(each, "last_epoch"))

    def known_groups(self) -> int:
        stages = _internals.with_stages(self.scheduler)
        return min(len(getattr(stage, "base_lrs", self.groups)) for stage in stages)

    def faults(self) -> Iterable[str]:
        yield from super().faults()
        if not any(hasattr(x, "last_epoch") for x in _internals.with_stages(self.scheduler)):
            yield f"this {self.name} has no last_epoch to tell where it stands; {BY_HAND}"

    def locate(
        self, count: int | None, is_counted: bool, step: int | None, problems: Problems
    ) -> Timing:
        if any(map(takes_fractions, _internals.with_stages(self.scheduler))):
            problems.append(
                f"the scheduler is given its epoch, and fractional epochs have no twin; {BY_HAND}"
            )
            return self.constant()
        lacks, period = Problems(), self.period
        curves: Any = [closed_form(self.scheduler, i, lacks) for i in range(len(self.groups))]
        cadence = f"every {period} steps" if period > 1 else "stepped after every optimizer step"
        position = self._position(count, is_counted, step, problems)
        timing = Timing(curves, position, period, f", {cadence}")
        if not lacks and not problems:
            lacks.extend(self._departures(curves))
        if lacks and self.total_steps is not None and not problems:
            return self.sampled(timing, problems)
        if self.total_steps is None:
            problems.extend(lacks)
        return timing

    def _position(
        self, count: int | None, is_counted: bool, step: int | None, problems: Problems
    ) -> int:
        epoch, period = self.epoch, self.period
        if step is None and is_counted and count:
            problems.extend(self._disagreements(epoch, count))
            return epoch * period + count % period
        has_begun = bool(epoch or count or _internals.was_stepped(self.scheduler.optimizer))
        if self.steps_per_epoch is None and not step:
            problems.append(CADENCE + (". If it is more, pass step too" if has_begun else ""))
        elif step is None and period > 1 and has_begun:
            problems.append(
                "the optimizer has counted no steps, so nothing shows how far the epoch has gone; "
                "pass step, the number of optimizer steps so far"
            )
        elif step is not None and step // period != epoch:
            problems.append(
                f"step={step} is at {step // period} in the scheduler, which is at {epoch}. Is "
                "steps_per_epoch right?"
            )
        return epoch * period if step is None else step

    def _departures(self, curves: list[Curves]) -> Iterable[str]:
        """Where the closed forms part from what a copy of the scheduler does from here on."""
        first, turns = self.epoch, [0, *_turns(self.scheduler)]
        last = min(max(first, 2 * max(turns)), first + _AHEAD // len(curves))
        if isinstance(self.scheduler, lr_scheduler.SequentialLR):  # Each stage must be seen.
            last = max([last, *_internals.milestones(self.scheduler)])
        last = int(max(first, min(last + 16, self._length(), self.end() / self.period)))
        if last - first > MOST_EPOCHS:
            yield f"a milestone is more than {MOST_EPOCHS:,} steps off, too far to check; {BY_HAND}"
            return
        formulas = [x.rate for x in curves] + [x.momentum for x in curves if x.momentum]
        try:
            with playing(), jax.enable_x64(True):
                real = self.spare().play(first, last)[:, : len(formulas)]
                schedules = built(formulas)
                table = quick_jit(jax.vmap(lambda epoch: [each(epoch) for each in schedules]))
                ours = np.stack(table(np.arange(first, last + 1)), 1)
        except (ArithmeticError, TypeError, ValueError) as error:
            yield f"this {self.name} does not fit its twin ({error}); {BY_SAMPLING}"
            return
        # A rate in float32 drifts from the formula, since most schedulers multiply the last one.
        rtol = 1e-3 if any(isinstance(g["lr"], Tensor | np.float32) for g in self.groups) else 1e-5
        floor = 1e-7 * np.resize(
            [plain(group["initial_lr"]) for group in self.groups], len(formulas)
        )
        for row, column in np.argwhere(~np.isclose(real, ours, rtol, floor))[:1]:
            if row or column >= len(curves):
                yield (
                    f"this {self.name} gives {real[row, column]:.6g} at {first + row}, and its "
                    f"twin {ours[row, column]:.6g}; {BY_SAMPLING}"
                )
            else:
                gap = other_rate(column, real[0, column], ours[0, column], first)
                yield f"{gap} If not, {BY_SAMPLING}"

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

    def restart(self) -> None:
        set_rates(self.groups, [group["initial_lr"] for group in self.groups])
        _internals.restart(self.scheduler)

    def tick(self, epoch: int) -> None:
        self.scheduler.step()

    def check_sample(self, is_replayed: bool) -> None:
        if not is_replayed:
            if _internals.last_rates(self.scheduler) not in (None, [g["lr"] for g in self.groups]):
                raise ValueError("the groups' rates are not those that it set")
            return
        for stage in _internals.with_stages(self.scheduler):
            is_lambda = isinstance(stage, lr_scheduler.LambdaLR)
            if is_lambda and any(map(ignores_its_step, users_functions(stage))):
                raise ValueError("its function ignores the step, and reads a variable outside it")

    def seek(self, position: int) -> None:
        """Most schedulers multiply the rate that they find, so this replays from the start."""
        if max(self.epoch, position // self.period) > MOST_EPOCHS:
            raise ValueError(f"at most {MOST_EPOCHS:,} of its steps are replayed; {BY_HAND}")
        stages = _internals.with_stages(self.scheduler)
        methods = (method for stage in stages for method in (stage.get_lr, stage.step))
        is_known = all(method.__module__.startswith(("torch.", "torch_ref.")) for method in methods)
        is_ahead = self.epoch > position // self.period
        # The user's own code may keep state that a restart would not put back.
        is_pure = is_known and not any(map(users_functions, stages))
        with playing():
            if any(isinstance(stage, lr_scheduler.ChainedScheduler) for stage in stages):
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
        with playing():
            for _ in range(position // self.period - self.epoch):
                self.scheduler.step()

    def end(self) -> float:
        return self.total_steps or self.period * self._length()

    def _length(self) -> float:
        """PyTorch's cosine rises again after `T_max`, where Optax's own stays down."""
        last, start = self.scheduler, 0
        while isinstance(last, lr_scheduler.SequentialLR):
            start += max(_internals.milestones(last), default=0)
            last = _internals.stages(last)[-1]
        return start + (
            getattr(last, "T_max", None) or getattr(last, "total_steps", None) or math.inf
        )

    def later_steps(self, position: int) -> list[int]:
        """Also those on either side of its turns. It must be stepped all the way to each."""
        epoch, period = position // self.period, self.period
        turns = sorted({x for x in _turns(self.scheduler) if x > epoch})[:16]
        steps = {*super().later_steps(position), *(x * period - i for x in turns for i in (0, 1))}
        reach = max([epoch + _AHEAD, *turns]) if self.end() == math.inf else math.inf
        last = min(period * min(reach, epoch + MOST_EPOCHS), self.end() - 1)
        return sorted(step for step in steps if step <= last)


def _turns(scheduler: Any, start: int = 0) -> Iterator[int]:
    """The epochs at which a scheduler's attributes say that its formula changes."""
    lengths = [getattr(scheduler, name, None) for name in _LENGTHS]
    if isinstance(scheduler, lr_scheduler.MultiStepLR):
        lengths += scheduler.milestones
    is_sequential = isinstance(scheduler, lr_scheduler.SequentialLR)
    starts = [0, *_internals.milestones(scheduler)] if is_sequential else itertools.repeat(0)
    for stage, begins in zip(_internals.stages(scheduler), starts, strict=False):
        lengths += [begins, *_turns(stage, begins)]
    numbers = map(plain, lengths)
    return (
        start + math.ceil(x) for x in numbers if isinstance(x, int | float) and math.isfinite(x)
    )
