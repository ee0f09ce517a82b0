"""Reading a jaxpr for its precision, and rewriting it to sum in float32."""

from collections.abc import Collection, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from parity_tests._interpreter import inner_jaxprs

from .._runs import Site, sites

# The bits to which PyTorch's results are rounded, to stand for bfloat16, float16 and float32.
# The last is generous, since rounding results leaves out the errors inside a long sum.
ROUNDINGS = 8, 11, 16
SINGLE = ROUNDINGS[-1]
# They pass a gradient on, or add up its parts.
_PASSING = {"convert_element_type", "reshape", "transpose", "squeeze", "broadcast_in_dim", "pad"}
_PASSING |= {"concatenate", "add_any", "psum", "psum_invariant", "reshard", "sharding_constraint"}


def bits_of(atom: Any) -> int:
    """Return the bits in the significand of an array, variable or literal, or 0 if it has none."""
    dtype = getattr(getattr(atom, "aval", atom), "dtype", int)
    return jnp.finfo(dtype).nmant + 1 if jnp.issubdtype(dtype, jnp.floating) else 0


def rounding_of(program: Any) -> int:
    """Return the one of `ROUNDINGS` that stands for the narrowest arithmetic in a program."""
    least = SINGLE
    for equation in (site.equations[-1] for site in sites(program.jaxpr)):
        algorithm = str(equation.params.get("precision"))
        asked = [
            bits for name, bits in (("BF16", 8), ("F16", 11), ("TF32", 11)) if name in algorithm
        ]
        if "DEFAULT" in algorithm and jax.default_backend() != "cpu":
            asked.append(8)
        least = min(least, *asked, *filter(None, map(bits_of, equation.invars)), SINGLE)
    return max(least, ROUNDINGS[0])


def is_narrow_sum(equation: Any, names: Collection[str]) -> bool:
    return equation.primitive.name in names and 0 < bits_of(equation.outvars[0]) < SINGLE


def _in_float32(equation: Any) -> list[Any]:
    """Return equations that cast the operands up, do the same sum, and cast its result down."""

    def wide(atom: Any) -> Any:
        return core.Var(atom.aval.update(dtype=np.dtype(np.float32), weak_type=False))

    def cast(source: Any, target: Any) -> Any:
        params = {"new_dtype": target.aval.dtype, "weak_type": False, "sharding": None}
        return equation.replace([source], [target], jax.lax.convert_element_type_p, params)

    inputs = [wide(x) if bits_of(x) else x for x in equation.invars]
    result, params = wide(equation.outvars[0]), dict(equation.params)
    if "update_jaxpr" in params:
        params["update_jaxpr"] = jax.make_jaxpr(jax.lax.add)(np.float32(0), np.float32(0)).jaxpr
    return [
        *(cast(old, new) for old, new in zip(equation.invars, inputs, strict=True) if bits_of(old)),
        equation.replace(inputs, [result], params=params),
        cast(result, equation.outvars[0]),
    ]


def with_wide_sums(program: Any, names: Collection[str]) -> Any:
    """Return a jaxpr, or a parameter that may hold some, with these primitives in float32."""
    if type(program) is tuple:
        return tuple(with_wide_sums(each, names) for each in program)
    if not isinstance(program, core.Jaxpr):
        is_closed = isinstance(program, core.ClosedJaxpr)
        return program.replace(jaxpr=with_wide_sums(program.jaxpr, names)) if is_closed else program
    equations = []
    for equation in program.eqns:
        params = {key: with_wide_sums(x, names) for key, x in equation.params.items()}
        is_narrow = is_narrow_sum(equation, names)
        equations += _in_float32(equation) if is_narrow else [equation.replace(params=params)]
    return program.replace(eqns=equations)


def makers(jaxpr: Any, index: int, within: tuple[Any, ...] = ()) -> Iterator[Site]:
    """Yield the last operations that compute one of a jaxpr's results, at any depth."""
    needed = {id(jaxpr.outvars[index])}
    for equation in reversed(jaxpr.eqns):
        for i in (i for i, x in enumerate(equation.outvars) if id(x) in needed):
            name, path = equation.primitive.name, (*within, equation)
            if name in _PASSING:
                needed.update(map(id, equation.invars))
            elif (inner := list(inner_jaxprs(equation.params))) and "scatter" not in name:
                yield from makers(inner[-1], i, path)
            else:
                yield Site(path)
