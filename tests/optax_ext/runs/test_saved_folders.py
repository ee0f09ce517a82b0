"""Whatever happens to a save or its folder, a load gives a whole run or one error."""

import contextlib
import dataclasses
import errno
import gc
import json
import os
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest
import tensorstore
import torch

import optax_ext
from optax_ext import interop
from optax_ext._runs import _pieces, _run
from optax_ext._runs._store import PARTIAL, Store
from tests.checkpoints import pickled_states

WRITE = Store.write


@pytest.fixture(scope="module")
def numbered():
    """Makes a run of Adam in which every entry, the count too, is one number."""
    model = torch.nn.Linear(3, 2, bias=False)
    run = interop.to_optax(model, torch.optim.Adam(model.parameters()), trial=False)

    def make(number):
        trees = jax.tree.map(lambda x: np.full_like(x, number), (run.params, run.opt_state))
        return dataclasses.replace(run, params=trees[0], opt_state=trees[1])

    return make


def number_in(path):
    run = optax_ext.load_run(path)
    assert all((x == run.step).all() for x in jax.tree.leaves((run.params, run.opt_state)))
    return run.step


@pytest.fixture
def folder(numbered, tmp_path):
    numbered(1).save(tmp_path / "run")
    return tmp_path / "run"


@pytest.fixture
def format_1(tmp_path, x64):
    shutil.unpack_archive(pickled_states.HALF_RUN, tmp_path / "old")
    return tmp_path / "old/run"


def contents(folder):
    return {x.relative_to(folder): x.is_file() and x.read_bytes() for x in folder.rglob("*")}


def assert_tidy(folder, *others):
    index = json.loads((folder / "run.json").read_text())
    files = (f"{index['arrays']}/{x['file']}" for own in index["pieces"].values() for x in own)
    assert set(contents(folder)) == set(map(Path, ["run.json", index["arrays"], *files, *others]))


@pytest.mark.parametrize(
    "name",
    [
        "sweep[lr=0.1]",
        "a*b?{c,d}",
        "50%41 #1|x",
        "é 日本",
        "a:",
        "~",
        "x.orbax-checkpoint-tmp",
    ],
)
def test_a_path_may_hold_any_character(name, numbered, tmp_path):
    path = tmp_path / name / "run"
    for number, spelling in enumerate((path, str(path), path.as_uri())):
        numbered(number).save(spelling)
        assert number_in(spelling) == number_in(path) == number
        assert_tidy(path)
    assert os.listdir(tmp_path) == [name]


def test_format_1_is_read_from_such_a_path_and_from_a_url(format_1, tmp_path):
    wanted = optax_ext.load_run(format_1).params
    path = shutil.copytree(format_1, tmp_path / "sweep[lr=0.1] 5%41 #?|é" / "run")
    for spelling in (path, path.as_uri()):
        assert jax.tree.all(
            jax.tree.map(np.array_equal, optax_ext.load_run(spelling).params, wanted)
        )


@pytest.mark.parametrize(
    "spell",
    [
        "~/run".format,
        "../home/run/".format,
        "file://{}/run".format,
        "file://localhost{}/run/".format,
        lambda home: Path(f"file://{home}/run"),
    ],
    ids=["home", "relative", "URL", "localhost", "URL in a Path"],
)
def test_a_url_or_a_tilde_is_no_folders_name(spell, numbered, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    monkeypatch.setenv("HOME", str(home := tmp_path / "home"))
    numbered(4).save(spell(home))
    assert number_in(home / "run") == number_in(spell(home)) == 4
    assert os.listdir() == []


@pytest.mark.parametrize("path", ["file://run", "a\\b"])
def test_a_path_that_would_be_misread_is_refused(path, numbered, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for call in (numbered(1).save, optax_ext.load_run):
        with pytest.raises(ValueError, match="path must"):
            call(path)
    assert os.listdir() == []


@pytest.mark.parametrize(
    "name",
    ["notes.txt", "run.json", "notes~", "arrays-1/a", "arrays-2024/a", f"arrays-{'0' * 16}/a"],
)
def test_a_folder_of_other_things_is_not_written_into(name, numbered, tmp_path):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("{}")
    before = contents(tmp_path)
    with pytest.raises((FileExistsError, ValueError), match=name.partition("/")[0]):
        numbered(1).save(tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("earlier", ["folder", "format_1"])
def test_a_save_deletes_only_what_the_index_named(earlier, numbered, request):
    folder = request.getfixturevalue(earlier)
    (arrays,) = (x.name for x in folder.glob("arrays-*"))
    mine = ["arrays-2024/results", f"{arrays}/notes", "run.json.new", "arrays-2.unfinished"]
    (folder / "arrays-2024").mkdir()
    for name in mine:
        (folder / name).write_text("mine")
    numbered(2).save(folder)
    assert number_in(folder) == 2
    assert_tidy(folder, *mine, "arrays-2024", arrays)


def test_arrays_that_are_linked_from_another_run_stay_whole(folder, numbered, tmp_path):
    (arrays,), copy = folder.glob("arrays-*"), tmp_path / "copy"
    copy.mkdir()
    for entry in (arrays, folder / "run.json"):
        (copy / entry.name).symlink_to(entry)
    numbered(2).save(copy)
    assert (number_in(folder), number_in(copy)) == (1, 2)


def edited(**changes):
    def edit(folder):
        path = folder / "run.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return edit


def truncated(pattern):
    def edit(folder):
        for path in filter(Path.is_file, folder.glob(pattern)):
            path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])

    return edit


def zeroed(folder):
    for path in folder.glob("arrays-1/**/d/*"):
        path.write_bytes(bytes(path.stat().st_size))


def lion():
    return {"call": "lion", "args": [0.1], "kwargs": {}}


@pytest.mark.parametrize(
    ("saved", "damage", "problem"),
    [
        ("folder", lambda folder: (folder / "run.json").unlink(), "run.json is missing"),
        ("folder", truncated("run.json"), "run.json is damaged"),
        ("folder", lambda x: shutil.rmtree(*x.glob("arrays-*")), "params_0.0 is missing"),
        ("folder", truncated("*/opt_state_1.0"), "opt_state_1.0 is damaged"),
        ("folder", edited(step=2), "run.json is damaged.*checksum"),
        ("folder", edited(tx=lion()), "run.json is damaged.*checksum"),
        ("folder", edited(format=1), "run.json is damaged"),
        ("folder", edited(format=3), "has format 3, and .* reads formats 1 and 2"),
        ("format_1", lambda x: shutil.rmtree(x / "arrays-1"), "arrays-1/.* is missing"),
        ("format_1", truncated("arrays-1/**/d/*"), r"arrays-1/.* has \d+ bytes, but was saved"),
        ("format_1", zeroed, "the arrays in .*arrays-1 cannot be read"),
        ("format_1", edited(arrays="../other"), "is not among its arrays"),
        ("format_1", edited(sizes={"../../later": 1}), "is not among its arrays"),
        ("format_1", edited(tx=lion() | {"call": "print"}), "'print' is not a function that"),
        ("format_1", edited(tx=lion()), "which its tx lacks"),
    ],
)
def test_damage_is_named_in_one_message(saved, damage, problem, request, capfd, caplog):
    damage(folder := request.getfixturevalue(saved))
    with pytest.raises((ValueError, FileNotFoundError), match=problem) as caught:
        optax_ext.load_run(folder)
    assert caught.value.__cause__ is None
    assert caught.value.__context__ is None or caught.value.__suppress_context__
    assert "source locations" not in str(caught.value)
    del caught
    if saved == "format_1":  # TensorStore could log a failed read once that is collected.
        gc.collect()
    assert (*capfd.readouterr(), caplog.text) == ("", "", "")


def test_no_flipped_bit_is_loaded(folder):
    """One bit of every byte of every file is tried."""
    for path in filter(Path.is_file, folder.rglob("*")):
        good = path.read_bytes()
        for at in range(len(good)):
            path.write_bytes(good[:at] + bytes([good[at] ^ 1 << at % 5]) + good[at + 1 :])
            with pytest.raises(ValueError, match=r"is damaged|has format"):
                optax_ext.load_run(folder)
        path.write_bytes(good)
    assert number_in(folder) == 1


def test_a_file_from_another_step_is_not_loaded(folder, numbered, tmp_path):
    numbered(2).save(tmp_path / "later")
    shutil.copy(*tmp_path.glob("later/*/params_0.0"), *folder.glob("*/params_0.0"))
    with pytest.raises(ValueError, match=r"params_0\.0 is damaged"):
        optax_ext.load_run(folder)


def flip(store, name, data, *condition):
    return WRITE(store, name, data[:-1] + bytes([data[-1] ^ 1]), *condition)


def fill_up(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


def interrupt(*_):
    raise KeyboardInterrupt


def instead_of_writing(monkeypatch, pattern, act):
    """The first write of a file that matches is left to `act`."""
    acts = [act]

    def write(store, name, *rest):
        is_due = acts and Path("/", name).match(pattern)
        return (acts.pop() if is_due else WRITE)(store, name, *rest)

    monkeypatch.setattr(Store, "write", write)


@pytest.mark.parametrize("act", [flip, fill_up, interrupt])
@pytest.mark.parametrize("pattern", ["*.unfinished", "opt_state_1.0", "/*/run.json", "/run.json"])
def test_a_write_that_fails_leaves_the_earlier_run(pattern, act, folder, numbered, monkeypatch):
    before = contents(folder)
    instead_of_writing(monkeypatch, pattern, act)
    with pytest.raises((OSError, KeyboardInterrupt)):
        numbered(2).save(folder)
    if pattern == "/run.json" and act is not flip:  # It cannot know that the write will not land.
        assert contents(folder).items() > before.items()
    else:
        assert contents(folder) == before
    numbered(3).save(folder)
    assert number_in(folder) == 3
    assert_tidy(folder)


def test_the_stores_own_error_is_one_line(folder, numbered, monkeypatch):
    def blocked(store, name, *rest):
        (folder / name).mkdir(parents=True)
        try:
            return WRITE(store, name, *rest)
        finally:
            (folder / name).rmdir()

    instead_of_writing(monkeypatch, "params_0.0", blocked)
    with pytest.raises(OSError, match=r"params_0\.0 cannot be written: .*$") as caught:
        numbered(2).save(folder)
    assert "source locations" not in str(caught.value)
    assert number_in(folder) == 1


@pytest.mark.parametrize("earlier", [None, "a run", "a run and a killed save"])
def test_a_kill_at_any_point_leaves_a_whole_run_and_the_next_save_tidies(
    earlier, numbered, tmp_path, monkeypatch
):
    """The folder is copied before each change to it, and halfway through each write."""
    folder, copies, unlink = tmp_path / "run", [], Path.unlink
    monkeypatch.setattr(_pieces, "_THREADS", 1)
    if earlier:
        numbered(1).save(folder)
    if earlier == "a run and a killed save":
        instead_of_writing(monkeypatch, "/run.json", interrupt)
        with pytest.raises(KeyboardInterrupt):
            numbered(9).save(folder)

    def copy():
        copies.append(shutil.copytree(folder, tmp_path / str(len(copies))))
        return copies[-1]

    def write(store, name, data, *condition):
        copy()
        (partial := copy() / f"{name}{PARTIAL}").parent.mkdir(exist_ok=True)
        partial.write_bytes(data[: len(data) // 2])
        return WRITE(store, name, data, *condition)

    with monkeypatch.context() as patch:
        patch.setattr(Store, "write", write)
        patch.setattr(Path, "unlink", lambda x, **kw: (x.exists() and copy(), unlink(x, **kw)))
        numbered(2).save(folder)

    found = [number_in(x) if (x / "run.json").exists() else 0 for x in copies]
    assert found == sorted(found)
    assert set(found) == {1 if earlier else 0, 2}
    for killed in copies:
        numbered(3).save(killed)
        assert number_in(killed) == 3
        assert_tidy(killed)


@pytest.mark.slow
def test_loads_during_saves_are_whole_and_a_killed_process_frees_the_lock(folder, numbered):
    command = [sys.executable, Path(__file__).with_name("without_torch.py"), "save", folder]
    for wait in (0.0, 0.013):
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as saver:
            try:
                seen = []
                for _ in range(10):
                    assert saver.stdout.readline() == "saved\n"
                    seen.append(number_in(folder))
                time.sleep(wait)
            finally:
                saver.kill()
        assert seen == sorted(seen)
        assert number_in(folder) >= seen[-1] > 10
        numbered(1).save(folder)
        assert_tidy(folder)


@pytest.mark.parametrize("earlier", ["folder", "format_1"])
def test_a_load_that_a_save_overtakes_reads_the_new_run(earlier, numbered, request, monkeypatch):
    folder, read = request.getfixturevalue(earlier), _run._read

    def overtaken(*args):
        monkeypatch.setattr(_run, "_read", read)
        numbered(2).save(folder)
        return read(*args)

    monkeypatch.setattr(_run, "_read", overtaken)
    assert number_in(folder) == 2


def test_saves_at_once_take_turns(folder, numbered):
    barrier = threading.Barrier(3)

    def save(number):
        for _ in range(8):
            barrier.wait(60)
            numbered(number).save(folder)
            assert number_in(folder) in (2, 3, 4)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(save, (2, 3, 4)))
    assert_tidy(folder)


@pytest.fixture(params=["a disk without flock", "a store without folders"])
def unlocked(request, tmp_path, monkeypatch):
    """A place with no lock, and a function that lists its files."""
    if request.param == "a disk without flock":
        monkeypatch.setattr("fcntl.flock", fill_up)
        return tmp_path, lambda: [x for x in tmp_path.rglob("*") if x.is_file()]
    store = Store("memory", tensorstore.KvStore.open({"driver": "memory"}).result(), None)
    monkeypatch.setattr(_run, "open_store", lambda _: store)
    return tmp_path, lambda: store.files.list().result()


@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize("pattern", ["*.unfinished", "opt_state_2.0", "/*/run.json", "/run.json"])
def test_without_a_lock_the_save_that_is_overtaken_is_refused(
    pattern, is_first, unlocked, numbered, monkeypatch
):
    path, files = unlocked
    monkeypatch.setattr(_pieces, "_THREADS", 1)
    if not is_first:
        numbered(1).save(path)
    instead_of_writing(monkeypatch, pattern, lambda *args: numbered(3).save(path) or WRITE(*args))
    with pytest.raises(OSError, match="another process was saving"):
        numbered(2).save(path)
    assert number_in(path) == 3
    assert len(files()) == 5


def test_without_a_lock_a_save_whose_files_were_cleared_cannot_finish(
    unlocked, numbered, monkeypatch
):
    """Another save takes it for a killed one, clears its files, and then fails itself."""
    path, files = unlocked
    numbered(1).save(path)

    def cleared(*args):
        instead_of_writing(monkeypatch, "params_0.0", interrupt)
        with contextlib.suppress(KeyboardInterrupt):
            numbered(3).save(path)
        assert len(files()) == 5
        return WRITE(*args)

    instead_of_writing(monkeypatch, "/run.json", cleared)
    with pytest.raises(OSError, match="another process was saving"):
        numbered(2).save(path)
    assert number_in(path) == 1
