"""The table that ends `optax-parity check`."""

from collections import defaultdict

from rich import box
from rich.table import Column, Table
from rich.text import Text

from parity_tests._report import counted, printable

from ._result import Result


def plain_table(*columns: Column | str) -> Table:
    return Table(
        *columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True
    )


def folded(results: list[Result]) -> list[Result]:
    """Return our own pairs: the optimizers, `config`, and then each library's twins as one.

    A twin with anything to report keeps a row of its own.
    """
    optimizers, twins, apart = [], defaultdict(list), []
    for result in results:
        library, dot, _ = result.name.partition(".")
        if not dot:
            optimizers.append(result)
        elif result.verdict().plain == "match":
            twins[library].append(result)
        else:
            apart.append(result)
    libraries = [
        Result(f"{library} ({counted(len(own), 'pair')})", [x for r in own for x in r.reports])
        for library, own in twins.items()
    ]
    return [*sorted(optimizers, key=lambda result: result.name == "config"), *libraries, *apart]


def _row(result: Result, *, devices: bool) -> list[Text | str]:
    reports = [report for _, report in result.reports]
    figures = ["", "", ""]
    if reports:
        error, bound = result.error_and_bound()
        horizon = max(max(report.steps, report.horizon) for report in reports)
        figures = [f"{error:.1e}", f"{bound:.1e}", f"{horizon:,}"]
    sides = ("torch", "jax") if devices else ()
    places = [", ".join(sorted({report.device[side] for report in reports})) for side in sides]
    return [Text(printable(result.name)), str(len(reports)), *figures, *places, result.verdict()]


def table(results: list[Result], *, devices: bool) -> Table:
    """Return a row for each result, with the devices if asked or if any is not the CPU."""
    reports = [report for result in results for _, report in result.reports]
    devices = devices or any(report.device["torch"] != "cpu" for report in reports)
    dtypes = {result.worst_case()[1].measured_in for result in results if result.reports}
    error = f"{dtypes.pop() if len(dtypes) == 1 else 'worst'} error"
    numbers = (Column(title, justify="right") for title in ("cases", error, "bound", "horizon"))
    places = ("PyTorch", "JAX") if devices else ()
    rows = plain_table(Column("optimizer", overflow="fold"), *numbers, *places, "verdict")
    for result in results:
        rows.add_row(*_row(result, devices=devices))
    return rows


def footnotes(results: list[Result]) -> list[str]:
    """Return what a reader needs to know of the cases with a looser bound than float64's."""
    passed = [result for result in results if not result.failures]
    notes = []
    if count := sum(len(x.reports) - len(x.strict) for x in passed if x.strict):
        notes.append(
            f"The errors leave out {counted(count, 'case')} that matched within a looser "
            "bound, as for state in lower precision. --json saves every case."
        )
    if any(not x.strict and x.worst_case()[1].dtype == "float64" for x in passed if x.reports):
        notes.append("A bound above 1e-9 was asked for, or allows for lower precision in a step.")
    return notes
