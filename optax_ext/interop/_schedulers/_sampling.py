"""The rates of a scheduler that has no twin, found by stepping copies of it.

Future rates are sampled from where the scheduler stands, so they are what PyTorch would give. Past
rates are replayed from the start, and must lead to the same future, which shows that only the step
decides them. A scheduler with state of its own cannot be replayed, so its table has no past.
"""

import array
import contextlib
import pickle
import random
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from optax_ext._runs import Call, EncodedTable, sampled

from .._problems import Problems
from ._adapter import SchedulerObject, Timing
from ._closed_forms import USE_OPTAX, GroupSchedule

MOST_EPOCHS = 2_000_000  # No scheduler is stepped more often. A million steps take some seconds.
_OVERLAP = 16  # A replay goes on for so many epochs past the present.


class SteppedScheduler(SchedulerObject):
    """A scheduler that goes from one epoch to the next. Its epoch may be one optimizer step."""

    @property
    def name(self) -> str:
        return type(self.scheduler).__name__

    def follows_a_metric(self) -> bool:
        return any(isinstance(x, ReduceLROnPlateau) for x in vars(self.scheduler).values())

    def restart(self) -> None:
        """Go to epoch 0."""
        raise NotImplementedError

    def step_to(self, epoch: int) -> None:
        """Go to this epoch from the one before."""
        raise NotImplementedError

    def check_sample(self, is_replayed: bool) -> None:
        """Raise if there is another sign that the sample will not come true. It runs on a copy."""

    def sampled(self, timing: Timing, problems: Problems) -> Timing:
        """The timing with schedules that reach to `total_steps`."""
        position, total = timing.position or 0, self.total_steps or 0
        last = max(position, total - 1) // self.period
        try:
            if position > total:
                raise ValueError(f"the run is already at step {position}, past total_steps")
            if last > MOST_EPOCHS:
                raise ValueError(f"that takes {last:,} steps, of at most {MOST_EPOCHS:,}")
            with stepping_alone():
                first, table = self._table(position // self.period, last)
        except Exception as error:  # It runs the user's code.
            reason = error if type(error) is ValueError else repr(error)
            problems.append(f"this {self.name} cannot be sampled ({reason}); {USE_OPTAX}")
            return timing
        calls: dict[str, Call] = {}  # Groups with the same table share one copy of it.
        columns = [
            calls.setdefault(values, Call(sampled, (values,), {"first": first}))
            for values in map(EncodedTable.of, table.T)
        ]
        momenta = iter(columns[len(self.groups) :])
        schedules = [
            GroupSchedule(rate, next(momenta) if _is_cycled(group) else None)
            for group, rate in zip(self.groups, columns, strict=False)
        ]
        ending = f", and held at its last rate from step {total} on"
        return timing._replace(schedules=schedules, remark=timing.remark + ending)

    def _table(self, epoch: int, last: int) -> tuple[int, np.ndarray]:
        """The first epoch that is known, and a row for each from there to the last."""
        if self.follows_a_metric():
            raise ValueError("it follows a metric")
        future, again = (self.copy().sample(epoch, last) for _ in range(2))
        if not np.isfinite(future).all() or future.min() < 0:
            at = epoch + np.argmin((np.isfinite(future) & (future >= 0)).all(axis=1))
            raise ValueError(f"its rate at {at} is negative or not finite")
        if not np.array_equal(future, again):
            raise ValueError("two copies of it give different rates")
        past = self.replayed(epoch, min(_OVERLAP, last - epoch))
        self.copy().check_sample(past is not None)
        if past is None:
            return epoch, future
        overlap = past[epoch:], future[: len(past) - epoch]
        for row, column in np.argwhere(~np.isclose(*overlap, 1e-5, 1e-7 * past.max(axis=0))):
            raise ValueError(
                f"replayed from its start, it gives {overlap[0][row, column]:.6g} at {epoch + row}"
                f", where the run has {overlap[1][row, column]:.6g}. {self.likely_causes()}"
            )
        return 0, np.concatenate([past[:epoch], future])

    def likely_causes(self) -> str:
        return (
            "It may read something other than the step, or the rate was set by hand or by a "
            "second scheduler, or only half of a checkpoint was loaded"
        )

    def replayed(self, epoch: int, beyond: int = _OVERLAP) -> np.ndarray | None:
        """The rows from the start. None if a second replay shows state that a restart leaves."""
        spare, replays = self.copy(), []
        try:
            for _ in range(2):
                spare.restart()
                replays.append(spare.sample(0, epoch + beyond))
        except Exception:  # The user's code need not expect a restart, nor go on past its end.
            return self.replayed(epoch, 0) if beyond else None
        return replays[0] if np.array_equal(replays[0], replays[1]) else None

    def sample(self, epoch: int, last: int) -> np.ndarray:
        """Go on from `epoch`, where it stands. Each row has the rates, then the cycled momenta."""
        groups, values = self.groups, array.array("d")
        cycled = [group for group in groups if _is_cycled(group)]
        fixed = [(g, key, g[key]) for g in groups for key in _fixed_keys(g, self.optimizer)]
        for at in range(epoch, last + 1):
            if at > epoch:
                self.step_to(at)
            values.extend([group["lr"] for group in groups])
            values.extend([g["betas"][0] if "betas" in g else g["momentum"] for g in cycled])
            for group, key, old in fixed:
                if group[key] is not old and group[key] != old:
                    raise ValueError(f"it changes {key}, which cannot be scheduled here")
        return np.frombuffer(values).reshape(-1, len(groups) + len(cycled))


def _is_cycled(group: dict[str, Any]) -> bool:
    return "max_momentum" in group


def _fixed_keys(group: dict[str, Any], optimizer: torch.optim.Optimizer) -> list[str]:
    """The options that get no schedule."""
    schedules = ("lr", "betas", "momentum") if _is_cycled(group) else ("lr",)
    # muon-optimizer keeps its options in its groups alone.
    options = {*optimizer.defaults, "betas", "eps", "momentum", "weight_decay"}
    return [key for key in group if key in options and key not in schedules]


@contextlib.contextmanager
def stepping_alone() -> Iterator[None]:
    """For stepping a scheduler without its optimizer. Random draws are undone, and refused."""

    def states() -> tuple[Any, ...]:
        return random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()

    before = states()
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r".*`(lr_)?scheduler\.step\(\)`")
            yield
    finally:
        if pickle.dumps(states()) != pickle.dumps(before):
            random.setstate(before[0])
            np.random.set_state(before[1])
            torch.set_rng_state(torch.from_numpy(before[2]))
            raise ValueError("it draws random numbers")


class _NoStep:
    """Any use of it raises."""

    __bool__ = __eq__ = __hash__ = __repr__ = None  # type: ignore[assignment]


def ignores_its_step(function: Callable[[Any], float]) -> bool:
    """Whether it takes its value from somewhere else, as `lambda _: f(trainer.epoch)` does."""
    if isinstance(function, types.FunctionType):
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        has_only_numbers = all(isinstance(value, int | float) for value in defaults)
        if has_only_numbers and not (function.__code__.co_names or function.__closure__):
            return False
    try:
        function(_NoStep())
    except Exception:
        return False
    return True
