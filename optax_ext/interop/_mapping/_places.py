"""The tensors of a model, each with all the places in it where it is found."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor, nn

from .._problems import Problems
from ._names import ends_with

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
STATISTICS = {"running_mean": "mean", "running_var": "var"}


class Layer(NamedTuple):
    """A module's place in a list that is stacked on the JAX side."""

    owner: str  # The list's name.
    axis: int
    index: int  # type: ignore[assignment]
    count: int  # type: ignore[assignment]


class Place(NamedTuple):
    """One name of a tensor."""

    name: str
    tensor: Tensor
    module: nn.Module
    parent: nn.Module | None
    layer: Layer | None = None

    @property
    def attribute(self) -> str:
        return self.name.rpartition(".")[2]

    @property
    def stem(self) -> str:
        """The name, without its number if it is in a stacked layer."""
        if self.layer is None:
            return self.name
        rest = self.name.removeprefix(self.layer.owner).lstrip(".").partition(".")[2]
        return ".".join(filter(None, (self.layer.owner, rest)))

    @property
    def is_statistic(self) -> bool:
        """Whether training changes this buffer. Spectral norms keep two singular vectors."""
        return self.attribute in (*STATISTICS, "weight_u", "weight_v", "_u", "_v")

    @property
    def needs_leaf(self) -> bool:
        """Flax's other norms keep no statistics, so only BatchNorm's must be in a given tree."""
        return self.is_statistic and isinstance(self.module, BATCH_NORMS)


Tied = list[Place]  # All the places of one tensor.


def places(model: nn.Module, method: str, layers: Mapping[str, Layer]) -> list[Tied]:
    """`method` names the model's parameters or its buffers. `layers` is from `stacked_layers`."""
    modules = dict(model.named_modules(remove_duplicate=False))
    found = defaultdict(list)
    for name, tensor in getattr(model, method)(remove_duplicate=False):
        owner, parts = name.rpartition(".")[0], name.split(".")
        parent = modules[owner.rpartition(".")[0]] if owner else None
        starts = (".".join(parts[:length]) for length in range(1, len(parts) + 1))
        layer = next((layers[start] for start in starts if start in layers), None)
        found[id(tensor)].append(Place(name, tensor, modules[owner], parent, layer))
    return list(found.values())


def stacked_layers(
    model: nn.Module, stack: Mapping[str, int], problems: Problems
) -> dict[str, Layer]:
    """The members of the lists that `stack` names, by their own names."""
    layers, keys = dict[str, Layer](), dict[str, str]()
    for name, module in model.named_modules(remove_duplicate=False):
        if not isinstance(module, nn.ModuleList | nn.Sequential | nn.ParameterList):
            continue
        named = sorted((key for key in stack if ends_with(name, key)), key=len)
        outer = next((key for owner, key in keys.items() if name.startswith(f"{owner}.")), None)
        if named and outer is None:
            keys[name], count = named[-1], len(module)
            layers |= {f"{name}.{i}": Layer(name, stack[named[-1]], i, count) for i in range(count)}
        elif named and outer != named[-1]:
            problems.append(
                f"stack has {named[-1]!r} inside {outer!r}; a leaf has one axis of layers"
            )
            keys[name] = named[-1]
    for key in stack:
        if key not in keys.values():
            problems.append(
                f"stack has {key!r}, which names no ModuleList or Sequential of the model"
            )
    return layers
