"""The code in the docs runs, and their links lead somewhere."""

import re
from pathlib import Path

import jax
import pytest

ROOT = Path(__file__).parents[2]
PAGES = {str(p.relative_to(ROOT)): p for p in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
SLOW = {"docs/trainer.md", "docs/debugging-a-port.md"}  # These train, or run whole checks.


def code_blocks(page):
    """Each block, padded so that a traceback gives the page's line numbers."""
    text = PAGES[page].read_text(encoding="utf-8")
    found = re.finditer(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    return ["\n" * text.count("\n", 0, block.start(1)) + block[1] for block in found]


@pytest.mark.parametrize(
    "page",
    [pytest.param(x, marks=[pytest.mark.slow] * (x in SLOW)) for x in PAGES if code_blocks(x)],
)
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    try:
        for block in code_blocks(page):
            exec(compile(block, PAGES[page], "exec"), namespace)
    finally:
        jax.config.update("jax_enable_x64", False)


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    targets = re.findall(
        r"\]\((?!https?:|#)([^)#\s]+)[^)\s]*\)", PAGES[page].read_text(encoding="utf-8")
    )
    assert [t for t in targets if not (PAGES[page].parent / t).exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES["README.md"].read_text(encoding="utf-8")
    assert [page for page in PAGES if page != "README.md" and f"({page})" not in readme] == []
