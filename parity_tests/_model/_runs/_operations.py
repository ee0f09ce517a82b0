"""The graph of a PyTorch run: its operations, and the values that pass between them."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from parity_tests._calls import function_name, map_instances

# A module, a function, and how often the module has called it before. Unlike a position, this
# names the same operation in another run that has more or fewer operations elsewhere.
Key = tuple[str, str, int]

Edit = Callable[..., Any]  # Called in place of `function(*args)`, as `edit(function, *args)`.
Edits = Mapping[Key, tuple[Edit, ...]]

RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
RESHAPES = {"view", "reshape", "flatten", "unflatten", "view_as", "reshape_as"}
REARRANGING = RESHAPES | {
    *("transpose", "permute", "swapaxes", "movedim", "t", "T", "mT", "squeeze", "unsqueeze"),
    *("expand", "expand_as", "repeat", "repeat_interleave", "tile", "contiguous", "clone"),
    *("to", "type", "type_as", "float", "double", "half", "bfloat16", "cpu", "cuda"),
    *("detach", "data", "dropout"),
}
# Built-in functions have no signature to inspect.
_SIGNATURES = {
    **dict.fromkeys(
        ("conv1d", "conv2d", "conv3d"), "input weight bias stride padding dilation groups"
    ),
    **dict.fromkeys(
        ("avg_pool1d", "avg_pool2d", "avg_pool3d"),
        "input kernel_size stride padding ceil_mode count_include_pad divisor_override",
    ),
    **dict.fromkeys(("max_pool1d", "max_pool2d", "max_pool3d"), "input kernel_size stride padding"),
    **dict.fromkeys(("softmax", "log_softmax"), "input dim"),
    **dict.fromkeys(("dropout", "alpha_dropout", "feature_dropout"), "input p training"),
    **dict.fromkeys(
        ("conv_transpose1d", "conv_transpose2d", "conv_transpose3d"),
        "input weight bias stride padding output_padding groups dilation",
    ),
    "topk": "input k dim largest",
    "linear": "input weight bias",
    "rms_norm": "input normalized_shape weight eps",
    "scaled_dot_product_attention": "query key value attn_mask dropout_p is_causal",
}


class Operand(NamedTuple):
    """Stands for a tensor among an operation's recorded arguments."""

    shape: tuple[int, ...]
    value: "Value | None"  # None for a tensor from outside the run, such as a buffer.
    constant: Any  # The tensor itself, if it is dense and depends on no parameter.

    def unwrapped(self) -> Any:
        """Return the number in a constant scalar, and any other operand as it is."""
        return self if self.constant is None or self.shape else self.constant.item()


@dataclasses.dataclass(eq=False)
class Operation:
    """One call of a PyTorch function. `position` counts the operations before it."""

    key: Key
    position: int
    line: str | None
    function: Any
    args: Any
    kwargs: Any
    inputs: list["Value"]
    outputs: list["Value"] = dataclasses.field(default_factory=list)

    @property
    def module(self) -> str:
        return self.key[0]

    @property
    def name(self) -> str:
        return self.key[1]

    @property
    def rearranges(self) -> bool:
        """Whether it only moves, repeats or copies numbers, and so leaves a fingerprint alone."""
        return self.name in REARRANGING or "dropout" in self.name

    @property
    def applies_weights(self) -> bool:
        """Whether it combines parameters with data, as `linear` does. Such a call is a layer."""
        return any(value.is_weight for value in self.inputs) and not self.outputs[0].is_weight

    @property
    def options(self) -> dict[str, Any]:
        """The recorded arguments by name, with a constant scalar tensor as its number."""
        args, kwargs = map_instances(Operand.unwrapped, (self.args, self.kwargs), Operand)
        return by_name(self.function, args, kwargs)


@dataclasses.dataclass(eq=False)
class Value:
    """An activation, which is one result of an operation, or else a parameter or an input."""

    key: Any  # The parameter's name, or the operation's key and the result's index.
    shape: tuple[int, ...]
    operation: Operation | None = None
    uses_params: bool = True  # False for a mask, say, or a table of positions.
    is_weight: bool = True  # It is computed from parameters alone, as `weight.T` is.
    is_discrete: bool = False  # It holds integers or booleans.
    fingerprint: np.ndarray | None = None
    trimmed_fingerprint: np.ndarray | None = None  # A recording keeps both. See `_last_position`.
    sketch: np.ndarray | None = None
    gradient_fingerprint: np.ndarray | None = None

    @property
    def position(self) -> int:
        return self.operation.position if self.operation else -1

    @property
    def origin(self) -> "Value":
        """The value that this one is a rearrangement of: `x` for `x.T.reshape(-1)`."""
        value = self
        while value.operation and value.operation.rearranges and value.operation.inputs:
            value = value.operation.inputs[0]
        return value


@dataclasses.dataclass(eq=False)
class Dropout:
    """One use of dropout. Its two norms tell its place, whatever the layout of its input.

    Attributes:
        size: The norm of its input. It is None inside attention or a recurrent layer.
        effect: The norm of the loss's gradient with respect to its mask, if there is a gradient.
            That is the same before and after a ReLU, just as dropout is.
        needs_gradient: Whether PyTorch's input depends on a weight that is trained.
    """

    rate: float
    line: str | None
    module: str = ""
    size: float | None = None
    effect: float | None = None
    needs_gradient: bool = False


@functools.cache
def _argument_names(function: Any) -> list[str]:
    if inspect.isfunction(function) and function_name(function) not in _SIGNATURES:
        return list(inspect.signature(function).parameters)
    return _SIGNATURES.get(function_name(function), "input").split()


def by_name(function: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """Return the arguments of a call by name, as far as their names are known."""
    return {**dict(zip(_argument_names(function), args, strict=False)), **kwargs}


def replaced(function: Any, args: Any, kwargs: Any, **changes: Any) -> tuple[Any, Any]:
    """Return the `args` and `kwargs` of a call, with the named arguments changed."""
    names = _argument_names(function)[: len(args)]
    first = [changes.pop(name, value) for name, value in zip(names, args, strict=False)]
    return (*first, *args[len(first) :]), {**kwargs, **changes}


def with_edits(edits: Edits, more: Mapping[Operation, Edit]) -> Edits:
    """Add some edits. A new one wraps those that its operation already has."""
    return {**edits, **{x.key: (*edits.get(x.key, ()), edit) for x, edit in more.items()}}
