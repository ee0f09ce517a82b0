"""The description of a run's transformation, with an option set on each optimizer that has it."""

import inspect
from collections.abc import Callable
from typing import Any

from . import _parts
from ._call import Call


def with_option(description: Any, name: str, value: Any) -> Any:
    def has_it(function: Callable[..., Any]) -> bool:
        return function is _parts.scheduled_xadam or name in inspect.signature(function).parameters

    if isinstance(description, dict):
        return {key: with_option(x, name, value) for key, x in description.items()}
    if not isinstance(description, Call):
        return description
    function, args, kwargs = description.function, description.args, description.kwargs
    if function in (_parts.on_own_clock, _parts.on_plateau) and has_it(args[0]):
        factory, rate, options, last = args
        return Call(function, (factory, rate, {**options, name: value}, last), kwargs)
    if has_it(function):
        return Call(function, args, {**kwargs, name: value})
    return Call(function, tuple(with_option(x, name, value) for x in args), kwargs)
