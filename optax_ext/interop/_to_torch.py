"""From Optax to PyTorch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from optax_ext._leaves import PyTree

from ._arrays import array_fault, fetch, loses_bits, new_tensor, tensor_fault
from ._mapping import Layouts, Link, Rename, map_model
from ._optax_side._state_search import FoundState, find_states
from ._optimizers import Adapter, Group
from ._paths import by_path
from ._plan import OptimizerPlan, make_plan
from ._problems import Problems, some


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
    found: FoundState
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
    problems = Problems()
    buffer_tree = {} if buffers is None else buffers
    mapping = map_model(model, params, buffer_tree, rename, layouts, problems)
    trees = (mapping.params, by_path(params)), (mapping.buffers, by_path(buffers))
    copies = [
        _checked(link.name, link, leaves, link.tensor.dtype, problems)
        for links, leaves in trees
        for link in links
        if not tensor_fault(link.tensor)
    ]
    for plan in make_plan(mapping, [(optimizer, scheduler)], steps_per_epoch, problems).optimizers:
        found = find_states(opt_state, plan.adapter, problems)
        states = _states(plan, found, problems) if found else []
        positions = sorted({int(each.position) for each in found})
        if scheduler is not None and len(positions) > 1:
            problems.append(f"the schedules in opt_state are at different positions, {positions}")
    problems.refuse()
    if buffers is None:
        mapping.warn_of_statistics()

    plan.scheduler.seek(positions[0], problems)  # The one write that can fail.
    problems.refuse()
    with torch.no_grad():
        for copy in copies:
            copy.link.tensor.copy_(copy.tensor())
        _write(plan.adapter, states, found)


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


def _states(plan: OptimizerPlan, found: Sequence[FoundState], problems: Problems) -> list[_State]:
    adapter, states, frozen = plan.adapter, [], []
    trained = {link.name: group for _, group, members in plan.moving_groups() for link in members}
    for link in plan.links:
        own = [(each, seen) for each in found if (seen := each.link(link))]
        if (group := trained.get(link.name)) is None:
            frozen += [link.name] if own else []
        elif len(own) == 1 and not tensor_fault(link.tensor):
            slots = _slots(adapter, group, *own[0], problems)
            states.append(_State(link.tensor, group, own[0][0], slots))
        elif own or adapter.slots(link.in_torch_layout(), group):
            problems.append(f"{link.name} must have one state in opt_state, got {len(own)}")
    if frozen:
        problems.append(f"opt_state has state for {some(frozen)}, which PyTorch would not train")
    if adapter.one_estimate and len(found) > 1:
        problems.append(f"opt_state has {len(found)} estimates, but PyTorch has one for all groups")
    if adapter.norm_per_group:
        pairs = {(id(state.group), id(state.found)) for state in states}
        if not len(pairs) == len({g for g, _ in pairs}) == len({f for _, f in pairs}):
            problems.append("each group has its own norm, but opt_state is divided differently")
    return states


def _slots(
    adapter: Adapter, group: Group, found: FoundState, link: Link, problems: Problems
) -> dict[str, _Copy]:
    if adapter.needs_layout(link, adapter.options(group)):
        problems.append(
            f"{adapter.factory.__name__} depends on the layout of {link.name}, but did not run in "
            "PyTorch's; see optax_ext.in_layout"
        )
        return {}
    slots, spare = {}, dict(found.fields)
    for key, dtype, field, slot in adapter.slots(link, group):
        slots[key] = _checked(f"{key} of {link.name}", slot, spare.pop(field), dtype, problems)
    for field, tree in spare.items():
        if any(path in tree and tree[path].ndim for path in link.leaves):
            problems.append(
                f"the optimizer has no place for {field} of {link.name}; do its options differ?"
            )
    return slots


def _write(adapter: Adapter, states: Sequence[_State], found: Sequence[FoundState]) -> None:
    optimizer = adapter.optimizer
    for param, group, own, slots in states:
        optimizer.state.pop(param, None)
        if adapter.has_begun(own.state):
            optimizer.state[param] = adapter.scalar_entries(own.state, param, group) | {
                key: adapter.packed(key, x.tensor()).to(param.device) for key, x in slots.items()
            }
    for group in optimizer.param_groups:
        first = [state.found for state in states if state.group is group][:1]
        if first or not adapter.norm_per_group:
            adapter.write_group(group, [each.state for each in (*first, *found)])
