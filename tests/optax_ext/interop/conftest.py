import pytest


@pytest.fixture(autouse=True)
def _quick(quick_compiles):
    """Every program here is tiny, and runs for a few steps."""
