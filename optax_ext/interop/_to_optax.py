"""From PyTorch to Optax."""

from collections.abc import Sequence
from typing import Any

import jax
from torch import nn
from torch.optim import Optimizer

from optax_ext._epochs import remembering_epochs
from optax_ext._leaves import PyTree
from optax_ext._options import flag, integer
from optax_ext._runs import Run
from optax_ext._runs._call import Call
from optax_ext._stacks import Stack

from ._arguments import paired, unwrapped
from ._mapping import Ignore, Layouts, Rename, map_model
from ._optax_side._filling import check_placement, check_state, copy_leaves, fill_run_state
from ._optax_side._merging import MergedOptimizer, merge_groups
from ._optax_side._transformation import describe, whole_stacks
from ._plan import check_none_ignored, make_plans
from ._problems import Problems
from ._table import table
from ._trial import try_to_optax


def to_optax(
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    *,
    scheduler: Any = None,
    like: PyTree = None,
    rename: Rename = None,
    layouts: Layouts = None,
    stack: Stack | None = None,
    ignore: Ignore = None,
    buffers: PyTree = None,
    steps_per_epoch: int | None = None,
    total_steps: int | None = None,
    step: int | None = None,
    trial: bool = True,
) -> Run:
    """Copy a PyTorch run into Optax, to go on with the same steps. The arguments are not changed.

    Args:
        model: Holds the parameters. Those that are not in the optimizer, or that do not require
            gradients, stay frozen.
        optimizer: From `torch.optim`, `torch_ref`, prodigyopt, lion-pytorch or torchao, at any
            step. A list of several gives one transformation. With None, only the weights are moved.
        scheduler: The optimizer's scheduler. In its place, an Optax schedule of the rate, or a
            list of one for each group. For several optimizers, a list of these.
        like: NNX state, Linen parameters or an Equinox module, which may be abstract. The result
            has its tree, layout and sharding, and PyTorch's dtypes. It may hold only the
            parameters that require gradients. By default a dict by PyTorch's names.
        rename: Maps any run of dotted parts of PyTorch's names to Flax's, or is a function of the
            whole name. A tuple of names splits a tensor.
        layouts: For modules of unknown layout: maps a module's class, or the end of a module's or
            a parameter's name, to a `Layout` or to the axes for `numpy.transpose`.
        stack: For layers that are stacked for `scan`: maps the end of a `ModuleList`'s name to
            the axis that its modules lie along in the leaves.
        ignore: What to leave out: some runs of dotted parts of names, or a function of a name.
        buffers: As `like`, for BatchNorm's statistics and other buffers.
        steps_per_epoch: For a scheduler that is stepped once in this many optimizer steps.
        total_steps: The length of the whole run in optimizer steps, for a scheduler with no twin.
            It is sampled up to there, and its last rate is held after that.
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
    return move(
        model,
        optimizer,
        scheduler=scheduler,
        like=like,
        rename=rename,
        layouts=layouts,
        stack=stack,
        ignore=ignore,
        buffers=buffers,
        steps_per_epoch=steps_per_epoch,
        total_steps=total_steps,
        step=step,
        trial=trial,
    )


def move(
    model: nn.Module,
    optimizer: Any,
    *,
    scheduler: Any = None,
    like: PyTree = None,
    rename: Rename = None,
    layouts: Layouts = None,
    stack: Stack | None = None,
    ignore: Ignore = None,
    buffers: PyTree = None,
    steps_per_epoch: int | None = None,
    total_steps: int | None = None,
    step: int | None = None,
    trial: bool = True,
    max_grad_norm: float | None = None,
    accumulation_steps: int = 1,
    remarks: Sequence[str] = (),
) -> Run:
    """`to_optax`, for a caller that also knows how the training loop clips and accumulates."""
    problems, step = Problems(), None if step is None else integer("step", step, 0)
    mapping = map_model(
        unwrapped(model), like, buffers, rename, layouts, problems, stack=stack, ignore=ignore
    )
    problems.extend(mapping.losses())
    check_placement(like, mapping.params, problems)
    check_placement(buffers, mapping.buffers, problems)
    optimizers = []
    plans = make_plans(
        mapping, paired(optimizer, scheduler, steps_per_epoch), problems, total_steps
    )
    counts = {plan.step_count() for plan in plans if "step" in plan.adapter.scalars}
    for plan in plans:
        count, is_counted = plan.step_count(), "step" in plan.adapter.scalars
        epoch = getattr(plan.scheduler.scheduler, "last_epoch", None)
        if count and not is_counted and epoch in counts:  # Another optimizer vouches for it.
            count, is_counted = epoch, True
        timing = plan.scheduler.timing(count, is_counted, step, problems)
        optimizers.append(merge_groups(plan, timing, problems))
        check_state(plan.adapter, optimizers[-1].groups, problems)
        if max_grad_norm is not None:
            check_none_ignored(mapping, plan, "clipping", problems)
        problems.doubts.extend(plan.doubts())
    stacks, call = mapping.stacks, None
    whole = whole_stacks(optimizers, stacks, problems)
    if optimizers:
        call = describe(optimizers, mapping.params, stacks, whole, max_grad_norm, problems)
    if any(x.timing.position is not None and x.timing.period > 1 for x in optimizers):
        call = Call(remembering_epochs, (call, int(steps_per_epoch or 1)))
    if flag("trial", trial) and not problems:
        for each in optimizers:
            try_to_optax(each.plan, each.timing, problems)
    problems.refuse()
    problems.warn(stacklevel=4)

    params, tx = copy_leaves(mapping.params, like, stacks), call and call.build()
    # Compiled, `init` makes nothing but the state, and shards it like the parameters.
    state = tx and fill_run_state(jax.jit(tx.init)(params), optimizers, whole)
    notes = [f"Gradients are first clipped to a norm of {max_grad_norm}."] * bool(max_grad_norm)
    if accumulation_steps > 1:
        notes.append(
            f"Each step took {accumulation_steps} batches. tx takes a whole step at each call, so "
            "accumulate in your loop."
        )
    return Run(
        params=params,
        tx=tx,
        opt_state=state,
        buffers=copy_leaves(mapping.buffers, buffers, stacks),
        step=max(map(_steps_taken, optimizers), default=0) or step or 0,
        accumulation_steps=accumulation_steps,
        _table=table(mapping, optimizers, whole, [*notes, *remarks]),
        _described=(tx, call),
    )


def _steps_taken(optimizer: MergedOptimizer) -> int:
    plan, groups, timing = optimizer
    is_counted = "step" in plan.adapter.scalars and plan.step_count()
    return max(merged.count for merged in groups) if is_counted else timing.position or 0
