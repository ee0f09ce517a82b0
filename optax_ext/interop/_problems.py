"""The reasons why a run cannot be moved, gathered so that the user sees them all at once."""

from collections.abc import Sequence


class Problems(list[str]):
    def refuse(self) -> None:
        """Raise if there are any."""
        if self:
            lines = "".join(f"\n  - {problem}" for problem in dict.fromkeys(self))
            raise ValueError(f"The run cannot be moved exactly, so nothing was changed:{lines}")


def some(names: Sequence[str]) -> str:
    """The first few names of a list that may be long."""
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
