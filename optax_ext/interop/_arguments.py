"""The optimizers and schedulers in the arguments, out of their lists and their wrappers."""

from collections.abc import Sequence
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from optax_ext._core import LAST_STEP, integer

PACKAGES = ("accelerate", "lightning", "lightning_fabric", "pytorch_lightning")
# For each class of theirs, the public attribute that holds what it wraps.
_INSIDE = {
    "AcceleratedOptimizer": "optimizer",
    "AcceleratedScheduler": "scheduler",
    "LightningOptimizer": "optimizer",
    "LRSchedulerConfig": "scheduler",
    "_FabricModule": "module",
    "_FabricOptimizer": "optimizer",
}
# An optimizer, its scheduler, and the optimizer's steps for each of the scheduler's, if known.
Pair = tuple[Any, Any, int | None]


def step_count(name: str, value: Any, least: int) -> int | None:
    """An argument that counts optimizer steps, if it was given."""
    if value is None:
        return None
    if (isinstance(value, int) and value > LAST_STEP) or integer(name, value, least) > LAST_STEP:
        raise ValueError(f"{name} must be at most {LAST_STEP}, where Optax's counts stop")
    return int(value)


def is_a(obj: Any, name: str) -> bool:
    """`isinstance` for a class of accelerate or Lightning, without importing either."""
    classes = (cls for cls in type(obj).__mro__ if cls.__name__ == name)
    return any(cls.__module__.partition(".")[0] in PACKAGES for cls in classes)


def listed(argument: Any) -> list[Any]:
    if isinstance(argument, list | tuple):
        return list(argument)
    return [] if argument is None else [argument]


def unwrapped(obj: Any) -> Any:
    """The object inside any wrappers of accelerate or Lightning. A list gives a list."""
    if isinstance(obj, list | tuple):
        return [unwrapped(item) for item in obj]
    return next((unwrapped(getattr(obj, x)) for name, x in _INSIDE.items() if is_a(obj, name)), obj)


def paired(
    optimizer: Any, scheduler: Any, steps_per_epoch: int | None, configs: Sequence[Any]
) -> list[Pair]:
    """Each optimizer with its scheduler. `configs` are Lightning's records of the schedulers."""
    for each in listed(scheduler):
        if is_a(each, "AcceleratedScheduler") and each.step_with_optimizer:
            processes = each.optimizers[0].accelerator_state.num_processes
            if processes > 1 and not each.split_batches:
                raise ValueError(
                    f"accelerate steps the scheduler {processes} times at each call, once for each "
                    "process, which has no twin; pass an Optax schedule as scheduler"
                )
    by_scheduler = {id(config.scheduler): config for config in configs}
    pairs = _matched(unwrapped(optimizer), unwrapped(scheduler) if listed(scheduler) else None)
    return [(*x, _period(by_scheduler.get(id(x[1])), steps_per_epoch)) for x in pairs]


def _period(config: Any, steps_per_epoch: int | None) -> int | None:
    if config is None or isinstance(config.scheduler, ReduceLROnPlateau):
        return steps_per_epoch
    if config.interval == "step" and config.frequency == 1:
        return 1
    if config.interval == "step":
        raise ValueError(
            f"Lightning steps the scheduler once in {config.frequency} batches of each epoch, "
            "which has no twin; pass an Optax schedule as scheduler"
        )
    if steps_per_epoch is None:
        raise ValueError(
            "Lightning steps the scheduler by epochs; pass steps_per_epoch. If your own loop steps "
            "it, pass the scheduler without its config"
        )
    return step_count("steps_per_epoch * frequency", steps_per_epoch * config.frequency, 1)


def _matched(optimizer: Any, scheduler: Any) -> list[tuple[Any, Any]]:
    optimizers, given = listed(optimizer), listed(scheduler)
    has_objects = isinstance(scheduler, list) and any(hasattr(x, "optimizer") for x in given)
    if optimizers and not isinstance(optimizer, list) and not has_objects:
        return [(optimizer, scheduler)]  # A list here has an Optax schedule for each group.
    if not all(x is None or hasattr(x, "optimizer") for x in given):  # Optax's go by position.
        if len(given) != len(optimizers):
            raise ValueError(
                f"scheduler must be a list with an entry for each of the {len(optimizers)} "
                f"optimizers, None for a constant rate, got {len(given)}"
            )
        return list(zip(optimizers, given, strict=True))

    def groups(optimizer: Any) -> list[int]:  # SAM shares its groups with its base.
        return list(map(id, getattr(optimizer, "param_groups", ())))

    given = [x for x in given if x is not None]
    own = [[x for x in given if groups(x.optimizer) == groups(each)] for each in optimizers]
    if any(len(found) > 1 for found in own):
        raise ValueError("an optimizer has several schedulers; join them in a ChainedScheduler")
    if sum(map(len, own)) < len(given):
        raise ValueError("scheduler holds one that belongs to none of the optimizers")
    return [(each, next(iter(found), None)) for each, found in zip(optimizers, own, strict=True)]
