"""A tensor of the model, with the arrangement of its entries in the leaves that stand for it."""

from dataclasses import KW_ONLY, dataclass

import numpy as np
from torch import Tensor

from optax_ext._runs._arrangement import Arrangement

from .._arrays import as_numpy


@dataclass(frozen=True, eq=False)
class Link(Arrangement):
    """The fields after `tensor` serve recurrent cells, whose two biases Flax keeps as one."""

    _: KW_ONLY
    tensor: Tensor
    start: int = 0  # The leaves hold the tensor from this entry on.
    second: Tensor | None = None  # They hold the sum with this one,
    added: int = 0  # as far as this entry of it.

    def part(self, tensor: Tensor) -> Tensor:
        """What the leaves stand for in a tensor like this link's, such as its gradient."""
        return tensor[self.start :] if self.start else tensor

    def values(self) -> np.ndarray:
        """The weights that the leaves stand for. They may still be in the tensor's memory."""
        values = as_numpy(self.part(self.tensor))
        if self.second is not None:
            values = values.copy()
            values[: self.added] += as_numpy(self.second)[: self.added]
        return values

    def write(self, values: Tensor) -> None:
        """The inverse of `values`. A link to the rest of `second` must be written after this."""
        self.part(self.tensor).copy_(values)
        if self.second is not None:
            self.second.zero_()
