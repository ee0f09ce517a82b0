"""`shard_map` on the host: each operation is done for every device in turn, whatever the mesh."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

Axes = dict[str, int]  # The size of each axis of the mesh over which the code is mapped.


class Shards(list[Any]):
    """A value that differs between devices, as one array for each. Any other is a plain array."""


def on_each(function: Callable[..., Sequence[Any]], inputs: Sequence[Any]) -> list[Any]:
    """Call a function on each device's inputs, or just once if all have the same."""
    if not (count := max((len(x) for x in inputs if isinstance(x, Shards)), default=0)):
        return list(function(*inputs))
    results = [function(*(_part(x, i) for x in inputs)) for i in range(count)]
    return [_merged(parts) for parts in zip(*results, strict=True)]


def _part(x: Any, device: int) -> Any:
    return x[device] if isinstance(x, Shards) else x


def _merged(parts: Sequence[Any]) -> Any:
    is_same = all(isinstance(x, np.ndarray) and np.array_equal(x, parts[0]) for x in parts)
    return parts[0] if is_same else Shards(parts)


def _names(axes: Any) -> tuple[Any, ...]:
    return tuple(axes) if isinstance(axes, tuple | list) else (axes,)


def _blocks(shape: Sequence[int], spec: Any, mesh: Axes) -> Iterator[tuple[slice, ...]]:
    """Yield the index of each device's block in an array."""
    for device in np.ndindex(*mesh.values()):
        places, index = dict(zip(mesh, device, strict=True)), []
        for size, entry in zip(shape, spec, strict=False):
            start = 0
            for name in filter(mesh.__contains__, _names(entry)):
                size //= mesh[name]
                start += places[name] * size
            index.append(slice(start, start + size))
        yield tuple(index)


def split(x: Any, spec: Any, mesh: Axes) -> Any:
    """Return an argument of `shard_map` as the devices see it."""
    return _merged([x[i] for i in _blocks(x.shape, spec, mesh)]) if any(spec) else x


def assembled(x: Any, spec: Any, mesh: Axes) -> Any:
    """The inverse of `split`. Where devices share a block, it is the first one's."""
    if not any(spec):
        return _part(x, 0)
    shape = list(_part(x, 0).shape)
    for axis, entry in enumerate(spec):
        shape[axis] *= math.prod(mesh.get(name, 1) for name in _names(entry))
    whole = np.empty(shape, _part(x, 0).dtype)
    for device, index in reversed(list(enumerate(_blocks(shape, spec, mesh)))):
        whole[index] = _part(x, device)
    return whole


def _share(x: np.ndarray, count: int, i: int, axis: int, *, tiled: bool = True) -> np.ndarray:
    return np.split(x, count, axis)[i] if tiled else x.take(i, axis)


# What device `i` gets from the arrays `xs` of its group, given the primitive's parameters `p`.
_COLLECTIVES: dict[str, Callable[[list[Any], int, Any], Any]] = {
    "axis_index": lambda xs, i, p: np.int32(i),
    "psum": lambda xs, i, p: sum(xs),
    "pmax": lambda xs, i, p: np.max(xs, 0),
    "pmin": lambda xs, i, p: np.min(xs, 0),
    "ppermute": lambda xs, i, p: sum((xs[a] for a, b in p["perm"] if b == i), np.zeros_like(xs[i])),
    "all_gather": lambda xs, i, p: (np.concatenate if p["tiled"] else np.stack)(
        xs, p["all_gather_dimension"]
    ),
    "reduce_scatter": lambda xs, i, p: _share(
        np.sum(xs, 0), len(xs), i, p["scatter_dimension"], tiled=p["tiled"]
    ),
    "all_to_all": lambda xs, i, p: np.concatenate(
        [_share(x, len(xs), i, p["split_axis"]) for x in xs], p["concat_axis"]
    ),
}


def mesh_axes(params: Any) -> list[str]:
    """Return the axes of the mesh along which a primitive communicates."""
    return [x for x in _names(params.get("axis_name", params.get("axes"))) if isinstance(x, str)]


def collective(name: str, params: Any, inputs: list[Any], mesh: Axes) -> list[Any] | None:
    """Return the results of a collective operation, or None for one that is not known."""
    function, names = _COLLECTIVES.get(name.removesuffix("_invariant")), mesh_axes(params)
    if not function or not set(names) <= set(mesh) or len(names) < len(params.get("axes", ())):
        return None
    devices = np.arange(math.prod(mesh.values())).reshape(list(mesh.values()))
    devices = np.moveaxis(devices, [list(mesh).index(x) for x in names], range(-len(names), 0))
    groups = devices.reshape(-1, math.prod(mesh[x] for x in names))
    if name == "ppermute":  # It alone counts the devices in the mesh's order.
        groups = np.sort(groups)
    if subgroups := params.get("axis_index_groups"):
        groups = np.concatenate(groups[:, subgroups])

    def result(x: Any) -> Any:
        parts = {
            device: np.asarray(function([_part(x, each) for each in group], i, params))
            for group in groups
            for i, device in enumerate(group)
        }
        return _merged([parts[device] for device in sorted(parts)])

    return [result(x) for x in inputs or [None]]
