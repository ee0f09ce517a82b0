"""What stands in the way of a move, gathered so that the user sees it all at once."""

import warnings
from collections.abc import Iterable


class Problems(list[str]):
    """The reasons to refuse. A *doubt* is a mistake that is likely, but cannot be known."""

    def __init__(self, problems: Iterable[str] = ()) -> None:
        super().__init__(problems)
        self.doubts: list[str] = []

    def refuse(self, what: str = "The run cannot be moved exactly, so nothing was changed") -> None:
        """Raise if there are any problems."""
        if self:
            lines = "".join(f"\n  - {problem}" for problem in dict.fromkeys(self))
            raise ValueError(f"{what}:{lines}")

    def warn(self, stacklevel: int = 3) -> None:
        """Tell the caller of `to_optax` or `to_torch` of each doubt."""
        for doubt in dict.fromkeys(self.doubts):
            warnings.warn(doubt, stacklevel=stacklevel)
