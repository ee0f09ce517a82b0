"""Seeing through what accelerate and Lightning put around a model, an optimizer or a scheduler."""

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
    """The object inside any such wrappers. In a list, each is unwrapped."""
    if isinstance(obj, list | tuple):
        return [unwrapped(item) for item in obj]
    for cls in type(obj).__mro__:
        if cls.__name__ in _INSIDE and cls.__module__.partition(".")[0] in _PACKAGES:
            return unwrapped(getattr(obj, _INSIDE[cls.__name__]))
    return obj
