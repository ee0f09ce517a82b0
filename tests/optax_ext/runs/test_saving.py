"""A saved run loads, where there is no PyTorch too, and takes the very same steps."""

import dataclasses
import json
import multiprocessing
import shutil
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import torch
from flax import nnx
from torch import optim

import optax_ext
import torch_ref
from optax_ext import interop
from optax_ext._runs import _pieces, _store
from tests.checkpoints import format_2_runs, moved_runs, pickled_states, saved_runs
from tests.optax_ext.interop import scanned, small
from tests.optax_ext.interop.network import abstract, train_flax, train_torch
from tests.optax_ext.interop.setups import SETUPS
from tests.optax_ext.mapping.test_stacks import muon_and_adamw
from tests.optax_ext.problem import assert_same_path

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

    dataclasses.replace(loaded, params=params, opt_state=state).save(tmp_path)
    again = optax_ext.load_run(tmp_path)
    options = dict(scheduler=scheduler, steps_per_epoch=3, tx=again.tx)
    interop.to_torch(again.params, again.opt_state, model, optimizer, **options)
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
        (lambda: moved(scheduler=lambda count: 1e-3 + 0 * count), "cannot be written as JSON"),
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


@pytest.mark.parametrize(
    ("buffers", "problem"),
    [
        ({"a.b": np.ones(1), "a": {"b": np.ones(1)}}, "buffers has 2 leaves at a.b"),
        ({"names": np.array(["a"])}, "buffers.names holds <U1, not numbers"),
        ({"rate": 0.1}, "buffers.rate is a float, not an array"),
    ],
)
def test_a_tree_that_would_not_load_is_not_saved(buffers, problem, tmp_path):
    with pytest.raises((TypeError, ValueError), match=problem):
        dataclasses.replace(moved(), buffers=buffers).save(tmp_path / "run")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("given", [{}, {"step": 1000}], ids=["left as it was", "wrong"])
def test_the_saved_step_is_the_states(given, tmp_path):
    model = torch.nn.ParameterDict({"count": torch.tensor(500.0)})
    small.train(model, optimizer := optim.Adam(model.parameters()), None, range(3))
    run = interop.to_optax(model, optimizer, trial=False)
    for step in (5, 7):
        params, state = small.go_on(run, range(2))
        dataclasses.replace(run, params=params, opt_state=state, **given).save(tmp_path)
        run = optax_ext.load_run(tmp_path)
        assert run.step == step


def test_the_step_keeps_those_that_pytorchs_optimizer_did_not_count(tmp_path):
    model = small.linear()
    small.train(model, optimizer := optim.SGD(model.parameters(), momentum=0.9), None, range(4))
    run = interop.to_optax(model, optimizer, step=40, trial=False)
    assert run.opt_state.count < run.step == 40
    for step in (42, 44):
        dataclasses.replace(run, opt_state=small.go_on(run, range(2))[1]).save(tmp_path)
        run = optax_ext.load_run(tmp_path)
        assert run.step == step


def test_a_step_that_format_1_saved_behind_its_state_is_the_states(tmp_path):
    shutil.unpack_archive(saved_runs.path("several"), tmp_path)
    index = json.loads((path := tmp_path / "run/run.json").read_text())
    path.write_text(json.dumps(index | {"step": 1}))
    assert optax_ext.load_run(tmp_path / "run").step == index["step"] == 6


def test_a_run_without_a_state_keeps_the_step_that_it_is_given(tmp_path):
    dataclasses.replace(interop.to_optax(small.linear()), step=9).save(tmp_path)
    assert optax_ext.load_run(tmp_path).step == 9


def holding(**params):
    return dataclasses.replace(interop.to_optax(torch.nn.Linear(1, 1)), params=params)


def test_arrays_of_any_kind_are_cut_and_joined_bit_for_bit(tmp_path, monkeypatch):
    monkeypatch.setattr(_pieces, "_SMALLEST", 40)
    bits = np.random.default_rng(0).integers(256, size=(3, 5, 56), dtype=np.uint8)  # With NaNs.
    names = ("bfloat16", "float16", "float64", "complex64", "float8_e4m3fn", "int8")
    params = {name: jax.device_put(bits.view(jax.numpy.dtype(name))) for name in names}
    params |= dict(flags=bits > 9, scalar=np.float32(2), strided=bits.T[::2])
    with jax.enable_x64(False):  # Saving must not narrow what JAX would not now make.
        holding(**params, swapped=np.arange(30, dtype=">f4")).save(tmp_path)
    assert max(x.stat().st_size for x in tmp_path.glob("arrays-*/*")) <= 40
    wanted = params | {"swapped": np.arange(30, dtype=np.float32)}
    assert_same(optax_ext.load_run(tmp_path).params, wanted)


def grid():
    return jax.make_mesh((2, 2), ("x", "y"), (jax.sharding.AxisType.Explicit,) * 2)


@pytest.mark.parametrize("saved", [(), ("x", "y"), (None, ("y", "x")), ("y",)], ids=str)
def test_a_run_is_saved_on_one_mesh_and_loaded_on_another(saved, tmp_path, monkeypatch):
    monkeypatch.setattr(_pieces, "_SMALLEST", 40)
    mesh, values = grid(), np.arange(96.0).reshape(8, 12)
    with jax.set_mesh(mesh):
        run = holding(w=jax.device_put(values, jax.NamedSharding(mesh, jax.P(*saved))))
        run.save(tmp_path)
    assert sum(x.stat().st_size for x in tmp_path.glob("arrays-*/*")) == values.nbytes
    for spec in (jax.P(), jax.P("y", "x"), jax.P(None, "x")):
        like = {"w": jax.ShapeDtypeStruct((8, 12), float, sharding=jax.NamedSharding(mesh, spec))}
        loaded = optax_ext.load_run(tmp_path, like).params["w"]
        assert loaded.sharding == like["w"].sharding
        # Replicas may share their memory, and yet each must be updated once.
        doubled = jax.jit(lambda x: 2 * x, donate_argnums=0)(loaded)
        for shard in doubled.addressable_shards:
            np.testing.assert_array_equal(shard.data, 2 * values[shard.index])


def test_shards_that_orbax_wrote_in_format_1_are_loaded_on_another_mesh(tmp_path):
    mesh, values = grid(), np.random.default_rng(0).normal(size=(64, 96))
    holding(w=values).save(tmp_path)
    with ocp.StandardCheckpointer() as checkpointer:
        sharded = jax.device_put(values, jax.NamedSharding(mesh, jax.P("x", "y")))
        checkpointer.save(tmp_path / "arrays-1", {"params_0": sharded})
    index = json.loads((path := tmp_path / "run.json").read_text())
    path.write_text(json.dumps(index | {"format": 1, "arrays": "arrays-1", "sizes": {}}))
    sharding = jax.NamedSharding(mesh, jax.P(("y", "x")))
    like = {"w": jax.ShapeDtypeStruct(values.shape, float, sharding=sharding)}
    loaded = optax_ext.load_run(tmp_path, like).params["w"]
    assert loaded.sharding == sharding
    assert_same(loaded, values)


def test_a_process_reads_only_the_pieces_of_its_own_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(_pieces, "_SMALLEST", 32)
    holding(w=np.arange(16.0)).save(tmp_path)
    asked, read = [], _store.Store.read
    monkeypatch.setattr(_store.Store, "read", lambda *args: asked.append(args[1]) or read(*args))
    monkeypatch.setattr(_pieces, "_own_boxes", lambda _: {((6, 12),)})  # As on one of many hosts.
    monkeypatch.setattr(_pieces, "on_devices", lambda _, shards: shards[(6, 12),])
    assert optax_ext.load_run(tmp_path).params["w"].tolist() == [6, 7, 8, 9, 10, 11]
    assert sorted(Path(x).name for x in asked) == ["params_0.1", "params_0.2", "run.json"]


def test_integers_are_narrowed_only_if_they_fit(tmp_path):
    holding(n=np.array(7)).save(tmp_path / "small")
    holding(n=np.array(2**40)).save(tmp_path / "large")
    with jax.enable_x64(False):
        assert optax_ext.load_run(tmp_path / "small").params["n"] == 7
        with pytest.raises(ValueError, match="turn on jax_enable_x64"):
            optax_ext.load_run(tmp_path / "large")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_saving_and_loading_add_at_most_a_quarter_of_the_run():
    """One leaf is nearly all of the model, and so a third of the run."""
    from benchmarks.saving import extra_memory

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        _, *shares = process.submit(extra_memory, [(8000, 8000), (9, 9)], torch.bfloat16).result()
    assert max(shares) < 0.25


@pytest.mark.parametrize("name", format_2_runs.CASES)
def test_a_saved_run_of_format_2_loads_and_takes_the_same_steps(name, tmp_path):
    shutil.unpack_archive(format_2_runs.path(name), tmp_path)
    run = optax_ext.load_run(tmp_path / "run")
    start = np.concatenate([np.ravel(x) for x in jax.tree.leaves(run.params)])
    assert_same_path(format_2_runs.later(run), np.fromfile(tmp_path / "later"), start)


def test_a_bfloat16_run_of_format_1_goes_on_rounding_to_the_nearest(tmp_path):
    """It does so too once it has been saved again, in today's format."""
    shutil.unpack_archive(pickled_states.HALF_RUN, tmp_path)
    for number in (1, 2):
        assert json.loads((tmp_path / "run/run.json").read_text())["format"] == number
        run = optax_ext.load_run(tmp_path / "run")
        later = jax.tree.leaves(pickled_states.train(run.tx, run.params, run.opt_state)[0])
        assert b"".join(x.tobytes() for x in later) == (tmp_path / "later").read_bytes()
        run.save(tmp_path / "run")


def test_a_new_bfloat16_run_goes_on_rounding_at_random(tmp_path):
    model = small.linear(8, 8, torch.bfloat16)
    run = interop.to_optax(model, torch_ref.Lion(model.parameters(), 1e-4), trial=False)
    run.save(tmp_path)
    assert_same(*(small.go_on(x, range(4)) for x in (optax_ext.load_run(tmp_path), run)))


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
