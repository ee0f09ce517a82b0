"""What `optax-parity check` and `optax-parity list` do and print."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from rich import box, progress
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from parity_tests._extras import require
from parity_tests._optimizer._judge import FLOAT64_TOLERANCE
from parity_tests._optimizer._pair import Pair
from parity_tests._report import ModelReport, Report, printable, write_json

from ._ports import Port


@dataclass
class _Result:
    """The reports of one pair by case, and the error that stopped it, if any."""

    name: str
    reports: list[tuple[str, Report]] = field(default_factory=list)
    error: str | None = None
    # The first step at which the sides differ within a horizon that was asked for, by case.
    late: list[int] = field(default_factory=list)
    falls_short: bool = False  # Of such a horizon.

    def add(self, case: str, report: Report, horizon: int | None) -> None:
        self.reports.append((case, report))
        if report.ok and horizon:
            self.late += [finding.step for finding in report.findings if finding.step]
            self.falls_short |= max(report.horizon, report.steps) < horizon

    @property
    def failures(self) -> list[tuple[str, Report]]:
        return [(case, report) for case, report in self.reports if not report.ok]

    def telling_case(self) -> tuple[str, Report]:
        """Return the first case that failed, or else the one with the worst error."""
        if self.failures:
            return self.failures[0]
        return max(self.reports, key=lambda item: item[1].max_error)

    def verdict(self) -> Text:
        findings = sum(len(report.findings) for _, report in self.reports)
        if self.error:
            return Text("could not run", "bold yellow")
        if self.failures:
            return Text(f"MISMATCH in {len(self.failures)}", "bold red")
        if self.late:
            return Text(f"MISMATCH from step {min(self.late)}", "bold red")
        if findings:
            return Text(f"match, with {findings} finding{'s' * (findings > 1)}", "bold yellow")
        return (
            Text("match, short of the horizon", "yellow")
            if self.falls_short
            else Text("match", "green")
        )

    def row(self, *, devices: bool) -> list[Text | str]:
        reports = [report for _, report in self.reports]
        row: list[Text | str] = [Text(printable(self.name)), str(len(reports))]
        row.append(f"{np.max([report.max_error for report in reports]):.1e}" if reports else "")
        row.append(f"{max(max(r.steps, r.horizon) for r in reports):,}" if reports else "")
        if devices:
            row += [
                ", ".join(sorted({r.device[side] for r in reports})) for side in ("torch", "jax")
            ]
        return [*row, self.verdict()]


def _console(*, stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def _table(*columns: Column | str) -> Table:
    return Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)


def _prepare(json: Path | None, plot: Path | None) -> None:
    """Refuse an output that cannot be written before the run, not after it."""
    if plot:
        require("matplotlib")
        from matplotlib.backend_bases import FigureCanvasBase

        if plot.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
            raise ValueError(f"--plot needs a name that ends in .png, .svg or .pdf, got {plot}")
    if json and plot and json.resolve() == plot.resolve():
        raise ValueError(f"--json and --plot both name {json}")
    for path in filter(None, (json, plot)):
        if path.is_dir():
            raise ValueError(f"cannot write {path}: it is a folder")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ValueError(f"cannot make the folder of {path}: {error.strerror}") from None


def _progress(*columns: progress.ProgressColumn) -> progress.Progress:
    console = _console(stderr=True)
    return progress.Progress(
        *columns,
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.description}", markup=False),
        console=console,
        transient=True,
        disable=not console.is_terminal,
    )


def _run(pairs: Mapping[str, Pair], settings: Mapping[str, Any]) -> list[_Result]:
    results = [_Result(name) for name in pairs]
    with _progress(progress.BarColumn(), progress.MofNCompleteColumn()) as bar:
        task = bar.add_task("", total=sum(len(pair.cases) for pair in pairs.values()))
        for result, pair in zip(results, pairs.values(), strict=True):
            bar.update(task, description=printable(result.name))
            for case in pair.cases:
                try:
                    horizon = {**pair.settings, **case.settings, **settings}.get("horizon")
                    result.add(case.description, pair.compare(case, **settings), horizon)
                except (Exception, SystemExit) as error:  # The other pairs are still worth a run.
                    cause = f"{type(error).__name__}: {error}"
                    result.error = result.error or f"{result.name} ({case.description}): {cause}"
                bar.advance(task)
    return results


def _show(results: list[_Result], *, devices: bool) -> None:
    console = _console()
    for result in results:
        for case, report in result.reports:
            title = printable(f"{result.name} ({case})")
            if not report.ok or report.findings:
                console.print(title, style="bold", soft_wrap=True)
                console.print(f"{report}\n", soft_wrap=True)
            else:
                for part in report.not_reached:
                    console.print(f"{title} did not reach {printable(part)}.", soft_wrap=True)
    reports = [report for result in results for _, report in result.reports]
    devices = devices or any(report.device["torch"] != "cpu" for report in reports)
    numbers = (Column(title, justify="right") for title in ("cases", "worst error", "horizon"))
    places = ("PyTorch", "JAX") if devices else ()
    table = _table(Column("optimizer", overflow="fold"), *numbers, *places, "verdict")
    for result in results:
        table.add_row(*result.row(devices=devices))
    console.print(table)
    if any(r.ok and r.dtype == "float64" and r.max_error > FLOAT64_TOLERANCE for r in reports):
        console.print("A match above 1e-9 has a looser bound, as for state in lower precision.")


def _run_ports(
    ports: Mapping[str, Port], steps: int | None
) -> tuple[dict[str, ModelReport], list[str]]:
    """Compare and print each pair of models. Return the reports and the errors."""
    reports, errors = {}, []
    for name, port in ports.items():
        try:
            with _progress(progress.SpinnerColumn()) as bar:
                show = functools.partial(_describe, bar, bar.add_task(printable(name)), name)
                reports[name] = port.compare(steps, show)
        except (Exception, SystemExit) as error:
            errors.append(f"{name}: {type(error).__name__}: {error}")
        else:
            _console().print(printable(name), style="bold", soft_wrap=True)
            _console().print(f"{reports[name]}\n", soft_wrap=True)
    return reports, errors


def _describe(bar: progress.Progress, task: progress.TaskID, name: str, work: str) -> None:
    bar.update(task, description=printable(f"{name}: {work}"))


def check(
    targets: Mapping[str, Pair | Port],
    settings: Mapping[str, Any],
    json: Path | None,
    plot: Path | None,
) -> bool:
    """Compare every target, and return whether all match. Raise if one cannot run."""
    ports = {name: target for name, target in targets.items() if isinstance(target, Port)}
    pairs = {name: target for name, target in targets.items() if isinstance(target, Pair)}
    if not pairs and (unused := settings.keys() - {"steps"}):
        raise ValueError(f"--{min(unused)} is for optimizers; of the settings, models take --steps")
    _prepare(json, plot)
    results = _run(pairs, settings)
    models, errors = _run_ports(ports, settings.get("steps"))
    errors += [result.error for result in results if result.error]
    ok = not errors and not any(result.failures or result.late for result in results)
    ok = ok and all(models.values())
    ran = [result for result in results if result.reports]
    if ran:
        _show(results, devices="device" in settings)
    if json:
        reports = [
            {"pair": result.name, "case": case, **report.to_dict()}
            for result in results
            for case, report in result.reports
        ]
        reports += [{"pair": name, **report.to_dict()} for name, report in models.items()]
        write_json({"ok": ok, "errors": errors, "reports": reports}, json)
    if plot and (ran or models):
        from parity_tests._report._plot import save_plot

        panels = {result.name: result.telling_case() for result in ran}
        titled = {f"{name} ({case})": report for name, (case, report) in panels.items()}
        save_plot({**titled, **models}, plot)
    if errors:
        others = f" ({len(errors) - 1} more pairs could not run)" * (len(errors) > 1)
        raise ValueError(errors[0] + others)
    return ok


def list_pairs(pairs: Mapping[str, Any]) -> None:
    """Print each pair with its cases."""
    table = _table(Column("optimizer", no_wrap=True), Column("cases", justify="right"), "covers")
    for name, pair in pairs.items():
        covers = "; ".join(case.description for case in pair.cases)
        table.add_row(name, str(len(pair.cases)), covers)
    _console().print(table)
