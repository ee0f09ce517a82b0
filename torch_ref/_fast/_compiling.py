"""Keeping a step's arithmetic on Python numbers out of ``torch.compile``'s graphs."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

Result = TypeVar("Result")


def on_host(function: Callable[..., Result], *args: Any) -> Result:
    """``function(*args)`` as plain Python, even inside a compiled step.

    The compiler turns a number that changes between calls into a symbol. It then fails on some
    operations, such as a remainder, and compiles again at every step for others. This is no
    decorator, because applying ``torch.compiler.disable`` would slow every import.
    """
    if torch.compiler.is_compiling():
        return torch.compiler.disable(function)(*args)
    return function(*args)


def varying(value: Any, compiled: bool) -> Any:
    """A number that changes between steps. A compiled step gets a tensor, and so compiles once."""
    if compiled and not isinstance(value, torch.Tensor):
        return torch.tensor(value, dtype=torch.float64, device="cpu")
    return value


def where(condition: Any, if_true: Any, if_false: Any) -> Any:
    """A choice between such numbers. Unlike an ``if``, it is compiled once for both outcomes."""
    if isinstance(condition, torch.Tensor):
        return torch.where(condition, if_true, if_false)
    return if_true if condition else if_false
