"""The coarsest dtype that a step computes in, whatever the dtype of the weights."""

from collections.abc import Container, Iterable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .._judge import EPSILONS


def coarsest(dtypes: Iterable[str]) -> str:
    """Return the float dtype with the fewest digits."""
    return max({"float64", *dtypes} & EPSILONS.keys(), key=EPSILONS.__getitem__)


class TorchDtypes(TorchFunctionMode):
    """While active, notes the dtype of every array that PyTorch returns, scalars aside."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: set[str] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for each in result if isinstance(result, tuple | list) else [result]:
            if isinstance(each, torch.Tensor) and each.numel() > 1:
                self.seen.add(str(each.dtype).removeprefix("torch."))
        return result


def jaxpr_dtypes(jaxpr: Any, apart_from: Container[tuple[int, ...]]) -> Iterator[str]:
    """Yield the dtype of every array in a JAX program, and each one that it rounds to.

    Scalars are left out, and so are arrays of the given shapes.
    """
    for equation in jaxpr.eqns:
        arrays = [v.aval for v in equation.outvars if getattr(v.aval, "size", 0) > 1]
        arrays = [array for array in arrays if array.shape not in apart_from]
        yield from (str(array.dtype) for array in arrays)
        if arrays and (bits := equation.params.get("mantissa_bits")):
            yield from (name for name, epsilon in EPSILONS.items() if epsilon == 2.0**-bits)
        for value in equation.params.values():
            for inner in value if isinstance(value, tuple) else [value]:
                if hasattr(inner, "eqns"):
                    yield from jaxpr_dtypes(inner, apart_from)
