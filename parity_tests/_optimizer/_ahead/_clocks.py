"""Move both sides to a later step, without taking the steps between.

A counter is any scalar in either side's state that goes up by one with each step. PyTorch's
schedulers can only be stepped, so what they set is recorded once, and played back.
"""

import array
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import torch

from .._stepping._runners import TorchRunner
from ._trial import Trial

REAL_STEPS = 6  # Taken before any is skipped.
_SCHEDULED = ("lr", "momentum", "weight_decay")


def _scalars(holder: Any, seen: set[int]) -> Iterator[tuple[Any, Any]]:
    """Yield the container and key of each number in optimizers, and in those that they wrap."""
    if hasattr(holder, "param_groups"):
        holder = vars(holder)
    if id(holder) in seen or not isinstance(holder, dict | list):
        return
    seen.add(id(holder))
    for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
        if isinstance(value, torch.nn.Parameter):
            continue
        if type(value) in (int, float) or (torch.is_tensor(value) and value.numel() == 1):
            yield holder, key
        else:
            yield from _scalars(value, seen)


class Tape:
    """What the schedulers set in each group at each step, until `steps` or until one refuses."""

    def __init__(self, runner: TorchRunner, steps: int) -> None:
        self.runner = runner
        groups = runner.groups
        self.keys = [
            (i, k) for i, g in enumerate(groups) for k in _SCHEDULED if _is_number(g.get(k))
        ]
        self.betas = [i for i, g in enumerate(groups) if _is_number((g.get("betas") or [None])[0])]
        values, self.steps = array.array("d"), 0
        while self.steps < steps:
            values.extend([groups[i][key] for i, key in self.keys])
            values.extend([groups[i]["betas"][0] for i in self.betas])
            self.steps += 1
            try:
                runner.step_schedulers(self.steps)
            except (ValueError, IndexError, ArithmeticError):  # As OneCycleLR past its end.
                self.steps -= self.steps > 1
                break
        self.values = np.frombuffer(values).reshape(-1, len(self.keys) + len(self.betas))
        self.rates = self.values[
            : self.steps, [k == "lr" for _, k in self.keys] + [False] * len(self.betas)
        ]

    def play(self, step: int) -> None:
        """Set the groups as they are for step number `step`, counted from 1."""
        groups, row = self.runner.groups, self.values[step - 1].tolist()
        for (i, key), value in zip(self.keys, row, strict=False):
            if torch.is_tensor(groups[i][key]):
                groups[i][key].fill_(value)
            else:
                groups[i][key] = value
        for i, value in zip(self.betas, row[len(self.keys) :], strict=True):
            if value != groups[i]["betas"][0]:
                groups[i]["betas"] = (value, *groups[i]["betas"][1:])


def _is_number(value: Any) -> bool:
    return isinstance(value, float | torch.Tensor) or type(value) is int


class Clocks:
    """The counters of a trial's two sides, found by taking its first steps."""

    def __init__(self, trial: Trial, tape: Tape | None, scale: Callable[[int], float]) -> None:
        self.trial, self.tape = trial, tape
        trial.reset()
        if tape:
            trial.torch.schedulers = []
        self.first, readings = [], []
        for step in range(1, REAL_STEPS + 1):
            if tape:
                tape.play(step)
            self.first.append(trial.step(step, scale(step)))
            places = list(_scalars(trial.torch.optimizers, set()))
            reading = {(id(holder), key): float(holder[key]) for holder, key in places}
            leaves = jax.tree.leaves(trial.optax.state)
            reading |= {(0, i): leaf.item() for i, leaf in enumerate(leaves) if _is_scalar(leaf)}
            readings.append(reading)
        self.now = REAL_STEPS

        def rises(*place: Any) -> set[float]:
            history = [reading.get(place, np.nan) for reading in readings[2:]]
            return {after - before for before, after in itertools.pairwise(history)}

        self.torch = [(holder, key) for holder, key in places if rises(id(holder), key) == {1}]
        self.optax = [i for i in range(len(leaves)) if rises(0, i) == {1}]
        # A counter that wraps or waits, as in MultiSteps, cannot be moved on by adding to it.
        integers = [i for i, x in enumerate(leaves) if _is_scalar(x) and x.dtype.kind == "i"]
        self.are_regular = trial.optax.sides.optax_hook is not None or all(
            rises(0, i) in ({0}, {1}) for i in integers
        )

    def move_to(self, step: int) -> None:
        """Make the next step that either side takes its step number `step`."""
        skipped, self.now = step - 1 - self.now, step
        if self.tape:
            self.tape.play(step)
        if not skipped:
            return
        for holder, key in self.torch:
            holder[key] = holder[key] + skipped
        leaves, tree = jax.tree.flatten(self.trial.optax.state)
        for i in self.optax:
            leaves[i] = np.asarray(leaves[i].item() + skipped, leaves[i].dtype)
        self.trial.optax.state = jax.tree.unflatten(tree, leaves)


def _is_scalar(leaf: Any) -> bool:
    return leaf.shape == () and not jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
