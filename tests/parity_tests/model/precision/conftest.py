import os

import pytest

from parity_tests._optimizer import quick_options


@pytest.fixture(autouse=True)
def _quick_compiler(_compiler, request, monkeypatch):
    """These tests compile many programs, so even the slow ones skip XLA's last passes."""
    if not request.node.get_closest_marker("real_compiler"):
        flags = [f"--{name}={str(value).lower()}" for name, value in quick_options().items()]
        monkeypatch.setenv("XLA_FLAGS", " ".join([os.environ["XLA_FLAGS"], *flags]))
