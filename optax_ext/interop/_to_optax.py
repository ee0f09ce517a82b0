"""From PyTorch to Optax."""

from collections.abc import Sequence
from typing import Any

import jax
import optax
import torch
from jax.sharding import AbstractMesh
from torch import nn
from torch.optim import Optimizer

from optax_ext._leaves import PyTree
from optax_ext._options import integer

from ._arrays import as_numpy, loses_bits, new_array, sharding_of, tensor_fault
from ._mapping import Layouts, Link, Rename, map_model
from ._optax_side._merging import MergedGroup, merge_groups
from ._optax_side._transformation import transformation
from ._optimizers import Adapter
from ._paths import by_path, from_paths
from ._plan import make_plan
from ._problems import Problems, some
from ._run import Run, table
from ._wrappers import ScheduledState


def to_optax(
    model: nn.Module,
    optimizer: Optimizer,
    *,
    scheduler: Any = None,
    like: PyTree = None,
    rename: Rename = None,
    layouts: Layouts = None,
    buffers: PyTree = None,
    steps_per_epoch: int | None = None,
    step: int | None = None,
) -> Run:
    """Copy a PyTorch run into Optax, to go on with the same steps. The arguments are not changed.

    Args:
        model: Holds the parameters. Those that are not in the optimizer, or that do not require
            gradients, stay frozen.
        optimizer: From `torch.optim`, `torch_ref`, prodigyopt or lion-pytorch, at any step.
        scheduler: The optimizer's scheduler. In its place, an Optax schedule of the rate, or a
            list of one for each group.
        like: NNX state or Linen parameters, which may be abstract. The result has its tree,
            layout and sharding, and PyTorch's dtypes. By default a dict by PyTorch's names.
        rename: Maps any run of dotted parts of PyTorch's names to Flax's, or is a function of the
            whole name. A tuple of names splits a tensor.
        layouts: For modules of unknown layout: maps a module's class, or the end of a module's or
            a parameter's name, to a `Layout` or to the axes for `numpy.transpose`.
        buffers: As `like`, for BatchNorm's statistics and other buffers.
        steps_per_epoch: For a scheduler that is stepped once in this many optimizer steps.
        step: The schedule's position in optimizer steps, where PyTorch does not record it.

    Raises:
        ValueError: With every reason why the run cannot be carried exactly.

    >>> import torch
    >>> model = torch.nn.Linear(2, 3)
    >>> run = to_optax(model, torch.optim.AdamW(model.parameters(), lr=0.1))
    >>> print(run)
    PyTorch  shape   leaf    shape   layout  optimizer
    weight   (3, 2)  weight  (3, 2)  as is   group0
    bias     (3,)    bias    (3,)    as is   group0
    <BLANKLINE>
    group0: adamw(0.1), step 0
    """
    problems, step = Problems(), None if step is None else integer("step", step, 0)
    mapping = map_model(model, like, buffers, rename, layouts, problems)
    _check_placement(like, mapping.params, problems)
    _check_placement(buffers, mapping.buffers, problems)
    for plan in make_plan(mapping, [(optimizer, scheduler)], steps_per_epoch, problems).optimizers:
        count = plan.step_count()
        is_counted = "step" in plan.adapter.scalars or not count
        timing = plan.scheduler.timing(count if is_counted else None, step, problems)
        groups = merge_groups(plan, timing, problems)
        _check_state(plan.adapter, groups, problems)
        tx = transformation(plan, groups, timing, problems)
    problems.refuse()
    if like is not None and buffers is None:
        mapping.warn_of_statistics()

    params = _copy(mapping.params, like)
    # Compiled, `init` makes nothing but the state, and shards it like the parameters.
    state = _fill(jax.jit(tx.init)(params), plan.adapter, groups, timing.position)
    counted = max(merged.count for merged in groups) if is_counted and count else 0
    return Run(
        params=params,
        tx=tx,
        opt_state=state,
        buffers=_copy(mapping.buffers, buffers),
        step=counted or timing.position or step or 0,
        _table=table(mapping, plan, groups, timing),
    )


def _check_width(tensors: dict[str, torch.dtype], problems: Problems) -> None:
    double = [name for name, dtype in tensors.items() if dtype == torch.float64]
    if double and jax.dtypes.canonicalize_dtype("float64") != "float64":
        problems.append(
            f"{some(double)}: float64 would be cut to float32; turn on jax_enable_x64 first"
        )


def _check_placement(like: PyTree, links: Sequence[Link], problems: Problems) -> None:
    _check_width({link.name: link.tensor.dtype for link in links}, problems)
    for path, leaf in by_path(like).items():
        if isinstance(getattr(sharding_of(leaf), "mesh", None), AbstractMesh):
            problems.append(f"{path} is sharded over a mesh with no devices; use jax.set_mesh")


def _check_state(adapter: Adapter, groups: Sequence[MergedGroup], problems: Problems) -> None:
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


def _copy(links: Sequence[Link], like: PyTree) -> PyTree:
    places, arrays = by_path(like), {}
    for link in links:
        for path, values in zip(link.leaves, link.split(as_numpy(link.tensor)), strict=True):
            arrays[path] = new_array(values, values.dtype, sharding_of(places.get(path)))
    return arrays if like is None else from_paths(arrays, like)


def _fill(state: Any, adapter: Adapter, groups: Sequence[MergedGroup], position: int | None) -> Any:
    """A new state with PyTorch's values. Each of its leaves is freed as it is replaced."""
    if isinstance(state, optax.PartitionState):
        old = state.inner_states
        new = {each.label: _fill(old[each.label], adapter, [each], position) for each in groups}
        return state._replace(inner_states={**old, **new})
    if isinstance(state, ScheduledState):
        state = state._replace(position=_replace(state.position, position))
    if "inner_state" in state._fields:
        return state._replace(inner_state=_fill(state.inner_state, adapter, groups, position))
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
