"""What `optax-parity check` and `optax-parity list` do and print."""

import functools
import multiprocessing
from collections.abc import Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Column

from _optax_ext_common import require, some
from parity_tests._model import checker_for, compare_recording
from parity_tests._optimizer import Pair
from parity_tests._report import (
    ModelReport,
    Progress,
    printable,
    save_plot,
    terminal_progress,
    write_json,
)

from ._result import Result
from ._table import folded, footnotes, plain_table, table
from ._targets import Target, find_targets


def _console() -> Console:
    return Console(markup=False, emoji=False, highlight=False)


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


def _show_under(title: str, show: Progress, work: str) -> None:
    show(f"{title}: {work}")


def _run(
    targets: Mapping[str, Target], settings: Mapping[str, Any]
) -> tuple[list[Result], dict[str, ModelReport], list[str]]:
    """Return the results of the optimizers, the reports of the models, and the models' errors."""
    results, models, errors = [], {}, []
    for number, (name, (value, modules)) in enumerate(targets.items(), 1):
        title = f"{number}/{len(targets)} {name}"
        with modules(), terminal_progress() as show:
            progress = functools.partial(_show_under, title, show)
            if isinstance(value, Pair):
                results.append(_run_pair(name, value, {**settings, "progress": progress}))
                continue
            given = {**value, "progress": progress}
            if "steps" in settings:
                given["steps"] = settings["steps"]
            try:
                models[name] = checker_for(given)(**given)
            except (Exception, SystemExit) as error:
                errors.append(f"{name}: {type(error).__name__}: {error}")
    return results, models, errors


def _run_built_in(settings: Mapping[str, Any], name: str) -> Result:
    pair: Any = find_targets([name])[name].value
    return _run_pair(name, pair, {**settings, "progress": lambda work: None})


def _run_in_processes(names: list[str], settings: Mapping[str, Any], jobs: int) -> Iterator[Result]:
    """Run built-in pairs. Each process finds them by name, since they cannot be pickled."""
    spawn = multiprocessing.get_context("spawn")  # JAX's threads do not survive a fork.
    with ProcessPoolExecutor(min(jobs, len(names)), spawn) as pool, terminal_progress() as show:
        show("starting")
        for n, result in enumerate(pool.map(functools.partial(_run_built_in, settings), names), 1):
            show(f"{n}/{len(names)} {result.name}")
            yield result


def _run_pair(name: str, pair: Pair, settings: Mapping[str, Any]) -> Result:
    result = Result(name)
    for case in pair.cases:
        try:
            horizon = {**pair.settings, **case.settings, **settings}.get("horizon")
            result.add(case.description, pair.compare(case, **settings), horizon)
        except (Exception, SystemExit) as error:  # The other cases are still worth a run.
            cause = f"{type(error).__name__}: {error}"
            result.error = result.error or f"{name} ({case.description}): {cause}"
    return result


def _print_report(title: str, report: Any) -> None:
    _console().print(printable(title), style="bold", soft_wrap=True)
    _console().print(f"{report}\n", soft_wrap=True)


def _show(results: list[Result], *, devices: bool, fold: bool) -> None:
    console = _console()
    for result in results:
        for case, report in result.reports:
            title = printable(f"{result.name} ({case})")
            if not report.ok:
                _print_report(title, report)
            else:
                for part in report.not_reached:
                    console.print(f"{title} did not reach {printable(part)}.", soft_wrap=True)
    rows = folded(results) if fold else results
    console.print(table(rows, devices=devices))
    for note in footnotes(rows):
        console.print(note)


def check(
    targets: Mapping[str, Target],
    settings: Mapping[str, Any],
    json: Path | None,
    plot: Path | None,
    *,
    fold: bool = False,
    jobs: int = 1,
) -> bool:
    """Compare every target, and return whether all match. Raise if one cannot run.

    `fold` is for a run of all our own pairs, whose twins then share a row. With more than one of
    `jobs`, all the targets must be our own pairs.
    """
    has_pairs = any(isinstance(target.value, Pair) for target in targets.values())
    if not has_pairs and (unused := settings.keys() - {"steps"}):
        raise ValueError(f"--{min(unused)} is for optimizers; of the settings, models take --steps")
    checkers = [checker_for(x.value) for x in targets.values() if not isinstance(x.value, Pair)]
    if "steps" in settings and compare_recording in checkers:
        raise ValueError("--steps does not apply to a recording, which has its own")
    _prepare(json, plot)
    if jobs == 1:
        results, models, errors = _run(targets, settings)
    else:
        results, models, errors = list(_run_in_processes(list(targets), settings, jobs)), {}, []
    errors += [result.error for result in results if result.error]
    for name, report in models.items():
        _print_report(name, report)
    ok = not errors and not any(result.failures for result in results)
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
        panels = {result.name: result.worst_case() for result in ran}
        titled = {f"{name} ({case})": report for name, (case, report) in panels.items()}
        save_plot({**titled, **models}, plot)
    if errors:
        raise ValueError(some(errors, most=1))
    return ok


def list_pairs(targets: Mapping[str, Any]) -> None:
    """Print each pair with its cases."""
    rows = plain_table(
        Column("optimizer", no_wrap=True), Column("cases", justify="right"), "covers"
    )
    for name, (pair, _) in targets.items():
        covers = "; ".join(case.description for case in pair.cases)
        rows.add_row(name, str(len(pair.cases)), covers)
    _console().print(rows)
