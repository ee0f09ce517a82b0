"""Running a JAX function one operation at a time, in float64, and watching each result.

The commonest operations are done by NumPy, since XLA would compile each one.
"""

import contextlib
import dataclasses
import functools
import itertools
import math
import operator
import traceback
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from parity_tests._interpreter import (
    Interpreter,
    inner_jaxprs,
    is_float,
    manual_axes,
    scan_inputs,
    wide,
    widened,
)

from ._shards import Axes, Shards, assembled, collective, mesh_axes, on_each, split
from ._source_lines import users_line

REARRANGING_PRIMITIVES = {
    "reshape",
    "transpose",
    "squeeze",
    "broadcast_in_dim",
    "convert_element_type",
}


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
    feeds_loss: bool = True  # Some operations before the loss serve only the gradient.

    @property
    def name(self) -> str:
        name = str(self.equations[-1].primitive.name)
        if name == "scatter-add":  # JAX differentiates `.at[].set` by rewriting it with these.
            frames = (getattr(x.source_info.traceback, "frames", []) for x in self.equations)
            if any(x.function_name == "_IndexUpdateRef.set" for each in frames for x in each):
                return "scatter"
        return name

    @property
    def label(self) -> Any:
        """What `checkpoint_name` calls the value, if that is the operation."""
        equation = self.equations[-1]
        return equation.params["name"] if equation.primitive.name == "name" else None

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
    feeding: set[Any]  # The equations, at any depth, from which the loss is computed.
    exact: dict[float, float]  # What some constants in half precision stand for.
    mesh: Axes = dataclasses.field(default_factory=dict)  # Inside a `shard_map`.

    def load(self, value: Any) -> Any:
        if isinstance(value, np.ndarray) and not value.ndim and _is_half(value):
            return np.asarray(self.exact.get(float(value), float(value)))
        return widened(value)

    def apply(self, equation: Any, inputs: list[Any], path: tuple[Any, ...]) -> list[Any]:
        if equation.primitive.name == "name":
            self._watch(inputs, [], path)
        return super().apply(equation, inputs, path)

    def _watch(self, outputs: list[Any], inputs: list[Any], path: tuple[Any, ...]) -> None:
        if self.watcher:
            scalars = [float(x) for x in inputs if is_float(x) and not x.ndim]
            site = Site(path, path[0] in self.backward, path[-1] in self.feeding)
            for x in filter(_holds_floats, outputs):
                whole = np.stack(x) if isinstance(x, Shards) else x
                self.watcher(whole, site, scalars)

    def compute(self, equation: Any, inputs: list[Any], path: tuple[Any, ...]) -> list[Any]:
        name, params = equation.primitive.name, equation.params
        if name == "cond" and not isinstance(inputs[0], Shards):
            return self.run(params["branches"][int(inputs[0])], inputs[1:], path)
        if name == "scan" and params["length"]:
            outputs = self._scan(equation, inputs, path)
        elif mesh_axes(params):
            outputs = self._collective(equation, inputs, path)
        elif any(isinstance(x, Shards) for x in inputs):
            alone = dataclasses.replace(self, watcher=None, mesh={})
            outputs = on_each(lambda *each: alone.compute(equation, list(each), path), inputs)
        elif name == "shard_map":
            outputs = self._shard_map(equation, inputs, path)
        elif name == "while" and not params["cond_jaxpr"].out_avals[0].shape:
            outputs = self._while(params, inputs, path)
        else:
            outputs = self._primitive(equation, inputs, path)
        if not (name in REARRANGING_PRIMITIVES and _holds_floats(inputs[0])):
            self._watch(outputs, inputs, path)
        return outputs

    def _shard_map(self, equation: Any, inputs: list[Any], path: tuple[Any, ...]) -> list[Any]:
        params = equation.params
        names = manual_axes(params)
        mesh = {name: size for name, size in params["mesh"].shape.items() if name in names}
        inputs = [split(x, spec, mesh) for x, spec in zip(inputs, params["in_specs"], strict=True)]
        outputs = dataclasses.replace(self, mesh=mesh).run(params["jaxpr"], inputs, path)
        results = zip(outputs, params["out_specs"], strict=True)
        return [assembled(x, spec, mesh) for x, spec in results]

    def _collective(self, equation: Any, inputs: list[Any], path: tuple[Any, ...]) -> list[Any]:
        name = equation.primitive.name
        if (outputs := collective(name, equation.params, inputs, self.mesh)) is None:
            raise ValueError(
                f"the checker cannot do the {name} between devices at {Site(path).line}. Give it "
                "the loss without shard_map"
            )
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
        constants, carry, rows = scan_inputs(params, inputs)
        length, columns = params["length"], dict[int, Any]()
        for i in range(length)[:: -1 if params["reverse"] else 1]:
            row = on_each(functools.partial(_row, i), rows)
            outputs = self.run(params["jaxpr"], [*constants, *carry, *row], path)
            carry = outputs[: len(carry)]
            for number, x in enumerate(outputs[len(carry) :]):
                if number not in columns:  # Stacking at the end would hold the gradients twice.
                    is_plain = isinstance(x, np.ndarray) and not self.mesh
                    columns[number] = np.empty((length, *x.shape), x.dtype) if is_plain else {}
                columns[number][i] = x
        return [*carry, *map(_stacked, columns.values())]

    def _while(self, params: Any, inputs: list[Any], path: tuple[Any, ...]) -> list[Any]:
        first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        carry = inputs[second:]
        while self.run(params["cond_jaxpr"], [*inputs[:first], *carry], path)[0]:
            carry = self.run(params["body_jaxpr"], [*inputs[first:second], *carry], path)
        return carry


def _holds_floats(x: Any) -> bool:
    return is_float(x[0] if isinstance(x, Shards) else x)


def _is_half(atom: Any) -> bool:
    dtype = getattr(getattr(atom, "aval", atom), "dtype", np.dtype(bool))
    return wide(dtype) == np.float64 and dtype.itemsize < 4


def _row(i: int, *arrays: Any) -> list[Any]:
    return [x[i] for x in arrays]


def _stack(*rows: Any) -> list[Any]:
    return [np.stack(rows) if isinstance(rows[0], np.ndarray) else jnp.stack(rows)]  # Or keys.


def _stacked(rows: np.ndarray | dict[int, Any]) -> Any:
    return on_each(_stack, [rows[i] for i in sorted(rows)])[0] if isinstance(rows, dict) else rows


def sites(jaxpr: Any, within: tuple[Any, ...] = ()) -> Iterator[Site]:
    for equation in jaxpr.eqns:
        yield Site((*within, equation))
        for inner in inner_jaxprs(equation.params):
            yield from sites(inner, (*within, equation))


def _rounded_literals(jaxpr: Any) -> Iterator[tuple[Any, Site]]:
    """Yield the numbers that tracing seems to have rounded to half precision."""
    for site in sites(jaxpr):
        for x in site.equations[-1].invars:
            if isinstance(x, core.Literal) and _is_half(x):
                value = float(x.val)
                is_round = value == float(f"{value:.3g}") or abs(math.frexp(value)[0]) == 0.5
                if not is_round and abs(value) < 1e4:  # A larger one is for a mask.
                    yield np.asarray(x.val, getattr(x.aval, "dtype", None)), site


def _exact_constants(jaxpr: Any) -> dict[float, float]:
    """Return the usual constants by their roundings: GELU's, an eps, and the root of a width.

    A port in half precision cannot help rounding those, and the `precision` stage sees the effect.
    """
    if not (literals := [x for x, _ in _rounded_literals(jaxpr)]):
        return {}
    results = (x for site in sites(jaxpr) for x in site.equations[-1].outvars)
    sizes = {n for x in results for n in getattr(x.aval, "shape", ()) if n and not n % 2}
    widths = sorted(sizes, key=lambda n: n & -n)  # Of two that round alike, the rounder wins.
    usual = [n**power for n in widths for power in (0.5, -0.5)]
    usual += [0.5**0.5, (2 / math.pi) ** 0.5, 0.044715, -2 / math.pi**0.5]  # The last is erfc's.
    usual += [10.0**-k for k in range(5, 13)]
    return {float(x): c for x in literals for c in usual if np.asarray(c, x.dtype) == x}


def _feeding(jaxpr: Any, results: Iterable[Any]) -> set[Any]:
    """Return the equations, at any depth, from which some results are computed."""
    found, needed = set(), set(map(id, results))
    for equation in reversed(jaxpr.eqns):
        if any(used := [id(x) in needed for x in equation.outvars]):
            found.add(equation)
            needed.update(map(id, equation.invars))
            for inner in inner_jaxprs(equation.params):
                is_call = len(inner.outvars) == len(used) and equation.primitive.name != "while"
                wanted = itertools.compress(inner.outvars, used) if is_call else inner.outvars
                found |= _feeding(inner, wanted)
    return found


def host_platform() -> str:
    """Return the CPU if JAX may use it, since every CPU has float64."""
    platforms = jax.config.values["jax_platforms"]
    return "cpu" if not platforms or "cpu" in platforms else jax.default_backend()


@contextlib.contextmanager
def host(*, x64: bool = True) -> Iterator[None]:
    """Have JAX work on `host_platform()`, and by default in float64."""
    with jax.enable_x64(x64), jax.default_device(jax.local_devices(backend=host_platform())[0]):
        yield


def _traced(function: Callable[..., Any], arguments: Any, narrow: Any) -> Any:
    """Return a function's jaxpr and the shapes of its results, from the first way that works.

    Tracing in float32 rounds the constants, but a `scan` that starts from a float32 carry needs it.
    One whose carry is in half precision needs the `narrow` arguments, in the port's own dtypes.
    Computing the constants at once rounds more of them, but `int(jnp.sqrt(n))` needs it.
    """
    ways = (True, arguments), (False, arguments), (False, narrow or arguments)
    for at_once, (x64, given) in itertools.product((False, True), ways):
        context: Any = jax.ensure_compile_time_eval if at_once else contextlib.nullcontext

        def call(*arrays: Any, context: Any = context) -> Any:
            with context():
                return function(*arrays)

        try:
            with host(x64=x64):
                return jax.make_jaxpr(call, return_shape=True)(*given)
        except Exception as error:  # From the user's code.
            failure = error
    if isinstance(failure, jax.errors.JAXTypeError | jax.errors.JAXIndexError):
        frames = reversed(traceback.extract_tb(failure.__traceback__))
        raise ValueError(
            "jax_loss must be a function that jax.jit can trace, but it needs the values of the "
            f"weights or the batch at {users_line((x.filename, x.lineno or 0) for x in frames)}. "
            "Use jnp.where there, or give that value in the batch as a Python number"
        ) from failure
    raise failure


class JaxProgram:
    """A function of arrays, traced for their shapes. Its first result must be the loss."""

    def __init__(self, function: Callable[..., Any], *arguments: Any, narrow: Any = None) -> None:
        self._closed, shapes = _traced(function, arguments, narrow)
        self._results = jax.tree.structure(shapes)
        jaxpr = self._closed.jaxpr
        ends = [i for i, each in enumerate(jaxpr.eqns) if jaxpr.outvars[0] in each.outvars]
        self._backward = set(jaxpr.eqns[max(ends, default=-1) + 1 :])
        self._feeding = _feeding(jaxpr, jaxpr.outvars[:1])
        self._exact = _exact_constants(jaxpr)

    def constants(self) -> list[np.ndarray]:
        """Return the arrays that the function closes over, such as tables that it made earlier."""
        every = sites(self._closed.jaxpr)
        programs = [self._closed, *(x for s in every for x in s.equations[-1].params.values())]
        arrays = (widened(x) for each in programs for x in getattr(each, "consts", ()))
        return [x for x in arrays if isinstance(x, np.ndarray) and x.dtype.kind in "biuf"]

    def random_site(self) -> Site | None:
        """Return the first operation that draws random numbers."""
        every = sites(self._closed.jaxpr)
        return next((s for s in every if s.equations[-1].primitive.name == "random_bits"), None)

    def half_precision(self) -> str | None:
        """Return the first precision below float32 that the program asks for, and where."""
        for site in sites(self._closed.jaxpr):
            equation = site.equations[-1]
            asked = [v.aval.dtype for v in equation.outvars if _is_half(v)]
            if "16" in str(algorithm := equation.params.get("precision")):
                asked.append(algorithm)
            if asked:
                return f"{asked[0]} at {site.line}"
        return None

    def rounded_constants(self) -> list[str]:
        """Return the numbers that stay rounded to half precision, and where they are."""
        found = {float(x): site for x, site in _rounded_literals(self._closed.jaxpr)}
        return [f"{x:.6g} at {site.line}" for x, site in found.items() if x not in self._exact]

    def __call__(
        self, *arguments: Any, watcher: Watcher | None = None, flip_random_bits: bool = False
    ) -> Any:
        """Return the results in NumPy. `flip_random_bits` changes every random number."""
        pairs = zip(jax.tree.leaves(arguments), self._closed.in_avals, strict=True)
        inputs = [np.asarray(x, wide(traced.dtype)) for x, traced in pairs]
        with host(), np.errstate(all="ignore"):
            interpreter = _NumPyInterpreter(
                watcher, flip_random_bits, self._backward, self._feeding, self._exact
            )
            results = interpreter.run(self._closed, inputs, ())
        return jax.tree.unflatten(self._results, results)
