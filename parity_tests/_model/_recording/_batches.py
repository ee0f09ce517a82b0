"""A batch as plain data. The user's classes are not stored, since that would take their code."""

import collections
import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np


def batch_data(batch: Any) -> Any:
    """Return a tree for `batch_from`, or raise if the batch holds what a file cannot."""
    if isinstance(batch, Mapping):
        return {"dict": [[batch_data(key), batch_data(x)] for key, x in batch.items()]}
    if dataclasses.is_dataclass(batch) or hasattr(batch, "_fields"):
        names = getattr(batch, "_fields", None) or [x.name for x in dataclasses.fields(batch)]
        return {"fields": [[name, batch_data(getattr(batch, name))] for name in names]}
    if isinstance(batch, tuple | list):
        return {"tuple" if isinstance(batch, tuple) else "list": list(map(batch_data, batch))}
    if isinstance(batch, np.ndarray) and batch.dtype.kind == "c":
        return {"complex": [batch.real, batch.imag]}
    is_array = isinstance(batch, np.ndarray) and batch.dtype.kind in "biuf"
    if is_array or isinstance(batch, str | int | float | None):
        return batch
    found = f"an array of {batch.dtype}" if hasattr(batch, "dtype") else type(batch).__name__
    raise TypeError(
        f"a recording cannot hold {found} in a batch. Give arrays of numbers, Python numbers and "
        "strings, in dicts, lists, tuples or dataclasses"
    )


def batch_from(data: Any) -> Any:
    """Return the batch. A mapping comes back as a dict, and a dataclass as a named tuple."""
    if not isinstance(data, dict):
        return data
    ((kind, items),) = data.items()
    if kind == "dict":
        return {batch_from(key): batch_from(x) for key, x in items}
    if kind == "fields":
        fields: Any = collections.namedtuple("Batch", [name for name, _ in items], rename=True)  # type: ignore[misc]
        return fields(*(batch_from(x) for _, x in items))
    if kind == "complex":
        return np.asarray(items[0] + 1j * items[1])
    return {"tuple": tuple, "list": list}[kind](map(batch_from, items))
