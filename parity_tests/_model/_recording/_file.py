"""One safetensors file that holds a tree of JSON values and arrays."""

import contextlib
import hashlib
import json
import math
import os
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
from safetensors.numpy import save_file

_FORMAT, _VERSION = "optax-ext recording", "1"


def _checksum(contents: str, arrays: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256(contents.encode())
    for name, x in sorted(arrays.items()):
        digest.update(json.dumps([name, x.dtype.name, x.shape]).encode())
        digest.update(x.data)
    return digest.hexdigest()


def check_destination(path: Path) -> None:
    """Refuse to replace anything but a recording. A checkpoint may have the name by mistake."""
    if path.is_dir():
        raise ValueError(f"cannot write a recording to {path}: it is a folder")
    if not path.exists() or not path.stat().st_size:
        return
    unreadable = contextlib.suppress(safetensors.SafetensorError)
    with unreadable, safetensors.safe_open(path, "numpy") as file:
        if (file.metadata() or {}).get("format") == _FORMAT:
            return
    raise ValueError(
        f"{path} exists and is no readable recording. Delete it, or choose another name"
    )


def write_file(path: Path, tree: Mapping[str, Any]) -> None:
    """Write the tree. The path holds either its old file or the whole new one, at any time."""
    arrays: dict[str, np.ndarray] = {}

    def plain(x: Any) -> Any:
        if isinstance(x, np.ndarray):
            arrays[name := str(len(arrays))] = np.asarray(x, order="C")
            return {"$array": name}
        if isinstance(x, Mapping):
            return {key: plain(value) for key, value in x.items()}
        if isinstance(x, list | tuple):
            return list(map(plain, x))
        x = x.item() if isinstance(x, np.generic) else x
        return {"$float": str(x)} if isinstance(x, float) and not math.isfinite(x) else x

    contents = json.dumps(plain(tree), separators=(",", ":"))
    metadata = {"format": _FORMAT, "version": _VERSION, "contents": contents}
    temporary = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        temporary.touch()
        mode = temporary.stat().st_mode  # safetensors would let only the owner read it.
        save_file(arrays, temporary, metadata | {"sha256": _checksum(contents, arrays)})
        temporary.chmod(mode)
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def _unreadable(path: Path, error: Exception) -> ValueError:
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"version https://git-lfs"):
        return ValueError(f"{path} is a Git LFS pointer. Fetch the recording with git lfs pull")
    if start[8:9] == b"{":  # As a safetensors file begins.
        return ValueError(f"{path} is truncated or damaged ({error}). Fetch another copy of it")
    return ValueError(f"{path} is not a recording from record_model")


def read_file(path: Path) -> dict[str, Any]:
    """Return the tree, or raise a ValueError that says what is wrong with the file."""
    if not path.is_file():
        raise FileNotFoundError(f"there is no recording at {path}")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != _FORMAT:
                raise ValueError(f"{path} is a safetensors file, but not one from record_model")
            if (version := metadata.get("version")) != _VERSION:
                raise ValueError(
                    f"{path} has format version {version!r}, and this release reads only "
                    f"{_VERSION!r}. Upgrade optax-ext"
                )
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise _unreadable(path, error) from None
    if metadata.get("sha256") != _checksum(contents := metadata.get("contents", ""), arrays):
        raise ValueError(
            f"{path} does not match its checksum, so it was altered. Fetch another copy of it"
        )

    def restored(x: dict[str, Any]) -> Any:
        if x.keys() == {"$array"}:
            return arrays[x["$array"]]
        return float(x["$float"]) if x.keys() == {"$float"} else x

    return json.loads(contents, object_hook=restored)
