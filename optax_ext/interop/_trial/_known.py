"""Recognising the `tx` of an earlier move, which then needs no trial on every leaf."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from optax_ext._runs import Call, parts, to_json

from .._converted import for_leaves
from .._links import ModelMapping
from .._optax_side import describe, merge_groups, whole_stacks
from .._plan import OptimizerPlan
from .._problems import Problems


def is_twin(tx: Any, mapping: ModelMapping, plans: Sequence[tuple[OptimizerPlan, int]]) -> bool:
    """Whether `tx` is what `to_optax` would build for these optimizers, at these positions.

    Its description states every leaf's options and schedule, so equal descriptions leave only the
    twin itself to be tried. Unequal ones prove nothing, since they may take the same steps.
    """
    if not hasattr(tx, "description"):
        return False
    problems, merged = Problems(), []
    for plan, position in plans:
        scheduler = replace(plan.scheduler, steps_per_epoch=plan.scheduler.period)
        timing = scheduler.timing(position, position, problems)
        if timing.position is not None:  # The move will put both counts at the position.
            timing = timing._replace(position=plan.step_count())
        merged.append(merge_groups(plan, timing, problems))
    whole, clipping = whole_stacks(merged, mapping.stacks, problems), _clipping(tx.description)
    call = describe(merged, mapping.params, mapping.stacks, whole, clipping, problems)
    try:
        return not problems and to_json(for_leaves(mapping, call)) == to_json(tx.description)
    except ValueError:  # One holds a schedule of the user's own.
        return False


def _clipping(call: Call) -> tuple[float, bool]:
    """PyTorch clips in its loop, where a move cannot see it, so the limit is taken from `tx`."""
    match call:
        case Call(parts.after_clipping, (_, limit, _), options):
            return limit, options.get("by_value", False)
        case Call(_, (Call() as inner, *_)):
            return _clipping(inner)
    return 0, False
