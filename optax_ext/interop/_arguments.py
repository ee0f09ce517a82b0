"""The optimizers and schedulers in the arguments, out of their lists and their wrappers."""

from typing import Any, NamedTuple

from torch.optim.lr_scheduler import ReduceLROnPlateau

from optax_ext._options import integer

_PACKAGES = ("accelerate", "lightning", "lightning_fabric", "pytorch_lightning")
# For each class of theirs, the public attribute that holds what it wraps.
_INSIDE = {
    "AcceleratedOptimizer": "optimizer",
    "AcceleratedScheduler": "scheduler",
    "LightningOptimizer": "optimizer",
    "LRSchedulerConfig": "scheduler",
    "_FabricModule": "module",
    "_FabricOptimizer": "optimizer",
}


class Pair(NamedTuple):
    optimizer: Any
    scheduler: Any
    steps_per_epoch: int | None  # The optimizer's steps for each of the scheduler's, if known.


def unwrapped(obj: Any) -> Any:
    """The object inside any wrappers of accelerate or Lightning. A list gives a list."""
    if isinstance(obj, list | tuple):
        return [unwrapped(item) for item in obj]
    for cls in type(obj).__mro__:
        if cls.__name__ in _INSIDE and cls.__module__.partition(".")[0] in _PACKAGES:
            return unwrapped(getattr(obj, _INSIDE[cls.__name__]))
    return obj


def paired(optimizer: Any, scheduler: Any, steps_per_epoch: int | None) -> list[Pair]:
    """Each optimizer with its scheduler, from the arguments of `to_optax` or `to_torch`."""
    if steps_per_epoch is not None:
        steps_per_epoch = integer("steps_per_epoch", steps_per_epoch, 1)
    given = scheduler if isinstance(scheduler, list | tuple) else [scheduler]
    configs = (x for x in given if type(x).__name__ == "LRSchedulerConfig")
    periods = {id(unwrapped(x)): _lightning_period(x, steps_per_epoch) for x in configs}
    pairs = _matched(unwrapped(optimizer), unwrapped(scheduler))
    return [Pair(*pair, periods.get(id(pair[1]), steps_per_epoch)) for pair in pairs]


def _lightning_period(config: Any, steps_per_epoch: int | None) -> int | None:
    """Lightning's record of a scheduler says how often it is stepped."""
    if isinstance(config.scheduler, ReduceLROnPlateau):
        return steps_per_epoch
    by_hand = "If your own loop steps it, pass the scheduler without its config"
    if config.interval == "epoch" and steps_per_epoch is None:
        raise ValueError(
            f"Lightning steps the scheduler by epochs; pass steps_per_epoch. {by_hand}"
        )
    if config.interval == "step" and config.frequency != 1:
        raise ValueError(
            f"Lightning steps the scheduler once in {config.frequency} batches of each epoch. If "
            "that is always the same number of optimizer steps, pass it as steps_per_epoch, and "
            "the scheduler without its config"
        )
    return steps_per_epoch * config.frequency if config.interval == "epoch" else 1


def _matched(optimizer: Any, scheduler: Any) -> list[tuple[Any, Any]]:
    if optimizer is not None and not isinstance(optimizer, list):
        if not (isinstance(scheduler, list) and any(hasattr(x, "optimizer") for x in scheduler)):
            return [(optimizer, scheduler)]
        optimizer = [optimizer]
    optimizers = optimizer or []
    given = [] if scheduler is None else scheduler if isinstance(scheduler, list) else [scheduler]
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
    return [
        (each, found[0] if found else None) for each, found in zip(optimizers, own, strict=True)
    ]
