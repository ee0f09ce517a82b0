"""Recording what a PyTorch model does: each operation, its place, and a summary of its results.

The tape also keeps every operation in float64, switches dropout off, and can do an operation in
another way or round its results.
"""

import collections
import contextlib
import dataclasses
import functools
import inspect
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ._rounding import blurred, round_in_place, rounded
from ._sources import users_line
from ._twins import fingerprint, sketch, without_last

Key = tuple[str, str, int]  # A module, an operation, and how often the module has done it before.
Edit = Callable[..., Any]  # Takes the operation's function and then its arguments.
Edits = Mapping[Key, tuple[Edit, ...]]

_WIDER = {torch.float32: torch.float64, torch.complex64: torch.complex128}
_HALVES = (torch.float16, torch.bfloat16)
LARGE_WEIGHT = 2**16  # What is made of weights alone is not summarised above this size.
RESHAPES = {"view", "reshape", "flatten", "unflatten", "view_as", "reshape_as"}
_REARRANGING = RESHAPES | {
    *("transpose", "permute", "swapaxes", "movedim", "t", "T", "mT", "squeeze", "unsqueeze"),
    *("expand", "expand_as", "repeat", "repeat_interleave", "tile", "contiguous", "clone"),
    *("to", "type", "type_as", "float", "double", "cpu", "cuda", "detach", "data", "dropout"),
}
# The arguments of built-in functions, which cannot be asked for them.
_ARGUMENTS = {
    **dict.fromkeys(
        ("conv1d", "conv2d", "conv3d"), "input weight bias stride padding dilation groups"
    ),
    **dict.fromkeys(
        ("avg_pool1d", "avg_pool2d", "avg_pool3d"),
        "input kernel_size stride padding ceil_mode count_include_pad divisor_override",
    ),
    **dict.fromkeys(("max_pool1d", "max_pool2d", "max_pool3d"), "input kernel_size stride padding"),
    **dict.fromkeys(("softmax", "log_softmax"), "input dim"),
    **dict.fromkeys(("dropout", "alpha_dropout", "feature_dropout"), "input p"),
    "linear": "input weight bias",
    "rms_norm": "input normalized_shape weight eps",
    "scaled_dot_product_attention": "query key value attn_mask dropout_p is_causal",
}
RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")


class Operand(NamedTuple):
    """What is kept of a tensor that an operation was given."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    value: "Value | None"  # None if no operation made it.
    constant: Tensor | None  # The tensor itself, if it depends on no parameter.


@dataclasses.dataclass(eq=False)
class Operation:
    """One call of a PyTorch function."""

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
        return self.name in _REARRANGING or "dropout" in self.name

    @property
    def has_weights(self) -> bool:
        """Whether it brings a parameter to bear on the data."""
        return {value.is_weight for value in self.inputs if value.depends} == {True, False} or (
            any(value.is_weight for value in self.inputs) and not self.outputs[0].is_weight
        )

    @property
    def options(self) -> dict[str, Any]:
        return named(self.function, self.args, self.kwargs)


@dataclasses.dataclass(eq=False)
class Value:
    """A parameter, or one result of an operation."""

    key: Any  # The parameter's name, or the operation's key and the result's index.
    shape: tuple[int, ...]
    operation: Operation | None = None
    depends: bool = True  # On a parameter.
    is_weight: bool = True  # It is made of parameters alone.
    summary: np.ndarray | None = None  # Its fingerprint.
    sketch: np.ndarray | None = None
    gradient: np.ndarray | None = None  # The fingerprint of the loss's gradient at it.

    @property
    def position(self) -> int:
        return self.operation.position if self.operation else -1


class Enough(BaseException):
    """Ends a run whose remainder is of no interest."""


def _name(function: Any) -> str:
    name = getattr(function, "__name__", str(function))
    name = getattr(function.__self__, "__name__", name) if name == "__get__" else name
    return name.strip("_")


@functools.cache
def _parameters(function: Any) -> list[str]:
    if inspect.isfunction(function) and _name(function) not in _ARGUMENTS:
        return list(inspect.signature(function).parameters)
    return _ARGUMENTS.get(_name(function), "input").split()


def named(function: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """Return the arguments of a call by name, as far as their names are known."""
    return {**dict(zip(_parameters(function), args, strict=False)), **kwargs}


def replaced(function: Any, args: Any, kwargs: Any, **changes: Any) -> tuple[Any, Any]:
    """Return the arguments of a call with some of them changed."""
    names = _parameters(function)[: len(args)]
    first = [changes.pop(name, value) for name, value in zip(names, args, strict=False)]
    return (*first, *args[len(first) :]), {**kwargs, **changes}


def on_tensors(function: Callable[[Any], Any], tree: Any, kind: Any = Tensor) -> Any:
    """Apply a function to the tensors among some arguments or results."""
    if type(tree) is dict:
        return {key: on_tensors(function, value, kind) for key, value in tree.items()}
    if isinstance(tree, kind):
        return function(tree)
    if type(tree) in (tuple, list):
        return type(tree)(on_tensors(function, each, kind) for each in tree)
    return tree


def tensors_in(tree: Any, kind: Any = Tensor) -> list[Any]:
    """List the tensors among some arguments or results."""
    found: list[Any] = []
    on_tensors(found.append, tuple(tree) if isinstance(tree, tuple) else tree, kind)
    return found


class Tape(TorchFunctionMode):
    """Records one run.

    Args:
        model: The model, whose modules and parameters give things their names.
        edits: The operations to do in another way.
        watch: The positions of the operations whose results are summarised. The run ends after.
        bits: If not 0, round every result and gradient to so many binary digits.
        length: Fingerprints leave out the last entry of the axes that are this long.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        edits: Edits,
        watch: range | None,
        *,
        bits: int = 0,
        length: int = 0,
    ) -> None:
        super().__init__()
        self.model, self.edits, self.watch, self.bits = model, edits, watch, bits
        self._length = length
        self.operations: list[Operation] = []
        self.dropout: set[float] = set()
        self.random: str | None = None  # The first operation that may draw random numbers.
        self._counts: collections.Counter[tuple[str, str]] = collections.Counter()
        self._modules = [""]
        self._known: dict[int, tuple[Any, Value]] = {}
        for name, p in model.named_parameters():
            self.remember(p, Value(name, tuple(p.shape)))

    def remember(self, tensor: Tensor, value: Value) -> None:
        """Say which value a tensor now holds."""
        self._known[id(tensor)] = weakref.ref(tensor), value

    def value_of(self, tensor: Tensor) -> Value | None:
        """Return the value that a tensor holds, if it is known."""
        reference, value = self._known.get(id(tensor), (lambda: None, None))
        return value if reference() is tensor else None

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Record what is done inside."""

        def enter(name: str, *_: Any) -> None:
            self._modules.append(name)

        def leave(*_: Any) -> None:
            self._modules.pop()

        with contextlib.ExitStack() as stack:
            for name, module in self.model.named_modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    hook = functools.partial(enter, name)
                    stack.enter_context(module.register_forward_pre_hook(hook, prepend=True))
                    stack.enter_context(module.register_forward_hook(leave, always_call=True))
            if "torch._dynamo" in sys.modules:  # Otherwise nothing is compiled.
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            with self:
                yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs, originals = _name(func), kwargs or {}, tensors_in((args, kwargs))
        values = list(map(self.value_of, originals))
        operands, keywords = on_tensors(self._operand, (args, kwargs))
        key = self._modules[-1], name, self._counts[self._modules[-1], name]
        asks_float32 = torch.float32 in tensors_in((args, kwargs), torch.dtype)
        call = Tensor.double if func is Tensor.float else func
        if name not in ("dtype", "device", "shape", "size", "dim", "ndim"):
            args, kwargs = on_tensors(self._widened, (args, kwargs), Tensor | torch.dtype)
        args, kwargs = self._settled(name, func, args, kwargs)
        for edit in self.edits.get(key, ()):
            call = functools.partial(edit, call)
        # With these hooks a checkpointed block keeps its activations, and is not run again.
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x):
            result = call(*args, **kwargs)
        narrows = func is Tensor.float or (name in ("to", "type") and asks_float32)
        if narrows and isinstance(result, Tensor) and result is args[0] and result.requires_grad:
            result = result.clone()  # The cast would have made a copy, which may be written to.
        outputs = tensors_in(args[0] if name == "setitem" else result)
        if not outputs:
            return result
        self._counts[key[:2]] += 1
        if name.endswith("_like") or name.startswith("new_"):
            values = []
        elif name in _REARRANGING:
            values = values[:1]
        frames = traceback.walk_stack(sys._getframe(1))
        line = users_line((frame.f_code.co_filename, number) for frame, number in frames)
        inputs = [value for value in values if value]
        operation = Operation(key, len(self.operations), line, func, operands, keywords, inputs)
        self._record(
            operation, outputs, originals, is_weight=all(v and v.is_weight for v in values)
        )
        return result

    def _operand(self, tensor: Tensor) -> Operand:
        value = self.value_of(tensor)
        constant = None if value and value.depends else tensor
        shape = () if tensor.is_nested else tuple(tensor.shape)
        return Operand(shape, tensor.dtype, value, constant)

    def _widened(self, x: Any) -> Any:
        if isinstance(x, torch.dtype):
            return _WIDER.get(x, x)
        if x.dtype in _WIDER or x.dtype in _HALVES:
            x = x.to(_WIDER.get(x.dtype, torch.float64))
        maker = value.operation if (value := self.value_of(x)) else None
        is_given = not value or (maker and maker.name in ("tensor", "as_tensor", "asarray"))
        is_table = self.bits and is_given and x.dtype == torch.float64 and not x.requires_grad
        return blurred(x, self.bits) if is_table else x

    def _settled(self, name: str, function: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """Switch dropout off, and fix a default that depends on the dtype."""
        if name in RECURRENT:  # The rate is the only float, in both forms of the call.
            self.dropout |= {each for each in args if isinstance(each, float) and each}
            return tuple(0.0 if isinstance(each, float) else each for each in args), kwargs
        if "dropout" in name or "attention" in name:
            options = named(function, args, kwargs)
            rate = "p" if "dropout" in name else "dropout_p"
            if options.get(rate):
                self.dropout.add(float(options[rate]))
                return replaced(function, args, kwargs, **{rate: 0.0})
        if name == "rms_norm" and named(function, args, kwargs).get("eps") is None:
            return replaced(function, args, kwargs, eps=torch.finfo(torch.float32).eps)
        return args, kwargs

    def _record(
        self, operation: Operation, outputs: list[Tensor], inputs: list[Tensor], *, is_weight: bool
    ) -> None:
        name, place = operation.name, f"{operation.name} at {operation.line}"
        if name.startswith(("rand", "bernoulli", "normal", "uniform", "multinomial", "gumbel")):
            self.random = self.random or place
        depends = any(value.depends for value in operation.inputs)
        if depends and any(tensor.dtype in _HALVES for tensor in outputs):
            raise ValueError(
                f"the PyTorch model fixes its dtype: {place} gives {outputs[0].dtype}. Build it in "
                "float32 for this check"
            )
        self.operations.append(operation)
        is_watched = self.watch is not None and operation.position in self.watch
        for index, tensor in enumerate(outputs):
            shape = () if tensor.is_nested else tuple(tensor.shape)
            value = Value((operation.key, index), shape, operation, depends, is_weight and depends)
            operation.outputs.append(value)
            self.remember(tensor, value)
            if tensor.dtype != torch.float64 or tensor.layout != torch.strided:
                continue
            if self.bits and not operation.rearranges:
                round_in_place(tensor, inputs, self.bits, is_activation=depends and not is_weight)
            if operation.rearranges or (value.is_weight and tensor.numel() > LARGE_WEIGHT):
                continue
            if is_watched:
                numbers = tensor[without_last(shape, self._length)].numpy(force=True)
                value.summary, value.sketch = fingerprint(numbers), sketch(numbers, 257)
            if not tensor.is_leaf and (is_watched or self.bits):
                tensor.register_hook(functools.partial(self._on_gradient, value))
        if self.watch is not None and len(self.operations) >= self.watch.stop:
            raise Enough

    def _on_gradient(self, value: Value, gradient: Tensor | None) -> Tensor | None:
        if gradient is None or gradient.layout != torch.strided:
            return gradient
        if self.watch is not None:
            value.gradient = fingerprint(gradient.numpy(force=True))
        return rounded(gradient, self.bits) if self.bits else gradient
