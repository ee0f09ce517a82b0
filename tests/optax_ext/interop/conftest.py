import jax
import pytest


@pytest.fixture(autouse=True)
def quick_compiles():
    """These programs are many and tiny, and run for a few steps."""
    name = "jax_disable_most_optimizations"
    old = jax.config.read(name)
    jax.config.update(name, True)
    yield
    jax.config.update(name, old)
