"""From Optax to PyTorch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from jax.tree_util import DictKey
from torch import nn
from torch.optim import Optimizer

from optax_ext._leaves import PyTree
from optax_ext._options import flag, transformation
from optax_ext._runs._trees import only_weights
from optax_ext._stacks import Stack

from ._arguments import paired, unwrapped
from ._mapping import Ignore, Layouts, Rename, map_model
from ._optax_side._held_options import check_held_options, held_steps_per_epoch, shows_a_schedule
from ._optax_side._state_search import FoundState, find_states
from ._plan import RANDOM_BITS, OptimizerPlan, make_plans
from ._problems import Problems
from ._trial import try_to_torch, try_transformation
from ._writing import ParamState, plan_copies, plan_states, write_states


def to_torch(
    params: PyTree,
    opt_state: PyTree,
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    *,
    scheduler: Any = None,
    rename: Rename = None,
    layouts: Layouts = None,
    stack: Stack | None = None,
    ignore: Ignore = None,
    buffers: PyTree = None,
    steps_per_epoch: int | None = None,
    total_steps: int | None = None,
    tx: Any = None,
    trial: bool = True,
) -> None:
    """Write an Optax run into a PyTorch model, optimizer and scheduler, new or used.

    Everything is checked before anything is written. An Optax state holds few of its
    hyperparameters, so give the optimizer and the scheduler the same ones, and pass `tx` to have
    that checked.

    Args:
        params: NNX state, Linen parameters, an Equinox module, or a dict by PyTorch's names in
            PyTorch's layout.
        opt_state: Holds the state of the optimizer's Optax equivalent, however deeply.
        model: Receives the parameters.
        optimizer: Receives the state, as may a list of several. If it and `opt_state` are
            None, only the weights are written.
        scheduler: Is put at the run's position. In its place, Optax schedules as for `to_optax`,
            which set the groups' present rates.
        rename: As for `to_optax`, from PyTorch's names to Flax's.
        layouts: As for `to_optax`.
        stack: As for `to_optax`.
        ignore: As for `to_optax`. What it names is left as it is.
        buffers: BatchNorm's statistics and any other buffers, as a tree like `params`.
        steps_per_epoch: As for `to_optax`. A state that came from there remembers it.
        total_steps: As for `to_optax`. The trial of `tx` compares no later step.
        tx: The transformation that `opt_state` belongs to. The trial compares its formula,
            hyperparameters and schedule with the optimizer's.
        trial: As for `to_optax`.

    Raises:
        ValueError: With every reason why the run cannot be carried exactly.

    >>> import torch
    >>> from optax_ext import interop
    >>> model = torch.nn.Linear(2, 3)
    >>> optimizer = torch.optim.AdamW(model.parameters())
    >>> run = interop.to_optax(model, optimizer)
    >>> _, opt_state = run.tx.update(run.params, run.opt_state, run.params)
    >>> to_torch(run.params, opt_state, model, optimizer, tx=run.tx)
    >>> optimizer.state[model.weight]["step"]
    tensor(1.)
    """
    if params is None:
        raise TypeError("params must be a tree of arrays, got None")
    trial = flag("trial", trial)
    tx = transformation("tx", tx) if trial and tx is not None else None
    problems, buffer_tree, params = (
        Problems(),
        {} if buffers is None else buffers,
        only_weights(params),
    )
    mapping = map_model(
        unwrapped(model), params, buffer_tree, rename, layouts, problems, stack=stack, ignore=ignore
    )
    if buffers is None:
        mapping.doubt_statistics(problems)
    copies = plan_copies(mapping.params, params, mapping.stacks, problems)
    copies += plan_copies(mapping.buffers, buffers, mapping.stacks, problems)
    steps_per_epoch = held_steps_per_epoch(opt_state, steps_per_epoch, problems)
    optimizers = paired(optimizer, scheduler, steps_per_epoch)
    if not optimizers and opt_state is not None:
        problems.append(
            "there is no optimizer to receive opt_state. A new Trainer has none until "
            "create_optimizer_and_scheduler. To write the weights alone, pass None as opt_state"
        )
    plans = make_plans(mapping, optimizers, problems, total_steps)
    shares = [_share(plan, opt_state, tx is not None, problems) for plan in plans]
    is_constant = plans and all(pair.scheduler is None for pair in optimizers)
    if is_constant and tx is None and shows_a_schedule(opt_state):
        problems.doubts.append(
            "opt_state followed a schedule, but no scheduler was passed, so the optimizer keeps "
            "the rate that it has."
        )
    problems.refuse()

    for share in shares:
        _check(share, params, opt_state, tx, trial, problems)
    problems.refuse()
    problems.warn()

    for share in shares:
        share.plan.scheduler.seek(share.position)
    with torch.no_grad():
        for link, copy in copies:
            link.write(copy.tensor())
        for share in shares:
            write_states(share.plan.adapter, share.states, share.found)


class _Share(NamedTuple):
    """What one optimizer gets of the state."""

    plan: OptimizerPlan
    found: Sequence[FoundState]
    states: list[ParamState]
    position: int


def _share(plan: OptimizerPlan, opt_state: PyTree, has_tx: bool, problems: Problems) -> _Share:
    found = find_states(opt_state, plan, has_tx, problems)
    positions = sorted({int(each.position) for each in found})
    if plan.scheduler.has_position() and len(positions) > 1:
        problems.append(f"the schedules in opt_state are at different positions, {positions}")
    states = plan_states(plan, found, problems) if found else []
    _check_rounding(plan, states, problems)
    if found:
        plateaus = {
            index: [each.plateau for each in _of_group(index, group, found, states)]
            for index, group, _ in plan.moving_groups()
        }
        plan = plan._replace(scheduler=plan.scheduler.following(plateaus, problems))
    return _Share(plan, found, states, min(positions, default=0))


def _check_rounding(plan: OptimizerPlan, states: list[ParamState], problems: Problems) -> None:
    """Both sides must round bfloat16 weights at random, or neither."""
    theirs = {x.found.rounds_at_random for x in states if x.param.dtype == torch.bfloat16}
    if not plan.adapter.rounds_at_random():
        if True in theirs:
            problems.append(
                "opt_state rounds its weights at random, and the optimizer would lose the steps "
                "that are too small for bfloat16. Use one of torchao's with bf16_stochastic_round="
                "True; or to go on without that, pass the inner_state of stochastic_rounding"
            )
    elif False in theirs:
        problems.doubts.append(
            "The optimizer has bf16_stochastic_round=True, but opt_state is not from "
            "stochastic_rounding, so the weights will be rounded in another way from here on."
        )
    else:
        problems.doubts.append(RANDOM_BITS)


def _of_group(
    index: int, group: Any, found: Sequence[FoundState], states: list[ParamState]
) -> Sequence[FoundState]:
    """A group's states. Plain SGD's hold no leaf, so they are known at most by their label."""
    owned = {id(state.found): state.found for state in states if state.group is group}
    labelled = [each for each in found if DictKey(f"group{index}") in each.path]
    return [*owned.values()] or labelled or found


def _check(
    share: _Share, params: PyTree, opt_state: PyTree, tx: Any, trial: bool, problems: Problems
) -> None:
    """The checks that need the scheduler at the run's position. They share one replay of it."""
    plan, ahead = share.plan, share.plan.with_copied_groups()
    recent_groups = ahead.scheduler.rehearse(share.position, problems)
    if not problems:
        owners = [(state.group, state.found) for state in share.states]
        check_held_options(plan, opt_state if tx is None else None, owners, recent_groups, problems)
    if trial and not problems:
        try_to_torch(ahead, problems)
    if tx is not None and not problems:
        try_transformation(ahead, tx, params, opt_state, share.position, problems)
