"""What the functions in `CAUSES` yield, and helpers that make edits."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from parity_tests._report import Kind

from ..._runs import Edit, Operand, Operation, by_name, replaced
from ..._torch import tensors_in


class Variant(NamedTuple):
    """A guess at what the port does, in the form of edits to PyTorch's run.

    Attributes:
        tried: What the edits do, in words that follow "PyTorch", such as "without this bias".
        layers: The number of later layers that must match to prove it. With 0, its own result is
            enough. A vaguer guess needs more, since it could match an intermediate result: "without
            this bias" matches the product that a right port computes before it adds one.
        advice: More sentences for the report.
        place: The operation to report, if that is not the first suspect that is edited.
        jax_line: Its counterpart's line, if the guess knows that.
        adds_a_step: It brings in a step that PyTorch's code lacks. That may only undo one which
            the code has, as a second renormalisation undoes a factor, so it is tried late.
        is_split: JAX may compute its operation's result in parts, and so never hold the whole.
    """

    kind: Kind
    tried: str
    edits: Mapping[Operation, Edit]
    layers: int = 0
    advice: str = ""
    place: Operation | None = None
    jax_line: str | None = None
    adds_a_step: bool = False
    is_split: bool = False

    def sentence(self, what: str) -> str:
        """Say what was tried. What the port itself does cannot be seen."""
        return f"PyTorch {self.tried} gives JAX's {what}. {self.advice}".rstrip()


def rounding_advice(in_torch: float, in_jax: float) -> str:
    """Return a sentence if JAX's factor, or what it divides by, is PyTorch's in bfloat16."""
    if in_torch and in_jax:
        for exact, other in ((in_torch, in_jax), (1 / in_torch, 1 / in_jax)):
            rounded = torch.tensor(exact, dtype=torch.bfloat16).item()
            if rounded != exact and math.isclose(rounded, other, rel_tol=1e-6):
                return f"That is what rounding {exact:.6g} to bfloat16 gives."
    return ""


def changed(operation: Operation, **changes: Any) -> dict[Operation, Edit]:
    """Return the edit that changes some arguments. A callable gets all the old ones, by name."""

    def edit(call: Any, *args: Any, **kwargs: Any) -> Any:
        options = by_name(operation.function, args, kwargs)
        new = {key: x(options) if callable(x) else x for key, x in changes.items()}
        args, kwargs = replaced(operation.function, args, kwargs, **new)
        return call(*args, **kwargs)

    return {operation: edit}


def instead(operation: Operation, function: Callable[..., Any]) -> dict[Operation, Edit]:
    """Return the edit that calls a function on the operation's arguments, by name."""
    return {operation: lambda _, *a, **k: function(**by_name(operation.function, a, k))}


def on_argument(place: int | str, function: Callable[..., Any], *more: Any) -> Edit:
    """Return the edit that turns one argument, by index or keyword, into `function(it, *more)`."""

    def edit(call: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(place, str):
            return call(*args, **kwargs | {place: function(kwargs[place], *more)})
        return call(*args[:place], function(args[place], *more), *args[place + 1 :], **kwargs)

    return edit


def on_input(function: Callable[[Tensor], Tensor]) -> Edit:
    """Return the edit that replaces an operation with a function of its first argument."""
    return lambda _, x, *args, **kwargs: function(x)


def on_result(function: Callable[..., Any], *more: Any) -> Edit:
    """Return the edit that turns an operation's result into `function(it, *more)`."""
    return lambda call, *args, **kwargs: function(call(*args, **kwargs), *more)


def arguments(operation: Operation) -> Iterable[tuple[int | str, Any]]:
    """Return each argument with its index or keyword."""
    return [*enumerate(operation.args), *operation.kwargs.items()]


def argument_name(place: int | str) -> str:
    return f"argument {place + 1 if isinstance(place, int) else place}"


def constants(operation: Operation) -> Iterator[tuple[int | str, Tensor]]:
    """Yield the tensor arguments that depend on no parameter, each with its index or keyword."""
    for place, x in arguments(operation):
        if isinstance(x, Operand) and x.constant is not None and x.constant.numel():
            yield place, x.constant


def first_shape(operation: Operation) -> tuple[int, ...]:
    """Return the shape of the first tensor argument. It is () for a nested tensor."""
    operands = tensors_in((operation.args, operation.kwargs), Operand)
    return operands[0].shape if operands else ()
