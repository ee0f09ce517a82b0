"""Where a config keeps its optimizer, and what kind of table each key stands in."""

from typing import Any, NamedTuple

from optax_ext._config._keys import NAME_KEYS, OPTIMIZER_KEYS, TABLES, is_housekeeping, squash
from optax_ext._config._optimizers import FACTORIES, optimizer_name
from optax_ext._config._values import Path, flatten

_ANYWHERE = {kind: kind for kind in ("optimizer", "scheduler", "lr_scheduler_kwargs")}
_ANYWHERE |= {"group": "group", "optimizer_kwargs": "optimizer_kwargs"}
# For each place, where a table of each kind in it leads. Any other table leads "away", or "within"
# if it is part of the optimizer or the scheduler.
_LEADS = {
    "top": _ANYWHERE | {"top": "top"},
    "group": _ANYWHERE | {"arguments": "optimizer"},
    "optimizer": _ANYWHERE | {"arguments": "optimizer"},
    "scheduler": {"arguments": "scheduler", "lr_scheduler_kwargs": "lr_scheduler_kwargs"},
}


class Entry(NamedTuple):
    """One value of a config."""

    path: Path
    value: Any
    place: str
    rank: int  # Among entries for one setting the lowest wins. 0 is beside the optimizer's name.

    @property
    def key(self) -> str:
        return squash(self.path[-1])

    @property
    def label(self) -> str:
        return ".".join(self.path)


def entries(config: Any) -> tuple[list[Entry], list[str]]:
    """The entries of a config, and the sections that name an optimizer if there is a choice."""
    leaves = flatten(config)
    homes = list(dict.fromkeys(home for leaf in leaves if (home := _home(*leaf)) is not None))
    home = homes[0] if len(homes) == 1 else ()
    start = "top"
    if not homes and any(
        len(path) == 1 and squash(path[0]) in NAME_KEYS and optimizer_name(value) in FACTORIES
        for path, value in leaves
    ):
        start = "group"  # The config is itself an optimizer's table.
    found = []
    for path, value in leaves:
        at_home = path[: len(home)] == home
        tables = path[len(home) : -1] if at_home else path[:-1]
        aside = not at_home or any(TABLES.get(squash(table)) == "top" for table in tables)
        found.append(Entry(path, value, _place(tables, start), int(aside)))
    choices = [".".join(home) for home in homes] if len(homes) > 1 and () not in homes else []
    return found, choices


def _place(tables: Path, place: str = "top") -> str:
    for table in tables:
        other = "away" if place in ("top", "group", "away") else "within"
        place = _LEADS.get(place, {}).get(TABLES.get(squash(table), ""), other)
    return place


def _home(path: Path, value: Any) -> Path | None:
    """The outermost table from which this entry would be read as the optimizer's name."""
    key = squash(path[-1])
    if not isinstance(value, str) or is_housekeeping(path[:-1]):
        return None
    if OPTIMIZER_KEYS.get(key) == "optimizer":
        places = ["top", "group", "optimizer"]
    elif key in NAME_KEYS:
        places = ["group", "optimizer"]
    else:
        return None
    return next((path[:i] for i in range(len(path)) if _place(path[i:-1]) in places), None)
