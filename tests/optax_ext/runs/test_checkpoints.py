"""A `Run.opt_state` that a release saved opens whole, goes on, and returns to PyTorch."""

import dataclasses
import pkgutil
import re
import shutil
import zipfile

import jax
import numpy as np
import pytest
from flax import serialization

import optax_ext
from optax_ext import interop
from optax_ext._runs._description import FUNCTIONS
from tests.checkpoints import format_2_runs, moved_runs, optax_states, saved_runs, torch_states
from tests.checkpoints.__main__ import write_missing
from tests.checkpoints.flax_files import restore_whole
from tests.checkpoints.moved_runs import AFTER, BEFORE, CASES
from tests.optax_ext.interop import small
from tests.optax_ext.interop.network import snapshot
from tests.optax_ext.problem import assert_same_path


@pytest.mark.parametrize("name", CASES)
def test_format_1_opens_whole_and_continues_on_both_sides(name, x64):
    case = CASES[name]
    stayed, (model, optimizer, scheduler) = case.make(), case.make()
    case.train(stayed, BEFORE)
    run = case.to_optax(stayed)
    saved = restore_whole(moved_runs.path(name), run.params, run.opt_state)

    end, _ = small.go_on(dataclasses.replace(run, params=saved["params"]), AFTER, saved["state"])
    trained = ["kernel"] if case.frozen_bias else ["kernel", "bias"]
    assert_same_path(*([x[key] for key in trained] for x in (end, saved["later"], saved["params"])))

    timing = dict(scheduler=scheduler, steps_per_epoch=case.steps_per_epoch, trial=False)
    interop.to_torch(saved["params"], saved["state"], model, optimizer, **timing, tx=run.tx)
    for objects in (stayed, (model, optimizer, scheduler)):
        case.train(objects, AFTER)
    assert_same_path(
        model.weight.detach().T, stayed[0].weight.detach().T, saved["params"]["kernel"]
    )
    assert snapshot(scheduler, None) == snapshot(stayed[2], None)


def test_a_pickled_state_finds_its_class():
    assert issubclass(pkgutil.resolve_name("optax_ext.interop._wrappers:ScheduledState"), tuple)


def test_the_command_writes_what_is_missing_and_rewrites_nothing(tmp_path, monkeypatch):
    for side, name in ((optax_states, "lion"), (torch_states, "lion"), (moved_runs, "one_group")):
        monkeypatch.setattr(side, "FORMAT_1", tmp_path)
        monkeypatch.setattr(side, "CASES", {name: CASES.get(name, optax_states.CASES.get(name))})
    torch_states.path("lion").parent.mkdir()
    torch_states.path("lion").write_bytes(b"released")
    write_missing()
    assert torch_states.path("lion").read_bytes() == b"released"
    for side, name in ((optax_states, "lion"), (moved_runs, "one_group")):
        written = serialization.msgpack_restore(side.path(name).read_bytes())
        assert written.keys() == {"params", "state", "later"}


@pytest.mark.parametrize("name", saved_runs.CASES)
def test_a_saved_run_of_format_1_loads_and_takes_the_same_steps(name, tmp_path, x64):
    shutil.unpack_archive(saved_runs.path(name), tmp_path)
    run = optax_ext.load_run(tmp_path / "run")
    start = np.concatenate([np.ravel(x) for x in jax.tree.leaves(run.params)])
    assert_same_path(saved_runs.later(run), np.fromfile(tmp_path / "later"), start)


def test_the_saved_runs_name_every_private_function_that_a_description_may():
    paths = (each.path(name) for each in (saved_runs, format_2_runs) for name in each.CASES)
    texts = (zipfile.ZipFile(path).read("run/run.json") for path in paths)
    named = set(re.findall(r'"(?:call|function)": "(\w+)"', b"".join(texts).decode()))
    private = {name for name in FUNCTIONS if "." not in name} - set(optax_ext.__all__)
    assert private - named == set()
