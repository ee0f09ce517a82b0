"""What `to_optax` gives, and the table that it prints as."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import optax

from optax_ext._leaves import PyTree
from optax_ext.interop._call import Call
from optax_ext.interop._links import Link
from optax_ext.interop._optimizers import Source
from optax_ext.interop._parts import Part
from optax_ext.interop._recipe import FROZEN
from optax_ext.interop._timing import Timing


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Run:
    """A run that has come from PyTorch. Print it to review the mapping and the recipe.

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
    source: Source,
    links: Sequence[Link],
    buffers: Sequence[Link],
    parts: Sequence[Part],
    timing: Timing,
) -> str:
    """One row for each leaf, then one line for each transformation."""
    roles = {link.name: "buffer" for link in buffers}
    for part in parts:
        for link in part.links:
            exempt = part.decayed and link.name not in part.decayed
            roles[link.name] = f"{part.label}, no decay" if exempt else part.label
    rows = [("PyTorch", "shape", "leaf", "shape", "layout", "optimizer")]
    for link in (*links, *buffers):
        layout = f"{link.layout}, split" if len(link.leaves) > 1 else str(link.layout)
        left = " = ".join(link.names), str(link.shape)
        right = layout, roles.get(link.name, FROZEN)
        for path, shape in link.leaves.items():
            rows.append((*left, path, str(shape), *right))
            left = right = "", ""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    lines += ["", *(_describe(source, part, timing) for part in parts)]
    if source.sam is not None:
        lines.append(f"All inside sam(rho={source.sam['rho']}, adaptive={source.sam['adaptive']})")
    return "\n".join(lines)


def _describe(source: Source, part: Part, timing: Timing) -> str:
    notes = [f"{part.label}: {Call(source.kind.factory, (part.curves.rate,), part.options)}"]
    if "step" in source.kind.scalars:
        notes.append(f"step {part.count}")
    if timing.position is not None:
        every = f", every {timing.period} steps" if timing.period > 1 else ""
        notes.append(f"schedule at {timing.position // timing.period}{every}")
    if part.in_layout:
        notes.append("in PyTorch's layout")
    return ", ".join(notes)
