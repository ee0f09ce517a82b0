"""The results as tables and a plot. A ± is the standard deviation over seeds."""

from pathlib import Path

import numpy as np
from matplotlib import color_sequences
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, LogLocator

from benchmarks._markdown import table
from benchmarks.claims._sweeps import Sweep

_COLORS = [*color_sequences["tab10"], "black", "navy", "darkgreen"]


def _spread(values: np.ndarray, sign: str = "") -> str:
    return f"{values.mean():{sign}.3f} ± {values.std(ddof=1):.3f}"


def _rate(run: Sweep) -> str:
    return f"{run.best:g}" + (" (edge of the sweep)" if run.at_edge else "")


def _gaps(run: Sweep, baseline: Sweep) -> np.ndarray:
    return run.scores(run.best) - baseline.scores(baseline.best)


def ranking(measure: str, runs: list[Sweep]) -> str:
    """Each run at its best rate, and against the first, seed by seed."""

    def versus(run: Sweep) -> list[str]:
        if run is runs[0]:
            return ["baseline", ""]
        gaps = _gaps(run, runs[0])
        return [_spread(gaps, "+"), f"{np.sum(gaps < 0)} of {len(gaps)}"]

    rows = [[run.name, _rate(run), _spread(run.scores(run.best)), *versus(run)] for run in runs]
    return table(["Run", "Rate", measure, "Minus the baseline", "Seeds better"], rows)


def costs(results: dict[str, list[Sweep]]) -> str:
    """A column for each optimizer: its loss in float32, and what each other run adds to that."""
    baselines, *ways = zip(*results.values(), strict=True)
    rows = [
        ["Rate", *map(_rate, baselines)],
        ["Held-out loss in float32", *(_spread(run.scores(run.best)) for run in baselines)],
    ]
    for runs in ways:
        _, _, way = runs[0].name.partition(", ")
        rows.append([f"With {way}", *(_spread(x, "+") for x in map(_gaps, runs, baselines))])
    return table(["", *results], rows)


def plot(results: dict[str, list[Sweep]], path: Path) -> None:
    figure = Figure(figsize=(11, 6.2), layout="constrained")
    for axes, (measure, runs) in zip(
        figure.subplots(1, 2, width_ratios=(3, 2)), results.items(), strict=True
    ):
        for index, run in enumerate(runs):
            rates, color = sorted(run.trials), _COLORS[index]
            style = dict(color=color, label=run.name)
            scores = np.array([run.scores(rate) for rate in rates])
            if len(rates) > 1:
                axes.plot(rates, scores.mean(1), marker=".", **style)
                axes.fill_between(rates, scores.min(1), scores.max(1), fc=color, alpha=0.15)
            elif rates[0] in runs[0].trials:
                axes.plot(rates, scores.mean(1), "x+"[index % 2], markersize=10, **style)
            else:  # Prodigy's rate is not on this scale.
                axes.axhline(scores.mean(), linestyle="--", **style)
        axes.set(xscale="log", xlabel="peak learning rate", ylabel=measure)
        axes.xaxis.set(
            major_locator=LogLocator(subs=(1, 2, 5)), major_formatter=FormatStrFormatter("%g")
        )
        axes.minorticks_off()
        axes.tick_params(labelsize="small")
        axes.legend(fontsize="small", ncols=2, loc="upper center", bbox_to_anchor=(0.5, -0.15))
    figure.suptitle("Lower is better. Lines are means over seeds, and bands their range.", size=10)
    figure.savefig(path, dpi=100)
