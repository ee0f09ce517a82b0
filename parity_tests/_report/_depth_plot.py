"""The plot of error along the depth of a model."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes

from ._model_results import ModelResults, Point
from ._results import printable

_LOWEST, _LABELS = 1e-17, 24


def draw_depth(axes: Axes, title: str, report: ModelResults) -> None:
    """Draw each forward value and each gradient at its place in the model, and the findings."""
    # What has no counterpart even with the causes in place is only another route.
    shared = {point.position for point in report.explained_errors or report.forward_errors}
    points = [point for point in report.forward_errors if point.position in shared]
    ranks = sorted(shared)

    def place(point: Point) -> int:
        return int(np.searchsorted(ranks, point.position))

    def draw(x: Sequence[int], errors: Sequence[float], label: str, style: str, color: str) -> None:
        if x:
            axes.plot(x, np.clip(errors, _LOWEST, 2), style, color=color, lw=1.2, ms=4, label=label)

    modules = {point.module: place(point) for point in reversed(points)}
    owned = [(name.rpartition(".")[0], error) for name, error in report.gradient_errors.items()]
    if not points:  # Without float64, only the gradients have errors.
        modules = {module: i for i, (module, _) in reversed(list(enumerate(owned)))}
        ranks = list(modules.values())
    gradients = [(modules[module], error) for module, error in owned if module in modules]
    draw(list(map(place, points)), [point.error for point in points], "values", ".-", "C0")
    draw([x for x, _ in gradients], [error for _, error in gradients], "gradients", "x", "C1")
    after = report.explained_errors
    draw(
        list(map(place, after)),
        [x.error for x in after],
        "values, with the\ncauses in place",
        ".-",
        "C2",
    )
    for number, finding in enumerate(report.findings, 1):
        found = (
            x for x in points if (x.module, x.operation) == (finding.module, finding.operation)
        )
        if point := next(found, None):
            axes.axvline(place(point), color="C3", ls=":", lw=1)
            axes.annotate(
                f"{number}. {finding.kind}", (place(point), 0.35),
                xycoords=("data", "axes fraction"), xytext=(3, 0), textcoords="offset points",
                rotation=90, color="C3", fontsize="small",
            )  # fmt: skip
    ticks: dict[int, str] = {}
    for module, x in sorted(modules.items(), key=lambda item: item[1]):
        if module and x - max(ticks, default=-np.inf) >= len(ranks) / _LABELS:
            ticks[x] = printable(module)[-32:]
    axes.set_xticks(
        list(ticks),
        list(ticks.values()),
        rotation=40,
        ha="right",
        fontsize="small",
        parse_math=False,
    )
    axes.set(yscale="log", ylim=(_LOWEST / 3, 10), ylabel="relative error")
    axes.set_xlabel(f"PyTorch's operations in order ({report.trial})")
    axes.set_title(f"{printable(title)}\n{report._headline()}".strip(), parse_math=False)
    axes.grid(axis="y", alpha=0.25)
    if axes.lines:
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize="small")
