"""A run as JSON, as Markdown and as a plot."""

import json
from dataclasses import asdict
from pathlib import Path
from statistics import median
from typing import Any

from matplotlib.figure import Figure

from benchmarks._markdown import table
from benchmarks._optimizers import MATCHES
from benchmarks.speed._results import FLOOR, Result, Verdict

COLOURS = {
    "ours": "#0072b2",
    "stock": "#e69f00",
    "torch_ref": "#bbbbbb",
    "torch.compile": "#cc79a7",
    "fused AdamW": "#009e73",
}

METHOD = """\
Step times are medians. An optimizer's contenders take turns, each once the threads of the last are
idle. The floor is the least traffic of a step, at the bandwidth of an in-place add in the same
rounds. Compile time is trace, lower and compile with no cache; a close comparison is repeated, and
the least time kept. `torch.compile` is given the whole step of `torch_ref`, and its compile time is
that of its first two steps. It is not judged on the model with many leaves. PyTorch does not
report its temporaries."""


def _by_model(results: list[Result]) -> dict[str, list[Result]]:
    return {r.model: [x for x in results if x.model == r.model] for r in results}


def _title(results: list[Result]) -> str:
    whole = max(results, key=lambda result: result.parameters)
    return f"{whole.model}: {whole.parameters:,} parameters, {whole.leaves} leaves"


def _number(value: float | None, divisor: float = 1, digits: int = 2) -> str:
    return "" if value is None else f"{value / divisor:.{digits}f}"


def figures_table(results: list[Result]) -> str:
    """Every contender's time, memory and compile time."""
    header = ["optimizer", "contender", "step ms", "range ms", "× floor"]
    rows = [
        [
            result.optimizer if name == "ours" else "",
            f"optax {MATCHES[result.optimizer].stock_name}" if name == "stock" else name,
            _number(x.seconds, 1e-3),
            f"{1e3 * min(x.samples):.1f}–{1e3 * max(x.samples):.1f}",
            _number(x.seconds, result.floor) if result.floor else "",
            _number(x.temporary_bytes, result.parameters),
            _number(x.state_bytes, result.parameters),
            _number(x.compile_seconds),
        ]
        for result in results
        for name, x in result.contenders.items()
        if name in COLOURS
    ]
    return table([*header, "temporary B/param", "state B/param", "compile s"], rows)


def _verdict_table(verdicts: list[Verdict]) -> str:
    cells: dict[str, dict[str, str]] = {}
    for v in verdicts:
        text = f"{v.value:.2f} ≤ {v.limit:.2g}" if v.met else f"**{v.value:.2f} > {v.limit:.2g}**"
        cells.setdefault(v.optimizer, {})[v.target] = text
    targets = list(dict.fromkeys(v.target for v in verdicts))
    rows = [[name, *(row.get(target, "") for target in targets)] for name, row in cells.items()]
    return table(["optimizer", *targets], rows)


def markdown(results: list[Result], verdicts: list[Verdict], about: dict[str, str]) -> str:
    """For each model, the figures and then the verdicts, with misses in bold."""
    firm = [v.met for v in verdicts if v.target != FLOOR]
    parts = ["# Speed", "\n".join(f"- {key}: {value}" for key, value in about.items()), METHOD]
    for model, group in _by_model(results).items():
        parts += [
            f"## {_title(group)}",
            f"An in-place add streams {median(r.bandwidth for r in group) / 1e9:.1f} GB/s.",
            figures_table(group),
            _verdict_table([v for v in verdicts if v.model == model]),
        ]
    summary = f"{sum(firm)} of {len(firm)} targets are met, apart from the stretch goal."
    return "\n\n".join([*parts, summary]) + "\n"


def plot(results: list[Result], path: Path) -> None:
    """A panel for each model, with step times over stock Optax's and a mark at the floor."""
    models, names = _by_model(results), list(dict.fromkeys(r.optimizer for r in results))
    figure = Figure((2 + 4.5 * len(models), 1.5 + 0.5 * len(names)), layout="constrained")
    panels = figure.subplots(1, len(models), sharey=True, squeeze=False)[0]
    legend: dict[str, Any] = {}
    edge = 2.5  # Longer bars are cut here, and their labels say so.
    for axes, group in zip(panels, models.values(), strict=True):
        for result in group:
            y, unit = names.index(result.optimizer), result.contenders["stock"].seconds
            shown = [name for name in COLOURS if name in result.contenders]
            for k, name in enumerate(shown):
                seconds, offset = result.contenders[name].seconds, 0.21 * (k - (len(shown) - 1) / 2)
                legend[name] = bar = axes.barh(
                    y + offset, min(seconds / unit, edge), 0.2, color=COLOURS[name]
                )
                cut = "… " if seconds > edge * unit else ""
                axes.bar_label(bar, [f"{cut}{1e3 * seconds:,.1f} ms"], padding=2, fontsize=6)
            if result.floor:
                reach = 0.105 * len(shown)
                legend["floor"] = axes.vlines(result.floor / unit, y - reach, y + reach, "black")
        axes.set(xlim=(0, 1.15 * edge), xlabel="step time / stock Optax's")
        axes.set_title(_title(group), fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(names)), names)
    panels[0].set_ylim(len(names) - 0.5, -0.5)
    figure.legend(legend.values(), legend, loc="outside upper center", ncols=6, frameon=False)
    figure.savefig(path, dpi=130)


def write(results: list[Result], verdicts: list[Verdict], about: dict[str, str], out: Path) -> None:
    """Write speed.json, speed.md and speed.png."""
    data = {
        "about": about,
        "results": [asdict(r) | {"floor_seconds": r.floor} for r in results],
        "verdicts": [v._asdict() | {"met": v.met} for v in verdicts],
    }
    (out / "speed.json").write_text(json.dumps(data, indent=1))
    (out / "speed.md").write_text(markdown(results, verdicts, about), encoding="utf-8")
    plot(results, out / "speed.png")
