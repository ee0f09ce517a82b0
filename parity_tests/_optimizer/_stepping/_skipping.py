"""Reach a late step without taking the steps before it.

Both sides' step counters are moved on. A counter is any scalar in the state that rises by one with
each step. PyTorch's schedulers cannot jump, so they are run alone once, and then played back.
"""

import array
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
import torch

from ._runner import OptimizerError
from ._step_check import StepCheck, StepResult
from ._torch_runner import TorchRunner

FIRST_STEPS = 6  # These are never skipped. They show which scalars are counters.
_DEFAULT_HORIZON = 120_000
_SCHEDULER_BUDGET = 500_000  # Steps times parameter groups, unless the user gives a horizon.
_LONGEST_SCHEDULE = 2_000_000  # A longer one is followed this far only if the user asks.
_SCHEDULED = ("lr", "momentum", "weight_decay", "betas")  # Of the betas, only the first.


def growing_scale(step: int) -> float:
    """Return a scale for the gradient. A constant one would hide how fast its average forgets."""
    return (min(step, _DEFAULT_HORIZON) / 10_000) ** 0.5


def _is_number(value: Any) -> bool:
    return (
        type(value) is int
        or isinstance(value, float)
        or (torch.is_tensor(value) and value.numel() == 1)
    )


def _first(value: Any) -> Any:
    return value[0] if isinstance(value, tuple | list) and value else value


def _longest_setting(value: Any) -> int:
    """Return the largest count among a scheduler's settings, such as `T_max` or a milestone."""
    if hasattr(value, "optimizer"):  # A scheduler, which may hold others.
        value = list(vars(value).values())
    elif isinstance(value, functools.partial):  # As the schedules of transformers are.
        value = value.keywords
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list | tuple):
        return max(map(_longest_setting, value), default=0)
    return value if type(value) is int and value <= _LONGEST_SCHEDULE else 0


def _own_length(rates: np.ndarray) -> int | None:
    """Return the step at which a decay is over.

    From there the rate stays at its lowest, or turns negative, or retraces its cosine upwards.
    """
    if (rates < 0).any():
        return int(np.argmax(rates < 0)) or None
    slopes = np.diff(rates)
    # A decay falls for two steps running, where a drop takes one.
    ends = np.flatnonzero((slopes[:-3] < 0) & (slopes[1:-2] < 0) & (slopes[2:-1] >= 0)) + 2
    if not ends.size:
        return None
    first, last = int(ends[0]), int(ends[-1])
    if not slopes[last:].any():
        return last + 1
    way_back = rates[np.argmax(rates[:first]) : first + 1][::-1][: len(rates) - first]
    retraces = np.allclose(rates[first:][: len(way_back)], way_back, 1e-3, 1e-9 * rates.max())
    return first + 1 if retraces and slopes[first + 1] > 2 * slopes[first] > 0 else None


class SchedulerHistory:
    """The options that the schedulers set at each step. `rates` has the sum of the groups' `lr`."""

    def __init__(self, runner: TorchRunner, steps: int) -> None:
        self.runner, groups = runner, runner.groups
        options = itertools.product(range(len(groups)), _SCHEDULED)
        self.options = [(i, key) for i, key in options if _is_number(_first(groups[i].get(key)))]
        values = array.array("d")
        for step in range(1, steps + 1):
            values.extend([_first(groups[i][key]) for i, key in self.options])
            try:
                runner.step_schedulers(step)
            except OptimizerError:  # As OneCycleLR does past its end.
                steps = max(step - 1, 1)
                break
        self.values = np.array(values).reshape(step, len(self.options))[:steps]
        self.rates = self.values[:, [key == "lr" for _, key in self.options]].sum(1)

    def play(self, step: int) -> None:
        """Set the groups' options to what they are at this step."""
        groups = self.runner.groups
        for (i, key), value in zip(self.options, self.values[step - 1].tolist(), strict=True):
            old = groups[i][key]
            if torch.is_tensor(old):
                old.fill_(value)
            elif value != _first(old):
                groups[i][key] = (value, *old[1:]) if isinstance(old, tuple | list) else value


def _torch_scalars(holder: Any, seen: set[int], path: tuple[Any, ...] = ()) -> Iterator[Any]:
    """Yield the path, container and key of each number in optimizers, and in those they wrap."""
    if hasattr(holder, "param_groups"):
        holder = vars(holder)
    # A wrapper shares its groups with the optimizer inside, and they must be visited only once.
    if id(holder) in seen or not isinstance(holder, dict | list):
        return
    seen.add(id(holder))
    for i, key in enumerate(holder if isinstance(holder, dict) else range(len(holder))):
        here = (*path, key if isinstance(key, str) else i)  # A parameter is new after each reset.
        if not _is_number(holder[key]):
            yield from _torch_scalars(holder[key], seen, here)
        elif not isinstance(holder[key], torch.nn.Parameter):
            yield here, holder, key


def _optax_scalars(state: Any) -> dict[int, Any]:
    """Return the state's scalars by their index among its leaves."""
    return {
        i: leaf
        for i, leaf in enumerate(jax.tree.leaves(state))
        if leaf.shape == () and not jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    }


class Skipper:
    """Makes a `StepCheck` take only chosen steps, up to a horizon.

    Attributes:
        end: The horizon, or the last step that the schedulers can take if that comes first.
        own_length: The step at which PyTorch's decay is over, if that stands in for the horizon.
        can_skip: False if these optimizers have to take every step.
        history: None if there is no scheduler.
    """

    def __init__(self, check: StepCheck, horizon: int | None) -> None:
        self.check, self.history, self.own_length = check, None, None
        check.reset()
        runner = check.runners.torch
        self.end = horizon or _DEFAULT_HORIZON
        if runner.schedulers:
            usual = min(_DEFAULT_HORIZON, _SCHEDULER_BUDGET // len(runner.groups))
            # Twice, since one setting may count from another, as a decay does from its warm-up.
            needed = min(2 * _longest_setting(runner.schedulers), _LONGEST_SCHEDULE) + FIRST_STEPS
            self.end = horizon or max(usual, needed)
            self.history = SchedulerHistory(runner, max(self.end, FIRST_STEPS))
            self.own_length = None if horizon else _own_length(self.history.rates)
            self.end = self.own_length or min(self.end, len(self.history.rates))
        # Every scheduler sets "initial_lr". If none was returned, the user's own code steps one.
        is_hidden = not runner.schedulers and any("initial_lr" in group for group in runner.groups)
        self.can_skip = self.end > FIRST_STEPS and not is_hidden and self._find_counters()

    def _read_scalars(self) -> dict[Any, float]:
        """Return the scalars of both states, by their path in PyTorch and their index in Optax."""
        torch_side, optax_side = self.check.runners
        in_torch = _torch_scalars(torch_side.optimizers, set())
        scalars: dict[Any, float] = {path: float(holder[key]) for path, holder, key in in_torch}
        return scalars | {i: x.item() for i, x in _optax_scalars(optax_side.state).items()}

    def _find_counters(self) -> bool:
        """Take the first steps to find the counters, and return whether they can be moved on."""
        readings = [self._read_scalars() for _ in self.take([])][2:]  # Some counters start late.
        rises = {
            place: set(np.diff([reading.get(place, np.nan) for reading in readings]))
            for place in readings[-1]
        }
        self._counters = {place for place in rises if rises[place] == {1}}
        optax_side = self.check.runners.optax
        for i, x in _optax_scalars(optax_side.state).items():
            if x.dtype.kind in "iu" and i in self._counters and np.iinfo(x.dtype).max < self.end:
                return False
            # It wraps or waits, as in MultiSteps. With a hook, it is taken to count what that does.
            if (
                x.dtype.kind == "i"
                and rises[i] not in ({0}, {1})
                and not optax_side.sides.optax_hook
            ):
                return False
        return True

    def _advance_counters(self, steps: int) -> None:
        torch_side, optax_side = self.check.runners
        for path, holder, key in list(_torch_scalars(torch_side.optimizers, set())):
            if path in self._counters:
                holder[key] = holder[key] + steps
        leaves, tree = jax.tree.flatten(optax_side.state)
        for i in self._counters.intersection(range(len(leaves))):
            leaves[i] = np.asarray(leaves[i].item() + steps, leaves[i].dtype)
        optax_side.state = jax.tree.unflatten(tree, leaves)

    def take(
        self, steps: Iterable[int], scale: Callable[[int], float] = growing_scale
    ) -> Iterator[StepResult]:
        """Begin again, and take the first few steps and then only these, in rising order."""
        self.check.reset()
        self.check.runners.torch.schedulers = []  # `history` stands in for them.
        for last, step in itertools.pairwise([*range(FIRST_STEPS + 1), *steps]):
            if self.history:
                self.history.play(step)
            if skipped := step - last - 1:
                self._advance_counters(skipped)
            yield self.check.step(step, scale(step))

    def sample(self, count: int) -> list[int]:
        """Return about `count` steps up to `end`, half spaced evenly and half geometrically."""
        span = FIRST_STEPS + 2, self.end, count // 2
        steps = np.concatenate([np.geomspace(*span), np.linspace(*span)]).round().astype(int)
        return sorted({step for step in steps.tolist() if step <= self.end} | {self.end})
