"""What both test trees share: `parity_tests/suite` and `tests`."""

import os

import jax
import pytest

# The tests are small and run two at a time, so handing work to other threads only costs.
os.environ.setdefault("OMP_NUM_THREADS", "1")
jax.config.update("jax_cpu_enable_async_dispatch", False)

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)  # For the tests on a mesh.


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield
