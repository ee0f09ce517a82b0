"""A checkpoint's files as plain data and memory-mapped tensors. Nothing in them is run.

Each reader gives None for a file that it cannot read, and adds a problem that names the file.
"""

import json
import pickle
import zipfile
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor

from _optax_ext_common import some

from .._problems import Problems


class Stub:
    """Stands in for each class and function that a pickle names, and only keeps what it is given.

    So the arguments of any subclass of `TrainingArguments` can be read without importing it.
    """

    arguments: tuple[Any, ...] = ()

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state if isinstance(state, dict) else {})


def _numpy_scalar(dtype: Stub, data: bytes) -> Any:
    """A float keeps its type, since a schedule computes in the precision of its rate."""
    value = np.frombuffer(data, dtype.arguments[0])[0] if data else np.str_()
    return value if isinstance(value, np.floating) else value.item()


# The names under which NumPy 1 and 2 pickle a number, such as a rate from `np.logspace`.
_NUMPY: dict[str, Any] = {
    "numpy.dtype": Stub,
    "numpy.core.multiarray.scalar": _numpy_scalar,
    "numpy._core.multiarray.scalar": _numpy_scalar,
}


class _ChecksumError(Exception):
    pass


def _read(
    path: Path, load: Callable[[Path], Any], fields: dict[str, Any], problems: Problems
) -> Any:
    """A file that holds a dict, with at least these keys and their types."""
    try:
        content = load(path)
    except FileNotFoundError:
        problem = "is missing"
    except _ChecksumError as error:
        problem = f"is damaged: its record {error} does not match its checksum"
    except pickle.UnpicklingError:  # PyTorch's message would advise running it.
        problem = "holds more than data, and is not loaded; pass the live Trainer"
    except Exception as error:  # Damage can surface as nearly any error of these parsers.
        reason = str(error).partition("\n")[0].partition(". ")[0]
        problem = f"cannot be read, and may be truncated ({reason})"
    else:
        given = content if isinstance(content, dict) else {}
        bad = [key for key, kind in fields.items() if not isinstance(given.get(key), kind)]
        if given is content and not bad:
            return content
        problem = f"is not what a Trainer writes: it has no valid {some(bad) or 'dict'}"
    problems.append(f"{path} {problem}")
    return None


def read_json(path: Path, problems: Problems, **fields: Any) -> Any:
    return _read(path, lambda path: json.loads(path.read_bytes()), fields, problems)


def read_state_dict(path: Path, problems: Problems, **fields: Any) -> Any:
    return _read(path, _unpickle, fields, problems)


def read_arguments(path: Path, problems: Problems, **fields: Any) -> Any:
    """The attributes of a pickled object, as a namespace. Any objects among them are `Stub`."""
    content = _read(path, lambda x: getattr(_unpickle(x, True), "__dict__", None), fields, problems)
    return content and SimpleNamespace(**content)


def _unpickle(path: Path, any_class: bool = False) -> Any:
    with zipfile.ZipFile(path) as archive:  # `torch.load` does not look at the checksums.
        has_checksums = any(x.CRC for x in archive.infolist())  # PyTorch can be told to omit them.
        if has_checksums and (record := archive.testzip()):
            raise _ChecksumError(record)
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    allowed = [(_NUMPY.get(name, Stub), name) for name in names if any_class or name in _NUMPY]
    with torch.serialization.safe_globals([*allowed]):
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)


def read_weights(folder: Path, problems: Problems, adapter: bool = False) -> dict[str, Tensor]:
    """A model's or an adapter's tensors, in one file or in shards, as safetensors or pickles."""
    stems = ("adapter_model", "adapter_model") if adapter else ("model", "pytorch_model")
    path, pickled = folder / f"{stems[0]}.safetensors", folder / f"{stems[1]}.bin"
    if not any(folder.glob(f"{path.name}*")) and any(folder.glob(f"{pickled.name}*")):
        path = pickled
    index, names = path.with_name(f"{path.name}.index.json"), [path.name]
    if index.exists() and not path.exists():
        listing = read_json(index, problems, weight_map=dict) or {"weight_map": {}}
        names = sorted({Path(str(name)).name for name in listing["weight_map"].values()})
    elif index.exists() and any(folder.glob(f"{path.stem}-*-of-*{path.suffix}")):
        problems.append(f"{path} and the shards beside it are from two saves; remove the older")
    load = _unpickle if path is pickled else _map_tensors
    shards = (_read(folder / name, load, {}, problems) for name in names)
    return {key: tensor for shard in shards for key, tensor in (shard or {}).items()}


def _map_tensors(path: Path) -> dict[str, Tensor]:
    with safe_open(path, framework="pt") as file:
        return {key: file.get_tensor(key) for key in file.offset_keys()}
