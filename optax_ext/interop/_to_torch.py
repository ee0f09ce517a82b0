"""From Optax to PyTorch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from optax_ext._leaves import PyTree
from optax_ext.interop._arrays import array_fault, fetch, loses_bits, new_tensor, tensor_fault
from optax_ext.interop._held import Holder, holders
from optax_ext.interop._kind import Group
from optax_ext.interop._links import Link
from optax_ext.interop._mapping import link_model, warn_of_statistics
from optax_ext.interop._names import Layouts, Rename
from optax_ext.interop._optimizers import Source, examine
from optax_ext.interop._problems import Problems, some
from optax_ext.interop._seek import check_seekable, seek, set_rate
from optax_ext.interop._timing import optax_schedules, period_of, value_at
from optax_ext.interop._trees import by_path


class _Copy(NamedTuple):
    """The leaves that make one tensor."""

    link: Link
    leaves: list[Any]
    dtype: torch.dtype

    def tensor(self) -> Tensor:
        return new_tensor(self.link.join([fetch(leaf) for leaf in self.leaves]), self.dtype)


class _State(NamedTuple):
    """All that is to be written for one parameter."""

    param: Tensor
    group: Group
    holder: Holder
    slots: dict[str, _Copy]


def to_torch(
    params: PyTree,
    opt_state: PyTree,
    model: nn.Module,
    optimizer: Optimizer,
    *,
    scheduler: Any = None,
    rename: Rename = None,
    layouts: Layouts = None,
    buffers: PyTree = None,
    steps_per_epoch: int | None = None,
) -> None:
    """Write an Optax run into a PyTorch model, optimizer and scheduler, new or used.

    Everything is checked before anything is written. An Optax state does not hold its
    hyperparameters, so the optimizer and the scheduler must have been given the same ones.

    Args:
        params: NNX state, Linen parameters, or a dict by PyTorch's names in PyTorch's layout.
        opt_state: Holds the state of the optimizer's Optax equivalent, however deeply.
        model: Receives the parameters.
        optimizer: Receives the state.
        scheduler: Is put at the run's position. In its place, Optax schedules as for `to_optax`,
            which set the groups' present rates.
        rename: As for `to_optax`, from PyTorch's names to Flax's.
        layouts: As for `to_optax`.
        buffers: BatchNorm's statistics and any other buffers, as a tree like `params`.
        steps_per_epoch: As for `to_optax`.

    Raises:
        ValueError: With every reason why the run cannot be carried exactly.

    >>> from optax_ext import interop
    >>> model = torch.nn.Linear(2, 3)
    >>> optimizer = torch.optim.AdamW(model.parameters())
    >>> run = interop.to_optax(model, optimizer)
    >>> _, opt_state = run.tx.update(run.params, run.opt_state, run.params)
    >>> to_torch(run.params, opt_state, model, optimizer)
    >>> optimizer.state[model.weight]["step"]
    tensor(1.)
    """
    if params is None:
        raise TypeError("params must be a tree of arrays, got None")
    problems, period = Problems(), period_of(steps_per_epoch)
    links, buffer_links = link_model(
        model, params, {} if buffers is None else buffers, rename, layouts, problems
    )
    copies = [
        _checked(link.name, link, leaves, link.tensor.dtype, problems)
        for some_links, leaves in ((links, by_path(params)), (buffer_links, by_path(buffers)))
        for link in some_links
        if not tensor_fault(link.tensor)
    ]
    source = examine(model, optimizer, links, problems)
    held = holders(opt_state, source.kind, problems) if source else []
    states = _states(source, links, held, problems) if source and held else []
    own = optax_schedules(optimizer, scheduler, problems)
    check_seekable(scheduler, problems)
    positions = sorted({int(holder.position) for holder in held})
    if scheduler is not None and len(positions) > 1:
        problems.append(f"the schedules in opt_state are at different positions, {positions}")
    problems.refuse()
    assert source is not None
    if buffers is None:
        warn_of_statistics(model)

    if own:
        rates = [value_at(schedule, positions[0], period) for schedule in own]
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            set_rate(group, rate)
    elif scheduler is not None:
        seek(scheduler, positions[0] // period, problems)  # The one write that can fail.
        problems.refuse()
    with torch.no_grad():
        for copy in copies:
            copy.link.tensor.copy_(copy.tensor())
        _write(source, states, held)


def _checked(
    name: str, link: Link, tree: dict[str, Any], dtype: torch.dtype, problems: Problems
) -> _Copy:
    for path, shape in link.leaves.items():
        if path not in tree:
            problems.append(f"{name} is not in opt_state; do the optimizer's options differ?")
        elif fault := array_fault(tree[path]):
            problems.append(f"{name}: {path} {fault}")
        elif tree[path].shape != shape:
            problems.append(f"{name}: {path} must have shape {shape}, got {tree[path].shape}")
        elif loses_bits(tree[path], dtype):
            problems.append(f"{name} is {dtype}, which would round the {tree[path].dtype} {path}")
    return _Copy(link, [tree.get(path) for path in link.leaves], dtype)


def _states(
    source: Source, links: Sequence[Link], held: Sequence[Holder], problems: Problems
) -> list[_State]:
    groups = source.optimizer.param_groups
    trained = {link.name: index for index in source.moving() for link in source.members[index]}
    states, frozen = [], []
    for link in links:
        found = [(holder, seen) for holder in held if (seen := holder.link(link))]
        if link.name not in trained:
            frozen += [link.name] if found else []
            continue
        group = groups[trained[link.name]]
        if len(found) == 1 and not tensor_fault(link.tensor):
            slots = _slots(source, group, *found[0], problems)
            states.append(_State(link.tensor, group, found[0][0], slots))
        elif found or source.kind.slots(link.shape, source.kind.options(source.optimizer, group)):
            problems.append(f"{link.name} must have one state in opt_state, got {len(found)}")
    if frozen:
        problems.append(f"opt_state has state for {some(frozen)}, which PyTorch would not train")
    if source.kind.together and len(held) > 1:
        problems.append(f"opt_state has {len(held)} estimates, but PyTorch has one for all groups")
    if source.kind.apart:
        pairs = {(id(state.group), id(state.holder)) for state in states}
        if not len(pairs) == len({g for g, _ in pairs}) == len({h for _, h in pairs}):
            problems.append("each group has its own norm, but opt_state is divided differently")
    return states


def _slots(
    source: Source, group: Group, holder: Holder, link: Link, problems: Problems
) -> dict[str, _Copy]:
    kind, options = source.kind, source.kind.options(source.optimizer, group)
    if kind.needs_layout(link, options):
        problems.append(
            f"{kind.factory.__name__} depends on the layout of {link.name}, but did not run in "
            "PyTorch's; see optax_ext.in_layout"
        )
        return {}
    slots, spare = {}, dict(holder.fields)
    for key in kind.slots(link.shape, options):
        field, slot = kind.slot_link(key, link, options)
        dtype = kind.slot_dtype(key, link.tensor, group)
        slots[key] = _checked(f"{key} of {link.name}", slot, spare.pop(field), dtype, problems)
    for field, tree in spare.items():
        if any(path in tree and tree[path].ndim for path in link.leaves):
            problems.append(
                f"the optimizer has no place for {field} of {link.name}; do its options differ?"
            )
    return slots


def _write(source: Source, states: Sequence[_State], held: Sequence[Holder]) -> None:
    kind, optimizer = source.kind, source.optimizer
    for param, group, holder, slots in states:
        optimizer.state.pop(param, None)
        if kind.has_begun(holder.state):
            optimizer.state[param] = kind.scalar_entries(holder.state, param, group) | {
                key: kind.packed(key, copy.tensor()).to(param.device) for key, copy in slots.items()
            }
    for group in optimizer.param_groups:
        own = [state.holder for state in states if state.group is group][:1]
        if own or not kind.apart:
            kind.write(optimizer, group, [holder.state for holder in (*own, *held)])
