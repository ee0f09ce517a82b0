"""The table of departures cites tests that exist."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_every_departure_names_a_test():
    files = [*ROOT.glob("tests/**/test_*.py"), *ROOT.glob("parity_tests/suite/test_*.py")]
    sources = "".join(path.read_text(encoding="utf-8") for path in files)
    defined = set(re.findall(r"^def (test_\w+)", sources, re.MULTILINE))
    page = (ROOT / "docs" / "reference" / "departures.md").read_text(encoding="utf-8")
    rows = [line for line in page.splitlines() if line.startswith("| ")][1:]
    assert rows
    for row in rows:
        cited = set(re.findall(r"`(test_\w+)`", row))
        assert cited, row
        assert cited <= defined
