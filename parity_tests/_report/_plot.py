"""Plots of error against step, and saving the plots of several reports as one."""

import math
import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from ._depth_plot import draw_depth
from ._model_results import ModelResults
from ._results import Results, printable

_NAMED_LEAVES = 10
_LOWEST = 1e-17  # Where an error of exactly zero is drawn.


def _draw(axes: Axes, title: str, report: Results) -> None:
    steps, leaves = report.recorded_steps, report._worst_leaves()
    limits = np.array(list(report.tolerances.values()))
    one_limit = bool((limits == limits[0]).all())
    marker = "o" if len(steps) == 1 else None
    legend = []
    for rank, leaf in enumerate(leaves):
        named = rank < _NAMED_LEAVES
        color, layer = (f"C{rank}", 3) if named else ("0.8", 2)
        errors = np.maximum(report.errors[leaf], _LOWEST)
        (line,) = axes.plot(steps, errors, color=color, zorder=layer, lw=1.2, marker=marker)
        if rank <= _NAMED_LEAVES:
            legend.append((line, printable(leaf) if named else f"{len(leaves) - rank} more"))
        if named and not one_limit:
            axes.plot(steps, report.tolerances[leaf], color=color, ls="--", lw=0.8)
    if one_limit:
        axes.axhline(max(limits.max(), _LOWEST), color="black", ls="--", lw=1)
    legend.append((Line2D([], [], color="black", ls="--", lw=1), "tolerance"))
    if report.first_bad_step:
        line = axes.axvline(report.first_bad_step, color="black", ls=":", lw=1)
        legend.append((line, "first bad step"))
    axes.set(yscale="log", xlabel="step", ylabel=f"error / distance ({report.measured_in})")
    axes.set_title(f"{printable(title)}\n{report._headline()}".strip(), parse_math=False)
    axes.locator_params("x", integer=True)
    axes.grid(alpha=0.25)
    lines, labels = zip(*legend, strict=True)
    blanks = [""] * len(lines)  # Older Matplotlib would drop a label that begins with "_".
    box = axes.legend(lines, blanks, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    for text, label in zip(box.get_texts(), labels, strict=True):
        text.set(text=label, parse_math=False, fontsize="small")


def save_plot(reports: Mapping[str, Results | ModelResults], path: str | os.PathLike[str]) -> None:
    """Save one panel for each report, under its title."""
    columns = math.ceil(math.sqrt(len(reports) / 2))
    rows = math.ceil(len(reports) / columns)
    longest = max(len(x) for each in reports.values() for x in getattr(each, "errors", [" " * 42]))
    width = 7 + min(longest, 80) / 14
    figure = Figure(figsize=(width * columns, 4 * rows), layout="constrained")
    for index, (title, report) in enumerate(reports.items(), 1):
        axes = figure.add_subplot(rows, columns, index)
        if isinstance(report, ModelResults):
            draw_depth(axes, title, report)
        else:
            _draw(axes, title, report)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120 if columns == 1 else 80)
