"""A line in the terminal that says what a long check is doing."""

import contextlib
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

from ._results import printable

Progress = Callable[[str], Any]


@contextlib.contextmanager
def terminal_progress(own: Progress | None = None) -> Iterator[Progress]:
    """Yield the caller's `own` function, or one that shows its text if stderr is a terminal."""
    if own or not importlib.util.find_spec("rich"):
        yield own or (lambda text: None)
        return
    from rich import console, progress

    stderr = console.Console(stderr=True)
    if not stderr.is_terminal:
        yield lambda text: None
        return
    words = progress.TextColumn("{task.description}", markup=False)
    columns = progress.SpinnerColumn(), progress.TimeElapsedColumn(), words
    with progress.Progress(*columns, console=stderr, transient=True, redirect_stdout=False) as line:
        task = line.add_task("")
        yield lambda text: line.update(task, description=printable(text))
