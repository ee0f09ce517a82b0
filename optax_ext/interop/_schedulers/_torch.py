"""The schedulers of `torch.optim`, and their subclasses: where one stands, and how to seek it."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from torch.optim import lr_scheduler

from .. import _internals
from .._arrays import plain
from .._problems import Problems
from ._adapter import Timing, set_rates
from ._closed_forms import (
    BY_HAND,
    closed_form,
    is_stepped_per_batch,
    takes_fractions,
    users_functions,
)
from ._sampling import Playable, ignores_its_step, playing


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

    def locate(self, count: int, is_counted: bool, step: int | None, problems: Problems) -> Timing:
        if any(takes_fractions(x, problems) for x in _internals.with_stages(self.scheduler)):
            return self.constant()
        lacks = Problems()
        curves: Any = [closed_form(self.scheduler, i, lacks) for i in range(len(self.groups))]
        timing = self._placed(curves, count, is_counted, step, problems)
        if not lacks:
            return timing
        if self.total_steps is None:
            problems.extend(lacks)
        return timing if problems else self.sampled(timing, problems)

    def _placed(
        self, curves: Any, count: int, is_counted: bool, step: int | None, problems: Problems
    ) -> Timing:
        epoch, period = self.epoch, self.period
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
        """PyTorch's cosine rises again after `T_max`, where Optax's own stays down."""
        last, start = self.scheduler, 0
        while isinstance(last, lr_scheduler.SequentialLR):
            start += max(_internals.milestones(last), default=0)
            last = _internals.stages(last)[-1]
        length = getattr(last, "T_max", getattr(last, "total_steps", math.inf))
        return self.total_steps or self.period * (start + length)
