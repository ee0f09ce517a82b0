"""The keys under which `optax.partition` holds the parts of a run. Saved states have them."""

import re

FROZEN = "frozen"
_GROUP, _OPTIMIZER = "group", "optimizer"


def group_label(index: int) -> str:
    """A group that needs several transformations adds a suffix for each after the first."""
    return f"{_GROUP}{index}"


def optimizer_label(number: int) -> str:
    return f"{_OPTIMIZER}{number}"


def is_label(key: str) -> bool:
    return bool(re.match(rf"{FROZEN}|({_GROUP}|{_OPTIMIZER})\d", key))
