"""Running PyTorch code in float64, even where it casts to float32 or to half precision."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from parity_tests._calls import function_name, map_instances

WIDER = {
    torch.float16: torch.float64,
    torch.bfloat16: torch.float64,
    torch.float32: torch.float64,
    torch.complex64: torch.complex128,
}
_CASTS = {"half": torch.float16, "bfloat16": torch.bfloat16, "float": torch.float32}
_PROPERTIES = ("dtype", "device", "shape", "size", "dim", "ndim")


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    """Apply a function to each tensor in arguments or results."""
    return map_instances(function, tree, Tensor)


def is_dense(x: Tensor) -> bool:
    """Whether a tensor can be read as an array: it is not sparse, nested or inside `vmap`."""
    is_wrapped = torch.func.debug_unwrap(x, recurse=False) is not x
    return x.layout == torch.strided and not x.is_nested and not is_wrapped


def cast_target(name: str, args: Any, kwargs: Any) -> torch.dtype | None:
    """Return the dtype that a call casts to, if it is a cast that names one."""
    if name not in ("to", "type"):
        return _CASTS.get(name)
    for x in (*args[1:], *kwargs.values()):
        legacy = x if isinstance(x, str) else getattr(x, "__name__", "")  # As "torch.HalfTensor".
        dtype = _CASTS.get(legacy.rpartition(".")[2].removesuffix("Tensor").lower(), x)
        if isinstance(dtype, torch.dtype):
            return dtype
    return None


def _grouped_mm(a: Tensor, b: Tensor, offs: Tensor | None = None, *_: Any, **__: Any) -> Tensor:
    """Multiply each group of rows by its own matrix. PyTorch's kernel takes no float64."""
    if offs is None:
        return a @ b
    *groups, rest = a.tensor_split(offs.tolist())
    products = [rows @ matrix for rows, matrix in zip(groups, b, strict=True)]
    return torch.cat([*products, rest.new_zeros(len(rest), b.shape[-1])])


class InFloat64(TorchFunctionMode):
    """Inside this context, every narrower float and every cast to one becomes float64.

    Args:
        dtype: That of the tensors in the real run, in which a cast to it makes no copy.
        wider: What each dtype becomes, for a run in something other than float64.
    """

    def __init__(self, dtype: torch.dtype = torch.float64, wider: Any = WIDER) -> None:
        super().__init__()
        self._dtype, self.wider = dtype, wider
        self.copies = WeakTensorKeyDictionary()  # For a tensor, its values and its `stand_in`.

    def stand_in(self, x: Tensor) -> Tensor:
        """Return the tensor that operations get in place of `x`."""
        return x.to(self.wider[x.dtype]) if x.dtype in self.wider else x

    def _widened(self, x: Any) -> Any:
        if isinstance(x, torch.dtype):
            return self.wider.get(x, x)
        # A copy may have been written to, so it is kept, unless NumPy has changed the original.
        values, copy = self.copies.get(x, (None, None))
        if copy is None or not torch.allclose(x, values, rtol=0, atol=0, equal_nan=True):
            copy = self.stand_in(x)
            if copy is not x and is_dense(x) and not isinstance(copy, torch.nn.Parameter):
                self.copies[x] = x.detach().clone(), copy
        return copy

    def lifted(self, function: Any, args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
        """Return the function and the arguments of the same call in float64."""
        name = function_name(function)
        if name in _PROPERTIES:
            return function, args, kwargs
        target = cast_target(name, args, kwargs)
        args, kwargs = map_instances(self._widened, (args, kwargs), Tensor | torch.dtype)
        if name == "grouped_mm" and self.wider and args[1].ndim == 3:
            return _grouped_mm, args, kwargs
        if target not in self.wider:
            return function, args, kwargs

        def cast(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            result = function(x, *args, **kwargs) if name == "to" else x.to(self.wider[target])
            # The real cast makes a copy, which may then be written to.
            makes_copy = target != self._dtype or x.requires_grad
            return result.clone() if makes_copy and result is x else result

        return cast, args, kwargs

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call, args, kwargs = self.lifted(func, args, kwargs or {})
        return call(*args, **kwargs)
