"""The keys and values of a training config, as people write one."""

import argparse
import dataclasses
import functools
import inspect
import types
from collections.abc import Iterator
from typing import Any

from optax_ext._config._keys import OWN_KEYS, TABLES, looks_like_a_setting, squash

Path = tuple[str, ...]
_WORDS = {"true": True, "false": False, "none": None, "null": None}


def flatten(config: Any) -> list[tuple[Path, Any]]:
    """Every value in a config and its tables, parsed, with the keys that lead to it."""
    if config is None or isinstance(config, str | bytes | int | float | list | tuple):
        raise TypeError(f"config must be a mapping or an object with attributes, got {config!r}")
    return list(_leaves(config, (), {id(config)}))


def _leaves(table: Any, path: Path, opened: set[int]) -> Iterator[tuple[Path, Any]]:
    holds_arguments = bool(path) and squash(path[-1]) in ("optimizerkwargs", "lrschedulerkwargs")
    for key, value in _items(table):
        here = (*path, key)
        if holds_arguments or not _is_table(key, value):
            yield here, _parse(value)
        elif id(value) not in opened:
            yield from _leaves(value, here, opened | {id(value)})


def _is_mapping(value: Any) -> bool:
    return not isinstance(value, type) and callable(getattr(value, "keys", None))


def _is_table(key: str, value: Any) -> bool:
    if isinstance(value, list | tuple):  # Parameter groups, or several optimizers.
        return any(isinstance(item, dict) for item in value)
    if _is_mapping(value) or isinstance(value, types.SimpleNamespace | argparse.Namespace):
        return True
    if callable(value) or isinstance(value, str):
        return False
    if squash(key) in ("optimizerkwargs", "lrschedulerkwargs"):
        return hasattr(value, "__dict__")
    return dataclasses.is_dataclass(value) or hasattr(value, "model_dump")


def _items(table: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(table, list | tuple):
        yield from ((str(index), item) for index, item in enumerate(table))
        return
    mapping = _is_mapping(table)
    for key in table.keys() if mapping else _attributes(table):
        name = str(key).strip()
        try:
            value = table[key] if mapping else getattr(table, key)
        except Exception:  # A lazy config may be unable to give a value that is not ours.
            if name.lower() in OWN_KEYS:
                raise
            continue
        if not inspect.ismethod(value) or name.lower() in OWN_KEYS:
            yield name, value


def _attributes(source: Any) -> list[str]:
    """The names worth fetching. A property runs code, so an unrelated one is left alone."""

    def wanted(key: str) -> bool:
        if not isinstance(getattr(type(source), key, None), property | functools.cached_property):
            return True
        return squash(key) in TABLES or looks_like_a_setting((key,), nearby=True)

    listed = [key for key in dir(source) if not key.startswith("_") and wanted(key)]
    unlisted = [key for key in (*OWN_KEYS, "lr") if key not in listed and hasattr(source, key)]
    return listed + unlisted


def _parse(value: Any) -> Any:
    """A string as the number, flag, None or pair that it spells. YAML reads 1e-3 as a string."""
    if isinstance(value, list | tuple) or type(value).__name__ == "ListConfig":  # OmegaConf's.
        return tuple(map(_parse, value))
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
