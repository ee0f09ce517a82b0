"""The `scheduler` argument: each group's rate and momentum, and where they stand now."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from optax_ext._options import integer
from optax_ext.interop._call import built
from optax_ext.interop._kind import Group, plain
from optax_ext.interop._problems import Problems
from optax_ext.interop._schedulers import Curves, curves


class Timing(NamedTuple):
    curves: list[Curves]  # One for each group.
    position: int | None  # In optimizer steps. None if nothing is scheduled.
    period: int  # The optimizer steps in one step of the schedule.


def evaluate(schedule: Any, position: Any, period: int) -> Any:
    """A schedule's value. Given an int32, Optax's own would be float32 even under x64."""
    return schedule(jnp.asarray(position).astype(int) // period)


def value_at(curve: Any, position: int, period: int) -> float:
    with jax.enable_x64(True):
        return float(evaluate(built(curve), position, period))


def period_of(steps_per_epoch: int | None) -> int:
    return 1 if steps_per_epoch is None else integer("steps_per_epoch", steps_per_epoch, 1)


def optax_schedules(optimizer: Optimizer, scheduler: Any, problems: Problems) -> list[Any] | None:
    """Check the argument. If it is the user's own Optax schedules, give one for each group."""
    groups = optimizer.param_groups
    if scheduler is None:
        if any("initial_lr" in group for group in groups):
            problems.append(
                "a scheduler has set this optimizer's rate; pass it as scheduler, or pass an "
                "Optax schedule"
            )
        return None
    if isinstance(scheduler, LRScheduler):
        theirs = scheduler.optimizer.param_groups
        if list(map(id, theirs)) != list(map(id, groups)):
            problems.append("scheduler belongs to another optimizer")
        elif len(scheduler.get_last_lr()) != len(groups):
            problems.append("the optimizer has groups that were added after the scheduler was made")
        return None
    if any(group.get("max_momentum") != group.get("base_momentum") for group in groups):
        problems.append(
            "the momentum is cycled, which a schedule of the rate does not carry; to hold it "
            "still, set each group's max_momentum to its base_momentum"
        )
    if callable(scheduler):
        rates = sorted({plain(group.get("initial_lr", group["lr"])) for group in groups})
        if len(rates) > 1:
            problems.append(f"the groups have different rates, {rates}; pass a schedule for each")
        return [scheduler] * len(groups)
    if not isinstance(scheduler, list | tuple) or not all(map(callable, scheduler)):
        raise TypeError(
            "scheduler must be a PyTorch scheduler, an Optax schedule or a list of Optax "
            f"schedules, got {scheduler!r}"
        )
    if len(scheduler) != len(groups):
        problems.append(f"scheduler must hold {len(groups)} schedules, got {len(scheduler)}")
    return list(scheduler)


def timing(
    optimizer: Optimizer,
    scheduler: Any,
    count: int | None,
    step: int | None,
    steps_per_epoch: int | None,
    problems: Problems,
) -> Timing:
    """`count` is the optimizer's, or None if it has taken steps without counting them.

    After a problem the rates are constant, so that the search for other problems can go on.
    """
    groups, period, found = optimizer.param_groups, period_of(steps_per_epoch), Problems()
    step = None if step is None else integer("step", step, 0)
    constant = Timing([Curves(plain(group["lr"])) for group in groups], None, 1)
    own = optax_schedules(optimizer, scheduler, found)
    if scheduler is None or found:
        problems.extend(found)
        return constant
    if own:
        shapes: Sequence[Any] = [Curves(schedule) for schedule in own]
        position = count if step is None else step
        if position is None:
            found.append("this optimizer does not count its steps; pass the schedule's step")
    else:
        shapes = [curves(scheduler, index, found) for index in range(len(groups))]
        epoch = None if found else scheduler.last_epoch
        position = None if epoch is None else _position(epoch, count, step, steps_per_epoch, found)
    if position is not None and not found:
        for index, group in enumerate(groups):
            _compare(index, group, shapes[index], position, period, found)
    problems.extend(found)
    return constant if found else Timing(list(shapes), position, period)


def _position(
    epoch: int, count: int | None, step: int | None, steps_per_epoch: int | None, problems: Problems
) -> int:
    period = period_of(steps_per_epoch)
    if step is not None and step // period != epoch:
        problems.append(f"step={step} is at {step // period} in the scheduler, which is at {epoch}")
    # Stepped once per epoch, it would be at most half as far as the optimizer.
    if steps_per_epoch is None and step is None and count and epoch <= count // 2:
        problems.append(
            f"the scheduler is at {epoch} and the optimizer at step {count}. If the scheduler "
            "steps once per epoch, pass steps_per_epoch; if it only began late, pass "
            "steps_per_epoch=1"
        )
    return epoch * period + (count or 0) % period if step is None else step


def _compare(
    index: int, group: Group, shape: Curves, position: int, period: int, problems: Problems
) -> None:
    """Most of PyTorch's schedulers multiply the rate that they find, so it must be their own."""
    if "initial_lr" not in group:
        return
    try:
        value = value_at(shape.rate, position, period)
    except (TypeError, ValueError) as error:
        problems.append(f"the schedule of group {index} cannot be evaluated: {error}")
        return
    rate, floor = plain(group["lr"]), 1e-7 * plain(group["initial_lr"])
    if not math.isclose(value, rate, rel_tol=1e-5, abs_tol=floor):
        problems.append(
            f"group {index} has lr={rate:.6g}, but the schedule gives {value:.6g} at "
            f"{position // period}. Was the rate set by hand, or by a second scheduler, or was "
            "only one of the two loaded from a checkpoint?"
        )
