"""A copy of the user's code with the state that it keeps, so that running it changes nothing.

`copy.deepcopy` will not do. It shares a function's closure, where a counter may lie, and it would
follow a method's `self` to the model and the data. This copies closures, and stops after a few
objects.
"""

import contextlib
import copy
import enum
import functools
import random
import types
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

import numpy as np
import torch

_DEPTH = 2  # As to a trainer whose method is the function, and on to that one's counters.
_LARGE = 10_000  # More items than this are taken for a table, a log or data, and are shared.
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_SHARED = (type, types.ModuleType, enum.Enum)


class _OutOfReach:
    """Stands for an object that others may draw from too, so that no copy can foretell it."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError(self._reason)

    __next__ = __iter__ = __call__

    def __getattr__(self, name: str) -> "_OutOfReach":
        return self


def detached(value: Any, stand_ins: Iterable[tuple[Any, Any]]) -> Any:
    """A copy, in which the second of each pair of `stand_ins` takes the place of the first."""
    return _Copier({id(old): new for old, new in stand_ins}).own(value, _DEPTH)


class _Copier:
    def __init__(self, made: dict[int, Any]) -> None:
        self.made = made

    def own(self, value: Any, depth: int) -> Any:
        if id(value) not in self.made:
            if (new := self._new(value, depth)) is value:
                return value  # A shorter way may still lead to it.
            self.made[id(value)] = new
        return self.made[id(value)]

    def _new(self, value: Any, depth: int) -> Any:
        own = functools.partial(self.own, depth=depth)
        if isinstance(value, (*_SHARED, _OutOfReach)):
            return value
        if isinstance(value, _GENERATORS):
            return _OutOfReach("it draws random numbers")
        if isinstance(value, Iterator):
            return _OutOfReach("it reads from an iterator")
        if isinstance(value, np.ndarray):
            return value.copy() if value.size <= _LARGE else value
        if isinstance(value, torch.Tensor):
            is_state = value.numel() <= _LARGE and not isinstance(value, torch.nn.Parameter)
            return value.detach().clone() if is_state else value
        if isinstance(value, list | dict | set | deque):
            return self._collection(value, depth)
        if type(value) is tuple:
            return tuple(map(own, value)) if len(value) <= _LARGE else value
        if type(value) is functools.partial:
            return functools.partial(own(value.func), *own(value.args), **own(value.keywords))
        if isinstance(value, types.MethodType | types.BuiltinMethodType | types.MethodWrapperType):
            owner, function = own(value.__self__), getattr(value, "__func__", None)
            # A compiled method must not be bound to a stand-in, whose memory it would misread.
            if isinstance(function, types.FunctionType) and not isinstance(owner, _OutOfReach):
                return types.MethodType(own(function), owner)
            return value if owner is value.__self__ else getattr(owner, value.__name__)
        if isinstance(value, types.CellType):
            return self._cell(value, depth)
        if isinstance(value, types.FunctionType):
            return self._function(value, depth)
        return self._instance(value, depth)

    def _collection(self, old: Any, depth: int) -> Any:
        new = self.made[id(old)] = copy.copy(old)
        if len(old) <= _LARGE and not isinstance(old, set):
            for key, item in old.items() if isinstance(old, dict) else enumerate(old):
                if (own := self.own(item, depth)) is not item:
                    new[key] = own
        return new

    def _cell(self, old: types.CellType, depth: int) -> types.CellType:
        new = self.made[id(old)] = types.CellType()
        with contextlib.suppress(ValueError):  # It is empty.
            new.cell_contents = self.own(old.cell_contents, depth)
        return new

    def _function(self, old: types.FunctionType, depth: int) -> types.FunctionType:
        """With its own closure and globals. The functions that it imports are shared."""
        if id(old.__globals__) not in self.made:
            self.made[id(old.__globals__)] = dict(old.__globals__)
        names = self.made[id(old.__globals__)]
        cells = tuple(self.own(cell, depth) for cell in old.__closure__ or ())
        new = self.made[id(old)] = types.FunctionType(old.__code__, names, closure=cells)
        for key in (*functools.WRAPPER_ASSIGNMENTS, "__defaults__", "__kwdefaults__", "__dict__"):
            setattr(new, key, self.own(getattr(old, key), depth))
        for name in names.keys() & old.__code__.co_names:
            value = old.__globals__[name]
            if getattr(value, "__globals__", old.__globals__) is old.__globals__:
                names[name] = self.own(value, depth)
        return new

    def _instance(self, old: Any, depth: int) -> Any:
        is_scheduler = hasattr(type(old), "step") and "optimizer" in getattr(old, "__dict__", ())
        slots = (vars(cls).get("__slots__") for cls in type(old).__mro__)
        is_plain = getattr(old, "__dict__", None) and not any(slots)
        # A second object that is finalized would close the files of the first.
        if not is_scheduler and (depth <= 0 or not is_plain or hasattr(type(old), "__del__")):
            return old
        base: Any = types.SimpleNamespace if isinstance(old, types.SimpleNamespace) else object
        try:
            new = self.made[id(old)] = base.__new__(type(old))
        except TypeError:  # Its class is not written in Python.
            return old
        left = depth if is_scheduler else depth - 1
        vars(new).update({key: self.own(x, left) for key, x in vars(old).items()})
        return new
