"""The files under one path, on a disk or in a bucket, through TensorStore as Orbax's are."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from _optax_ext_common import require

PARTIAL = ".__lock"  # On a disk, TensorStore adds this to the name of a file until it is whole.


def tensorstore() -> Any:
    require("saving and loading a run", "tensorstore")
    import tensorstore

    return tensorstore


def open_store(path: str | os.PathLike[str]) -> "Store":
    """`pathlib` makes one slash of a URL's two, so either will do."""
    text = os.fspath(path)
    if url := re.fullmatch(r"gs://?([^/]+)/?(.*?)/*", text):
        spec = {"driver": "gcs", "bucket": url[1], "path": url[2] and f"{url[2]}/"}
        return Store(text.rstrip("/"), tensorstore().KvStore.open(spec).result(), None)
    if url := re.fullmatch(r"file:(?://localhost|//|(?!//))(/.*)", text, re.DOTALL | re.IGNORECASE):
        text = unquote(url[1])
    elif re.match(r"[A-Za-z][\w+.-]+:/", text):
        raise ValueError(
            f"path must be a folder, a file:/// URL or a gs:// URL, as for Orbax, got {text!r}"
        )
    folder = Path(os.path.expanduser(text)).resolve()
    if "\\" in folder.as_posix():  # TensorStore, and so Orbax, would take it for a slash.
        raise ValueError(f"path must have no backslash in a folder's name, got {folder}")
    spec = {"driver": "file", "path": f"{folder.as_posix()}/"}
    return Store(str(folder), tensorstore().KvStore.open(spec).result(), folder)


@dataclass(frozen=True)
class Store:
    """A file is written whole or not at all, and has a new *generation* after each write."""

    path: str
    files: Any  # TensorStore's `KvStore`.
    local: Path | None  # None for a bucket, which has neither folders nor locks.

    def read(self, name: str) -> tuple[bytes | None, bytes]:
        """The contents, or None if there is no such file, and the generation."""
        with self._access("read", name):
            found = self.files.read(name).result()
        return found.value if found.state == "value" else None, found.stamp.generation

    def write(self, name: str, data: bytes | None, if_generation: bytes | None = None) -> bytes:
        """The new generation. It is empty, and nothing is written, if the file had another."""
        with self._access("written", name):
            return self.files.write(name, data, if_equal=if_generation).result().generation

    def names(self) -> set[str]:
        """The files and folders at the top."""
        if self.local:
            return set(os.listdir(self.local))
        with self._access("listed", ""):
            return {key.decode().partition("/")[0] for key in self.files.list().result()}

    def delete(self, names: Iterable[str]) -> None:
        """Delete those of the files that exist, and the folders that this leaves empty."""
        if not self.local:
            with self._access("cleared", ""):
                for deletion in [self.files.write(name, None) for name in names]:
                    deletion.result()
            return
        folders = set[Path]()
        for name in names:
            path = self.local / name
            if path.parent.resolve() == path.parent:  # Never delete through a symbolic link.
                path.unlink(missing_ok=True)
                path.with_name(path.name + PARTIAL).unlink(missing_ok=True)
                folders.update(Path(name).parents[:-1])
        for folder in sorted(folders, reverse=True):
            with contextlib.suppress(OSError):
                (self.local / folder).rmdir()

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Make the folder and wait for its lock, which the system frees when a process dies.

        Where there are no such locks, as in a bucket or on Windows, this does not wait.
        """
        with contextlib.ExitStack() as stack:
            if self.local:
                self.local.mkdir(parents=True, exist_ok=True)
                with contextlib.suppress(ImportError, OSError):
                    import fcntl

                    stack.callback(os.close, folder := os.open(self.local, os.O_RDONLY))
                    fcntl.flock(folder, fcntl.LOCK_EX)
                    stack.callback(fcntl.flock, folder, fcntl.LOCK_UN)  # A fork may share it.
            yield

    @contextlib.contextmanager
    def _access(self, verb: str, name: str) -> Iterator[None]:
        try:
            yield
        except ValueError as error:  # TensorStore raises this class even for a full disk.
            raise OSError(f"{self.path}/{name} cannot be {verb}: {brief(error)}") from None


def brief(error: Exception) -> str:
    """TensorStore's message, without its own specs and source lines."""
    return re.split(r" \[(?:source locations|tensorstore_spec|os_error_code)", str(error))[0]
