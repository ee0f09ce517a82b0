"""Markdown tables that also read well in a terminal."""

import io
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """A table with its columns padded to one width."""
    grid, text = Table(*header, box=box.MARKDOWN), io.StringIO()
    for row in rows:
        grid.add_row(*row)
    Console(file=text, width=10_000, color_system=None, markup=False, emoji=False).print(grid)
    return text.getvalue().strip()
