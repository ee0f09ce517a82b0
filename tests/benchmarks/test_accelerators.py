"""The logic of `make accelerators`. Nothing here needs the accelerator compilers."""

import subprocess
import sys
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
        (target / "jax_plugins").mkdir(parents=True)
        return subprocess.CompletedProcess(command, outcomes.pop(0))

    monkeypatch.setattr(subprocess, "run", pip)
    monkeypatch.setattr(_compilers, "_host", lambda: ("linux", "x86_64"))
    with pytest.raises(SystemExit, match="pip could not install jax-cuda12-pjrt=="):
        _compilers.install_cuda(tmp_path)
    assert not list(tmp_path.iterdir())
    folder = _compilers.install_cuda(tmp_path)
    assert (folder / "jax_plugins").is_dir()
    assert _compilers.install_cuda(tmp_path) == folder


def test_only_the_gpu_compiler_is_used_by_default(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["accelerators", "--out", str(tmp_path)])
    monkeypatch.setattr(accelerators, "compile_all", lambda targets, *_: sys.exit(str(targets)))
    with pytest.raises(SystemExit, match=r"^\['cuda'\]$"):
        accelerators.main()


def test_the_tpu_compiler_is_found_but_never_installed(tmp_path, monkeypatch):
    monkeypatch.setattr(subprocess, "run", lambda command: pytest.fail(f"ran {command}"))
    monkeypatch.setattr(sys, "path", [str(tmp_path / "later")])
    with pytest.raises(SystemExit, match="needs the package libtpu, which is not installed"):
        _compilers.locate("tpu")
    (tmp_path / "libtpu").mkdir()
    (tmp_path / "libtpu" / "__init__.py").touch()
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    assert _compilers.locate("tpu") == tmp_path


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
