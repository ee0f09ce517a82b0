"""What importing each package loads, and what it says when an extra is missing."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow


def python(code, without=()):
    """Run code in a new process, in which some packages cannot be imported."""
    prelude = f"""
import sys
class Missing:
    def find_spec(self, name, path=None, target=None):
        if name in {without!r}:
            raise ModuleNotFoundError(f"No module named {{name!r}}", name=name)
sys.meta_path.insert(0, Missing())
"""
    command = [sys.executable, "-c", prelude + code]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize(
    ("package", "never"),
    [
        ("optax_ext", {"torch", "flax", "torch_ref", "parity_tests", "rich", "matplotlib"}),
        ("optax_ext.huggingface", {"torch", "transformers"}),
        (
            "_optax_ext_common.config",
            {"jax", "torch", "numpy", "optax_ext", "torch_ref"},
        ),
        ("torch_ref", {"jax", "optax", "optax_ext", "parity_tests"}),
    ],
)
def test_a_side_loads_nothing_of_the_other(package, never):
    result = python(f"import {package}; print(*sys.modules)")
    loaded = set(result.stdout.split())
    assert package in loaded, result.stderr
    assert not loaded & never


def test_the_checker_needs_no_pytest_and_changes_no_setting():
    code = """
import jax, torch
before = dict(jax.config.values), torch.get_default_dtype(), torch.get_num_threads()
from parity_tests import *
after = {k: jax.config.values[k] for k in before[0]}
assert (after, torch.get_default_dtype(), torch.get_num_threads()) == before
"""
    result = python(code, without=("pytest",))
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("module", "missing"),
    [("torch_ref", "torch"), ("optax_ext.interop", "torch"), ("optax_ext.nnx", "flax")],
)
def test_a_missing_extra_is_named(module, missing):
    result = python(f"import {module}", without=(missing,))
    assert result.stderr.splitlines()[-1].endswith(f"pip install 'optax-ext[{missing}]'")
