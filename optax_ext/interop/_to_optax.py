"""From PyTorch to Optax."""

from collections.abc import Sequence
from typing import Any

import jax
from torch import nn
from torch.optim import Optimizer

from optax_ext._core import PyTree, Stack, flag, number
from optax_ext._mapping import Ignore, Layouts, Rename
from optax_ext._runs import Run, build_transformation

from . import _converted as converted
from . import _optax_side as optax_side
from ._arguments import step_count, unwrapped
from ._links import map_model
from ._loop import Loop, hook_problems, read_loop
from ._plan import OptimizerPlan, check_none_ignored, make_plans
from ._problems import Problems
from ._table import accumulation_remark, table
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
    max_grad_norm: float | None = None,
    check_hooks: bool = True,
    check_rates: bool = True,
    trial: bool = True,
) -> Run:
    """Copy a PyTorch run into Optax, to go on with the same steps. The arguments are not changed.

    Args:
        model: Holds the parameters. Those that are not in the optimizer, or that do not require
            gradients, stay frozen.
        optimizer: From `torch.optim`, `torch_ref`, prodigyopt, lion-pytorch, schedulefree, timm or
            torchao, at any step. A list of several gives one transformation. With None, only the
            weights are moved.
        scheduler: The optimizer's scheduler. In its place, an Optax schedule of the rate, or a
            list of one for each group. For several optimizers, a list of these.
        like: NNX state, Linen parameters or an Equinox module, which may be abstract. The result
            has its tree, layout and sharding, and PyTorch's dtypes. It may hold only the
            parameters that require gradients. By default a dict by PyTorch's names. Or the port's
            converter: a function from a copy of `model` to the JAX model, in place of `rename`.
        rename: Maps any run of dotted parts of PyTorch's names to Flax's, or is a function of the
            whole name. A tuple of names splits a tensor.
        layouts: For modules of unknown layout: maps a module's class, or the end of a module's or
            a parameter's name, to a `Layout` or to the axes for `numpy.transpose`. With a
            converter, it confirms an order that a known layer does not usually have.
        stack: For layers that are stacked for `scan`: maps the end of a `ModuleList`'s name to
            the axis that its modules lie along in the leaves.
        ignore: What to leave out: some runs of dotted parts of names, or a function of a name.
            A leaf that only JAX has keeps its value, and is frozen.
        buffers: As `like`, for BatchNorm's statistics and other buffers. Running statistics that
            `like` lacks need it, or {} to be left behind.
        steps_per_epoch: The optimizer steps for each step of the scheduler, which is 1 if it
            follows every step. It is needed unless the counts or a Lightning Trainer show it.
        total_steps: The length of the whole run in optimizer steps, for a scheduler with no twin.
            It is sampled up to there, and its last rate is held after that.
        step: The schedule's position in optimizer steps, where PyTorch does not record it.
        max_grad_norm: The norm to which your loop clips the gradients of the optimizers'
            parameters, or 0 for none. By default an attached Lightning Trainer's clipping.
        check_hooks: Refuse hooks on the steps or the gradients, which cannot be moved. False says
            that they change no step, or that your JAX loop does the same.
        check_rates: Refuse rates that something other than `scheduler` has set. False says that
            nothing else will change them from here on.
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
    problems, step, model = Problems(), step_count("step", step, 0), unwrapped(model)
    if max_grad_norm is not None:
        max_grad_norm = float(number("max_grad_norm", max_grad_norm, "[0, inf]"))
    naming = dict(rename=rename, layouts=layouts, stack=stack, ignore=ignore)
    like, buffers, trace = converted.targets(model, like, buffers)
    mapping = map_model(model, like, buffers, problems, trace=trace, **naming)
    problems.extend(mapping.losses())
    optax_side.check_placement(like, mapping.params, problems)
    optax_side.check_placement(buffers, mapping.buffers, problems)
    loop = read_loop(model, optimizer, scheduler)
    problems.extend(loop.problems)
    pairs = loop.pairs(optimizer, scheduler, steps_per_epoch)
    plans, optimizers = make_plans(mapping, pairs, problems, total_steps, check_rates), []
    problems.extend(converted.conversion_problems(mapping, plans))
    limit, by_value = clipping = loop.clipping(max_grad_norm, plans, problems)
    if flag("check_hooks", check_hooks):
        problems.extend(hook_problems(model, plans, loop))
    for plan in plans:
        timing = plan.scheduler.timing(_count(plan, loop), step, problems)
        optimizers.append(optax_side.merge_groups(plan, timing, problems))
        optax_side.check_state(plan.adapter, optimizers[-1].groups, problems)
        if limit and plan.sam:
            problems.append("SAM takes two gradients; pass max_grad_norm=0 and clip in your loop")
        elif limit and not by_value:
            check_none_ignored(mapping, plan, "clipping", problems)
    stacks, call = mapping.stacks, None
    whole = optax_side.whole_stacks(optimizers, stacks, problems)
    if optimizers:
        call = optax_side.describe(optimizers, mapping.params, stacks, whole, clipping, problems)
    if flag("trial", trial) and not problems:
        for each in optimizers:
            try_to_optax(each.plan, each.timing, problems)
    problems.refuse()

    weights = optax_side.in_train_mode(mapping.params, plans)
    params = optax_side.copy_leaves(weights, converted.with_tensors(mapping, like), stacks)
    params = converted.with_leaves(mapping, params, like)
    tx = build_transformation(call and converted.for_leaves(mapping, call))
    # Compiled, `init` makes nothing but the state, and shards it like the parameters.
    state = tx and optax_side.fill_run_state(jax.jit(tx.init)(params), optimizers, whole)
    lines = [table(mapping, optimizers, whole)]
    if limit and optimizers:
        lines += [f"Gradients are first clipped to a {'value' if by_value else 'norm'} of {limit}."]
    return Run(
        params=params,
        tx=tx,
        opt_state=state,
        buffers=optax_side.copy_leaves(mapping.buffers, buffers, stacks),
        step=max(map(_steps_taken, optimizers), default=0) or step or loop.steps or 0,
        accumulation_steps=loop.accumulation_steps,
        _table="\n".join([*lines, *accumulation_remark(loop.accumulation_steps)]),
    )


def _count(plan: OptimizerPlan, loop: Loop) -> int | None:
    """The steps that an optimizer has taken, or None if nothing shows how many."""
    if plan.adapter.counts_steps():
        return plan.step_count()
    # It has state only if it has stepped, and plain SGD has none even then.
    has_stepped = bool(plan.step_count()) if plan.keeps_state() else None
    # The optimizers of one run step together, so another's count, or the loop's, holds for it.
    counting = (x for x in plan.others if x.adapter.counts_steps())
    known = {loop.steps, *(x.step_count() for x in counting)} - {None}
    if len(known) == 1 and has_stepped in (None, known != {0}):
        return known.pop()
    return 0 if has_stepped is False else None


def _steps_taken(optimizer: optax_side.MergedOptimizer) -> int:
    plan, groups, timing = optimizer
    is_counted = plan.adapter.counts_steps() and plan.step_count()
    return max(merged.count for merged in groups) if is_counted else timing.position or 0
