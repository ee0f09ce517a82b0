"""Recognizing an optimizer or a scheduler without importing the package that it comes from."""

import inspect
import sys
from collections.abc import Collection
from typing import Any

from ._problems import Problems

# To override one of these does not change a step.
_HARMLESS = {"state_dict", "load_state_dict", "add_param_group", "zero_grad", "get_last_lr"}


def recognize(obj: Any, known: Collection[str], remedy: str, problems: Problems) -> str | None:
    """Which of the known classes, each given as `module.Name`, does the work of this object."""
    classes = {}
    for name in known:
        module, _, attribute = name.rpartition(".")
        classes[getattr(sys.modules.get(module), attribute, None)] = name
    title = f"{type(obj).__module__}.{type(obj).__qualname__}"
    parent = next((cls for cls in type(obj).__mro__ if cls in classes), None)
    if parent is None:
        problems.append(f"{title} has no Optax equivalent; {remedy}")
        return None
    changed = [
        name
        for name, method in inspect.getmembers(parent, inspect.isfunction)
        if not name.startswith("__")
        and name not in _HARMLESS
        and _original(getattr(obj, name)) is not _original(method)
    ]
    if changed:
        problems.append(
            f"{title} overrides {', '.join(changed)}, so it cannot be taken for "
            f"{classes[parent]}; {remedy}"
        )
        return None
    return classes[parent]


def _original(method: Any) -> Any:
    """A method without the wrappers that PyTorch puts on it, on the class or on the object."""

    def is_foreign(function: Any) -> bool:
        return not getattr(function, "__globals__", {}).get("__name__", "").startswith("torch.")

    inner = inspect.unwrap(getattr(method, "__func__", method), stop=is_foreign)
    return getattr(inner, "__func__", inner)
