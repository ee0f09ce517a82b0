"""Recognizing an optimizer or a scheduler without importing the package that it comes from."""

import inspect
import sys
from collections.abc import Collection
from typing import Any

# To override one of these does not change a step.
_UNRELATED = {"state_dict", "load_state_dict", "add_param_group", "zero_grad", "get_last_lr"}


class NoTwinError(Exception):
    """Why an optimizer or a scheduler has no twin. Whoever catches it adds the remedy."""


def recognize(obj: Any, known: Collection[str]) -> str:
    """Which of the known classes, each given as `module.Name`, does the work of this object."""
    classes = {}
    for name in known:
        module, _, attribute = name.rpartition(".")
        classes[getattr(sys.modules.get(module), attribute, None)] = name
    title = f"{type(obj).__module__}.{type(obj).__qualname__}"
    parent = next((cls for cls in type(obj).__mro__ if cls in classes), None)
    if parent is None:
        raise NoTwinError(f"{title} has no Optax equivalent")
    methods = inspect.getmembers(parent, inspect.isfunction)
    changed = (k for k, method in methods if _original(getattr(obj, k)) is not _original(method))
    if names := ", ".join(k for k in changed if not k.startswith("__") and k not in _UNRELATED):
        raise NoTwinError(f"{title} overrides {names}, so it cannot be taken for {classes[parent]}")
    return classes[parent]


def _original(method: Any) -> Any:
    """A method without the wrappers that PyTorch puts on it, on the class or on the object."""

    def is_foreign(function: Any) -> bool:
        return not getattr(function, "__globals__", {}).get("__name__", "").startswith("torch.")

    inner = inspect.unwrap(getattr(method, "__func__", method), stop=is_foreign)
    return getattr(inner, "__func__", inner)
