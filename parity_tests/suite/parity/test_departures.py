"""The table of departures cites tests that exist."""

import re
from pathlib import Path

SUITE = Path(__file__).parents[1]


def test_every_departure_names_a_test():
    sources = "".join(path.read_text(encoding="utf-8") for path in SUITE.rglob("test_*.py"))
    defined = set(re.findall(r"^def (test_\w+)", sources, re.MULTILINE))
    page = (SUITE.parents[1] / "docs" / "departures.md").read_text(encoding="utf-8")
    rows = [line for line in page.splitlines() if line.startswith("| ")][1:]
    assert rows
    for row in rows:
        cited = set(re.findall(r"`(test_\w+)`", row))
        assert cited, row
        assert cited <= defined
