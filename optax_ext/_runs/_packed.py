"""The description of a run's transformation, with `pack=True` on each optimizer in it."""

import inspect
from typing import Any

from . import _parts
from ._call import Call


def with_packing(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: with_packing(x) for key, x in value.items()}
    if not isinstance(value, Call):
        return value
    function, args, kwargs = value.function, value.args, value.kwargs
    if function in (_parts.on_own_clock, _parts.on_plateau):
        factory, rate, options, last = args
        return Call(function, (factory, rate, {**options, "pack": True}, last), kwargs)
    if function is _parts.scheduled_xadam or "pack" in inspect.signature(function).parameters:
        return Call(function, args, {**kwargs, "pack": True})
    return Call(function, tuple(map(with_packing, args)), kwargs)
