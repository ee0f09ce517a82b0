"""A saved run loads, where there is no PyTorch too, and takes the very same steps."""

import dataclasses
import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from torch import optim

import optax_ext
from optax_ext import interop
from tests.checkpoints import moved_runs
from tests.optax_ext.interop import scanned, small
from tests.optax_ext.interop.network import abstract, train_flax, train_torch
from tests.optax_ext.interop.setups import SETUPS
from tests.optax_ext.interop.test_stacks import muon_and_adamw

pytestmark = pytest.mark.usefixtures("x64")


def assert_same(found, wanted):
    def facts(tree):
        return jax.tree.map(lambda x: (x.dtype, x.shape, np.asarray(x).tobytes()), tree)

    assert facts(found) == facts(wanted)


def trees(run):
    return run.params, run.opt_state, run.buffers


def moved(dtype=torch.float64, steps=3, **options):
    model = small.linear(dtype=dtype)
    small.train(model, optimizer := optim.Adam(model.parameters()), None, range(steps))
    return interop.to_optax(model, optimizer, trial=False, **options)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    with jax.enable_x64(True):
        moved(like=small.like()).save(path := tmp_path_factory.mktemp("saved") / "run")
    return path


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "run")


@pytest.mark.slow
@pytest.mark.parametrize("name", SETUPS)
def test_every_optimizer_takes_the_same_steps_after_loading(name, tmp_path):
    model, optimizer, scheduler = objects = SETUPS[name].make()
    train_torch(*objects, range(3))
    like, timing = abstract()[1], dict(scheduler=scheduler, steps_per_epoch=1, trial=False)
    run = interop.to_optax(model, optimizer, like=like, **timing)
    run.save(tmp_path)
    loaded = optax_ext.load_run(tmp_path, like)
    assert (str(loaded), loaded.step) == (str(run), 3)
    assert_same(trees(loaded), trees(run))
    ends = [
        train_flax(x.tx, x.params, x.opt_state, range(3, 6), sam=name == "sam")
        for x in (loaded, run)
    ]
    assert_same(*ends)


def test_a_loaded_run_goes_on_is_saved_again_and_returns_to_pytorch(tmp_path):
    case = moved_runs.CASES["schedule_by_epoch"]
    stayed, (model, optimizer, scheduler) = case.make(), case.make()
    case.train(stayed, range(4))
    run = case.to_optax(stayed)
    run.save(tmp_path)
    loaded = optax_ext.load_run(tmp_path)
    params, state = small.go_on(loaded, range(4, 8))
    assert_same((params, state), small.go_on(run, range(4, 8)))

    dataclasses.replace(loaded, params=params, opt_state=state, step=8).save(tmp_path)
    assert sorted(x.name for x in tmp_path.iterdir()) == ["arrays-2", "run.json"]
    again = optax_ext.load_run(tmp_path)
    interop.to_torch(again.params, again.opt_state, model, optimizer, scheduler=scheduler)
    assert (again.step, scheduler.last_epoch) == (8, 2)


def test_without_like_the_trees_are_nested_dicts_that_nnx_takes(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3)).bfloat16()
    rngs = nnx.Rngs(0)
    net = nnx.Sequential(nnx.Linear(2, 3, rngs=rngs), nnx.BatchNorm(3, rngs=rngs))
    like, buffers = nnx.state(net, nnx.Param, nnx.BatchStat)
    run = interop.to_optax(model, like=like, buffers=buffers)
    run.save(tmp_path)
    loaded = optax_ext.load_run(tmp_path)
    assert (loaded.tx, loaded.opt_state) == (None, None)
    assert_same(
        (loaded.params, loaded.buffers), tuple(map(nnx.to_pure_dict, (run.params, run.buffers)))
    )
    assert_same(trees(optax_ext.load_run(tmp_path, like, buffers=buffers)), trees(run))


def test_any_name_and_an_empty_leaf_are_kept(tmp_path):
    names = {"a/b": (2,), "é 0": (), "empty": (0, 3)}
    model = torch.nn.ParameterDict({name: torch.ones(shape) for name, shape in names.items()})
    run = interop.to_optax(model, optim.Adam(model.parameters()), trial=False)
    run.save(tmp_path)
    assert_same(trees(optax_ext.load_run(tmp_path)), trees(run))


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda: moved(scheduler=lambda count: 0.1 + 0 * count), "cannot be written as JSON"),
        (lambda: dataclasses.replace(moved(), tx=optax.sgd(0.1)), "not the one that it came with"),
        (
            lambda: dataclasses.replace(moved(), opt_state=None),
            "tx has count, which opt_state lacks",
        ),
    ],
)
def test_what_cannot_be_described_is_refused_and_the_earlier_run_stays(make, problem, folder):
    before = {x: x.read_bytes() for x in folder.rglob("*") if x.is_file()}
    with pytest.raises(ValueError, match=problem):
        make().save(folder)
    assert {x: x.read_bytes() for x in folder.rglob("*") if x.is_file()} == before


@pytest.mark.parametrize("name", ["notes.txt", "run.json", "arrays-1.txt"])
def test_a_folder_of_other_things_is_not_written_into(name, tmp_path):
    (tmp_path / name).write_text("{}")
    with pytest.raises((FileExistsError, ValueError), match=name):
        moved().save(tmp_path)
    assert [(x.name, x.read_text()) for x in tmp_path.iterdir()] == [(name, "{}")]


def edited(**changes):
    def edit(folder):
        path = folder / "run.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return edit


def truncate(pattern):
    def edit(folder):
        for path in filter(Path.is_file, folder.glob(pattern)):
            path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])

    return edit


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        (lambda folder: (folder / "run.json").unlink(), "run.json is missing"),
        (truncate("run.json"), "run.json is damaged"),
        (lambda folder: shutil.rmtree(folder / "arrays-1"), "arrays-1/.* is missing"),
        (truncate("arrays-1/**/d/*"), r"arrays-1/.* has \d+ bytes, but was saved with"),
        (edited(format=2), "has format 2, and this version of optax-ext reads format 1"),
        (edited(arrays="../other"), "not one of its checkpoints"),
        (edited(tx={"call": "print", "args": [], "kwargs": {}}), "'print' is not a function that"),
        (
            edited(tx={"call": "lion", "args": [0.1], "kwargs": {}}),
            "has nu.bias, which its tx lacks",
        ),
    ],
)
def test_damage_is_named(damage, problem, folder):
    damage(folder)
    with pytest.raises((ValueError, FileNotFoundError), match=problem):
        optax_ext.load_run(folder)


def test_a_tree_or_a_precision_that_does_not_fit_is_refused(original):
    with pytest.raises(ValueError, match="The run cannot be loaded") as caught:
        optax_ext.load_run(original, small.shapes(kernel=(3, 4), scale=(3,)))
    assert str(caught.value).splitlines()[1:] == [
        "  - kernel has shape (3, 4) in like, and (3, 3) in the saved run",
        "  - like has scale, which the saved run lacks",
        "  - the saved run has bias, which like lacks",
    ]
    with jax.enable_x64(False), pytest.raises(ValueError, match="turn on jax_enable_x64"):
        optax_ext.load_run(original)


def without_torch(*arguments):
    script = Path(__file__).with_name("without_torch.py")
    return subprocess.run([sys.executable, script, *arguments], capture_output=True, text=True)


@pytest.mark.slow
def test_it_trains_where_torch_cannot_be_imported_and_on_a_mesh(tmp_path, monkeypatch):
    for name, size in dict(WIDTH=4, HIDDEN=8).items():
        monkeypatch.setattr(scanned, name, size)
    model = scanned.TorchNet()
    optimizers, schedulers = muon_and_adamw(model)
    scanned.train_torch(model, optimizers, schedulers, range(3))
    like = nnx.state(scanned.FlaxNet(nnx.Rngs(0), 0))
    run = interop.to_optax(model, optimizers, scheduler=schedulers, like=like, stack=scanned.STACK)
    run.save(tmp_path)
    wanted = np.concatenate([x.ravel() for x in jax.tree.leaves(small.go_on(run, range(3, 8))[0])])
    start = np.concatenate([x.ravel() for x in jax.tree.leaves(run.params)])
    result = without_torch("train", tmp_path)
    assert result.returncode == 0, result.stderr
    found = json.loads(result.stdout)
    assert found.keys() == {"one device", "Auto", "Explicit"}
    for where, facts in found.items():
        gap = np.linalg.norm(facts["params"] - wanted) / np.linalg.norm(wanted - start)
        assert gap < 1e-9
        assert facts["pieces"] == ([1] if where == "one device" else [4])


@pytest.mark.slow
def test_a_kill_at_any_point_of_a_save_leaves_a_whole_run(folder):
    """The process is killed at its first change to the folder, then at its second, and so on."""
    kept = []
    for changes in range(100):
        before = optax_ext.load_run(folder)
        result = without_torch("save", folder, str(changes))
        after = optax_ext.load_run(folder)
        assert after.step - before.step in (0, 1)
        wanted = jax.tree.map(lambda x, n=after.step - before.step: x + n, trees(before))
        assert_same(trees(after), wanted)
        if result.returncode == 0:
            break
        assert result.returncode == -signal.SIGKILL, result.stderr
        kept.append(after.step == before.step)
        if not kept[-1]:
            assert without_torch("save", folder, "-1").returncode == 0
            break
    assert sum(kept) > 3
    assert not kept[-1]
    assert len(list(folder.iterdir())) == 2
