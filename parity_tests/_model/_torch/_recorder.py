"""Recording a PyTorch run: each operation, its module and line, and its results' fingerprints.

The recorder also switches dropout off, and applies the edits.
"""

import collections
import contextlib
import functools
import sys
import traceback
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointFunction
from torch.utils.weak import WeakTensorKeyDictionary

from parity_tests._calls import function_name, map_instances
from parity_tests._float64 import InFloat64, cast_target, is_dense, map_tensors

from .._runs import (
    LARGE_WEIGHT,
    QUANTILES,
    REARRANGING,
    WHOLE_RUN,
    Average,
    Dropout,
    Edits,
    Operand,
    Operation,
    StopRun,
    Value,
    by_name,
    fingerprint,
    replaced,
    sketch,
    users_line,
    without_last,
)
from ._dropout import watch, without_dropout
from ._rounding import round_in_place, rounded, with_angle_error


def tensors_in(tree: Any, kind: Any = Tensor) -> list[Any]:
    """List the tensors, or the instances of `kind`, in arguments or results."""
    found: list[Any] = []
    map_instances(found.append, tuple(tree) if isinstance(tree, tuple) else tree, kind)
    return found


class Recorder(InFloat64):
    """Records one run.

    Args:
        model: Its modules and parameters give the operations and values their names.
        edits: The operations to do in another way.
        window: The positions of the operations to fingerprint. The run stops after the last.
            With None, the whole model runs and nothing gets a fingerprint.
        round_to: If not 0, round every result and gradient to so many bits.
        trim: Fingerprints leave out the last entry of the axes that are this long.
        also_trim: Likewise, for a second fingerprint of each result.
        quantiles: The number of them in a fingerprint.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        edits: Edits,
        window: range | None,
        *,
        round_to: int = 0,
        trim: int = 0,
        also_trim: int = 0,
        quantiles: int = QUANTILES,
    ) -> None:
        super().__init__(torch.float32)
        self.model, self.edits, self.window = model, edits, window
        self._round_to, self._trim, self._quantiles = round_to, trim, quantiles
        self._also_trim = also_trim
        self.operations: list[Operation] = []
        self.values = WeakTensorKeyDictionary()  # The `Value` that each live tensor holds.
        self.dropouts: list[Dropout] = []
        self.averages: dict[Tensor, list[Average]] = {}  # By the running statistic.
        self.copy_of: dict[Tensor, Tensor] = {}  # For a hook or a loss that holds the user's model.
        self.first_random: str | None = None  # The first operation that may draw random numbers.
        self.half_precision: str | None = None  # The first place that asks for it.
        self._counts: collections.Counter[tuple[str, str]] = collections.Counter()
        self._modules = [""]
        self._token = object()  # The key under which autograd's nodes hold their positions.
        for name, p in model.named_parameters():
            self.values[p] = Value(name, tuple(p.shape))

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Record what is done inside, and keep track of the module that does it."""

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
            stack.enter_context(mock.patch.object(CheckpointFunction, "apply", _run_once))
            stack.callback(self.copies.clear)
            with self:
                yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function_name(func), kwargs or {}
        half = _half_precision(name, args, kwargs)
        call, args, kwargs = self.lifted(func, args, kwargs)
        tensors = tensors_in((args, kwargs))
        values = list(map(self.value_of, tensors))
        operands, keywords = map_tensors(self._operand, (args, kwargs))
        key = self._modules[-1], name, self._counts[self._modules[-1], name]
        args, kwargs, rates = without_dropout(name, func, args, kwargs)
        if name == "rms_norm" and by_name(func, args, kwargs).get("eps") is None:
            # The default depends on the dtype, and the user's is not float64.
            args, kwargs = replaced(func, args, kwargs, eps=torch.finfo(torch.float32).eps)
        if func is torch.nn.functional.batch_norm and self.window == WHOLE_RUN:
            call = functools.partial(self._batch_norm, call)
        for edit in self.edits.get(key, ()):
            call = functools.partial(edit, call)
        with _keeping_activations():
            result = call(*args, **kwargs)
        for rate in rates:
            self.dropouts.append(use := Dropout(rate, _line(), key[0]))
            if "dropout" in name and is_dense(result):
                in_place = func.__name__.endswith("_") or bool(kwargs.get("inplace"))
                result = watch(use, result, name, in_place=in_place)
        outputs = tensors_in(args[0] if name == "setitem" else result)
        if not outputs:
            return result
        self._counts[key[:2]] += 1
        # `zeros_like(x)` and `y.type_as(x)` take only a shape or a dtype from x.
        if name.endswith("_like") or name.startswith("new_"):
            values = []
        elif name in REARRANGING:
            values = values[:1]
        line = _line()
        if half and not self.half_precision:
            self.half_precision = f"{half} at {line}"
        inputs = [value for value in values if value]
        operation = Operation(key, len(self.operations), line, func, operands, keywords, inputs)
        self._record(operation, outputs, tensors, is_weight=all(v and v.is_weight for v in values))
        return result

    def _batch_norm(self, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Do a BatchNorm, and keep what it averages into its running statistics."""
        options, result = by_name(call, args, kwargs), call(*args, **kwargs)
        if options["training"] and options["running_var"] is not None:
            x = options["input"].detach().transpose(0, 1).flatten(1)
            values = torch.stack([x.mean(1), x.var(1), x.var(1, correction=0)]).numpy(force=True)
            for name, (i, j) in {"running_mean": (0, 0), "running_var": (1, 2)}.items():
                average = Average(options["momentum"], values[i], values[j])
                self.averages.setdefault(options[name], []).append(average)
        return result

    def value_of(self, tensor: Tensor) -> Value | None:
        """Return what a tensor holds. Where no recorded operation tells, autograd's graph does.

        That is so after TorchScript, `vmap`, a module's backward hook or a write to a view.
        """
        value = self.values.get(tensor)
        if value and value.uses_params:
            return value
        inputs: list[Value] = []
        nodes: list[Any] = [tensor.grad_fn]
        seen = set()
        while nodes:
            if not (node := nodes.pop()) or node in seen:
                continue
            seen.add(node)
            if self._token in node.metadata:
                inputs += self.operations[node.metadata[self._token]].outputs
            elif hasattr(node, "variable"):
                inputs += filter(None, [self.values.get(node.variable)])
            else:
                nodes += [each for each, _ in node.next_functions]
        if any(each.uses_params for each in inputs):
            key = self._modules[-1], "unrecorded", self._counts[self._modules[-1], "unrecorded"]
            self._counts[key[:2]] += 1
            operation = Operation(key, len(self.operations), _line(), None, (), {}, inputs)
            self._record(operation, [tensor], [], is_weight=False)
        return self.values.get(tensor)

    def _operand(self, tensor: Tensor) -> Operand:
        value = self.values.get(tensor)
        is_constant = is_dense(tensor) and not (value and value.uses_params)
        return Operand(_shape(tensor), value, tensor if is_constant else None)

    def stand_in(self, x: Tensor) -> Tensor:
        x = self.copy_of.get(x, x)
        value, copy = self.values.get(x), super().stand_in(x)
        if self._round_to and copy.is_floating_point() and not x.requires_grad:
            # What was computed before the run has missed the rounding of each result.
            maker = value.operation if value else None
            if not value or (maker and maker.name in ("tensor", "as_tensor", "asarray")):
                copy = with_angle_error(copy, self._round_to)
        if value:
            self.values[copy] = value
        return copy

    def _record(
        self, operation: Operation, outputs: list[Tensor], inputs: list[Tensor], *, is_weight: bool
    ) -> None:
        name, place = operation.name, f"{operation.name} at {operation.line}"
        if name.startswith(("rand", "bernoulli", "normal", "uniform", "multinomial", "gumbel")):
            self.first_random = self.first_random or place
        uses_params = any(value.uses_params for value in operation.inputs)
        self.operations.append(operation)
        is_in_window = self.window is not None and operation.position in self.window
        for index, tensor in enumerate(outputs):
            key, shape = (operation.key, index), _shape(tensor)
            value = Value(key, shape, operation, uses_params, is_weight and uses_params)
            value.is_discrete = not (tensor.is_floating_point() or tensor.is_complex())
            operation.outputs.append(value)
            self.values[tensor] = value
            node: Any = tensor.grad_fn
            if node:
                node.metadata[self._token] = operation.position
            if operation.rearranges or tensor.dtype != torch.float64 or not is_dense(tensor):
                continue
            if self._round_to:
                is_activation = uses_params and not is_weight
                round_in_place(tensor, inputs, self._round_to, is_activation=is_activation)
            if value.is_weight and tensor.numel() > LARGE_WEIGHT:
                continue
            if is_in_window:
                numbers = tensor[without_last(shape, self._trim)].numpy(force=True)
                value.fingerprint = fingerprint(numbers, self._quantiles)
                value.sketch = sketch(numbers, 257)
                if self._also_trim:
                    numbers = np.asarray(numbers[without_last(shape, self._also_trim)])
                    value.trimmed_fingerprint = fingerprint(numbers, self._quantiles)
            if not tensor.is_leaf and (is_in_window or self._round_to):
                tensor.register_hook(functools.partial(self._on_gradient, value))
        if self.window is not None and len(self.operations) >= self.window.stop:
            raise StopRun

    def _on_gradient(self, value: Value, gradient: Tensor | None) -> Tensor | None:
        if gradient is None or gradient.layout != torch.strided:
            return gradient
        if self.window is not None:
            value.gradient_fingerprint = fingerprint(gradient.numpy(force=True), self._quantiles)
        return rounded(gradient, self._round_to) if self._round_to else gradient


def _line() -> str | None:
    frames = traceback.walk_stack(sys._getframe(1))
    return users_line((frame.f_code.co_filename, number) for frame, number in frames)


def _run_once(function: Any, _: bool, *args: Any) -> Any:
    """Stand for a reentrant checkpoint, which has a gradient only if an argument needs one."""
    has_gradient = any(isinstance(x, Tensor) and x.requires_grad for x in args)
    with torch.set_grad_enabled(has_gradient and torch.is_grad_enabled()):
        return function(*args)


def _keeping_activations() -> contextlib.ExitStack:
    """Return a context in which the other kind of checkpoint has no need to run its block again."""
    stack = contextlib.ExitStack()
    with contextlib.suppress(RuntimeError):  # `torch.func.grad` allows no hooks, nor checkpoints.
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x))
    return stack


def _half_precision(name: str, args: Any, kwargs: Any) -> str | None:
    """Return the half precision in which a call would really run, if it would."""
    for device in ("cpu", "cuda"):
        if torch.is_autocast_enabled(device):
            return f"autocast to {torch.get_autocast_dtype(device)}"
    dtypes = cast_target(name, args, kwargs), *tensors_in((args, kwargs), torch.dtype)
    return next((str(x) for x in dtypes if x in (torch.float16, torch.bfloat16)), None)


def _shape(tensor: Tensor) -> tuple[int, ...]:
    return () if tensor.is_nested else tuple(tensor.shape)
