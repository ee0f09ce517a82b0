"""From PyTorch to Optax."""

from typing import Any

import jax
from torch import nn
from torch.optim import Optimizer

from optax_ext._epochs import remembering_epochs
from optax_ext._leaves import PyTree
from optax_ext._options import flag, integer

from ._mapping import Layouts, Rename, map_model
from ._optax_side._filling import check_placement, check_state, copy_leaves, fill_state
from ._optax_side._merging import merge_groups
from ._optax_side._transformation import transformation
from ._plan import make_plan
from ._problems import Problems
from ._run import Run, table
from ._trial import try_to_optax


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
    trial: bool = True,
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
        trial: Before returning, take a few steps in both frameworks on small stand-ins for the
            parameters, and refuse the move if they differ.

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
    check_placement(like, mapping.params, problems)
    check_placement(buffers, mapping.buffers, problems)
    for plan in make_plan(mapping, [(optimizer, scheduler)], steps_per_epoch, problems).optimizers:
        count, is_counted = plan.step_count(), "step" in plan.adapter.scalars
        timing = plan.scheduler.timing(count, is_counted, step, problems)
        groups = merge_groups(plan, timing, problems)
        check_state(plan.adapter, groups, problems)
        tx = transformation(plan, groups, timing, problems)
        problems.doubts.extend(plan.doubts())
    if flag("trial", trial) and not problems:
        try_to_optax(plan, timing, problems)
    problems.refuse()
    problems.warn()

    if timing.position is not None and timing.period > 1:
        tx = remembering_epochs(tx, timing.period)
    params = copy_leaves(mapping.params, like)
    # Compiled, `init` makes nothing but the state, and shards it like the parameters.
    state = fill_state(jax.jit(tx.init)(params), plan.adapter, groups, timing.position)
    counted = max(merged.count for merged in groups) if is_counted and count else 0
    return Run(
        params=params,
        tx=tx,
        opt_state=state,
        buffers=copy_leaves(mapping.buffers, buffers),
        step=counted or timing.position or step or 0,
        _table=table(mapping, plan, groups, timing),
    )
