"""From Optax to PyTorch."""

from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from optax_ext._leaves import PyTree
from optax_ext._options import flag, transformation

from ._mapping import Layouts, Rename, map_model
from ._optax_side._held_options import check_held_options, held_steps_per_epoch, shows_a_schedule
from ._optax_side._state_search import find_states
from ._plan import make_plan
from ._problems import Problems
from ._trial import try_to_torch, try_transformation
from ._writing import plan_copies, plan_states, write_states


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
    tx: Any = None,
    trial: bool = True,
) -> None:
    """Write an Optax run into a PyTorch model, optimizer and scheduler, new or used.

    Everything is checked before anything is written. An Optax state holds few of its
    hyperparameters, so give the optimizer and the scheduler the same ones, and pass `tx` to have
    that checked.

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
        steps_per_epoch: As for `to_optax`. A state that came from there remembers it.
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
    problems, buffer_tree = Problems(), {} if buffers is None else buffers
    mapping = map_model(model, params, buffer_tree, rename, layouts, problems)
    if buffers is None:
        mapping.doubt_statistics(problems)
    copies = plan_copies(mapping.params, params, problems)
    copies += plan_copies(mapping.buffers, buffers, problems)
    steps_per_epoch = held_steps_per_epoch(opt_state, steps_per_epoch, problems)
    for plan in make_plan(mapping, [(optimizer, scheduler)], steps_per_epoch, problems).optimizers:
        found = find_states(opt_state, plan.adapter, tx is not None, problems)
        states = plan_states(plan, found, problems) if found else []
        positions = sorted({int(each.position) for each in found})
        if scheduler is not None and len(positions) > 1:
            problems.append(f"the schedules in opt_state are at different positions, {positions}")
    if scheduler is None and tx is None and shows_a_schedule(opt_state):
        problems.doubts.append(
            "opt_state followed a schedule, but no scheduler was passed, so the optimizer keeps "
            "the rate that it has."
        )
    problems.refuse()

    # Replaying a long schedule takes time, so every check shares this copy at the run's position.
    ahead = plan.with_copied_groups()
    recent_groups = ahead.scheduler.rehearse(positions[0], problems)
    if not problems:
        owners = [(state.group, state.found) for state in states]
        check_held_options(plan, opt_state if tx is None else None, owners, recent_groups, problems)
    if trial and not problems:
        try_to_torch(ahead, problems)
    if tx is not None and not problems:
        try_transformation(ahead, tx, params, opt_state, positions[0], problems)
    problems.refuse()
    problems.warn()

    plan.scheduler.seek(positions[0])
    with torch.no_grad():
        for copy in copies:
            copy.link.tensor.copy_(copy.tensor())
        write_states(plan.adapter, states, found)
