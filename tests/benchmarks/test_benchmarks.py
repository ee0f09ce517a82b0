"""The benchmarks' own logic. Nothing here depends on a time, or needs the accelerator compilers."""

import json
import subprocess
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import torch_ref
from benchmarks._optimizers import MATCHES
from benchmarks.accelerators import __main__ as accelerators
from benchmarks.accelerators import _compilers
from benchmarks.accelerators._checks import Check
from benchmarks.accelerators._hlo import Module
from benchmarks.speed import __main__ as speed
from benchmarks.speed._models import MODELS
from benchmarks.speed._results import FLOOR, Result, verdicts
from benchmarks.speed._timing import Contender, Figures, interleave
from benchmarks.speed._torch_side import TorchSide
from parity_tests import assert_parity
from tests.optimizer_table import TABLE


def test_every_optimizer_is_measured():
    assert set(TABLE) == set(speed.TIMED) - {"prodigy_slice_11"}
    with_reference = {name for name, match in MATCHES.items() if match.reference}
    assert with_reference == {name for name in speed.TIMED if "." not in name}
    assert set(MATCHES) - set(speed.TIMED) == {"sam", "master_weights"}


def test_the_models_have_their_stated_sizes():
    sizes = {name: sum(map(np.prod, model.shapes)) for name, model in MODELS.items()}
    assert [len(model.shapes) for model in MODELS.values()] == [76, 76, 580]
    assert (round(sizes["base"], -5), round(sizes["large"], -6)) == (27_800_000, 278_000_000)


def test_a_quick_run_writes_its_reports(tmp_path):
    options = "--quick --models base large --pytorch eager --optimizers lion torch_optim.adamw"
    speed.main([*options.split(), "--out", str(tmp_path)])
    data = json.loads((tmp_path / "speed.json").read_text())
    lion, adamw = (result["contenders"] for result in data["results"][:2])
    weights = 4 * data["results"][0]["parameters"]
    assert lion["torch_ref"]["state_bytes"] == weights
    assert lion["ours"]["state_bytes"] == weights + 4
    assert len(adamw["fused AdamW"]["samples"]) == 3
    assert "time per param / base" in {verdict["target"] for verdict in data["verdicts"]}
    assert "optax lion" in (tmp_path / "speed.md").read_text(encoding="utf-8")
    assert (tmp_path / "speed.png").read_bytes().startswith(b"\x89PNG")


def test_contenders_take_turns():
    order = []
    interleave([Contender(lambda k=k: order.append(k), Figures()) for k in "abc"], 2)
    assert "".join(order) == "abcbca"


def test_verdicts_follow_from_the_figures():
    def result(model, parameters, seconds):
        contenders = {
            "ours": Figures(0, parameters, 3.0, [seconds, seconds, 99.0]),
            "stock": Figures(0, 0, 2.0, [2 * seconds]),
            "torch.compile": Figures(samples=[seconds / 2]),
            "add in jax": Figures(samples=[0.6]),
            "add in torch": Figures(samples=[0.9]),
        }
        return Result(model, "lion", parameters, 2, 10, contenders)

    results = [result("base", 100, 1.0), result("large", 1000, 15.0)]
    found = {(v.model, v.target): (round(v.value, 9), v.met) for v in verdicts(results, True)}
    assert found["base", "step / stock"] == (0.5, True)
    assert found["base", "step / torch.compile"] == (2.0, False)
    assert found["base", "temporary B/param"] == (1.0, False)
    assert found["base", "compile / stock"] == (1.5, False)
    assert found["base", FLOOR] == (1.0, True)
    assert found["large", "time per param / base"] == (1.5, False)
    assert not any("torch" in v.target for v in verdicts(results, same_device=False))


@pytest.mark.parametrize("name", [name for name, match in MATCHES.items() if match.reference])
def test_both_frameworks_are_timed_on_the_same_optimizer(name):
    match = MATCHES[name]
    assert_parity(
        match.reference, match.ours, steps=5, horizon=0, leaves={"w": (17, 16)}, min_tolerance=1e-6
    )


def test_torch_compile_is_given_the_step_of_torch_ref(monkeypatch):
    compiled = []
    monkeypatch.setattr(torch, "compile", lambda step: compiled.append(step) or step)
    found = TorchSide([jnp.ones(2)], [jnp.ones(2)], compiled=True).contenders("lion")
    assert [type(step.__self__) for step in compiled] == [torch_ref.Lion]
    assert found["torch.compile"].figures.compile_seconds > 0


def test_an_interrupted_install_does_not_look_finished(tmp_path, monkeypatch):
    outcomes = [1, 0]

    def pip(command):
        target = Path(command[command.index("--target") + 1])
        (target / "libtpu").mkdir(parents=True)
        return subprocess.CompletedProcess(command, outcomes.pop(0))

    monkeypatch.setattr(subprocess, "run", pip)
    monkeypatch.setattr(_compilers, "_host", lambda: ("linux", "x86_64"))
    with pytest.raises(SystemExit, match="pip could not install libtpu=="):
        _compilers.install("tpu", tmp_path)
    assert not list(tmp_path.iterdir())
    folder = _compilers.install("tpu", tmp_path)
    assert (folder / "libtpu").is_dir()
    assert _compilers.install("tpu", tmp_path) == folder


def test_workers_never_query_a_metadata_server(tmp_path, monkeypatch):
    monkeypatch.setenv("TPU_SKIP_MDS_QUERY", "0")
    for target in _compilers.NAMES:
        assert _compilers.environment(target, tmp_path)["TPU_SKIP_MDS_QUERY"] == "1"


def test_a_planted_fault_that_passes_is_a_failure():
    row = {"kept": Check(0, 0), "broken": Check(1, 0)}
    results = {"tpu": {"lion": row, accelerators.PLANTED: row}}
    assert [line.split(" is ")[0] for line in accelerators.failures(results)] == [
        "TPU v5e, lion: broken",
        "TPU v5e, planted faults: kept",
    ]
    assert accelerators.markdown(results).count("FAILED") == 2


def test_roundings_are_counted_on_the_path_with_fewest():
    def rounded(x):
        return jax.lax.reduce_precision(x, 8, 7).astype(jnp.bfloat16).astype(x.dtype)

    def count(update):
        lowered = jax.jit(lambda p, g: (p + update(g), p)).lower(np.ones(4), np.ones(4))
        return Module(lowered.as_text(dialect="hlo")).roundings(1)

    assert count(rounded) == 1
    assert count(lambda g: rounded(3 * jax.jit(rounded)(g))) == 2
    assert count(lambda g: rounded(g) + g) == 0
