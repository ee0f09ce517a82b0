"""What every report can do: be true or false, and be saved as JSON or a plot."""

import html
import json
import os
import platform
import sys
import textwrap
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from _optax_ext_common import require

from ._results import printable


def versions(torch: str | None = None) -> dict[str, str]:
    """Return the versions of Python and of the libraries. A recording gives PyTorch's."""
    libraries = {"torch": torch or str(sys.modules["torch"].__version__)}
    libraries |= {x: str(sys.modules[x].__version__) for x in ("jax", "optax", "numpy")}
    return {"python": platform.python_version(), **libraries}


def save_plot(reports: Mapping[str, Any], path: str | os.PathLike[str]) -> None:
    """Save one panel for each report, under its title."""
    require("parity_tests", "matplotlib")
    from . import _plot

    _plot.save_plot(reports, path)


def write_json(data: Any, path: str | os.PathLike[str]) -> None:
    """Write `data` to `path`, creating its folder."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(json.dumps(data, allow_nan=False) + "\n", encoding="utf-8")


def wrapped(text: str, marker: str) -> list[str]:
    """Return the lines of a list item that begins with `marker`."""
    return textwrap.wrap(
        printable(text), 78, initial_indent=marker, subsequent_indent=" " * len(marker),
        break_on_hyphens=False, break_long_words=False,
    )  # fmt: skip


def tagged(tag: str, texts: Iterable[str]) -> str:
    """Return each text in an HTML element."""
    return "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts)


class Shown:
    """The methods that the reports share."""

    @property
    def ok(self) -> bool:
        raise NotImplementedError

    def __bool__(self) -> bool:
        return self.ok

    def to_dict(self) -> dict[str, Any]:
        """Return `ok` and every attribute as plain data, with None for a non-finite number."""
        text = json.dumps({"ok": self.ok, **vars(self)}, default=vars)
        return json.loads(text, parse_constant=lambda _: None)  # JSON has no NaN or infinity.

    def save_json(self, path: str | os.PathLike[str]) -> None:
        """Write `to_dict()` to `path`."""
        write_json(self.to_dict(), path)

    def save_plot(self, path: str | os.PathLike[str]) -> None:
        """Draw the errors against the step, or along a model's depth. The suffix is the format."""
        save_plot({"": self}, path)
