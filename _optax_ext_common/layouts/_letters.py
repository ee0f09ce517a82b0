"""Checking and reading the letters of a layout."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

ADAMW = "adamw"  # Stands for a layout where Muon does not take the parameter.
Layouts = str | Mapping[str, str] | None
Shape = tuple[int, ...]

_LAYOUT = re.compile(r"(?=.*i)(?=.*o)[bio]+(\.\.\.[bio]*)?")


def checked_layout(name: str, layout: Any) -> str:
    if not isinstance(layout, str) or not (layout == ADAMW or _LAYOUT.fullmatch(layout)):
        raise ValueError(
            f"{name} must be 'adamw', or a letter for each axis: i for inputs, o for outputs and "
            f"b for separate matrices, as in 'io' or 'b...oi', got {layout!r}"
        )
    return layout


def checked_layouts(layouts: Any) -> dict[str, str]:
    """The argument `layouts`, as a layout for each pattern."""
    if layouts is None:
        return {}
    if not isinstance(layouts, Mapping):
        return {"*": checked_layout("layouts", layouts)}
    return {str(key): checked_layout(f"layouts[{key!r}]", x) for key, x in layouts.items()}


def spelled_out(layout: str, ndim: int, name: str) -> str:
    """The layout with one letter for each axis. A vector is always AdamW's."""
    if layout == ADAMW or ndim < 2:
        return ADAMW
    first, dots, last = layout.partition("...")
    letters = first[:-1] + first[-1] * (ndim - len(first[:-1] + last)) + last if dots else layout
    if len(letters) != ndim or "i" not in letters or "o" not in letters:
        raise ValueError(f"{name} has {ndim} axes, which the layout {layout!r} does not fit")
    return letters


def size_of(shape: Sequence[int], layout: str, letter: str) -> int:
    return math.prod(n for n, own in zip(shape, layout, strict=True) if own == letter)
