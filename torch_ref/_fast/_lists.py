"""A list of tensors that a step can take for one tensor."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def _kernel(name: str) -> Callable[..., "TensorList"]:
    """The tensor method of this name, as one call of ``torch._foreach_<name>``."""
    kernel = getattr(torch, f"_foreach_{name}")

    def method(self: "TensorList", *args: Any, **kwargs: Any) -> "TensorList":
        result = kernel(self.tensors, *(_operand(x, self.tensors[0]) for x in args), **kwargs)
        return self if name.endswith("_") else TensorList(result)

    return method


def _operand(x: Any, like: Tensor) -> Any:
    """The kernels take lists, numbers, and 0-d tensors of the lists' own device and dtype."""
    if isinstance(x, Tensor):
        return x.item() if x.is_cpu and not like.is_cpu else x.to(like).reshape(())
    return x.tensors if isinstance(x, TensorList) else x


class TensorList:
    """Tensors of one device and dtype, with those methods of a tensor that the steps use."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.tensors, self.dtype, self.device = tensors, tensors[0].dtype, tensors[0].device

    __add__ = add = _kernel("add")
    __sub__ = _kernel("sub")
    __mul__ = __rmul__ = _kernel("mul")
    __truediv__ = _kernel("div")
    __pow__ = _kernel("pow")
    __neg__ = _kernel("neg")
    abs = _kernel("abs")
    sign = _kernel("sign")
    sqrt = _kernel("sqrt")
    clamp_min = _kernel("clamp_min")
    add_ = _kernel("add_")
    mul_ = _kernel("mul_")
    addcmul_ = _kernel("addcmul_")
    clamp_min_ = _kernel("clamp_min_")
    clamp_max_ = _kernel("clamp_max_")
    copy_ = _kernel("copy_")

    def __rtruediv__(self, other: Any) -> "TensorList":
        return self**-1 * other

    def clamp_(self, low: Any, high: Any) -> "TensorList":
        return self.clamp_min_(low).clamp_max_(high)

    def float(self) -> "TensorList":
        copies = [torch.empty_like(x, dtype=torch.float32) for x in self.tensors]
        return TensorList(copies).copy_(self)

    def joined(self) -> Tensor:
        """All the entries in one vector, for an operation that has no foreach kernel."""
        return torch.cat([x.flatten() for x in self.tensors])

    def sum(self) -> Tensor:
        return self.joined().sum()
