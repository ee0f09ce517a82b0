"""Reading a training config as people write one."""

from collections.abc import Collection, Mapping
from typing import Any


def read_keys(name: str, source: Any, keys: Collection[str] | None = None) -> dict[str, Any]:
    """The entries of a mapping or an object, by lower-cased key, with strings parsed.

    Only `keys` are read, if given: the rest of a config is none of our business.
    """
    if isinstance(source, str | bytes | int | float | list) or source is None:
        raise TypeError(f"{name} must be a mapping or an object with attributes, got {source!r}")
    mapping = isinstance(source, Mapping)
    if mapping:
        present = list(source)
    else:  # An object may also answer for attributes that it does not list.
        listed = [key for key in dir(source) if not key.startswith("_")]
        present = list(dict.fromkeys([*listed, *(k for k in keys or () if hasattr(source, k))]))
    entries: dict[str, Any] = {}
    for key in present:
        plain = str(key).strip().lower()
        if keys is not None and plain not in keys:
            continue
        value = _parse(source[key] if mapping else getattr(source, key))
        if plain in entries and entries[plain] != value:
            raise ValueError(f"{name} gives {plain} twice: {entries[plain]!r} and {value!r}")
        entries[plain] = value
    return entries


def _parse(value: Any) -> Any:
    """A string as the number, flag or None that it spells, if any. YAML reads 1e-3 as a string."""
    if isinstance(value, list | tuple):
        return tuple(map(_parse, value))
    if isinstance(value, str):
        value = value.strip()
        words = {"true": True, "false": False, "none": None, "null": None}
        if value.lower() in words:
            return words[value.lower()]
        try:
            value = float(value)
        except ValueError:
            return value
    return int(value) if isinstance(value, float) and value.is_integer() else value
