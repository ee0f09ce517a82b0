"""The folder of a saved run: the index `run.json`, and the folder of arrays that it names.

A save writes new arrays beside the old, reads them back, replaces the index in one step, and only
then deletes the old. So whenever it is killed, the index names a whole run.

It first writes a *journal*, `arrays-<id>.unfinished`, which lists the old index's files and its
own. Nothing is ever deleted but a file that is in a journal and not in the present index. The next
save finishes the journal of one that was killed.

The lock makes saves take turns, but safety does not rest on it. An index is replaced only if it
still has the generation that the save began with, so of two saves at once, one is refused.
"""

import hashlib
import json
import re
import secrets
from collections.abc import Iterable, Mapping
from typing import Any

from . import _pieces
from ._store import PARTIAL, Store

FORMAT = 2
INDEX = "run.json"
_JOURNAL = re.compile(r"arrays-[0-9a-f]{16}\.unfinished")
_OWN_FILE = re.compile(r"arrays-[0-9a-f]+(/\w[\w.-]*)+")


def write(store: Store, index: Mapping[str, Any], arrays: Mapping[str, Any]) -> None:
    """Save a run, in place of any that is there."""
    pieces, folder = _pieces.cut(arrays), f"arrays-{secrets.token_hex(8)}"
    journal, draft = f"{folder}.unfinished", f"{folder}/{INDEX}"
    with store.locked():
        names = {name.removesuffix(PARTIAL) for name in store.names()}
        unfinished = [name for name in names if _JOURNAL.fullmatch(name)]
        earlier, generation = store.read(INDEX)
        files = [*_files(store, earlier), draft, *(f"{folder}/{x.file}" for x in pieces)]
        if earlier is None:
            own = {INDEX, *unfinished, *(x.removesuffix(".unfinished") for x in unfinished)}
            if others := names - own:
                raise FileExistsError(
                    f"{store.path} holds {min(others)} and no saved run; choose a new folder"
                )
        elif unfinished:
            # Clear them first, since their disk space may be needed. One may still be running, so
            # the index gets a new generation, which keeps that save from replacing it.
            if not (generation := store.write(INDEX, earlier, generation)):
                raise _conflict(store)
            _finish(store, unfinished)

        try:
            _pieces.write_checked(store, journal, _with_checksum({"files": files}))
            records = _pieces.write(store, folder, pieces)
            text = _with_checksum({"format": FORMAT, "arrays": folder, **index, "pieces": records})
            _pieces.write_checked(store, draft, text)
        except BaseException:
            _delete(store, files, journal)
            raise
        # After an error here the index may yet be replaced, so all is left for the next save.
        generation = store.write(INDEX, text, generation)
        found, present = store.read(INDEX)
        is_corrupt = present == generation and found != text
        if is_corrupt:
            store.write(INDEX, earlier, generation)
        _delete(store, files, journal)
        if is_corrupt:
            raise OSError(f"{store.path}/{INDEX} does not read back as it was written")
        if not generation and found != text:
            raise _conflict(store)
        _finish(store, unfinished)


def read_index(store: Store) -> dict[str, Any]:
    if (text := store.read(INDEX)[0]) is None:
        raise FileNotFoundError(
            f"{store.path}/{INDEX} is missing, so the folder holds no run that was saved whole"
        )
    return _parsed(store, text)[0]


def _conflict(store: Store) -> OSError:
    return OSError(f"another process was saving to {store.path}, so this run was not saved")


def _finish(store: Store, journals: Iterable[str]) -> None:
    for journal in journals:
        try:
            files = _verified(json.loads(store.read(journal)[0] or ""))["files"]
        except (ValueError, LookupError, TypeError):  # Its save was killed before it wrote any.
            files = []
        _delete(store, filter(_OWN_FILE.fullmatch, files), journal)


def _delete(store: Store, files: Iterable[str], journal: str) -> None:
    store.delete(set(files) - set(_files(store, store.read(INDEX)[0])))
    store.delete([journal])


def _files(store: Store, text: bytes | None) -> list[str]:
    return [] if text is None else _parsed(store, text)[1]


def _parsed(store: Store, text: bytes) -> tuple[dict[str, Any], list[str]]:
    """An index, and the files that it names."""
    path = f"{store.path}/{INDEX}"
    try:
        index = json.loads(text)
        if index["format"] == 1:
            files = [f"{index['arrays']}/{name}" for name in index["sizes"]]
        elif index["format"] == FORMAT:
            records = _verified(index)["pieces"].values()
            files = [f"{index['arrays']}/{x['file']}" for pieces in records for x in pieces]
    except (ValueError, LookupError, TypeError) as error:
        raise ValueError(f"{path} is damaged, or is not a saved run's: {error!r}") from None
    if index["format"] not in (1, FORMAT):
        raise ValueError(
            f"{path} has format {index['format']!r}, and this version of optax-ext reads formats "
            f"1 and {FORMAT}"
        )
    if strays := [name for name in files if not _OWN_FILE.fullmatch(name)]:
        raise ValueError(f"{path} is damaged: {strays[0]!r} is not among its arrays")
    return index, files


def _checksum(contents: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(contents, allow_nan=False).encode()).hexdigest()


def _with_checksum(contents: Mapping[str, Any]) -> bytes:
    """JSON that ends with a checksum of the rest."""
    return json.dumps({**contents, "sha256": _checksum(contents)}).encode()


def _verified(stored: Any) -> dict[str, Any]:
    contents = dict(stored)
    if contents.pop("sha256") != _checksum(contents):
        raise ValueError("its checksum is not the saved one")
    return contents
