"""What a cause is given, what it yields, and the edits that variants are made of."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor

from parity_tests._report import Kind

from .._torch_tape import Edit, Operand, Operation, named, replaced, tensors_in


class Scene(NamedTuple):
    """Where a difference begins.

    Attributes:
        suspects: The first operation whose result is not harmless, and a few that follow it.
        sources: What their inputs were made by, as far back as the last weights.
        numbers: The scalars that JAX uses near that place.
        operations: The whole run.
    """

    suspects: list[Operation]
    sources: list[Operation]
    numbers: list[float]
    operations: list[Operation]

    def among(self, *names: str, sources: bool = False) -> Iterator[Operation]:
        """Yield the suspects, and the sources if asked, whose names begin like one of these."""
        operations = self.suspects + self.sources * sources
        return (operation for operation in operations if operation.name.startswith(names))

    def others(self, value: float, low: float, high: float, *usual: float) -> list[float]:
        """Return the numbers in a range that JAX may have in place of `value`."""
        numbers = {f"{x:.7g}": x for x in (*self.numbers, *usual) if low <= x <= high}
        return [x for x in numbers.values() if not math.isclose(x, value, rel_tol=1e-5)]


class Variant(NamedTuple):
    """PyTorch's operations as a port might do them.

    Attributes:
        layers: The number of later layers that must agree to confirm it. With 0, a twin for its own
            result is enough. A vaguer guess needs more, since its result could be a mere step on
            JAX's way, as a product is before its bias.
    """

    kind: Kind
    text: str
    edits: dict[Operation, Edit]
    layers: int = 0


def changed(operation: Operation, **changes: Any) -> dict[Operation, Edit]:
    """Return the edit that changes some arguments. A function makes one from all, by name."""

    def edit(call: Any, *args: Any, **kwargs: Any) -> Any:
        options = named(operation.function, args, kwargs)
        new = {key: x(options) if callable(x) else x for key, x in changes.items()}
        args, kwargs = replaced(operation.function, args, kwargs, **new)
        return call(*args, **kwargs)

    return {operation: edit}


def instead(operation: Operation, function: Callable[..., Any]) -> dict[Operation, Edit]:
    """Return the edit that calls a function on the operation's arguments, by name."""
    return {operation: lambda _, *a, **k: function(**named(operation.function, a, k))}


def on_argument(place: int | str, function: Callable[[Any], Any]) -> Edit:
    """Return the edit that applies a function to one argument, by its index or keyword."""

    def edit(call: Any, *args: Any, **kwargs: Any) -> Any:
        args = tuple(function(x) if i == place else x for i, x in enumerate(args))
        return call(*args, **{key: function(x) if key == place else x for key, x in kwargs.items()})

    return edit


def on_input(function: Callable[[Tensor], Tensor]) -> Edit:
    """Return the edit that replaces an operation with a function of its first argument."""
    return lambda _, x, *args, **kwargs: function(x)


def on_result(function: Callable[[Any], Any]) -> Edit:
    """Return the edit that applies a function to an operation's result."""
    return lambda call, *args, **kwargs: function(call(*args, **kwargs))


def arguments(operation: Operation) -> Iterable[tuple[int | str, Any]]:
    """Return each argument with its index or keyword."""
    return [*enumerate(operation.args), *operation.kwargs.items()]


def constants(operation: Operation) -> Iterator[tuple[int | str, Tensor]]:
    """Yield the tensor arguments that depend on no parameter."""
    for place, x in arguments(operation):
        if isinstance(x, Operand) and x.constant is not None:
            yield place, x.constant


def first_shape(operation: Operation) -> tuple[int, ...]:
    """Return the shape of the first tensor argument."""
    operands = tensors_in((operation.args, operation.kwargs), Operand)
    return operands[0].shape if operands else ()
