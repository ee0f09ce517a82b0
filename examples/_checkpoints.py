"""The folder of one training run: its settings, and Orbax checkpoints numbered by step."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock
import orbax.checkpoint as ocp


@contextmanager
def open_run(folder: Path, settings: dict[str, Any], *, resume: bool) -> Iterator[Any]:
    """An Orbax `CheckpointManager` for a new run, or for the run that had the same settings."""
    record = folder / "settings.json"
    if resume and not record.is_file():
        raise ValueError(f"{folder} holds no run to resume")
    folder.mkdir(parents=True, exist_ok=True)
    try:  # The system releases the lock however the process ends.
        lock = filelock.FileLock(folder / "lock").acquire(timeout=0)
    except filelock.Timeout:
        raise ValueError(f"another process is training in {folder}") from None
    with lock:
        text = json.dumps(settings, indent=2)
        if resume:
            _check_unchanged(record, json.loads(text))
        elif record.exists() or (folder / "checkpoints").exists():
            raise ValueError(f"{folder} already holds a run: add --resume, or choose another --out")
        else:
            draft = record.with_suffix(".tmp")
            draft.write_text(text)
            draft.replace(record)
        # A checkpoint gets its name only once it is whole. The cleanup removes any that was not.
        options = ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True)
        with ocp.CheckpointManager(folder.resolve() / "checkpoints", options=options) as manager:
            yield manager


def _check_unchanged(record: Path, new: dict[str, Any]) -> None:
    try:
        old = dict(json.loads(record.read_text()))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{record} is damaged: {error}") from None
    changes = [
        f"{key} was {old.get(key)!r} and is now {new.get(key)!r}"
        for key in old | new
        if old.get(key) != new.get(key)
    ]
    if changes:
        raise ValueError(f"cannot resume {record.parent}: {'; '.join(changes)}")
