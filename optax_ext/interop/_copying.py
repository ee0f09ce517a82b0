"""Copies of an optimizer and its scheduler that can be stepped without touching the originals."""

import contextlib
import copy
import enum
import functools
import math
import random
import types
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from . import _internals

_LARGE = 10_000  # A larger container is taken to hold data and not state, so its items are shared.
_FUNCTION_STATE = ("__defaults__", "__kwdefaults__", "__dict__")


def copy_optimizer(optimizer: Any, params: Sequence[list[Tensor]]) -> Any:
    """The same class and options over other parameters, with no hooks and no state for them.

    `copy.deepcopy` would copy every parameter, and lose the attributes that a subclass adds.
    """
    attributes = _internals.without_hooks(optimizer)
    if "rank" in attributes:  # XAdam would broadcast its steps to processes that expect none.
        attributes["rank"] = -1
    if "bf16_stochastic_round" in attributes:  # torchao would draw from the global generator.
        attributes["bf16_stochastic_round"] = False
    if "base_optimizer" in attributes:
        attributes["base_optimizer"] = copy_optimizer(optimizer.base_optimizer, params)
    else:
        groups = zip(optimizer.param_groups, params, strict=True)
        attributes |= dict(
            param_groups=[_copy_group(group, tensors) for group, tensors in groups],
            defaults=optimizer.defaults | {"differentiable": False},
            state=defaultdict(dict),
        )
    new = object.__new__(type(optimizer))
    Optimizer.__setstate__(new, attributes)
    return new


def _copy_group(group: dict[str, Any], params: list[Tensor]) -> dict[str, Any]:
    def own(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(own, value))
        return value.detach().clone() if isinstance(value, Tensor) else value

    # These change no value, and PyTorch refuses them on a CPU or for a leaf tensor.
    off = {key: False for key in ("capturable", "differentiable") if key in group}
    return {key: own(value) for key, value in group.items()} | off | {"params": params}


def copy_scheduler(scheduler: Any, optimizer: Optimizer) -> Any:
    """The scheduler as it stands, for a copy of its optimizer, with its own copy of its state."""
    old, groups = scheduler.optimizer, optimizer.param_groups
    memo = {id(old): optimizer, id(old.param_groups): groups}
    # Copy two levels of other objects: a bound method's trainer, then that trainer's counters.
    return _copy(scheduler, memo | dict(zip(map(id, old.param_groups), groups, strict=False)), 2)


@dataclass(eq=False)
class _Unpredictable:
    """Replaces a generator or an iterator, which others may draw from too. Any use raises."""

    reason: str

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError(self.reason)

    __next__ = __iter__ = __call__

    def __getattr__(self, name: str) -> Any:
        return self


def _copy(old: Any, memo: dict[int, Any], depth: int) -> Any:
    """As `copy.deepcopy`, except that it copies closures, and shares objects below `depth`.

    A user's function may keep a counter in its closure, and a method leads to the model and data.
    """
    if id(old) in memo:
        return memo[id(old)]
    inner = functools.partial(_copy, memo=memo, depth=depth)
    new: Any = old
    match old:
        case type() | types.ModuleType() | enum.Enum() | torch.nn.Parameter() | _Unpredictable():
            pass
        case random.Random() | np.random.Generator() | np.random.RandomState() | torch.Generator():
            new = _Unpredictable("it draws random numbers")
        case Iterator():
            new = _Unpredictable("it reads from an iterator")
        case np.ndarray() | Tensor():
            if math.prod(old.shape) <= _LARGE:
                new = memo[id(old)] = old.detach().clone() if torch.is_tensor(old) else old.copy()
        case list() | dict() | set() | deque():
            new = memo[id(old)] = copy.copy(old)
            if len(old) <= _LARGE and not isinstance(old, set):
                for key, item in old.items() if isinstance(old, dict) else enumerate(old):
                    if (own := inner(item)) is not item:
                        new[key] = own
        case tuple() if type(old) is tuple and len(old) <= _LARGE:
            new = tuple(map(inner, old))
        case functools.partial() if type(old) is functools.partial:
            new = functools.partial(inner(old.func), *inner(old.args), **inner(old.keywords))
        case types.MethodType() | types.BuiltinMethodType() | types.MethodWrapperType():
            owner, function = inner(old.__self__), getattr(old, "__func__", None)
            # A compiled method must not be bound to a replacement, whose memory it would misread.
            if isinstance(function, types.FunctionType) and not isinstance(owner, _Unpredictable):
                new = types.MethodType(inner(function), owner)
            elif owner is not old.__self__:
                new = getattr(owner, old.__name__)
        case types.CellType():
            new = memo[id(old)] = types.CellType()
            with contextlib.suppress(ValueError):  # The cell is empty.
                new.cell_contents = inner(old.cell_contents)
        case types.FunctionType():
            names = memo.setdefault(id(old.__globals__), dict(old.__globals__))
            cells = inner(old.__closure__)
            new = memo[id(old)] = types.FunctionType(old.__code__, names, closure=cells)
            for key in (*functools.WRAPPER_ASSIGNMENTS, *_FUNCTION_STATE):
                setattr(new, key, inner(getattr(old, key)))
            for name in names.keys() & old.__code__.co_names:  # Imported functions are shared.
                value = old.__globals__[name]
                if getattr(value, "__globals__", old.__globals__) is old.__globals__:
                    names[name] = inner(value)
        case _:
            new = _copy_instance(old, memo, depth)
    return new


def _copy_instance(old: Any, memo: dict[int, Any], depth: int) -> Any:
    """A scheduler is copied at any depth, and any other object if it is only its `__dict__`."""
    is_scheduler = hasattr(type(old), "step") and "optimizer" in getattr(old, "__dict__", ())
    slots = (vars(cls).get("__slots__") for cls in type(old).__mro__)
    is_plain = getattr(old, "__dict__", None) and not any(slots)
    # The finalizer of a copy would close the original's files.
    if not is_scheduler and (depth <= 0 or not is_plain or hasattr(type(old), "__del__")):
        return old
    base: Any = types.SimpleNamespace if isinstance(old, types.SimpleNamespace) else object
    try:
        new = memo[id(old)] = base.__new__(type(old))
    except TypeError:  # Its class is not written in Python.
        return old
    left = depth if is_scheduler else depth - 1
    vars(new).update({key: _copy(x, memo, left) for key, x in vars(old).items()})
    return new
