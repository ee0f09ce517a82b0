"""What `to_optax` gives, and the table that it prints as."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import optax

from optax_ext._leaves import PyTree

from ._call import Call
from ._mapping import ModelMapping
from ._optax_side._merging import MergedGroup
from ._optax_side._transformation import FROZEN
from ._plan import OptimizerPlan
from ._schedulers import Timing


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Run:
    """A run that has come from PyTorch. Print it to review the mapping and the optimizer.

    Attributes:
        params: The parameters, in the tree of `like`, or in a dict by PyTorch's names.
        tx: The transformation that takes the optimizer's steps.
        opt_state: Its state, to be used in place of `tx.init(params)`.
        buffers: The buffers, in the tree that was given for them.
        step: The steps taken so far, as far as the optimizer or the scheduler has counted them.
    """

    params: PyTree
    tx: optax.GradientTransformationExtraArgs
    opt_state: Any
    buffers: PyTree
    step: int
    _table: str = field(default="")

    def __repr__(self) -> str:
        return self._table


def table(
    mapping: ModelMapping, plan: OptimizerPlan, groups: Sequence[MergedGroup], timing: Timing
) -> str:
    """One row for each leaf, then one line for each transformation."""
    roles = {link.name: "buffer" for link in mapping.buffers}
    for merged in groups:
        for link in merged.links:
            exempt = merged.decayed and link.name not in merged.decayed
            roles[link.name] = f"{merged.label}, no decay" if exempt else merged.label
    rows = [("PyTorch", "shape", "leaf", "shape", "layout", "optimizer")]
    for link in (*mapping.params, *mapping.buffers):
        layout = f"{link.layout}, split" if len(link.leaves) > 1 else str(link.layout)
        left = " = ".join(link.names), str(link.shape)
        right = layout, roles.get(link.name, FROZEN)
        for path, shape in link.leaves.items():
            rows.append((*left, path, str(shape), *right))
            left = right = "", ""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    lines += ["", *(_describe(plan, merged, timing) for merged in groups)]
    if plan.sam is not None:
        lines.append(f"All inside sam(rho={plan.sam['rho']}, adaptive={plan.sam['adaptive']})")
    return "\n".join(lines)


def _describe(plan: OptimizerPlan, merged: MergedGroup, timing: Timing) -> str:
    factory = plan.adapter.factory_for(merged.options)
    notes = [f"{merged.label}: {Call(factory, (merged.curves.rate,), merged.options)}"]
    if "step" in plan.adapter.scalars:
        notes.append(f"step {merged.count}")
    if timing.position is not None:
        notes.append(f"schedule at {timing.position // timing.period}{timing.cadence}")
    if merged.in_layout:
        notes.append("in PyTorch's layout")
    return ", ".join(notes)
