"""A PyTorch model's tensors as plain data."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from optax_ext._runs import Shape

STATISTICS = {"running_mean": "mean", "running_var": "var"}  # PyTorch's names, and Flax's.
_CHANGED_BY_TRAINING = (*STATISTICS, "weight_u", "weight_v", "_u", "_v")  # Spectral norm's too.


class Layer(NamedTuple):
    """A module's position in a list that is stacked on the JAX side."""

    owner: str  # The list's name.
    axis: int
    number: int
    depth: int


@dataclass(eq=False)
class TensorSpec:
    """One name of a tensor. `asdict(spec)` can be stored as JSON, for `TensorSpec(**that)`."""

    name: str
    first_name: str  # It differs from `name` only for the later names of a tied tensor.
    shape: Shape
    dtype: str
    is_buffer: bool
    requires_grad: bool
    classes: list[str]  # The full names of its module's class and of that one's bases.
    kind: str  # The nearest of those in `torch.nn`, with no "2d", as in "Conv". See `describe`.
    options: dict[str, int]  # Those of the module that bear on the layout, such as `groups`.
    lists: dict[str, int]  # The length of each list of modules that it is in, outermost first.
    layer: Layer | None = None  # Set while matching, from the user's `stack`.

    def __post_init__(self) -> None:
        self.shape, self.ndim, self.size = tuple(self.shape), len(self.shape), math.prod(self.shape)
        self.attribute = self.name.rpartition(".")[2]
        self.module_class = self.classes[0].rpartition(".")[2]
        self.is_statistic = self.is_buffer and self.attribute in _CHANGED_BY_TRAINING
        self.stem = self.name  # The name without its number, if it is in a stacked layer.
        if layer := self.layer:
            self.stem = layer.owner + self.name.removeprefix(f"{layer.owner}.{layer.number}")


Tied = list[TensorSpec]  # All the names of one tensor.
