"""A tree of `Call`s as JSON, and back. Only the functions listed here can be named in one."""

import dataclasses
import inspect
import math
from collections.abc import Callable
from typing import Any

from optax_ext import huggingface, torch_optim
from optax_ext._adafactor_bv import adafactor_bv
from optax_ext._adamw_scale import adamw_scale
from optax_ext._config import get_schedule
from optax_ext._epochs import remembering_epochs
from optax_ext._lion import lion
from optax_ext._prodigy import prodigy
from optax_ext._sam import sam
from optax_ext._schedules import xadam_schedule
from optax_ext._sophia import sophia, sophia_g
from optax_ext._torchao import rounding_weights_at_random
from optax_ext._xadam import xadam

from . import _parts
from ._arrangement import Arrangement, Layout
from ._call import Call
from ._sampled import sampled

_Functions = tuple[Callable[..., Any], ...]
_OPTIMIZERS: _Functions = (adafactor_bv, adamw_scale, lion, prodigy, sam, sophia, sophia_g, xadam)
_OTHERS: _Functions = (
    get_schedule,
    xadam_schedule,
    remembering_epochs,
    rounding_weights_at_random,
    sampled,
    Arrangement,
    Layout,
)
_PARTS: _Functions = tuple(
    x for x in vars(_parts).values() if inspect.getmodule(x) is _parts and inspect.isfunction(x)
)

FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{function.__name__: function for function in (*_OPTIMIZERS, *_OTHERS, *_PARTS)},
    **{
        f"{prefix}.{name}": function
        for prefix, module in (("torch_optim", torch_optim), ("huggingface", huggingface))
        for name, function in inspect.getmembers(module, inspect.isfunction)
        if name in module.__all__
    },
}
_NAMES = {id(function): name for name, function in FUNCTIONS.items()}


def to_json(value: Any) -> Any:
    """Strict JSON. What it has no type for is an object whose first key says what it is."""
    if isinstance(value, Arrangement | Layout):
        fields = dataclasses.fields(value)
        value = Call(type(value), (), {x.name: getattr(value, x.name) for x in fields})
    if isinstance(value, Call):
        kwargs = {key: to_json(x) for key, x in value.kwargs.items()}
        return {"call": _name(value.function), "args": to_json([*value.args]), "kwargs": kwargs}
    if isinstance(value, list):
        return [to_json(x) for x in value]
    if isinstance(value, tuple):
        return {"tuple": to_json([*value])}
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {"dict": {key: to_json(x) for key, x in value.items()}}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or isinstance(value, str | int | float):
        return value
    return {"function": _name(value)}


def _name(function: Any) -> str:
    if id(function) not in _NAMES:
        raise ValueError(
            f"the run cannot be saved, because its transformation holds {function!r}, which "
            "cannot be written as JSON. In place of a schedule of your own, give to_optax the "
            "PyTorch scheduler, with total_steps if it has no twin"
        )
    return _NAMES[id(function)]


def from_json(value: Any) -> Any:
    """The inverse of `to_json`, but that an `Arrangement` or a `Layout` is still to be built."""
    match value:
        case {"call": str(name), "args": list(args), "kwargs": dict(kwargs)}:
            call = Call(_function(name), tuple(from_json(args)), from_json({"dict": kwargs}))
            return _with_rounding(call)
        case {"tuple": list(items)}:
            return tuple(from_json(items))
        case {"dict": dict(items)}:
            return {key: from_json(x) for key, x in items.items()}
        case {"float": str(text)}:
            return float(text)
        case {"function": str(name)}:
            return _function(name)
        case dict():
            raise ValueError(f"an object with the keys {sorted(value)} describes nothing")
        case list():
            return [from_json(x) for x in value]
    return value


def _with_rounding(call: Call) -> Call:
    """A run that was saved before our optimizers had `rounding` rounded to the nearest."""
    rounding, nearest = {*_OPTIMIZERS, _parts.scheduled_xadam} - {sam}, {"rounding": "nearest"}
    if call.function in rounding:
        return dataclasses.replace(call, kwargs={**nearest, **call.kwargs})
    if call.function in (_parts.on_own_clock, _parts.on_plateau) and call.args[0] in rounding:
        factory, rate, options, last = call.args
        return dataclasses.replace(call, args=(factory, rate, nearest | options, last))
    return call


def _function(name: str) -> Callable[..., Any]:
    if name not in FUNCTIONS:
        raise ValueError(f"{name!r} is not a function that this version of optax-ext can build")
    return FUNCTIONS[name]
