"""Lifting an Optax transformation: it steps in float64, whatever dtypes it casts to."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.extend import core

from parity_tests._interpreter import Interpreter, wide


def _is_narrow(x: Any) -> bool:
    return hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize < 8


class OptaxLifting(Interpreter):
    """Lifts the Optax side. Unlike the model checker's interpreter, it can be traced by `jax.jit`.

    JAX rounds a Python number to the dtype of the array that it meets, so `3.4445 * x` holds 3.4375
    if x is in bfloat16. PyTorch keeps the number in float32. Lifting cannot undo that rounding, but
    the lost digits can be taken from a number that PyTorch's step uses.

    Args:
        numbers: The Python floats in PyTorch's step. They restore the constants in float32.
        restores_halves: Let them restore the constants in half precision too.

    Attributes:
        rounded: For each number that JAX rounds to half precision, that dtype and the result.
        is_exact: False if a constant in float32 has lost digits that could not be restored.
    """

    def __init__(self, numbers: Iterable[float] = (), *, restores_halves: bool = False) -> None:
        self._numbers = sorted({sign * x for x in numbers for sign in (1, -1)})
        self._restores_halves = restores_halves
        self.rounded: dict[float, tuple[str, float]] = {}
        self.is_exact = True

    def in_optax(self, tx: Any) -> optax.GradientTransformationExtraArgs:
        """Return the transformation with its state and arithmetic in float64. It needs x64."""

        def update(grads: Any, state: Any, params: Any, **extra: Any) -> Any:
            first = dict(jax.tree.leaves_with_path(jax.eval_shape(tx.init, params)))

            def as_stored(path: Any, leaf: Any) -> Any:
                return leaf.astype(first[path].dtype) if _is_narrow(first.get(path)) else leaf

            def step(grads: Any, state: Any, params: Any) -> Any:
                # The step is traced with its own dtypes, so that it is the program that users run.
                return tx.update(grads, jax.tree.map_with_path(as_stored, state), params, **extra)

            return self._call(step, grads, state, params)

        return optax.GradientTransformationExtraArgs(lambda x: self._call(tx.init, x), update)

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        program, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        results = self.run(program, jax.tree.leaves(arguments), ())
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    def apply(self, equation: Any, inputs: list[Any], path: tuple[Any, ...]) -> list[Any]:
        for i, atom in enumerate(equation.invars):
            aval: Any = atom.aval
            if isinstance(atom, core.Literal) and _is_narrow(aval) and not aval.shape:
                inputs[i] = np.asarray(self._restored(float(inputs[i]), aval.dtype))
        return super().apply(equation, inputs, path)

    def _restored(self, constant: float, dtype: Any) -> float:
        is_half = dtype.itemsize < 4
        if not np.isfinite(constant) or constant == float(f"{constant:.{3 if is_half else 6}g}"):
            return constant  # It has so few digits that it was written so.
        with np.errstate(over="ignore"):
            sources = [x for x in self._numbers if float(np.asarray(x, dtype)) == constant]
        if not sources or constant in sources:
            self.is_exact &= is_half or bool(sources)
            return constant
        if is_half:
            self.rounded[sources[0]] = str(dtype), constant
        return sources[0] if self._restores_halves or not is_half else constant

    def compute(self, equation: Any, inputs: list[Any], path: tuple[Any, ...]) -> list[Any]:
        """A loop or a branch stays one, and the programs inside it are lifted."""
        if equation.primitive.name not in ("scan", "while", "cond"):
            return super().compute(equation, inputs, path)

        def lifted(value: Any) -> Any:
            if not hasattr(value, "eqns"):
                return value
            shapes = [jax.ShapeDtypeStruct(x.shape, wide(x.dtype)) for x in value.in_avals]
            return jax.make_jaxpr(lambda *inner: self.run(value, inner, path))(*shapes)

        params = {
            key: tuple(map(lifted, value)) if key == "branches" else lifted(value)
            for key, value in equation.params.items()
        }
        return equation.primitive.bind(*inputs, **params)
