"""A config as a flat list of items, each marked with the kind of table that holds it."""

import argparse
import dataclasses
import functools
import inspect
from collections.abc import Sequence
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

from torch_ref._config import _keys as words
from torch_ref._config._optimizers import CLASSES, canonical_name

_CONSTANTS = {"true": True, "false": False, "none": None, "null": None}
OPTIMIZER_ZONES = ("root", "mixed", "optimizer")


@dataclasses.dataclass(frozen=True)
class Item:
    keys: tuple[str, ...]
    value: Any
    zone: str = "root"
    distance: int = 0  # From the optimizer's name. The nearest item for a setting is used.

    @property
    def word(self) -> str:
        return words.fold(self.keys[-1])

    @property
    def is_ours(self) -> bool:
        return len(self.keys) == 1 and self.keys[0].lower() in words.OURS

    def __str__(self) -> str:
        return ".".join(self.keys)


def items_of(config: Any) -> tuple[list[Item], list[str]]:
    """Return the items, and the sections to choose from if several name an optimizer."""
    if isinstance(config, str | bytes | list | tuple | int | float) or config is None:
        raise TypeError(f"config must be a mapping or an object with attributes, got {config!r}")
    items: list[Item] = []
    _collect(config, (), [config], items)

    sections = {section for item in items if (section := _section_of(item)) is not None}
    section = next(iter(sections)) if len(sections) == 1 else ()
    names = [item.value for item in items if len(item.keys) == 1 and item.word in words.CLASS_KEYS]
    is_one_table = not sections and any(canonical_name(name) in CLASSES for name in names)

    def located(item: Item) -> Item:
        inside = item.keys[: len(section)] == section
        tables = item.keys[len(section) * inside : -1]
        near = inside and words.TRAINING_TABLES.isdisjoint(map(words.fold, tables))
        zone = _zone(tables, "mixed" if is_one_table else "root")
        return Item(item.keys, item.value, zone, 0 if near else 1)

    rivals = [] if len(sections) < 2 or () in sections else sorted(map(".".join, sections))
    return [located(item) for item in items], rivals


def _zone(tables: Sequence[str], zone: str = "root") -> str:
    """Follow nested tables. An unknown one is "other", or "inner" in an optimizer or scheduler."""
    for table in map(words.fold, tables):
        is_open = zone in OPTIMIZER_ZONES
        if zone == "root" and table in words.TRAINING_TABLES:
            continue
        if zone == "scheduler" and table in words.ARGUMENT_TABLES:
            continue
        if zone == "scheduler" and table == "lrschedulerkwargs":
            zone = "lr_scheduler_kwargs"
        elif is_open and table in words.KWARGS_TABLES:
            zone = words.KWARGS_TABLES[table]
        elif is_open and table in words.MIXED_TABLES:
            zone = "mixed"
        elif is_open and table in words.SCHEDULER_TABLES:
            zone = "scheduler"
        elif is_open and (
            table in words.OPTIMIZER_TABLES or (zone != "root" and table in words.ARGUMENT_TABLES)
        ):
            zone = "optimizer"
        else:
            zone = "other" if zone in ("root", "mixed", "other") else "inner"
    return zone


def _section_of(item: Item) -> tuple[str, ...] | None:
    """If this item names an optimizer, the outermost table that can be read as its config."""
    tables = item.keys[:-1]
    is_named = item.word in words.OF_THE_OPTIMIZER["optimizer"]
    if not isinstance(item.value, str) or words.is_a_chore(tables):
        return None
    if is_named or item.word in words.CLASS_KEYS:
        for depth in range(len(tables) + 1):
            zone = _zone(tables[depth:])
            if zone in OPTIMIZER_ZONES and (is_named or zone != "root"):
                return tables[:depth]
    return None


def _collect(table: Any, keys: tuple[str, ...], above: list[Any], items: list[Item]) -> None:
    values_only = bool(keys) and words.fold(keys[-1]) in words.KWARGS_TABLES
    for key, value in _contents(table):
        if values_only or not _has_contents(key, value):
            items.append(Item((*keys, key), _parse(value)))
        elif not any(value is outer for outer in above):
            _collect(value, (*keys, key), [*above, value], items)


def _has_keys(value: Any) -> bool:
    return callable(getattr(value, "keys", None)) and not inspect.isclass(value)


def _has_contents(key: str, value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(isinstance(element, dict) for element in value)
    if isinstance(value, argparse.Namespace | SimpleNamespace) or _has_keys(value):
        return True
    if isinstance(value, str) or callable(value):
        return False
    if words.fold(key) in words.KWARGS_TABLES:
        return hasattr(value, "__dict__")
    return hasattr(value, "model_dump") or dataclasses.is_dataclass(value)


def _contents(table: Any) -> list[tuple[str, Any]]:
    if isinstance(table, list | tuple):
        return [(str(position), element) for position, element in enumerate(table)]
    if _has_keys(table):
        keys, fetch = list(table.keys()), table.__getitem__
    else:
        keys = [key for key in dir(table) if key[:1] != "_" and _is_worth_fetching(table, key)]
        keys += [k for k in (*words.OURS, "lr") if k not in keys and hasattr(table, k)]
        fetch = functools.partial(getattr, table)
    contents = []
    for key in keys:
        if str(key).strip().lower() in words.OURS:
            contents.append((str(key).strip(), fetch(key)))
            continue
        with suppress(Exception):  # Such as a value that a lazy config has yet to be given.
            if not inspect.ismethod(value := fetch(key)):
                contents.append((str(key).strip(), value))
    return contents


def _is_worth_fetching(source: Any, key: str) -> bool:
    """A property may do real work, so it is run only if it could matter."""
    if isinstance(getattr(type(source), key, None), property | functools.cached_property):
        is_table = words.fold(key) in words.TABLES
        return is_table or words.sounds_like_a_setting([key], beside_settings=True)
    return True


def _parse(value: Any) -> Any:
    """Read a string as a number, a flag, None or a bracketed list. A whole number is an int."""
    if isinstance(value, list | tuple) or type(value).__name__ == "ListConfig":  # OmegaConf's.
        return tuple(_parse(element) for element in value)
    if isinstance(value, str):
        text = value.strip()
        if "," in text and (text[0], text[-1]) in (("(", ")"), ("[", "]")):
            return _parse(text[1:-1].split(","))
        value = _CONSTANTS.get(text.lower(), text)
        with suppress(ValueError):
            value = float(text)
    return int(value) if isinstance(value, float) and value % 1 == 0 else value
