"""Planning, with every check, what is to be written into PyTorch's objects; then writing it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from _optax_ext_common import some
from optax_ext._core import BLOCK, SMALL, PyTree, by_path
from optax_ext._mapping import Arrangement, Stacks

from ._arrays import LayerOf, array_problem, fetch, loses_bits, new_tensor, tensor_problem
from ._links import Link
from ._optax_side import FoundState
from ._optimizers import Adapter, Group
from ._plan import OptimizerPlan
from ._problems import Problems


class Copy(NamedTuple):
    """The leaves that make one tensor."""

    link: Arrangement
    leaves: list[Any]
    dtype: torch.dtype

    def tensor(self) -> Tensor:
        return new_tensor(self.link.join([fetch(leaf) for leaf in self.leaves]), self.dtype)


class ParamState(NamedTuple):
    """All that is to be written for one parameter."""

    param: Tensor
    group: Group
    found: FoundState
    slots: dict[str, Copy]


def plan_copies(
    links: Sequence[Link], tree: PyTree, stacks: Stacks, problems: Problems
) -> list[tuple[Link, Copy]]:
    """The parameters or buffers to write."""
    leaves, copies = stacks.layers(by_path(tree), LayerOf), []
    for link in (link for link in links if not tensor_problem(link.tensor)):
        if link.tensor.is_inference() and not torch.is_inference_mode_enabled():
            problems.append(
                f"{link.name} was made in inference mode, and cannot be written; make the model "
                "outside it"
            )
        copies.append((link, _checked(link.name, link, leaves, link.tensor.dtype, problems)))
    return copies


def _checked(
    name: str, link: Arrangement, tree: dict[str, Any], dtype: torch.dtype, problems: Problems
) -> Copy:
    for path, shape in link.leaves.items():
        if path not in tree:
            problems.append(f"{name} is not in opt_state; do the optimizer's options differ?")
        elif problem := array_problem(tree[path]):
            problems.append(f"{name}: {path} {problem}")
        elif tree[path].shape != shape:
            problems.append(f"{name}: {path} must have shape {shape}, got {tree[path].shape}")
        elif loses_bits(tree[path], dtype):
            problems.append(f"{name} is {dtype}, which would round the {tree[path].dtype} {path}")
    return Copy(link, [tree.get(path) for path in link.leaves], dtype)


def plan_states(
    plan: OptimizerPlan, found: Sequence[FoundState], problems: Problems
) -> list[ParamState]:
    adapter, states, frozen = plan.adapter, [], []
    trained = {link.name: group for _, group, members in plan.moving_groups() for link in members}
    for link in plan.links:
        own = [(each, seen) for each in found if (seen := each.link(link))]
        if (group := trained.get(link.name)) is None:
            frozen += [link.name] if own else []
        elif len(own) == 1 and not tensor_problem(link.tensor):
            slots = _slots(adapter, group, *own[0], problems)
            states.append(ParamState(link.tensor, group, own[0][0], slots))
        elif own or adapter.slots(link.as_is(), group):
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
) -> dict[str, Copy]:
    if problem := _form_problem(adapter, group, found, link):
        problems.append(problem)
        return {}
    problems.extend(adapter.option_problems(found.state, group))
    slots, spare = {}, {field: set(adapter.state_paths(link)) for field in found.fields}
    for key, dtype, field, slot in adapter.slots(link, group):
        slots[key] = _checked(f"{key} of {link.name}", slot, found.fields[field], dtype, problems)
        spare[field] -= slot.leaves.keys()
    for field, tree in found.fields.items():
        if any(path in tree and tree[path].shape for path in spare[field]):
            problems.append(
                f"the optimizer has no place for {field} of {link.name}; do its options differ?"
            )
    return slots


def _form_problem(adapter: Adapter, group: Group, found: FoundState, link: Link) -> str | None:
    """Why the two sides would keep a parameter's state in other bits, layers or layouts."""
    leaves = (tree[path] for tree in found.fields.values() for path in link.leaves if path in tree)
    is_8_bit = any(leaf.dtype == np.uint8 for leaf in leaves)
    options, stack = adapter.options(group), next(iter(link.leaves)).rpartition(".")[0]
    name, optimizer, twin = link.name, type(adapter.optimizer).__name__, adapter.factory.__name__
    if is_8_bit and stack in found.stacked:
        return (
            f"opt_state has the state of {name} in 8 bits, in blocks that span all the layers of "
            "its leaf. No PyTorch optimizer keeps such state; see optax_ext.per_layer"
        )
    if adapter.quantizes(link) and not is_8_bit:
        return (
            f"{optimizer} would round the state of {name} to 8 bits, and opt_state has it in "
            "floats. Use the class from torch.optim, or train with state_dtype='8bit' in "
            "PyTorch's layout"
        )
    if is_8_bit and not adapter.quantizes(link):
        remedy = "Only torchao's AdamW8bit and Adam8bit keep such state"
        if link.size >= SMALL and link.size % BLOCK:
            remedy = f"Its size is no multiple of {BLOCK}, so even torchao does not quantise it"
        return (
            f"opt_state has the state of {name} in 8 bits, and {optimizer} has not. {remedy}. To "
            "write the weights alone, pass None as opt_state and as optimizer"
        )
    if adapter.is_per_tensor(options) and stack in found.stacked:
        return (
            f"{twin} takes statistics of each tensor, but ran on all the layers of {stack} at "
            "once; see optax_ext.per_layer"
        )
    if adapter.needs_layout(link, options):
        return (
            f"{twin} depends on the layout of {name}, but did not run in PyTorch's; see "
            "optax_ext.in_layout"
        )
    return None


def write_states(
    adapter: Adapter, states: Sequence[ParamState], found: Sequence[FoundState]
) -> None:
    optimizer = adapter.optimizer
    for param, group, own, slots in states:
        optimizer.state.pop(param, None)
        if adapter.has_begun(own.state):
            tensors = {k: _placed(param, adapter.stored(k, x.tensor())) for k, x in slots.items()}
            adapter.store(param, adapter.scalar_entries(own.state, param, group) | tensors)
    for group in optimizer.param_groups:
        first = [state.found for state in states if state.group is group][:1]
        if first or not adapter.norm_per_group:
            adapter.write_group(group, [each.state for each in (*first, *found)])
    for state in states:
        adapter.restore_mode(state.param)


def _placed(param: Tensor, slot: Tensor) -> Tensor:
    """A slot on its parameter's device, and with its strides, which fused kernels assume."""
    if slot.shape != param.shape or param.is_contiguous():
        return slot.to(param.device)
    return torch.empty_like(param, dtype=slot.dtype).copy_(slot)
