"""Float dtypes, and which of them a step computes in, whatever the dtype of the weights."""

from collections.abc import Container, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.overrides import TorchFunctionMode

# The spacing of each dtype's numbers at 1.
EPS = {"float64": 2.0**-52, "float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}
HALF_DTYPES = ("bfloat16", "float16")


@np.errstate(over="ignore")
def rounded(vector: np.ndarray, dtype: str) -> np.ndarray:
    """Round to `dtype` by way of float32, so that both frameworks get the very same numbers."""
    if dtype == "float64":
        return vector
    return vector.astype(np.float32).astype(jnp.dtype(dtype)).astype(np.float64)


def coarsest(dtypes: Iterable[str]) -> str:
    """Return the float dtype with the fewest digits."""
    return max({"float64", *dtypes} & EPS.keys(), key=EPS.__getitem__)


class TorchTrace(TorchFunctionMode):
    """While active, notes the Python floats that PyTorch gets and the dtypes that it returns."""

    def __init__(self) -> None:
        super().__init__()
        self.numbers: set[float] = set()
        self.dtypes: set[str] = set()  # Scalars aside.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given = jax.tree.leaves([args, list((kwargs or {}).values())])
        self.numbers |= {x for x in given if isinstance(x, float)}
        for each in result if isinstance(result, tuple | list) else [result]:
            if isinstance(each, torch.Tensor) and each.numel() > 1:
                self.dtypes.add(str(each.dtype).removeprefix("torch."))
        return result


def jaxpr_dtypes(jaxpr: Any, ignored_shapes: Container[tuple[int, ...]]) -> Iterator[str]:
    """Yield the dtype of every array in a JAX program, and each one that it rounds to.

    Arrays of one entry are left out, and so are those of `ignored_shapes`.
    """
    for equation in jaxpr.eqns:
        arrays = [v.aval for v in equation.outvars if getattr(v.aval, "size", 0) > 1]
        arrays = [array for array in arrays if array.shape not in ignored_shapes]
        yield from (str(array.dtype) for array in arrays)
        if arrays and (bits := equation.params.get("mantissa_bits")):  # lax.reduce_precision
            yield from (name for name, epsilon in EPS.items() if epsilon == 2.0**-bits)
        for value in equation.params.values():
            for inner in value if isinstance(value, tuple) else [value]:
                if hasattr(inner, "eqns"):
                    yield from jaxpr_dtypes(inner, ignored_shapes)
