"""What both test trees share: `parity_tests/suite` and `tests`."""

import gc
import os

import jax
import pytest

# The tests are small and run two at a time, so handing work to other threads only costs.
os.environ.setdefault("OMP_NUM_THREADS", "1")
jax.config.update("jax_cpu_enable_async_dispatch", False)

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)  # For the tests on a mesh.


def pytest_collection_finish():
    gc.freeze()  # Or every full collection would walk the frameworks' own objects again.


@pytest.fixture
def quick_compiles():
    """For programs that are many and tiny. Tests of NaN and rounding compile as users do."""
    name = "jax_disable_most_optimizations"
    old = jax.config.read(name)
    jax.config.update(name, True)
    yield
    jax.config.update(name, old)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(params=["quick", pytest.param("wide", marks=pytest.mark.slow)])
def search(request):
    """Decorates a Hypothesis test. The wide search has its own seed, so it repeats no example."""
    import hypothesis  # The JAX side's tests run without it.

    seed, examples = {"quick": (0, 5), "wide": (1, 60)}[request.param]
    profile = hypothesis.settings(
        max_examples=examples,
        deadline=None,
        database=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    return lambda test: hypothesis.seed(seed)(profile(test))
