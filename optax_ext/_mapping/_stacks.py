"""Leaves that each stand for several tensors: the same one in every layer of a list.

A match names one layer of such a leaf, as `layers.kernel.3`, which is also that layer's path under
`per_layer`. So only the code that reads or makes whole leaves needs to know of stacks.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from ._description import Layer, TensorSpec
from ._names import ends_with


class Stacked(NamedTuple):
    axis: int
    count: int  # type: ignore[assignment]


def _layer(leaf: Any, axis: int, index: int) -> Any:
    return leaf[(slice(None),) * axis + (index,)]


class Stacks(dict[str, Stacked]):
    """The stacked leaves, by path."""

    def paths(self, path: str) -> list[str]:
        """The paths of a stacked leaf's layers."""
        return [f"{path}.{index}" for index in range(self[path].count)]

    def whole(self, path: str) -> str:
        """The path of the stacked leaf that a layer lies in, or else the same path."""
        stacked, _, index = path.rpartition(".")
        return stacked if stacked in self and index.isdigit() else path

    def layers(
        self, leaves: Mapping[str, Any], take: Callable[[Any, int, int], Any] = _layer
    ) -> dict[str, Any]:
        """The leaves, with each that is stacked taken apart by `take(leaf, axis, index)`."""
        result: dict[str, Any] = {}
        for path, leaf in leaves.items():
            axis, count = self.get(path, (0, 0))
            if path in self and np.shape(leaf)[axis : axis + 1] == (count,):
                result |= {name: take(leaf, axis, i) for i, name in enumerate(self.paths(path))}
            else:
                result[path] = leaf
        return result

    def stacked(self, layers: Mapping[str, Any], xp: ModuleType = np) -> dict[str, Any]:
        """The inverse of `layers`, in NumPy or in `jax.numpy`."""
        result = dict(layers)
        for path, (axis, _) in self.items():
            if f"{path}.0" in result:
                result[path] = xp.stack([result.pop(name) for name in self.paths(path)], axis)
        return result


def with_layers(
    tensors: list[TensorSpec], stack: Mapping[str, int], problems: list[str]
) -> list[TensorSpec]:
    """The tensors, each with its `layer` if it is in a list that `stack` names."""
    result, used = [], set[str]()
    for x in tensors:
        named = [(owner, key) for owner in x.lists for key in stack if ends_with(owner, key)]
        keys = dict(sorted(named, key=lambda pair: [*map(len, pair)]))  # The longest key wins.
        used.update(keys.values())
        if keys:
            (owner, outer), *inner = keys.items()
            if (number := x.name.removeprefix(owner).split(".")[1]).isdigit():
                x = replace(x, layer=Layer(owner, stack[outer], int(number), x.lists[owner]))
            for key in sorted({key for _, key in inner} - {outer}):
                problems.append(f"stack has {key!r} inside {outer!r}; stacks cannot be nested")
        result.append(x)
    for key in sorted(stack.keys() - used):
        problems.append(f"stack has {key!r}, which names no ModuleList or Sequential of the model")
    return result
