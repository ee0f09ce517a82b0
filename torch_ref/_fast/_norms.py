"""The Euclidean norm of many tensors together, in at least float32. It stays on the device."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from torch_ref._distributed import gathered
from torch_ref._fast._arithmetic import stacked, wide, wide_dtype
from torch_ref._fast._leaves import regrouped
from torch_ref._fast._lists import TensorList

_SHORT = 2**16


def pieces(tensors: Iterable[Tensor], group: Mapping[str, Any]) -> Iterator[Tensor]:
    """The entries of a group's tensors, in the blocks or lists whose norms are quickest to take."""
    for (piece,) in regrouped([(x,) for x in tensors], group, by_shard=False):
        yield piece


def norm(tensors: Iterable[Tensor]) -> Tensor:
    norms: list[Tensor] = []
    for x in tensors:
        if isinstance(x, TensorList):
            norms += torch._foreach_norm(x.tensors, 2, wide_dtype(x.dtype))
        elif torch.is_grad_enabled():  # Autograd needs x as it is before the step.
            norms.append(gathered(torch.linalg.vector_norm(wide(x).clone())))
        elif x.is_cpu and x.numel() > _SHORT:  # There `vector_norm` is slow and loses digits.
            norms.append(gathered(wide(x).square().sum()).sqrt())
        else:
            norms.append(gathered(torch.linalg.vector_norm(wide(x))))
    return torch.linalg.vector_norm(stacked(norms)) if norms else torch.zeros((), device="cpu")
