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
from optax_ext._muon import muon
from optax_ext._prodigy import prodigy
from optax_ext._sam import sam
from optax_ext._schedule_free import schedule_free_adamw, schedule_free_sgd
from optax_ext._schedules import xadam_schedule
from optax_ext._soap import soap
from optax_ext._sophia import sophia, sophia_g
from optax_ext._timm import timm_adamw, timm_lion
from optax_ext._torchao import rounding_weights_at_random
from optax_ext._xadam import xadam

from . import _parts
from ._arrangement import Arrangement, Layout
from ._call import Call
from ._conversion import converted
from ._sampled import sampled

# The names by which run.json knows functions. One may be added, but never changed or removed.
_WRAPPERS = """after_clipping clipped decay_of_each_leaf every for_each_leaf in_torch_layout
    not_chained on_own_clock on_plateau partitioned scheduled_xadam sharing_norm
    skipping_unused with_layers_apart"""
_TORCH_OPTIM = """adadelta adafactor adagrad adam adamax adamw muon nadam radam rmsprop sgd
    constant_lr cosine_annealing_lr cosine_annealing_warm_restarts cyclic_lr cyclic_momentum
    exponential_lr linear_lr multi_step_lr one_cycle_lr one_cycle_momentum polynomial_lr
    sequential_lr step_lr"""
_OTHERS: tuple[Callable[..., Any], ...] = (
    *(adafactor_bv, adamw_scale, lion, prodigy, sam, sophia, sophia_g, xadam, Arrangement, Layout),
    *(schedule_free_adamw, schedule_free_sgd, timm_adamw, timm_lion),
    soap,
    *(get_schedule, xadam_schedule, remembering_epochs, rounding_weights_at_random, converted),
    *(muon, sampled),
)
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{function.__name__: function for function in _OTHERS},
    **{name: getattr(_parts, name) for name in _WRAPPERS.split()},
    **{f"torch_optim.{name}": getattr(torch_optim, name) for name in _TORCH_OPTIM.split()},
    "huggingface.adafactor": huggingface.adafactor,
    "huggingface.get_scheduler": huggingface.get_scheduler,
}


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
    if name := next((name for name, listed in FUNCTIONS.items() if listed is function), None):
        return name
    raise ValueError(
        f"the run cannot be saved, because its transformation holds {function!r}, which cannot be "
        "written as JSON. In place of a schedule of your own, give to_optax the PyTorch scheduler, "
        "with total_steps if it has no twin"
    )


def from_json(value: Any) -> Any:
    """The inverse of `to_json`, except that an `Arrangement` or a `Layout` is still to be built."""
    match value:
        case {"call": str(name), "args": list(args), "kwargs": dict(kwargs)}:
            return Call(_function(name), tuple(from_json(args)), from_json({"dict": kwargs}))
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


def _function(name: str) -> Callable[..., Any]:
    if name not in FUNCTIONS:
        raise ValueError(f"{name!r} is not a function that this version of optax-ext can build")
    return FUNCTIONS[name]


def with_option(description: Any, name: str, value: Any) -> Any:
    """The description, with an option set on each optimizer that has it."""

    def has_it(function: Callable[..., Any]) -> bool:
        return function is _parts.scheduled_xadam or name in inspect.signature(function).parameters

    match description:
        case dict():
            return {key: with_option(x, name, value) for key, x in description.items()}
        case Call(_parts.on_own_clock | _parts.on_plateau, (factory, rate, options, last)):
            options = options | {name: value} if has_it(factory) else options
            return Call(description.function, (factory, rate, options, last))
        case Call(function, args, kwargs) if has_it(function):
            return Call(function, args, {**kwargs, name: value})
        case Call(function, args, kwargs):
            return Call(function, tuple(with_option(x, name, value) for x in args), kwargs)
    return description
