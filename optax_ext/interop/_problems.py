"""What stands in the way of a move, gathered so that the user sees it all at once."""


class Problems(list[str]):
    """The reasons to refuse, each as a sentence."""

    def refuse(self, what: str = "The run cannot be moved exactly, so nothing was changed") -> None:
        """Raise if there are any problems."""
        if self:
            lines = "".join(f"\n  - {problem}" for problem in dict.fromkeys(self))
            raise ValueError(f"{what}:{lines}")


def refuse(*problems: str) -> None:
    """Raise at once if there are any, where no later check could run."""
    Problems(problems).refuse()
