"""The logic of `make accelerators`. Nothing here needs the accelerator compilers."""

import subprocess
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.accelerators import __main__ as accelerators
from benchmarks.accelerators import _compilers
from benchmarks.accelerators._checks import Check
from benchmarks.accelerators._hlo import Module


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
