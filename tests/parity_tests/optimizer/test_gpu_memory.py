"""The checker starts JAX so that it leaves a GPU's memory to PyTorch. tests/gpu measures that."""

import os

import jax
import pytest
import torch

from parity_tests._optimizer._stepping import jax_device

VARIABLE = "XLA_PYTHON_CLIENT_PREALLOCATE"


@pytest.mark.parametrize(("users", "at_start"), [(None, "false"), ("true", "true")])
def test_jax_starts_without_preallocating_unless_the_user_asks(users, at_start, monkeypatch):
    seen, devices = [], jax.devices
    monkeypatch.setattr(os, "environ", {VARIABLE: users} if users else {})
    monkeypatch.setattr(jax, "devices", lambda *x: seen.append(os.getenv(VARIABLE)) or devices(*x))
    assert jax_device(torch.device("cpu")).platform == "cpu"
    assert (seen[0], os.getenv(VARIABLE)) == (at_start, users)
