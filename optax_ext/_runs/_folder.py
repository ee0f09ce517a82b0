"""The folder of a saved run: `run.json`, and the Orbax checkpoint that it points to.

A save writes a new checkpoint beside the old one, then replaces `run.json` in one step, and only
then removes the old. So whenever it is killed, `run.json` points to a whole checkpoint.
"""

import json
import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

FORMAT = 1
INDEX = "run.json"
_DRAFT = f"{INDEX}.new"
_ARRAYS = re.compile(r"arrays-(\d+)(\.orbax-[\w-]+)?")  # Orbax adds the suffix as it writes.


def write(folder: Path, index: Mapping[str, Any], arrays: Mapping[str, Any]) -> None:
    """Save a run, in place of any that is there."""
    orbax = _orbax()
    if jax.process_count() > 1:
        raise ValueError("a run is saved from one process; on several, save its trees with Orbax")
    entries = list(folder.iterdir()) if folder.exists() else []
    numbers = {
        entry: int(found[1]) for entry in entries if (found := _ARRAYS.fullmatch(entry.name))
    }
    if (folder / INDEX).exists():
        read_index(folder)
    elif others := [x.name for x in entries if x not in numbers and x.name != _DRAFT]:
        raise FileExistsError(f"{folder} holds {others[0]} and no saved run; choose a new folder")

    name = f"arrays-{max(numbers.values(), default=0) + 1}"
    folder.mkdir(parents=True, exist_ok=True)
    with orbax.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder.resolve() / name, dict(arrays))
    files = (x for x in sorted((folder / name).rglob("*")) if x.is_file())
    sizes = {x.relative_to(folder / name).as_posix(): x.stat().st_size for x in files}
    with (folder / _DRAFT).open("w", encoding="utf-8") as file:
        json.dump(
            {"format": FORMAT, "arrays": name, "sizes": sizes, **index}, file, allow_nan=False
        )
        file.flush()
        os.fsync(file.fileno())
    (folder / _DRAFT).replace(folder / INDEX)
    for old in numbers:
        shutil.rmtree(old, ignore_errors=True)  # Orbax may have cleared an unfinished one.


def read_index(folder: Path) -> dict[str, Any]:
    path = folder / INDEX
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing, so {folder} holds no run that was saved whole")
    try:
        index = json.loads(path.read_text(encoding="utf-8"))
        version = index["format"]
        is_inside = version != FORMAT or (_ARRAYS.fullmatch(index["arrays"]) and index["sizes"])
    except (ValueError, LookupError, TypeError) as error:
        raise ValueError(f"{path} is damaged, or is not a saved run's: {error!r}") from None
    if version != FORMAT:
        raise ValueError(
            f"{path} has format {version!r}, and this version of optax-ext reads format {FORMAT}"
        )
    if not is_inside:
        raise ValueError(f"{path} is damaged: {index['arrays']!r} is not one of its checkpoints")
    return index


def read_arrays(
    folder: Path, index: Mapping[str, Any], targets: Mapping[str, jax.ShapeDtypeStruct]
) -> dict[str, jax.Array]:
    """Each device reads only its own shards."""
    path = folder.resolve() / index["arrays"]
    for name, size in index["sizes"].items():
        if not (path / name).is_file():
            raise FileNotFoundError(f"{path / name} is missing")
        if (found := (path / name).stat().st_size) != size:
            raise ValueError(f"{path / name} has {found} bytes, but was saved with {size}")
    with _orbax().StandardCheckpointer() as checkpointer:
        try:
            return checkpointer.restore(path, dict(targets))
        except MemoryError:
            raise
        except Exception as error:  # Orbax raises this very class.
            raise ValueError(f"the arrays in {path} cannot be read: {error}") from error


def _orbax() -> Any:
    try:
        import orbax.checkpoint
    except ModuleNotFoundError as error:
        if not (error.name or "").startswith("orbax"):
            raise
        raise ModuleNotFoundError(
            "saving and loading a run needs Orbax: pip install 'optax-ext[orbax]'", name="orbax"
        ) from None
    return orbax.checkpoint
