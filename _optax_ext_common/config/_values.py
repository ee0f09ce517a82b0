"""The values of a config, which may be a mapping or an object with attributes."""

import argparse
import dataclasses
import functools
import inspect
import types
from collections.abc import Iterator
from typing import Any

from ._keys import ALL_KEYS, KWARGS, Path, looks_like_a_setting, setting_of

_WORDS = {"true": True, "false": False, "none": None, "null": None}


def flatten(config: Any) -> list[tuple[Path, Any]]:
    """Every value in a config and its tables, parsed, with the keys that lead to it."""
    if config is None or isinstance(config, str | bytes | int | float | list | tuple):
        raise TypeError(f"config must be a mapping or an object with attributes, got {config!r}")
    return list(_leaves(config, (), {id(config)}))


def _leaves(table: Any, path: Path, opened: set[int]) -> Iterator[tuple[Path, Any]]:
    holds_kwargs = bool(path) and setting_of(path[-1]) in KWARGS  # Such as a mask, which is a tree.
    for key, value in _items(table):
        if holds_kwargs or not _is_table(key, value):
            yield (*path, key), _parse(value)
        elif id(value) not in opened:
            yield from _leaves(value, (*path, key), opened | {id(value)})


def _is_mapping(value: Any) -> bool:
    return not isinstance(value, type) and callable(getattr(value, "keys", None))


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) or type(value).__name__ == "ListConfig"  # OmegaConf's.


def _is_table(key: str, value: Any) -> bool:
    if _is_list(value):  # Parameter groups, or several optimizers.
        return any(map(_is_mapping, value))
    if _is_mapping(value) or isinstance(value, types.SimpleNamespace | argparse.Namespace):
        return True
    if callable(value) or isinstance(value, str):
        return False
    if setting_of(key) in KWARGS:
        return hasattr(value, "__dict__")
    return dataclasses.is_dataclass(value) or hasattr(value, "model_dump")


def _matters(key: str) -> bool:
    return bool(setting_of(key)) or looks_like_a_setting((key,))


def _items(table: Any) -> Iterator[tuple[str, Any]]:
    if _is_list(table):
        yield from ((str(index), item) for index, item in enumerate(table))
        return
    mapping = _is_mapping(table)
    for key in table.keys() if mapping else _attributes(table):
        try:
            value = table[key] if mapping else getattr(table, key)
        except Exception:  # A lazy config may have unrelated values that are yet to be given.
            if _matters(str(key)):
                raise
            continue
        if not inspect.ismethod(value) or setting_of(key):
            yield str(key).strip(), value


def _attributes(source: Any) -> list[str]:
    """The names worth fetching. A property runs code, so an unrelated one is left alone."""

    def is_property(key: str) -> bool:
        return isinstance(getattr(type(source), key, None), property | functools.cached_property)

    public = (key for key in dir(source) if not key.startswith("_"))
    listed = [key for key in public if not is_property(key) or _matters(key)]
    # `dir` does not list what `__getattr__` supplies.
    return listed + [key for key in ALL_KEYS if key not in listed and hasattr(source, key)]


def _parse(value: Any) -> Any:
    """A string as the number, flag, None or pair that it spells. YAML reads 1e-3 as a string."""
    if _is_list(value):
        return tuple(map(_parse, value))
    if getattr(value, "shape", None) == () and hasattr(value, "item"):
        value = value.item()
    if isinstance(value, str):
        value = value.strip()
        if value.lower() in _WORDS:
            return _WORDS[value.lower()]
        if value[:1] + value[-1:] in ("()", "[]") and "," in value:
            return _parse(value[1:-1].split(","))
        try:
            value = float(value)
        except ValueError:
            return value
    return int(value) if isinstance(value, float) and value.is_integer() else value
