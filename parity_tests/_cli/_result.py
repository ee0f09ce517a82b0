"""What came of all the cases of one pair."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from rich.text import Text

from parity_tests._optimizer import FLOAT64_TOLERANCE
from parity_tests._report import Report


def _flat(history: Mapping[str, list[float]]) -> np.ndarray:
    return np.ravel(list(history.values()))


@dataclass
class Result:
    """The reports of one pair by case, and the error that stopped it, if any."""

    name: str
    reports: list[tuple[str, Report]] = field(default_factory=list)
    error: str | None = None
    falls_short: bool = False  # Of a horizon that was asked for.

    def add(self, case: str, report: Report, horizon: int | None) -> None:
        self.reports.append((case, report))
        self.falls_short |= max(report.horizon, report.steps) < (horizon or 0)

    @property
    def failures(self) -> list[tuple[str, Report]]:
        return [(case, report) for case, report in self.reports if not report.ok]

    @property
    def strict(self) -> list[tuple[str, Report]]:
        """The cases that are held to the bound of float64 throughout."""
        return [
            item for item in self.reports if _flat(item[1].tolerances).max() <= FLOAT64_TOLERANCE
        ]

    def worst_case(self) -> tuple[str, Report]:
        """Return the first case that failed, or else the worst, among the strict ones if any."""
        if self.failures:
            return self.failures[0]
        return max(self.strict or self.reports, key=lambda item: item[1].max_error)

    def error_and_bound(self) -> tuple[float, float]:
        """Return the worst case's largest error, among any that fail, and its bound there."""
        _, report = self.worst_case()
        errors, bounds = _flat(report.errors), _flat(report.tolerances)
        bad = ~(errors <= bounds)
        worst = np.argmax(np.where(bad, errors, -1) if bad.any() else errors)
        return errors[worst], bounds[worst]

    def verdict(self) -> Text:
        if self.error:
            return Text("could not run", "bold yellow")
        if self.failures:
            return Text(f"MISMATCH in {len(self.failures)}", "bold red")
        if self.falls_short:
            return Text("match, short of the horizon", "yellow")
        return Text("match", "green")
