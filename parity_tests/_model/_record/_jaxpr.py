"""Running a JAX function one operation at a time, in float64. Only this file knows of jaxprs.

Every float is widened, whatever dtype the program asks for, so a cast to float32 inside a model
costs no precision. The commonest operations are done by NumPy, since XLA would compile each one.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from ._source_lines import users_line

_CALLS = {"jit", "pjit", "closed_call", "core_call", "eval_jaxpr", "remat2", "checkpoint"}
_CALLS |= {"custom_jvp_call", "custom_vjp_call"}
_IDENTITIES = {"copy", "name", "stop_gradient", "sharding_constraint", "reshard", "device_put"}
_REARRANGING = {"reshape", "transpose", "squeeze", "broadcast_in_dim", "convert_element_type"}
_SCATTERS = {
    f"scatter-{name}": getattr(jax.lax, name) for name in ("add", "sub", "mul", "min", "max")
}
# Older versions of JAX have it in `jax.core`.
_inner_jaxprs = (core if hasattr(core, "jaxprs_in_params") else jax.core).jaxprs_in_params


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
    "convert_element_type": lambda x, **_: x.astype(np.float64, copy=False),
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


def _widened(value: Any) -> Any:
    """Return a value in NumPy, with floats in float64. Random keys stay as they are."""
    if not isinstance(value, np.ndarray | np.generic | float | int | complex):
        dtype = getattr(value, "dtype", None)
        is_plain = dtype is not None and not jnp.issubdtype(dtype, jax.dtypes.extended)
        if not is_plain or isinstance(value, jax.Ref):
            return value
    array = np.asarray(value)
    if array.dtype == np.float32 and not array.ndim and np.float32(f"{array:.6g}") == array:
        return np.asarray(float(f"{array:.6g}"))  # A constant that was written as, say, 1e-5.
    return array.astype(_wide(array.dtype), copy=False)


@functools.cache
def _wide(dtype: Any) -> Any:
    if jnp.issubdtype(dtype, jnp.floating):
        return np.dtype(np.float64)
    return np.dtype(np.complex128) if jnp.issubdtype(dtype, jnp.complexfloating) else dtype


def _is_float(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == np.float64


@functools.cache
def _float64_combiner(scatter: str) -> Any:
    return jax.make_jaxpr(_SCATTERS[scatter])(np.float64(0), np.float64(0)).jaxpr


def _bind(equation: Any, inputs: list[Any]) -> Any:
    """Have JAX do one operation: in float64, unless it holds code traced for its own dtypes."""
    name, params = equation.primitive.name, equation.params
    if name in _SCATTERS and _is_float(inputs[0]):
        params = params | {"update_jaxpr": _float64_combiner(name)}
    holds_code = any(_inner_jaxprs(params)) and name not in _SCATTERS
    if holds_code or any(word in name for word in ("bitcast", "callback", "ffi", "linear_solve")):
        pairs = zip(inputs, equation.invars, strict=True)
        inputs = [x.astype(v.aval.dtype) if isinstance(x, np.ndarray) else x for x, v in pairs]
    else:
        params = {k: _wide(v) if isinstance(v, np.dtype) else v for k, v in params.items()}
    bound = equation.primitive.get_bind_params(params)
    functions, params = bound if isinstance(bound, tuple) else ((), bound)  # A pair in older JAX.
    with equation.ctx.manager:
        return equation.primitive.bind(*functions, *inputs, **params)


@dataclasses.dataclass
class _Interpreter:
    watcher: Watcher | None
    flip_random_bits: bool
    forward_length: int  # The number of outermost equations up to and including the loss.
    is_backward: bool = False

    def run(self, program: Any, arguments: Sequence[Any], within: tuple[Any, ...]) -> list[Any]:
        jaxpr, constants = getattr(program, "jaxpr", program), getattr(program, "consts", ())
        names = [*jaxpr.constvars, *jaxpr.invars]
        known = dict(zip(names, map(_widened, [*constants, *arguments]), strict=True))

        def read(atom: Any) -> Any:
            if isinstance(atom, core.Literal):
                return _widened(np.asarray(atom.val, getattr(atom.aval, "dtype", None)))
            return known[atom]

        # Each array is freed after its last use.
        readers = [*(equation.invars for equation in jaxpr.eqns), jaxpr.outvars]
        last = {v: i for i, atoms in enumerate(readers) for v in atoms if isinstance(v, core.Var)}
        for i, equation in enumerate(jaxpr.eqns):
            if not within:
                self.is_backward = i >= self.forward_length
            outputs = self._apply(equation, list(map(read, equation.invars)), (*within, equation))
            known.update(zip(equation.outvars, outputs, strict=True))
            for atom in (*equation.invars, *equation.outvars):
                if isinstance(atom, core.Var) and last.get(atom, i) == i:
                    known.pop(atom, None)
        return list(map(read, jaxpr.outvars))

    def _apply(self, equation: Any, inputs: list[Any], path: tuple[Any, ...]) -> list[Any]:
        name, params = equation.primitive.name, equation.params
        if name in _IDENTITIES:
            return inputs
        if name in _CALLS:
            return self.run(params.get("jaxpr") or params["call_jaxpr"], inputs, path)
        if name == "cond":
            return self.run(params["branches"][int(inputs[0])], inputs[1:], path)
        if name == "scan":
            outputs = self._scan(equation, inputs, path)
        elif name == "while" and not params["cond_jaxpr"].out_avals[0].shape:
            outputs = self._while(params, inputs, path)
        else:
            outputs = self._primitive(equation, inputs)
        if self.watcher and not (name in _REARRANGING and _is_float(inputs[0])):
            scalars = [float(x) for x in inputs if _is_float(x) and not x.ndim]
            for output in filter(_is_float, outputs):
                self.watcher(output, Site(path, self.is_backward), scalars)
        return outputs

    def _primitive(self, equation: Any, inputs: list[Any]) -> list[Any]:
        name, in_numpy = equation.primitive.name, None
        if all(isinstance(x, np.ndarray) and x.dtype.kind in "biuf" for x in inputs):
            gives_floats = all(_wide(v.aval.dtype) == np.float64 for v in equation.outvars)
            in_numpy = _ON_ANY.get(name) or (_ON_FLOATS.get(name) if gives_floats else None)
            if name in _ON_FLOATS and in_numpy:
                inputs = [x.astype(np.float64, copy=False) for x in inputs]
        result = in_numpy(*inputs, **equation.params) if in_numpy else _bind(equation, inputs)
        outputs = list(map(_widened, result if equation.primitive.multiple_results else [result]))
        return [~x for x in outputs] if name == "random_bits" and self.flip_random_bits else outputs

    def _scan(self, equation: Any, inputs: list[Any], path: tuple[Any, ...]) -> list[Any]:
        params = equation.params
        if "num_carry" in params:
            first, second = params["num_consts"], params["num_consts"] + params["num_carry"]
            constants, carry, rows = inputs[:first], inputs[first:second], inputs[second:]
        else:  # Later versions of JAX describe the three groups by a tree.
            constants, carry, rows = map(list, params["ft_in"].update(inputs).unpack())
        stacked: list[Any] = [
            np.empty(v.aval.shape, object if _is_key(v.aval) else _wide(v.aval.dtype))
            for v in equation.outvars[len(carry) :]
        ]
        keys: dict[int, dict[int, Any]] = {}
        for i in range(params["length"])[:: -1 if params["reverse"] else 1]:
            outputs = self.run(params["jaxpr"], [*constants, *carry, *(x[i] for x in rows)], path)
            carry = outputs[: len(carry)]
            for position, row in enumerate(outputs[len(carry) :]):
                (stacked[position] if not _is_key(row) else keys.setdefault(position, {}))[i] = row
        for position, found in keys.items():
            stacked[position] = jnp.stack([found[i] for i in sorted(found)])
        return [*carry, *stacked]

    def _while(self, params: Any, inputs: list[Any], path: tuple[Any, ...]) -> list[Any]:
        first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        carry = inputs[second:]
        while self.run(params["cond_jaxpr"], [*inputs[:first], *carry], path)[0]:
            carry = self.run(params["body_jaxpr"], [*inputs[first:second], *carry], path)
        return carry


def _is_key(value: Any) -> bool:
    return jnp.issubdtype(value.dtype, jax.dtypes.extended)


def _sites(jaxpr: Any, within: tuple[Any, ...] = ()) -> Iterator[Site]:
    for equation in jaxpr.eqns:
        yield Site((*within, equation))
        for inner in _inner_jaxprs(equation.params):
            yield from _sites(inner, (*within, equation))


def host_platform() -> str:
    """Return the CPU if JAX may use it, since every CPU has float64."""
    platforms = jax.config.values["jax_platforms"]
    return "cpu" if not platforms or "cpu" in platforms else jax.default_backend()


def host() -> Any:
    """Return a context in which JAX works on `host_platform()`."""
    return jax.default_device(jax.local_devices(backend=host_platform())[0])


class JaxProgram:
    """A function of arrays, traced for their shapes. Its first result must be the loss.

    It is traced in float64. If that fails, as when a `scan` starts from a float32 carry, it is
    traced in float32, which rounds only its constants.
    """

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        def trace(*, x64: bool) -> Any:
            def shape(x: Any) -> Any:
                return jax.ShapeDtypeStruct(x.shape, jax.dtypes.canonicalize_dtype(x.dtype))

            with jax.enable_x64(x64), host():
                return jax.make_jaxpr(function, return_shape=True)(*jax.tree.map(shape, arguments))

        try:
            traced = trace(x64=True)
        except Exception:  # From the user's code. If the dtype is not the reason, it comes again.
            traced = None
        self._closed, shapes = traced or trace(x64=False)
        self._results = jax.tree.structure(shapes)
        jaxpr = self._closed.jaxpr
        ends = [i for i, each in enumerate(jaxpr.eqns) if jaxpr.outvars[0] in each.outvars]
        self._forward_length = max(ends, default=-1) + 1

    def random_site(self) -> Site | None:
        """Return the first operation that draws random numbers."""
        sites = _sites(self._closed.jaxpr)
        return next((s for s in sites if s.equations[-1].primitive.name == "random_bits"), None)

    def half_precision(self) -> tuple[str, Site] | None:
        """Return the first dtype below float32 that the program computes in, and where."""
        for site in _sites(self._closed.jaxpr):
            for variable in site.equations[-1].outvars:
                dtype = getattr(variable.aval, "dtype", np.dtype(bool))
                if _wide(dtype) == np.float64 and dtype.itemsize < 4:
                    return str(dtype), site
        return None

    def __call__(
        self, *arguments: Any, watcher: Watcher | None = None, flip_random_bits: bool = False
    ) -> Any:
        """Return the results in NumPy. `flip_random_bits` changes every random number."""
        pairs = zip(jax.tree.leaves(arguments), self._closed.in_avals, strict=True)
        inputs = [np.asarray(x, _wide(traced.dtype)) for x, traced in pairs]
        with jax.enable_x64(True), host(), np.errstate(all="ignore"):
            interpreter = _Interpreter(watcher, flip_random_bits, self._forward_length)
            results = interpreter.run(self._closed, inputs, ())
        return jax.tree.unflatten(self._results, results)
