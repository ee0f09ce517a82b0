"""The Euclidean norm of many tensors together, in at least float32. It stays on the device."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_ref._distributed import gathered
from torch_ref._paths import Paths
from torch_ref._tensors import stacked, wide, wide_dtype

_SHORT = 2**16


def norm(tensor: Tensor) -> Tensor:
    x = wide(tensor)
    # On a CPU `vector_norm` takes one thread, and loses digits as the tensor grows. Autograd needs
    # it all the same, for its gradient at zero.
    if x.is_cpu and x.numel() > _SHORT and not torch.is_grad_enabled():
        return gathered(x.square().sum()).sqrt()
    return gathered(torch.linalg.vector_norm(x))


def norm_foreach(tensors: list[Tensor]) -> Tensor:
    return combined(torch._foreach_norm(tensors, 2, wide_dtype(tensors[0].dtype)))


def combined(norms: Sequence[Tensor]) -> Tensor:
    """The norm of a whole, from the norms of its parts."""
    return torch.linalg.vector_norm(stacked(norms)) if norms else torch.zeros((), device="cpu")


_NORMS = Paths(norm, norm_foreach, by_shard=False)


def norms_of(tensors: Iterable[Tensor], group: Mapping[str, Any]) -> list[Tensor]:
    """Norms of parts that together make up these tensors of a group."""
    return _NORMS.run(((tensor,) for tensor in tensors), group)
