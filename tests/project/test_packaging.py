import os
import subprocess
import sys
from pathlib import Path

import pytest

import optax_ext
import parity_tests
import torch_ref

ROOT = Path(__file__).parents[2]


def test_the_packages_have_one_version():
    assert optax_ext.__version__ == torch_ref.__version__ == parity_tests.__version__


@pytest.mark.slow
def test_the_command_runs_from_a_wheel_outside_the_checkout(tmp_path):
    site = tmp_path / "site"

    def run(*command):
        env = os.environ | {"PYTHONPATH": str(site)}
        done = subprocess.run(
            command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=600
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT)
    wheel = next(tmp_path.glob("*.whl"))
    assert wheel.name.startswith(f"optax_ext-{optax_ext.__version__}-")
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, wheel)
    for package in ("optax_ext", "torch_ref", "parity_tests", "_optax_ext_common"):
        assert (site / package / "py.typed").exists()
        where = f"import importlib.util as u; print(u.find_spec({package!r}).origin)"
        assert run(sys.executable, "-c", where).startswith(str(site))
    assert "prodigy" in run(site / "bin" / "optax-parity", "check", "prodigy", "--steps", "20")
