"""Copying PyTorch's values into Optax's trees, and the checks that this loses nothing."""

from collections.abc import Sequence
from typing import Any

import jax
import optax
import torch
from jax.sharding import AbstractMesh

from optax_ext._leaves import PyTree

from .._arrays import as_numpy, loses_bits, new_array, sharding_of, tensor_fault
from .._mapping import Link
from .._optimizers import Adapter
from .._paths import by_path, from_paths
from .._problems import Problems, some
from .._wrappers import ScheduledState
from ._merging import MergedGroup


def _check_width(tensors: dict[str, torch.dtype], problems: Problems) -> None:
    double = [name for name, dtype in tensors.items() if dtype == torch.float64]
    if double and jax.dtypes.canonicalize_dtype("float64") != "float64":
        problems.append(
            f"{some(double)}: float64 would be cut to float32; turn on jax_enable_x64 first"
        )


def check_placement(like: PyTree, links: Sequence[Link], problems: Problems) -> None:
    _check_width({link.name: link.tensor.dtype for link in links}, problems)
    for path, leaf in by_path(like).items():
        if isinstance(getattr(sharding_of(leaf), "mesh", None), AbstractMesh):
            problems.append(f"{path} is sharded over a mesh with no devices; use jax.set_mesh")


def check_state(adapter: Adapter, groups: Sequence[MergedGroup], problems: Problems) -> None:
    for group, link in [(merged.group, link) for merged in groups for link in merged.seen_links()]:
        if tensor_fault(link.tensor):
            continue
        entries = adapter.entries(link.tensor)
        if unknown := sorted(entries.keys() - {*adapter.fields, *adapter.scalars}):
            problems.append(f"the state of {link.name} has {some(unknown)}, which Optax lacks")
        for key, dtype, _, slot in adapter.slots(link, group):
            name = f"{key} of {link.name}"
            if dtype != link.tensor.dtype:
                _check_width({name: dtype}, problems)
            if key not in entries:
                continue
            if fault := tensor_fault(entries[key]):
                problems.append(f"{name} {fault}")
            elif (found := adapter.unpacked(key, entries[key], slot.shape).shape) != slot.shape:
                problems.append(f"{name} must have shape {slot.shape}, got {tuple(found)}")
            elif loses_bits(entries[key], dtype):
                problems.append(f"{name} must be {dtype}, got {entries[key].dtype}")


def copy_leaves(links: Sequence[Link], like: PyTree) -> PyTree:
    places, arrays = by_path(like), {}
    for link in links:
        for path, values in zip(link.leaves, link.split(as_numpy(link.tensor)), strict=True):
            arrays[path] = new_array(values, values.dtype, sharding_of(places.get(path)))
    return arrays if like is None else from_paths(arrays, like)


def fill_state(
    state: Any, adapter: Adapter, groups: Sequence[MergedGroup], position: int | None
) -> Any:
    """A new state with PyTorch's values. Each of its leaves is freed as it is replaced."""
    if isinstance(state, optax.PartitionState):
        old = state.inner_states
        new = {
            each.label: fill_state(old[each.label], adapter, [each], position) for each in groups
        }
        return state._replace(inner_states={**old, **new})
    if isinstance(state, ScheduledState):
        state = state._replace(position=_replace(state.position, position))
    if "inner_state" in state._fields:
        return state._replace(inner_state=fill_state(state.inner_state, adapter, groups, position))
    if not groups:
        return state

    (merged,) = groups
    fields = {field: by_path(getattr(state, field)) for field in adapter.fields.values()}
    for link in merged.seen_links():
        entries = adapter.entries(link.tensor)
        for key, _, field, slot in adapter.slots(link, merged.group):
            if key in entries:
                pieces = slot.split(as_numpy(adapter.unpacked(key, entries[key], slot.shape)))
                for path, values in zip(slot.leaves, pieces, strict=True):
                    fields[field][path] = _replace(fields[field][path], values)
    scalars = adapter.read_scalars(merged.group, merged.links, merged.count)
    scalars["count"] = merged.count
    return state._replace(
        **{field: from_paths(leaves, getattr(state, field)) for field, leaves in fields.items()},
        **{name: _replace(getattr(state, name), value) for name, value in scalars.items()},
    )


def _replace(old: jax.Array, values: Any) -> jax.Array:
    dtype, sharding = old.dtype, sharding_of(old)
    old.delete()
    return new_array(values, dtype, sharding)
