"""Release 7078e8c kept `steps_per_epoch` on a state's class. What it stored names these two."""

from typing import Any


def with_epochs(state: Any, steps_per_epoch: int) -> Any:
    """A pickled state is made by this call."""
    return state


def remembering_epochs(tx: Any, steps_per_epoch: int) -> Any:
    """A saved run's transformation is built by this call."""
    return tx
