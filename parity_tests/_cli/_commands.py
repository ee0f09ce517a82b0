"""What `optax-parity check` and `optax-parity list` do and print."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rich import progress
from rich.console import Console
from rich.table import Column

from _optax_ext_common import require, some
from parity_tests._optimizer import Pair
from parity_tests._report import ModelReport, printable, write_json

from ._ports import Port
from ._result import Result
from ._table import folded, footnotes, plain_table, table


def _console(*, stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def _prepare(json: Path | None, plot: Path | None) -> None:
    """Refuse an output that cannot be written before the run, not after it."""
    if plot:
        require("parity_tests", "matplotlib")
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
    console.quiet = not console.is_terminal  # Older Rich ends even a disabled bar with a new line.
    return progress.Progress(
        *columns,
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.description}", markup=False),
        console=console,
        transient=True,
        disable=not console.is_terminal,
    )


def _run(pairs: Mapping[str, Pair], settings: Mapping[str, Any]) -> list[Result]:
    results = [Result(name) for name in pairs]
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


def _show(results: list[Result], *, devices: bool, fold: bool) -> None:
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
    rows = folded(results) if fold else results
    console.print(table(rows, devices=devices))
    for note in footnotes(rows):
        console.print(note)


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
    *,
    fold: bool = False,
) -> bool:
    """Compare every target, and return whether all match. Raise if one cannot run.

    `fold` is for a run of all our own pairs, whose twins then share a row.
    """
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
        _show(results, devices="device" in settings, fold=fold)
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

        panels = {result.name: result.worst_case() for result in ran}
        titled = {f"{name} ({case})": report for name, (case, report) in panels.items()}
        save_plot({**titled, **models}, plot)
    if errors:
        raise ValueError(some(errors, most=1))
    return ok


def list_pairs(pairs: Mapping[str, Any]) -> None:
    """Print each pair with its cases."""
    rows = plain_table(
        Column("optimizer", no_wrap=True), Column("cases", justify="right"), "covers"
    )
    for name, pair in pairs.items():
        covers = "; ".join(case.description for case in pair.cases)
        rows.add_row(name, str(len(pair.cases)), covers)
    _console().print(rows)
