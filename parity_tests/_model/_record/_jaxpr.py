"""Running a JAX function one operation at a time, in float64, and watching each result.

The commonest operations are done by NumPy, since XLA would compile each one.
"""

import contextlib
import dataclasses
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from parity_tests._float64 import Interpreter, inner_jaxprs, is_float, wide, widened

from ._source_lines import users_line

_REARRANGING = {"reshape", "transpose", "squeeze", "broadcast_in_dim", "convert_element_type"}


def _dot(a: Any, b: Any, *, dimension_numbers: Any, **_: Any) -> Any:
    def matrices(x: Any, summed: Any, batch: Any) -> tuple[Any, list[int]]:
        free = [axis for axis in range(x.ndim) if axis not in (*summed, *batch)]
        sizes = [math.prod(x.shape[axis] for axis in axes) for axes in (batch, free, summed)]
        return x.transpose(*batch, *free, *summed).reshape(sizes), [x.shape[i] for i in free]

    (summed_a, summed_b), (batch_a, batch_b) = dimension_numbers
    (left, rows), (right, columns) = matrices(a, summed_a, batch_a), matrices(b, summed_b, batch_b)
    return (left @ right.mT).reshape([a.shape[axis] for axis in batch_a] + rows + columns)


def _broadcast(x: Any, *, shape: Any, broadcast_dimensions: Any, **_: Any) -> Any:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    return np.broadcast_to(x.reshape([sizes.get(axis, 1) for axis in range(len(shape))]), shape)


def _without_params(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *arrays, **_: function(*arrays)


# NumPy's forms of primitives, for any dtype and then for those that give floats.
_ON_ANY: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda *xs, dimension, **_: np.concatenate(xs, dimension),
    "reshape": lambda x, new_sizes, dimensions, **_: (
        x if dimensions is None else x.transpose(dimensions)
    ).reshape(new_sizes),
    "select_n": lambda which, *cases, **_: np.choose(which, cases),
    "slice": lambda x, start_indices, limit_indices, strides, **_: x[
        tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))
    ],
    "squeeze": lambda x, dimensions, **_: x.squeeze(tuple(dimensions)),
    "transpose": lambda x, permutation, **_: x.transpose(permutation),
    **{
        name: _without_params(getattr(operator, name))
        for name in ("eq", "ne", "lt", "le", "gt", "ge")
    },
}
_ON_FLOATS: dict[str, Callable[..., Any]] = {
    "convert_element_type": lambda x, **_: x,
    "dot_general": _dot,
    "integer_pow": lambda x, y, **_: x**y,
    "logistic": lambda x, **_: 1 / (1 + np.exp(-x)),
    "reduce_max": lambda x, axes, **_: x.max(tuple(axes), initial=-np.inf),
    "reduce_sum": lambda x, axes, **_: x.sum(tuple(axes)),
    "rsqrt": lambda x, **_: 1 / np.sqrt(x),
    "add_any": _without_params(np.add),
    "div": _without_params(np.divide),
    "max": _without_params(np.maximum),
    "min": _without_params(np.minimum),
    **{name: _without_params(getattr(operator, name)) for name in ("add", "sub", "mul", "neg")},
    **{
        name: _without_params(getattr(np, name))
        for name in ("exp", "log", "sqrt", "square", "tanh")
    },
}


class Site(NamedTuple):
    """Where a JAX operation is in the program."""

    equations: tuple[Any, ...]  # The enclosing `jit`s and `scan`s, and last the operation itself.
    is_backward: bool = False  # Whether it comes after the loss.

    @property
    def line(self) -> str | None:
        """The user's line, or else that of the nearest enclosing `jit` or `scan` that has one."""
        for equation in reversed(self.equations):
            frames = getattr(equation.source_info.traceback, "frames", [])
            if line := users_line((frame.file_name, frame.line_num) for frame in frames):
                return line
        return None


# Called with each float array that is computed, its site, and the operation's scalar inputs.
Watcher = Callable[[np.ndarray, Site, list[float]], None]


@dataclasses.dataclass
class _NumPyInterpreter(Interpreter):
    watcher: Watcher | None
    flip_random_bits: bool
    backward: set[Any]  # The outermost equations that come after the loss.

    def compute(self, equation: Any, inputs: list[Any], path: tuple[Any, ...]) -> list[Any]:
        name, params = equation.primitive.name, equation.params
        if name == "cond":
            return self.run(params["branches"][int(inputs[0])], inputs[1:], path)
        if name == "scan" and params["length"]:
            outputs = self._scan(equation, inputs, path)
        elif name == "while" and not params["cond_jaxpr"].out_avals[0].shape:
            outputs = self._while(params, inputs, path)
        else:
            outputs = self._primitive(equation, inputs, path)
        if self.watcher and not (name in _REARRANGING and is_float(inputs[0])):
            scalars = [float(x) for x in inputs if is_float(x) and not x.ndim]
            for output in filter(is_float, outputs):
                self.watcher(output, Site(path, path[0] in self.backward), scalars)
        return outputs

    def _primitive(self, equation: Any, inputs: list[Any], path: tuple[Any, ...]) -> list[Any]:
        name, params = equation.primitive.name, equation.params
        if all(isinstance(x, np.ndarray) and x.dtype.kind in "biuf" for x in inputs):
            if name in _ON_ANY:
                return [widened(_ON_ANY[name](*inputs, **params))]
            if name in _ON_FLOATS and wide(equation.outvars[0].aval.dtype) == np.float64:
                floats = (x.astype(np.float64, copy=False) for x in inputs)
                return [widened(_ON_FLOATS[name](*floats, **params))]
        outputs = super().compute(equation, inputs, path)
        return [~x for x in outputs] if name == "random_bits" and self.flip_random_bits else outputs

    def _scan(self, equation: Any, inputs: list[Any], path: tuple[Any, ...]) -> list[Any]:
        params = equation.params
        if "num_carry" in params:
            first, second = params["num_consts"], params["num_consts"] + params["num_carry"]
            constants, carry, rows = inputs[:first], inputs[first:second], inputs[second:]
        else:  # Later versions of JAX describe the three groups by a tree.
            constants, carry, rows = map(list, params["ft_in"].update(inputs).unpack())
        columns: list[list[Any]] = [[] for _ in equation.outvars[len(carry) :]]
        order = slice(None, None, -1 if params["reverse"] else 1)
        for i in range(params["length"])[order]:
            outputs = self.run(params["jaxpr"], [*constants, *carry, *(x[i] for x in rows)], path)
            carry = outputs[: len(carry)]
            for column, row in zip(columns, outputs[len(carry) :], strict=True):
                column.append(row)
        return [*carry, *(_stack(x[order]) for x in columns)]

    def _while(self, params: Any, inputs: list[Any], path: tuple[Any, ...]) -> list[Any]:
        first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        carry = inputs[second:]
        while self.run(params["cond_jaxpr"], [*inputs[:first], *carry], path)[0]:
            carry = self.run(params["body_jaxpr"], [*inputs[first:second], *carry], path)
        return carry


def _stack(rows: list[Any]) -> Any:
    return np.stack(rows) if isinstance(rows[0], np.ndarray) else jnp.stack(rows)  # Or keys.


def _sites(jaxpr: Any, within: tuple[Any, ...] = ()) -> Iterator[Site]:
    for equation in jaxpr.eqns:
        yield Site((*within, equation))
        for inner in inner_jaxprs(equation.params):
            yield from _sites(inner, (*within, equation))


def host_platform() -> str:
    """Return the CPU if JAX may use it, since every CPU has float64."""
    platforms = jax.config.values["jax_platforms"]
    return "cpu" if not platforms or "cpu" in platforms else jax.default_backend()


@contextlib.contextmanager
def host(*, x64: bool = True) -> Iterator[None]:
    """Have JAX work on `host_platform()`, and by default in float64."""
    with jax.enable_x64(x64), jax.default_device(jax.local_devices(backend=host_platform())[0]):
        yield


class JaxProgram:
    """A function of arrays, traced for their shapes. Its first result must be the loss.

    It is traced in float64. If that fails, as when a `scan` starts from a float32 carry, it is
    traced in float32, which rounds only its constants.
    """

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        def trace(*, x64: bool) -> Any:
            with host(x64=x64):
                return jax.make_jaxpr(function, return_shape=True)(*arguments)

        try:
            traced = trace(x64=True)
        except Exception:  # From the user's code. If the dtype is not the reason, it comes again.
            traced = None
        self._closed, shapes = traced or trace(x64=False)
        self._results = jax.tree.structure(shapes)
        jaxpr = self._closed.jaxpr
        ends = [i for i, each in enumerate(jaxpr.eqns) if jaxpr.outvars[0] in each.outvars]
        self._backward = set(jaxpr.eqns[max(ends, default=-1) + 1 :])

    def random_site(self) -> Site | None:
        """Return the first operation that draws random numbers."""
        sites = _sites(self._closed.jaxpr)
        return next((s for s in sites if s.equations[-1].primitive.name == "random_bits"), None)

    def half_precision(self) -> tuple[str, Site] | None:
        """Return the first dtype below float32 that the program computes in, and where."""
        for site in _sites(self._closed.jaxpr):
            for variable in site.equations[-1].outvars:
                dtype = getattr(variable.aval, "dtype", np.dtype(bool))
                if wide(dtype) == np.float64 and dtype.itemsize < 4:
                    return str(dtype), site
        return None

    def __call__(
        self, *arguments: Any, watcher: Watcher | None = None, flip_random_bits: bool = False
    ) -> Any:
        """Return the results in NumPy. `flip_random_bits` changes every random number."""
        pairs = zip(jax.tree.leaves(arguments), self._closed.in_avals, strict=True)
        inputs = [np.asarray(x, wide(traced.dtype)) for x, traced in pairs]
        with host(), np.errstate(all="ignore"):
            interpreter = _NumPyInterpreter(watcher, flip_random_bits, self._backward)
            results = interpreter.run(self._closed, inputs, ())
        return jax.tree.unflatten(self._results, results)
