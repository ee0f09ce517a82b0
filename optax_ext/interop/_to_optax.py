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
from optax_ext.interop._arrays import (
    as_numpy,
    loses_bits,
    new_array,
    sharding_of,
    tensor_fault,
)
from optax_ext.interop._kind import entries_of
from optax_ext.interop._links import Link
from optax_ext.interop._mapping import link_model, warn_of_statistics
from optax_ext.interop._names import Layouts, Rename
from optax_ext.interop._optimizers import Source, examine
from optax_ext.interop._parts import Part, divide, step_count
from optax_ext.interop._problems import Problems, some
from optax_ext.interop._recipe import transformation
from optax_ext.interop._run import Run, table
from optax_ext.interop._timing import timing
from optax_ext.interop._trees import by_path, tree_of
from optax_ext.interop._wrappers import ScheduledState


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
    problems = Problems()
    links, buffer_links = link_model(model, like, buffers, rename, layouts, problems)
    _check_placement(like, links, problems)
    _check_placement(buffers, buffer_links, problems)
    source = examine(model, optimizer, links, problems)
    count: int | None = step_count(source) if source else 0
    if source and count and "step" not in source.kind.scalars:
        count = None
    when = timing(optimizer, scheduler, count, step, steps_per_epoch, problems)
    if source:
        parts = divide(source, when, problems)
        _check_state(source, parts, problems)
        tx = transformation(source, links, parts, when, problems)
    problems.refuse()
    assert source is not None
    if like is not None and buffers is None:
        warn_of_statistics(model)

    params = _copy(links, like)
    # Compiled, `init` makes nothing but the state, and shards it like the parameters.
    state = _fill(jax.jit(tx.init)(params), source, parts, when.position)
    counted = max((part.count for part in parts), default=0) if count else 0
    return Run(
        params=params,
        tx=tx,
        opt_state=state,
        buffers=_copy(buffer_links, buffers),
        step=counted or when.position or step or 0,
        _table=table(source, links, buffer_links, parts, when),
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


def _check_state(source: Source, parts: Sequence[Part], problems: Problems) -> None:
    kind = source.kind
    for part, link in [(each, link) for each in parts for link in each.links]:
        if tensor_fault(link.tensor):
            continue
        entries = entries_of(source.optimizer, link.tensor)
        if unknown := sorted(entries.keys() - {*kind.fields, *kind.scalars}):
            problems.append(f"the state of {link.name} has {some(unknown)}, which Optax lacks")
        options = kind.options(source.optimizer, part.group)
        for key, shape in kind.slots(link.shape, options).items():
            wanted = kind.slot_dtype(key, link.tensor, part.group)
            if wanted != link.tensor.dtype:
                _check_width({f"{key} of {link.name}": wanted}, problems)
            if key not in entries:
                continue
            if fault := tensor_fault(entries[key]):
                problems.append(f"{key} of {link.name} {fault}")
            elif (found := tuple(kind.unpacked(key, entries[key], shape).shape)) != shape:
                problems.append(f"{key} of {link.name} must have shape {shape}, got {found}")
            elif loses_bits(entries[key], wanted):
                problems.append(f"{key} of {link.name} must be {wanted}, got {entries[key].dtype}")


def _copy(links: Sequence[Link], like: PyTree) -> PyTree:
    places, arrays = by_path(like), {}
    for link in links:
        for path, values in zip(link.leaves, link.split(as_numpy(link.tensor)), strict=True):
            arrays[path] = new_array(values, values.dtype, sharding_of(places.get(path)))
    return arrays if like is None else tree_of(arrays, like)


def _fill(state: Any, source: Source, parts: Sequence[Part], position: int | None) -> Any:
    """A new state with PyTorch's values. Each of its leaves is freed as it is replaced."""
    if isinstance(state, optax.PartitionState):
        inner = {p.label: _fill(state.inner_states[p.label], source, [p], position) for p in parts}
        return state._replace(inner_states={**state.inner_states, **inner})
    if isinstance(state, ScheduledState):
        state = state._replace(position=_replace(state.position, position))
    if "inner_state" in state._fields:
        return state._replace(inner_state=_fill(state.inner_state, source, parts, position))
    if not parts:
        return state

    (part,), kind = parts, source.kind
    options = kind.options(source.optimizer, part.group)
    fields = {field: by_path(getattr(state, field)) for field in kind.fields.values()}
    for link in part.seen_links():
        entries = entries_of(source.optimizer, link.tensor)
        for key, shape in kind.slots(link.shape, options).items():
            if key in entries:
                field, slot = kind.slot_link(key, link, options)
                pieces = slot.split(as_numpy(kind.unpacked(key, entries[key], shape)))
                for path, values in zip(slot.leaves, pieces, strict=True):
                    fields[field][path] = _replace(fields[field][path], values)
    scalars = kind.read(source.optimizer, part.group, part.links, part.count)
    scalars["count"] = part.count
    return state._replace(
        **{field: tree_of(leaves, getattr(state, field)) for field, leaves in fields.items()},
        **{name: _replace(getattr(state, name), value) for name, value in scalars.items()},
    )


def _replace(old: jax.Array, values: Any) -> jax.Array:
    dtype, sharding = old.dtype, sharding_of(old)
    old.delete()
    return new_array(values, dtype, sharding)
