"""Wording that the messages of `interop` and of the checkers share."""

from collections.abc import Sequence


def some(names: Sequence[str], most: int = 3) -> str:
    """The first few names of a list that may be long."""
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
