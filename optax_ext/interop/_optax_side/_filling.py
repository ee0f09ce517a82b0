"""Copying PyTorch's values into Optax's trees, and the checks that this loses nothing."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
import optax
import torch

from _optax_ext_common import some
from optax_ext._core import PyTree, by_path, from_paths
from optax_ext._mapping import Arrangement, Stacks
from optax_ext._per_layer import PerLayerState
from optax_ext._runs import only_weights, optimizer_label, parts, placement_problems, sharding_of
from optax_ext.torch_optim import PlateauState

from .._arrays import as_numpy, fetch, loses_bits, new_array, tensor_problem
from .._links import Link
from .._optax_fields import read_fields, with_fields
from .._optimizers import Adapter
from .._plan import OptimizerPlan
from .._problems import Problems
from ._merging import MergedGroup, MergedOptimizer
from ._transformation import sole_optimizer

_Source = tuple[Arrangement, Callable[[], np.ndarray]]  # A tensor, and how to read it.


def _check_width(tensors: dict[str, torch.dtype], problems: Problems) -> None:
    double = [name for name, dtype in tensors.items() if dtype == torch.float64]
    if double and jax.dtypes.canonicalize_dtype("float64") != "float64":
        problems.append(
            f"{some(double)}: float64 would be cut to float32; turn on jax_enable_x64 first"
        )


def check_placement(like: PyTree, links: Sequence[Link], problems: Problems) -> None:
    _check_width({link.name: link.tensor.dtype for link in links}, problems)
    problems.extend(placement_problems(like))


def check_state(adapter: Adapter, groups: Sequence[MergedGroup], problems: Problems) -> None:
    for group, link in [(merged.group, link) for merged in groups for link in merged.state_links()]:
        problems.extend(reasons := list(adapter.state_problems(link)))
        if reasons or tensor_problem(link.tensor):
            continue
        entries = adapter.entries(link.tensor)
        slots = adapter.slots(link, group)
        known = {*adapter.fields, *adapter.scalars, *(slot.key for slot in slots)}
        if unknown := sorted(entries.keys() - known):
            problems.append(f"the state of {link.name} has {some(unknown)}, which Optax lacks")
        for key, dtype, _, slot in slots:
            name = f"{key} of {link.name}"
            if dtype != link.tensor.dtype:
                _check_width({name: dtype}, problems)
            if key not in entries:
                continue
            if dtype.is_floating_point and (problem := tensor_problem(entries[key])):
                problems.append(f"{name} {problem}")
            elif (found := adapter.loaded(key, entries[key], slot.shape).shape) != slot.shape:
                problems.append(f"{name} must have shape {slot.shape}, got {tuple(found)}")
            elif loses_bits(entries[key], dtype):
                problems.append(f"{name} must be {dtype}, got {entries[key].dtype}")


def in_train_mode(links: Sequence[Link], plans: Sequence[OptimizerPlan]) -> list[Link]:
    """The links, each to the weights that the next step would find."""
    weights = {
        link.tensor: plan.adapter.in_train_mode(link.tensor)[0]
        for plan in plans
        for link in plan.trained_links()
    }
    return [replace(link, tensor=weights.get(link.tensor, link.tensor)) for link in links]


def copy_leaves(links: Sequence[Link], like: PyTree, stacks: Stacks | None = None) -> PyTree:
    """The tensors as a tree like `like`, or for None as a dict by path."""
    like = only_weights(like)
    places = by_path(like)

    def put(path: str, values: np.ndarray, copy: bool | None) -> jax.Array:
        return new_array(values, values.dtype, sharding_of(places.get(path)), copy=copy)

    arrays = _leaves([(link, link.values) for link in links], stacks or Stacks(), put, {})
    return arrays if like is None else from_paths(arrays, like)


def _leaves(
    sources: Iterable[_Source],
    stacks: Stacks,
    put: Callable[[str, np.ndarray, bool | None], jax.Array],
    old: Mapping[str, Any],
) -> dict[str, jax.Array]:
    """Make the leaves one at a time, by `put(path, values, whether to copy them)`."""
    arrays, layers = dict[str, jax.Array](), dict[str, _Source]()
    for link, read in sources:
        own = {path: (link, read) for path in link.leaves if stacks.whole(path) != path}
        layers |= own
        if len(own) < len(link.leaves):
            pairs = zip(link.leaves, link.split(read()), strict=True)
            arrays |= {path: put(path, values, True) for path, values in pairs if path not in own}
    for path in dict.fromkeys(map(stacks.whole, layers)):
        arrays[path] = put(path, _stacked(path, stacks, layers, old.get(path)), None)
    return arrays


def _stacked(path: str, stacks: Stacks, layers: Mapping[str, _Source], old: Any) -> np.ndarray:
    """A new stacked leaf. A layer that has no source keeps its values in the old one."""
    (axis, count), names = stacks[path], stacks.paths(path)
    stacked = None if all(name in layers for name in names) else np.array(fetch(old))
    if old is not None:
        old.delete()  # To make room.
    for index, name in enumerate(names):
        if name in layers:
            link, read = layers[name]
            x = dict(zip(link.leaves, link.split(read()), strict=True))[name]
            if stacked is None:
                shape = (*x.shape[:axis], count, *x.shape[axis:])
                stacked = np.empty(shape, (x if old is None else old).dtype)
            np.moveaxis(stacked, axis, 0)[index] = x
    return np.asarray(stacked)


def fill_run_state(state: Any, optimizers: Sequence[MergedOptimizer], whole: Stacks) -> Any:
    """A new state with PyTorch's values. Each of its leaves is freed as it is replaced."""
    if isinstance(state, PerLayerState):
        return state._replace(inner_state=fill_run_state(state.inner_state, optimizers, whole))
    if sole := sole_optimizer(optimizers):
        return _fill(state, sole, whole) if sole.plan.trained_links() else state
    inner = dict(state.inner_states)
    for number, each in enumerate(optimizers):
        if (label := optimizer_label(number)) in inner:
            inner[label] = _fill(inner[label], each, whole)
    return state._replace(inner_states=inner)


def _fill(state: Any, optimizer: MergedOptimizer, whole: Stacks) -> Any:
    adapter, groups = optimizer.plan.adapter, optimizer.groups
    if isinstance(state, optax.PartitionState):
        old = state.inner_states
        new = {x.label: _fill(old[x.label], optimizer._replace(groups=[x]), whole) for x in groups}
        return state._replace(inner_states={**old, **new})
    if isinstance(state, parts.ScheduledState):
        state = state._replace(position=_replace(state.position, optimizer.timing.position))
    if isinstance(state, PlateauState):
        progress: dict[str, Any] = dict(optimizer.timing.progress or {})
        progress |= {key: _replace(getattr(state, key), x) for key, x in progress.items()}
        state = state._replace(**progress)
    if "inner_state" in state._fields:
        return state._replace(inner_state=_fill(state.inner_state, optimizer, whole))
    if not groups:
        return state

    (merged,) = groups
    sources: dict[str, list[_Source]] = {field: [] for field in adapter.fields.values()}
    for link in merged.state_links():
        _, entries = adapter.in_train_mode(link.tensor)
        for key, _, field, slot in adapter.slots(link, merged.group):
            if key in entries:
                tensor = adapter.loaded(key, entries[key], slot.shape)
                sources[field].append((slot, partial(as_numpy, tensor)))
    old = read_fields(state, sources)
    state = with_fields(state, {k: _filled(old[k], own, whole) for k, own in sources.items()})
    scalars = adapter.read_scalars(merged.group, merged.links, merged.count)
    scalars["count"] = merged.count
    return state._replace(**{k: _replace(getattr(state, k), x) for k, x in scalars.items()})


def _filled(tree: PyTree, sources: Sequence[_Source], whole: Stacks) -> PyTree:
    old = by_path(tree)
    new = _leaves(sources, whole, lambda path, *values: _replace(old[path], *values), old)
    return from_paths(old | new, tree)


def _replace(old: jax.Array, values: Any, copy: bool | None = True) -> jax.Array:
    dtype, sharding = old.dtype, sharding_of(old)
    old.delete()
    return new_array(values, dtype, sharding, copy=copy)
