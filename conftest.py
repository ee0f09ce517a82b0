"""What both test trees share: `parity_tests/suite` and `tests`."""

import gc
import os

import jax
import pytest

from parity_tests import compare
from parity_tests._optimizer import quick_options

# The tests are small and run two at a time, so handing work to other threads only costs.
os.environ.setdefault("OMP_NUM_THREADS", "1")
jax.config.update("jax_cpu_enable_async_dispatch", False)

jax.config.update("jax_num_cpu_devices", 4)  # For the tests on a mesh.

# With this flag XLA reads the variable again for each program.
os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_flags_reset=true".strip()
USUAL_OPTIONS = {"xla_backend_optimization_level": 3, "xla_cpu_use_fusion_emitters": True}


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        choices=["cpu", "cuda"],
        default="cpu",
        help="where JAX, compare and the tests that take the `device` fixture compute",
    )


def pytest_configure(config):
    if config.getoption("device") == "cpu":
        jax.config.update("jax_platforms", "cpu")
    else:  # JAX then fails if it has no GPU, and leaves memory for PyTorch and the other workers.
        jax.config.update("jax_platforms", "cuda,cpu")
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def pytest_collection_finish():
    gc.freeze()  # Or every full collection would walk the frameworks' own objects again.
    gc.set_threshold(50_000)  # Tracing makes many objects that die young, and few cycles.


@pytest.fixture(autouse=True)
def device(request, monkeypatch):
    """The PyTorch device that --device names. It is `compare`'s default too."""
    name = request.config.getoption("device")
    monkeypatch.setitem(compare.__kwdefaults__, "device", name)
    return name


@pytest.fixture(autouse=True)
def _compiler(request, monkeypatch, device):
    """Most programs here are tiny, and compile in half the time without XLA's last passes.

    A test that is marked `real_compiler` or `slow`, or is on a GPU, is optimized as usual.
    """
    if device == "cpu":
        is_real = any(map(request.node.get_closest_marker, ("real_compiler", "slow")))
        usual = USUAL_OPTIONS if is_real else {}
        options = {name: usual.get(name, value) for name, value in quick_options().items()}
        flags = [f"--{name}={str(value).lower()}" for name, value in options.items()]
        monkeypatch.setenv("XLA_FLAGS", " ".join([os.environ["XLA_FLAGS"], *flags]))


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(params=["quick", pytest.param("wide", marks=pytest.mark.slow)])
def search(request):
    """Decorates a Hypothesis test. The wide search has its own seed, so it repeats no example."""
    import hypothesis  # Only a few tests need it.

    seed, examples = {"quick": (0, 5), "wide": (1, 60)}[request.param]
    profile = hypothesis.settings(
        max_examples=examples,
        deadline=None,
        database=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    return lambda test: hypothesis.seed(seed)(profile(test))
