"""The optimizers and schedulers in the arguments, out of their lists and their wrappers."""

from typing import Any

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


def unwrapped(obj: Any) -> Any:
    """The object inside any wrappers of accelerate or Lightning. A list gives a list."""
    if isinstance(obj, list | tuple):
        return [unwrapped(item) for item in obj]
    for cls in type(obj).__mro__:
        if cls.__name__ in _INSIDE and cls.__module__.partition(".")[0] in _PACKAGES:
            return unwrapped(getattr(obj, _INSIDE[cls.__name__]))
    return obj


def paired(optimizer: Any, scheduler: Any) -> list[tuple[Any, Any]]:
    """Each optimizer with its scheduler, from the arguments of `to_optax` or `to_torch`."""
    optimizer, scheduler = unwrapped(optimizer), unwrapped(scheduler)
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
