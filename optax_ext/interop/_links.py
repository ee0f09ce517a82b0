"""The mapping's matches, joined to the tensors of a PyTorch model."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor, nn

from optax_ext._core import PyTree
from optax_ext._mapping import Match, Matched, match_model

from ._arrays import as_numpy, memory_problems, tensor_problem
from ._describe import check_module, describe


@dataclass(frozen=True, eq=False, kw_only=True)
class Link(Match):
    """A match with the tensors that it names."""

    tensor: Tensor
    second: Tensor | None = None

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


@dataclass(kw_only=True)
class ModelMapping(Matched):
    model: nn.Module
    params: list[Link]
    buffers: list[Link]

    def summed(self) -> list[Link]:
        """The links that stand for both biases of a recurrent cell."""
        return [link for link in self.params if link.second is not None]

    def left_out(self) -> list[str]:
        """The parameters that no leaf stands for."""
        linked = {id(x) for link in self.params for x in (link.tensor, link.second)}
        return [name for name, x in self.model.named_parameters() if id(x) not in linked]

    def losses(self) -> Iterator[str]:
        """What the leaves could not hold of PyTorch's present weights."""
        linked = {id(link.tensor) for link in self.params}
        for link in self.summed():
            rest: Any = link.second
            if id(rest) not in linked and not tensor_problem(rest) and rest[link.added :].any():
                yield (
                    f"the GRU of {link.name} has a bias inside its reset gate, the last third of "
                    "bias_hh, and no leaf holds that. nnx.GRUCell lacks it; the cells of Linen and "
                    "Equinox have it, as would one of your own with a leaf hn.bias"
                )


def map_model(
    model: nn.Module, params: PyTree, buffers: PyTree, problems: list[str], **options: Any
) -> ModelMapping:
    """`match_model` for a PyTorch module. It also checks that the tensors can be read."""
    check_module(model)
    specs = list(describe(model, run_norms=params is not None))
    found = match_model(specs, params, buffers, problems, **options)
    tensors: dict[Any, Tensor] = dict(model.named_buffers(remove_duplicate=False))
    tensors |= model.named_parameters(remove_duplicate=False)
    in_params, in_buffers = (
        [Link(**vars(x), tensor=tensors[x.name], second=tensors.get(x.second_name)) for x in each]
        for each in (found.params, found.buffers)
    )
    linked = {link.name: link.tensor for link in (*in_params, *in_buffers)}
    problems.extend(f"{name} {fault}" for name, x in linked.items() if (fault := tensor_problem(x)))
    problems.extend(memory_problems(linked))
    fields: dict[str, Any] = vars(found) | {"params": in_params, "buffers": in_buffers}
    return ModelMapping(**fields, model=model)
