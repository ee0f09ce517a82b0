"""`python -m benchmarks.gpu`, on the CPU at a small size."""

import functools
import json
import os

import jax
import optax
import pytest
import torch

from benchmarks.gpu import __main__ as gpu
from benchmarks.gpu import _jobs, _moves, _pairs
from benchmarks.gpu._jobs import Job
from benchmarks.optimizer_table import TABLE
from parity_tests import Pair
from parity_tests.pairs import load_pairs


def run(path, options):
    code = gpu.main([*options.split(), "--quick", "--workers", "0", "--out", str(path)])
    return code, json.loads(path.read_text())


def test_every_case_and_every_optimizer_has_a_job():
    cases = {(name, case.description) for name, p in load_pairs().items() for case in p.cases}
    arguments = [job.arguments for job in _pairs.jobs(None, 1, "cuda")]
    exact = [(x["name"], x["case"]) for x in arguments if x["dtype"] == "float64"]
    assert sorted(exact) == sorted(cases)
    assert {job.arguments["name"] for job in _moves.jobs(None, "cuda")} == set(TABLE)


@pytest.mark.slow
def test_steps_are_timed_beside_stock_optax_and_both_kernels(tmp_path, capsys):
    code, data = run(tmp_path / "gpu.json", "torch_optim.adamw --stages steps --models base")
    (record,) = data["records"]
    assert (code, data["ok"]) == (0, True)
    assert list(record["contenders"]) == ["ours", "stock", "foreach", "fused"]
    ours = record["contenders"]["ours"]
    reached = 28 * record["parameters"] / ours["seconds"]
    assert ours["share"] == pytest.approx(reached / record["bandwidth"])
    assert "1 of 1 jobs passed" in capsys.readouterr().out


def test_a_mismatch_and_an_error_are_recorded_and_stop_nothing(tmp_path, monkeypatch, capsys):
    def sgd(params):
        return torch.optim.SGD(params, lr=0.1)

    small = {"leaves": {"w": (3,)}, "diagnose": False}
    pairs = {
        "broken": Pair(lambda params: 1 / 0, optax.sgd(0.1)),
        "unequal": Pair(sgd, optax.sgd(0.2), settings=small),
        "equal": Pair(sgd, optax.sgd(0.1), settings=small),
    }
    monkeypatch.setattr(_pairs, "pairs", lambda: pairs)
    code, data = run(tmp_path / "gpu.json", "--stages pairs --steps 3")
    broken, unequal, equal = data["records"][:3]
    assert (code, data["ok"], equal["ok"]) == (1, False, True)
    assert "ZeroDivisionError" in broken["error"]
    assert "MISMATCH from step 1" in unequal["error"]
    assert "3 of 9 jobs passed" in capsys.readouterr().out


def test_a_move_passes_unless_optax_goes_on_wrongly(monkeypatch):
    assert _moves.move("torch_optim.sgd", "float64", None, "cpu")["max_error"] < 1e-12
    monkeypatch.setattr(_moves, "optax", type("", (), {"apply_updates": lambda p, _: p}))
    with pytest.raises(AssertionError, match="The leaves' errors are"):
        _moves.move("torch_optim.sgd", "float64", None, "cpu")


@pytest.mark.parametrize(
    ("options", "has_cuda", "cause"),
    [
        ("", False, "no GPU in PyTorch or JAX"),
        ("--quick", True, "no GPU in JAX"),
        ("lyon --quick", False, "no pair or optimizer is called lyon"),
        ("--quick --steps 0", False, "must be positive"),
    ],
)
def test_what_cannot_run_is_refused(options, has_cuda, cause, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_cuda)
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    with pytest.raises(SystemExit):
        gpu.parse(options.split())
    assert cause in capsys.readouterr().err


def test_jobs_that_the_time_does_not_reach_have_failed():
    (record,) = _jobs.run([Job("pairs", dict, {"ok": True})], workers=0, seconds=0)
    assert not record["ok"]


@pytest.mark.slow
def test_a_process_that_dies_costs_only_its_own_job():
    jobs = [Job("dies", functools.partial(os._exit, 1), {}), Job("lives", dict, {"ok": True})]
    verdicts = {record["stage"]: record["ok"] for record in _jobs.run(jobs, workers=1, seconds=20)}
    assert verdicts == {"dies": False, "lives": True}


@pytest.mark.slow
def test_prodigy_is_moved_and_timed_in_other_processes(tmp_path):
    options = "prodigy --quick --workers 1 --steps 3 --stages moves steps --models base --out"
    assert gpu.main([*options.split(), str(tmp_path / "gpu.json")]) == 0
