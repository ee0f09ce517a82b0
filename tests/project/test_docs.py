"""The code in the docs runs, and their links lead somewhere."""

import re
from pathlib import Path

import jax
import pytest

ROOT = Path(__file__).parents[2]
PAGES = {
    str(p.relative_to(ROOT)): p for p in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
}
# These train, run whole checks, or import large libraries.
SLOW = {
    "docs/check/debugging-a-port.md",
    "docs/check/kinds.md",
    "docs/check/mismatch.md",
    "docs/check/optimizer.md",
    "docs/check/recording.md",
    "docs/move/eight-bit.md",
    "docs/move/lightning.md",
    "docs/move/mapping.md",
    "docs/move/run.md",
    "docs/move/trainer.md",
    "docs/recipes/experts.md",
    "docs/recipes/lora.md",
    "docs/recipes/muon.md",
    "docs/train/jax.md",
    "docs/train/memory.md",
    "docs/train/schedule-free.md",
    "docs/train/trainers.md",
}


def code_blocks(page):
    """Each block, padded so that a traceback gives the page's line numbers."""
    text = PAGES[page].read_text(encoding="utf-8")
    found = re.finditer(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    return ["\n" * text.count("\n", 0, block.start(1)) + block[1] for block in found]


@pytest.mark.parametrize(
    "page",
    [pytest.param(x, marks=pytest.mark.slow if x in SLOW else ()) for x in PAGES if code_blocks(x)],
)
# The warnings are Lightning's.
@pytest.mark.filterwarnings("ignore:(GPU available|.*does not have many workers|.*LeafSpec)")
def test_the_code_runs(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    try:
        for block in code_blocks(page):
            exec(compile(block, PAGES[page], "exec"), namespace)
    finally:
        jax.config.update("jax_enable_x64", False)
    if page == "README.md":
        (shown,) = re.findall(r"^```text\n(.*?)^```", PAGES[page].read_text("utf-8"), re.S | re.M)
        assert capsys.readouterr().out.replace(f"{ROOT}/", "").startswith(shown)


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    targets = re.findall(
        r"\]\((?!https?:|#)([^)#\s]+)[^)\s]*\)", PAGES[page].read_text(encoding="utf-8")
    )
    assert [t for t in targets if not (PAGES[page].parent / t).exists()] == []


def test_the_index_lists_every_page_once():
    """The site's navigation is made from the list items of the index that begin with a link."""
    index = PAGES["docs/index.md"].read_text(encoding="utf-8")
    listed = re.findall(r"^- \[.*?\]\((.*?)\)", index, re.MULTILINE)
    assert sorted(f"docs/{x}" for x in listed) == sorted({*PAGES} - {"README.md", "docs/index.md"})
