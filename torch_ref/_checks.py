"""Checks of hyperparameters and tensors.

A rule takes an argument's name and value. It returns the value in the form to store, or raises.
"""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor

Rule = Callable[[str, Any], Any]


def number(allowed: str, accepts: Callable[[float], bool]) -> Rule:
    """A real number or a one-element tensor. NaN fails any comparison in ``accepts``."""

    def rule(name: str, value: Any) -> Any:
        is_tensor = isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex()
        if isinstance(value, bool) or not (is_tensor or isinstance(value, Real)):
            raise TypeError(f"{name} must be {allowed}, got {value!r}")
        if not accepts(value.item() if is_tensor else value):
            raise ValueError(f"{name} must be {allowed}, got {value!r}")
        if is_tensor:
            return value.squeeze() if value.ndim else value
        return float(value)  # A NumPy scalar would stop `torch.load(weights_only=True)`.

    return rule


non_negative = number("a finite number >= 0", lambda x: 0 <= x < math.inf)
positive = number("a finite number > 0", lambda x: 0 < x < math.inf)
fraction = number("a number in [0, 1]", lambda x: 0 <= x <= 1)
beta = number("a number in [0, 1)", lambda x: 0 <= x < 1)


def integer(least: int) -> Rule:
    whole = number(f"an integer >= {least}", lambda x: x >= least and x % 1 == 0)
    return lambda name, value: int(whole(name, value))


def optional(rule: Rule) -> Rule:
    return lambda name, value: None if value is None else rule(name, value)


def one_of(choices: Collection[str]) -> Rule:
    """A name, in any letter case."""

    def rule(name: str, value: Any) -> str:
        if not isinstance(value, str) or value.lower() not in choices:
            raise ValueError(f"{name} must be one of {', '.join(choices)}, got {value!r}")
        return value.lower()

    return rule


def flag(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def betas(name: str, value: Any) -> tuple[Any, ...]:
    pair = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else ()
    if len(pair) != 2:
        raise TypeError(f"{name} must be a pair of numbers in [0, 1), got {value!r}")
    return tuple(beta(f"{name}[{index}]", entry) for index, entry in enumerate(pair))


def options(rules: Mapping[str, Rule], values: Mapping[str, Any]) -> dict[str, Any]:
    """Apply each rule to the value of the same name, if there is one."""
    return {name: rule(name, values[name]) for name, rule in rules.items() if name in values}


def dense_and_real(name: str, tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        if tensor.layout != torch.strided or not tensor.is_floating_point():
            found = tensor.dtype if tensor.layout == torch.strided else tensor.layout
            raise TypeError(
                f"{name} must be dense, real floating-point tensors, "
                f"got {found} of shape {tuple(tensor.shape)}"
            )


def trainable(params: Iterable[Tensor]) -> None:
    """Check an optimizer's parameters. A frozen one may be anything: a step only skips it."""
    dense_and_real("params", (param for param in params if param.requires_grad))


def leaves(params: Collection[Tensor], grads: Collection[Tensor], **state: Collection[Any]) -> None:
    """Check the lists given to a functional step."""
    for name, tensors in {"grads": grads, **state}.items():
        if len(tensors) != len(params):
            raise ValueError(f"{name} must have {len(params)} entries, got {len(tensors)}")
    dense_and_real("params", params)
    dense_and_real("grads", grads)


def step_options(**values: Any) -> None:
    """Check the options of a functional step. A tensor is not read back from its device."""
    for name, value in values.items():
        if not isinstance(value, Tensor):
            (beta if name.startswith("beta") else non_negative)(name, value)
