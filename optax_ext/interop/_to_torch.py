"""From Optax to PyTorch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from jax.tree_util import DictKey
from torch import nn
from torch.optim import Optimizer

from optax_ext._core import PyTree, Stack, flag, transformation
from optax_ext._mapping import Ignore, Layouts, Rename, is_converter
from optax_ext._runs import group_label, only_weights

from . import _converted as converted
from ._arguments import unwrapped
from ._links import map_model
from ._loop import hook_problems, read_loop
from ._optax_side import FoundState, find_states
from ._plan import OptimizerPlan, make_plans
from ._problems import Problems
from ._schedulers import UNKNOWN_PERIOD, TorchScheduler
from ._trial import try_to_torch
from ._writing import ParamState, plan_copies, plan_states, write_states


def to_torch(
    params: PyTree,
    opt_state: PyTree,
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    *,
    scheduler: Any = None,
    like: Callable[[Any], PyTree] | None = None,
    rename: Rename = None,
    layouts: Layouts = None,
    stack: Stack | None = None,
    ignore: Ignore = None,
    buffers: PyTree = None,
    steps_per_epoch: int | None = None,
    total_steps: int | None = None,
    tx: Any = None,
    check_hooks: bool = True,
    check_rates: bool = True,
    trial: bool = True,
) -> None:
    """Write an Optax run into a PyTorch model, optimizer and scheduler, new or used.

    Everything is checked before anything is written. The optimizer and the scheduler must have
    been made with the hyperparameters of `tx`, and the move is refused if they take other steps.

    Args:
        params: NNX state, Linen parameters, an Equinox module, or a dict by PyTorch's names in
            PyTorch's layout.
        opt_state: Holds the state of the optimizer's twin, however deeply.
        model: Receives the parameters.
        optimizer: Receives the state, as may a list of several. If it and `opt_state` are
            None, only the weights are written.
        scheduler: Is put at the run's position. In its place, Optax schedules as for `to_optax`,
            which set the groups' present rates.
        like: The port's converter, if `to_optax` was given one.
        rename: As for `to_optax`, from PyTorch's names to Flax's.
        layouts: As for `to_optax`.
        stack: As for `to_optax`.
        ignore: As for `to_optax`. What it names is left as it is.
        buffers: BatchNorm's statistics and any other buffers, as a tree like `params`. A model
            with running statistics that are not in `params` needs it, or {} to keep its own.
        steps_per_epoch: As for `to_optax`. By default 1, which the trial of `tx` confirms.
        total_steps: As for `to_optax`. The trial of `tx` compares no later step.
        tx: The transformation that `opt_state` belongs to, which is required with one. The trial
            compares its formula, hyperparameters, schedule and rounding with the optimizer's.
        check_hooks: As for `to_optax`.
        check_rates: As for `to_optax`.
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
    problems, trial, params = Problems(), flag("trial", trial), only_weights(params)
    if tx is not None:
        tx = transformation("tx", tx)
    elif opt_state is not None:
        problems.append(
            "a state does not show its formula, hyperparameters or schedule; pass tx, the "
            "transformation that opt_state belongs to"
        )
    naming = dict(rename=rename, layouts=layouts, stack=stack, ignore=ignore)
    if like is not None and not is_converter(like):
        raise TypeError(
            f"like must be the converter that to_optax had, got a {type(like).__name__}"
        )
    *_, trace = converted.targets(model := unwrapped(model), like, buffers)
    mapping = map_model(model, params, buffers, problems, trace=trace, **naming)
    if mapping.names_fail:
        problems.append("if the port has a converter from PyTorch, pass it as like=converter")
    problems.extend(
        converted.unwritable(mapping, params := converted.with_tensors(mapping, params))
    )
    copies = plan_copies(mapping.params, params, mapping.stacks, problems)
    copies += plan_copies(mapping.buffers, buffers, mapping.stacks, problems)
    loop = read_loop(model, optimizer, scheduler)
    optimizers = loop.pairs(optimizer, scheduler, steps_per_epoch)
    if not optimizers and opt_state is not None:
        problems.append(
            "there is no optimizer to receive opt_state. A new Trainer has none until "
            "create_optimizer_and_scheduler. To write the weights alone, pass None as opt_state"
        )
    plans = make_plans(mapping, optimizers, problems, total_steps, check_rates)
    problems.extend(converted.conversion_problems(mapping, plans))
    if flag("check_hooks", check_hooks):
        problems.extend(hook_problems(model, plans, loop))
    shares = [_find_share(plan, opt_state, problems) for plan in plans]
    problems.refuse()
    trial = trial and tx is not None
    placed = [
        (_placed_at(plan, position, trial, problems), position) for plan, position, *_ in shares
    ]
    if trial and placed and not problems:
        try_to_torch(mapping, placed, tx, params, opt_state, problems)
    problems.refuse()

    for plan, position, *_ in shares:
        plan.scheduler.seek(position)
    with torch.no_grad():
        for link, copy in copies:
            link.write(copy.tensor())
        for plan, _, states, found in shares:
            write_states(plan.adapter, states, found)


def _find_share(
    plan: OptimizerPlan, opt_state: PyTree, problems: Problems
) -> tuple[OptimizerPlan, int, list[ParamState], Sequence[FoundState]]:
    """One optimizer's share of the state: its schedule's position, and what is to be written."""
    if not (found := find_states(opt_state, plan, problems)):
        return plan, 0, [], found
    positions = sorted({int(each.position) for each in found})
    if plan.scheduler.has_position() and len(positions) > 1:
        problems.append(f"the schedules in opt_state are at different positions, {positions}")
    states, plateaus = plan_states(plan, found, problems), {}
    for index, group, _ in plan.moving_groups():
        own = {id(state.found): state.found for state in states if state.group is group}
        # The states of plain SGD hold no leaf, so only a label can tell whose they are.
        labelled = [each for each in found if DictKey(group_label(index)) in each.path]
        plateaus[index] = [each.plateau for each in own.values() or labelled or found]
    plan = plan._replace(scheduler=plan.scheduler.with_plateaus(plateaus, problems))
    return plan, positions[0], states, found


def _placed_at(
    plan: OptimizerPlan, position: int, trial: bool, problems: Problems
) -> OptimizerPlan:
    """The plan with a copy of its scheduler, which stands at the run's position."""
    scheduler = plan.scheduler.copy()
    if not trial and isinstance(scheduler, TorchScheduler) and scheduler.steps_per_epoch is None:
        problems.append(f"without a trial, {UNKNOWN_PERIOD}")
        return plan
    try:
        scheduler.seek(position)
    except Exception as error:  # A scheduler may run the user's code.
        problems.append(
            f"the scheduler cannot go to {position // scheduler.period}: {error}"
            + ("" if scheduler.steps_per_epoch else ". If it goes by epochs, pass steps_per_epoch")
        )
    return plan._replace(optimizer=scheduler.optimizer, scheduler=scheduler)
