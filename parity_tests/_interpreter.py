"""Running a jaxpr one equation at a time, with every float in float64."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

CALLS = {"jit", "pjit", "closed_call", "core_call", "eval_jaxpr", "remat2", "checkpoint"}
CALLS |= {"custom_jvp_call", "custom_vjp_call"}
_IDENTITIES = {"copy", "name", "stop_gradient", "sharding_constraint", "reshard", "device_put"}
_IDENTITIES |= {"reduce_precision", "pvary"}
_SCATTERS = {
    f"scatter-{name}": getattr(jax.lax, name) for name in ("add", "sub", "mul", "min", "max")
}
_NO_MESH = jax.sharding.AbstractMesh((), ())
# Older versions of JAX have it in `jax.core`.
inner_jaxprs = (core if hasattr(core, "jaxprs_in_params") else jax.core).jaxprs_in_params


def widened(value: Any) -> Any:
    """Return a value in NumPy, with floats in float64. Random keys stay as they are."""
    if isinstance(value, jax.core.Tracer):  # Under jit, it has to stay in JAX.
        return value if value.dtype == wide(value.dtype) else value.astype(wide(value.dtype))
    if not isinstance(value, np.ndarray | np.generic | float | int | complex):
        dtype = getattr(value, "dtype", None)
        is_plain = dtype is not None and not jnp.issubdtype(dtype, jax.dtypes.extended)
        if not is_plain or isinstance(value, jax.Ref):
            return value
    array = np.asarray(value)
    if array.dtype == np.float32 and not array.ndim and np.float32(f"{array:.6g}") == array:
        return np.asarray(float(f"{array:.6g}"))  # A constant that was written as, say, 1e-5.
    return array.astype(wide(array.dtype), copy=False)


@functools.cache
def wide(dtype: Any) -> Any:
    """Return the dtype in double precision, if it is a float or a complex one."""
    if jnp.issubdtype(dtype, jnp.floating):
        return np.dtype(np.float64)
    return np.dtype(np.complex128) if jnp.issubdtype(dtype, jnp.complexfloating) else dtype


def is_float(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == np.float64


@functools.cache
def _float64_combiner(scatter: str) -> Any:
    return jax.make_jaxpr(_SCATTERS[scatter])(np.float64(0), np.float64(0)).jaxpr


def _as_traced(value: Any, aval: Any) -> Any:
    is_array = isinstance(value, np.ndarray | jax.core.Tracer)
    return value.astype(aval.dtype) if is_array and value.dtype != aval.dtype else value


def bind(primitive: Any, inputs: list[Any], params: Any) -> Any:
    """Have JAX do one operation, given the parameters that its equation has."""
    bound = primitive.get_bind_params(params)
    functions, params = bound if isinstance(bound, tuple) else ((), bound)  # A pair in older JAX.
    return primitive.bind(*functions, *inputs, **params)


def scan_inputs(params: Any, inputs: list[Any]) -> tuple[list[Any], ...]:
    """Split the inputs of a `scan` into its constants, its carry, and those that it runs along."""
    if "num_carry" not in params:  # Later versions of JAX describe the three groups by a tree.
        return tuple(map(list, params["ft_in"].update(inputs).unpack()))
    first, second = params["num_consts"], params["num_consts"] + params["num_carry"]
    return inputs[:first], inputs[first:second], inputs[second:]


def manual_axes(params: Any) -> frozenset[str]:
    """Return the axes of the mesh over which a `shard_map` maps."""
    return params.get("newly_manual_axes", params.get("manual_axes"))  # As in older JAX.


def _bind_wide(equation: Any, inputs: list[Any]) -> Any:
    """Have JAX do one operation: in float64, unless it holds code traced for its own dtypes."""
    name, params = equation.primitive.name, equation.params
    if name in _SCATTERS and inputs[0].dtype == np.float64:
        params = params | {"update_jaxpr": _float64_combiner(name)}
    holds_code = any(inner_jaxprs(params)) and name not in _SCATTERS
    if holds_code or any(word in name for word in ("bitcast", "callback", "ffi", "linear_solve")):
        pairs = zip(inputs, equation.invars, strict=True)
        inputs = [_as_traced(x, v.aval) for x, v in pairs]
    else:
        params = {k: wide(v) if isinstance(v, np.dtype) else v for k, v in params.items()}
        # Neither a mesh nor a product's algorithm, such as "BF16_BF16_F32", applies here.
        params |= dict.fromkeys(params.keys() & {"sharding", "out_sharding", "precision"})
    with equation.ctx.manager, jax.sharding.use_abstract_mesh(_NO_MESH):
        return bind(equation.primitive, inputs, params)


class Interpreter:
    """Does calls itself, and leaves the rest to JAX. A subclass adds loops and branches.

    A `path` is an equation, after the equations that enclose it.
    """

    def load(self, value: Any) -> Any:
        """Return an argument, a constant or a literal in the form in which it is computed with."""
        return widened(value)

    def run(self, program: Any, arguments: Sequence[Any], within: tuple[Any, ...]) -> list[Any]:
        jaxpr, constants = getattr(program, "jaxpr", program), getattr(program, "consts", ())
        names = [*jaxpr.constvars, *jaxpr.invars]
        known = dict(zip(names, map(self.load, [*constants, *arguments]), strict=True))

        def read(atom: Any) -> Any:
            if isinstance(atom, core.Literal):
                return self.load(np.asarray(atom.val, getattr(atom.aval, "dtype", None)))
            return known[atom]

        # Each array is freed after its last use.
        readers = [*(equation.invars for equation in jaxpr.eqns), jaxpr.outvars]
        last = {v: i for i, atoms in enumerate(readers) for v in atoms if isinstance(v, core.Var)}
        for i, equation in enumerate(jaxpr.eqns):
            outputs = self.apply(equation, list(map(read, equation.invars)), (*within, equation))
            known.update(zip(equation.outvars, outputs, strict=True))
            for atom in (*equation.invars, *equation.outvars):
                if isinstance(atom, core.Var) and last.get(atom, i) == i:
                    known.pop(atom, None)
        return list(map(read, jaxpr.outvars))

    def apply(self, equation: Any, inputs: list[Any], path: tuple[Any, ...]) -> list[Any]:
        """Return the results of one equation."""
        name, params = equation.primitive.name, equation.params
        if name in _IDENTITIES:
            return inputs
        if name in CALLS:
            return self.run(params.get("jaxpr") or params["call_jaxpr"], inputs, path)
        return self.compute(equation, inputs, path)

    def compute(self, equation: Any, inputs: list[Any], path: tuple[Any, ...]) -> list[Any]:
        """Likewise, for one that is no call and no identity."""
        result = _bind_wide(equation, inputs)
        return list(map(widened, result if equation.primitive.multiple_results else [result]))
