"""Name the cause of a mismatch."""

from parity_tests._run import Outcome


def find_causes(outcome: Outcome) -> list[str]:
    """Return one hint for each cause that the evidence supports."""
    return ["Unknown: the cause was not identified."]
