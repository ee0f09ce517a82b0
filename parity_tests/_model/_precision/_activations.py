"""Running JAX's forward pass one operation at a time, on its own devices, to summarise each result.

Each operation is compiled by itself, so a layer that repeats is compiled once.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax

from parity_tests._interpreter import CALLS, Interpreter, bind, manual_axes, scan_inputs
from parity_tests._optimizer import quick_options

from .._runs import REARRANGING_PRIMITIVES, Site
from ._programs import bits_of
from ._summaries import FEWEST_ENTRIES, SUMMARY_LENGTH, summary

_KEEPING = {"copy", "name", "stop_gradient", "sharding_constraint", "reshard", "pvary"}


class JaxActivation(NamedTuple):
    site: Site
    bits: int
    inputs: frozenset[int]  # The positions of the activations that it is computed from.


class _Value(NamedTuple):
    array: Any  # Or the `_Call` that gives it.
    sources: frozenset[int] = frozenset()


@functools.partial(jax.tree_util.register_dataclass, data_fields=["inputs"], meta_fields=["what"])
@dataclasses.dataclass
class _Call:
    """An operation that is yet to be done.

    A broadcast waits for the operation that uses it, or each device would have to hold all of it.
    """

    what: tuple[Any, ...]  # The primitive, its parameters, and the context with the mesh.
    inputs: list[Any]


def _evaluated(x: Any) -> Any:
    if not isinstance(x, _Call):
        return x
    primitive, params, context = x.what
    inputs = list(map(_evaluated, x.inputs))
    with context.manager:
        return bind(primitive, inputs, dict(params))


@functools.cache
def _jitted(function: Any, *static: int, is_nested: bool) -> Any:
    """Each of these runs too briefly to repay an optimizing compiler."""
    options = quick_options() if jax.default_backend() == "cpu" and not is_nested else None
    return jax.jit(function, static_argnums=static, compiler_options=options)


def _summary(x: Any, axes: tuple[str, ...], trim: int) -> Any:
    """Summarise the shares of all devices along `axes`, less the last of each `trim` entries."""
    with jax.sharding.use_abstract_mesh(jax.typeof(x).sharding.mesh):
        x = x.astype(np.float32)
        for axis in (axis for axis, size in enumerate(x.shape) if size == trim):
            x = jnp.where(jnp.arange(trim).reshape(-1, *[1] * (x.ndim - axis - 1)) < trim - 1, x, 0)
        return summary(x, jnp, lambda y: functools.reduce(lax.psum, axes, y.sum()), lax.map)


@dataclasses.dataclass
class _OnDevices(Interpreter):
    trim: int
    activations: list[JaxActivation]
    summaries: list[Any]
    axes: tuple[str, ...] = ()  # Those of the enclosing `shard_map`s.

    def load(self, value: Any) -> Any:
        return value if isinstance(value, _Value) else _Value(value)

    def apply(self, equation: Any, inputs: list[Any], path: tuple[Any, ...]) -> list[Any]:
        name, params = equation.primitive.name, equation.params
        if name in CALLS:
            return super().apply(equation, inputs, path)
        if name == "scan" and params["length"]:
            return self._scan(equation, inputs, path)
        if name == "shard_map":
            return self._shard_map(params, inputs, path)
        sources = frozenset[int]().union(*(x.sources for x in inputs))
        what = equation.primitive, tuple(params.items()), equation.ctx
        call = _Call(what, [x.array for x in inputs])
        if name in REARRANGING_PRIMITIVES or name == "iota":
            return [_Value(call, sources)]
        results = self._array(_Value(call))
        results = results if equation.primitive.multiple_results else [results]
        if name in _KEEPING:
            return [_Value(x, sources) for x in results]
        return [
            self._summarised(x, JaxActivation(Site(path), bits_of(x), sources)) for x in results
        ]

    def _array(self, value: _Value) -> Any:
        compute = _jitted(_evaluated, is_nested=bool(self.axes))
        return compute(value.array) if isinstance(value.array, _Call) else value.array

    def _summarised(self, x: Any, activation: JaxActivation) -> _Value:
        if not activation.bits or (x.size < FEWEST_ENTRIES and not self.axes):
            return _Value(x, activation.inputs)
        self.activations.append(activation)
        summarise = _jitted(_summary, 1, 2, is_nested=bool(self.axes))
        # Without the wait, the results of many operations could be held at once.
        self.summaries.append(jax.block_until_ready(summarise(x, self.axes, self.trim)))
        return _Value(x, frozenset([len(self.activations) - 1]))

    def _scan(self, equation: Any, inputs: list[Any], path: tuple[Any, ...]) -> list[Any]:
        params, steps = equation.params, []
        constants, carry, rows = scan_inputs(params, inputs)
        arrays = [self._array(x) for x in rows]
        order = slice(None, None, -1 if params["reverse"] else 1)
        for i in range(params["length"])[order]:
            row = (lax.dynamic_index_in_dim(x, i, keepdims=False) for x in arrays)
            values = (_Value(x, whole.sources) for x, whole in zip(row, rows, strict=True))
            outputs = self.run(params["jaxpr"], [*constants, *carry, *values], path)
            carry = [_Value(self._array(x), x.sources) for x in outputs[: len(carry)]]
            steps.append(outputs[len(carry) :])
        columns = []
        for column in zip(*steps[order], strict=True):
            x, sources = jnp.stack(list(map(self._array, column))), column[0].sources
            columns.append(self._summarised(x, JaxActivation(Site(path), bits_of(x), sources)))
        return [*carry, *columns]

    def _shard_map(self, params: Any, inputs: list[Any], path: tuple[Any, ...]) -> list[Any]:
        names, sources = manual_axes(params), list[frozenset[int]]()
        inner = _OnDevices(self.trim, self.activations, [], (*self.axes, *sorted(names)))

        def body(*arrays: Any) -> Any:
            values = [_Value(x, old.sources) for x, old in zip(arrays, inputs, strict=True)]
            outputs = inner.run(params["jaxpr"], values, path)
            sources.extend(x.sources for x in outputs)
            return tuple(map(inner._array, outputs)), inner.summaries

        mapped = jax.shard_map(
            body, mesh=params["mesh"], in_specs=tuple(params["in_specs"]), axis_names=names,
            out_specs=(tuple(params["out_specs"]), P()), check_vma=params["check_vma"],
        )  # fmt: skip
        run = jax.jit(lambda xs: mapped(*map(_evaluated, xs)))
        arrays, summaries = run([x.array for x in inputs])
        self.summaries += summaries
        return list(map(_Value, arrays, sources))


def run_forward(program: Any, arguments: Any, trim: int) -> tuple[list[JaxActivation], np.ndarray]:
    """Return a program's activations, and their summaries as the rows of a table."""
    interpreter = _OnDevices(trim, [], [])
    interpreter.run(program, jax.tree.leaves(arguments), ())
    return interpreter.activations, np.reshape(
        jax.device_get(interpreter.summaries), (-1, SUMMARY_LENGTH)
    )
