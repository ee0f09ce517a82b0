"""Find one device in both frameworks."""

import os

import jax
import torch

_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"


def check_device(name: str) -> torch.device:
    """Return the PyTorch device called `name`, if it works."""
    try:
        return torch.zeros((), device=name).cpu().to(name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0]
        raise ValueError(f"PyTorch cannot use device={name!r}: {reason}") from None


def _start_jax() -> None:
    """Start JAX, if nothing has yet, so that it takes a GPU's memory only as it needs it.

    By default it takes three quarters at once, which PyTorch's model would then lack.
    """
    was_set = _PREALLOCATE in os.environ
    os.environ.setdefault(_PREALLOCATE, "false")
    try:
        jax.devices()
    finally:
        if not was_set:
            del os.environ[_PREALLOCATE]


def jax_device(device: torch.device) -> jax.Device:
    """Return the same GPU in JAX if it has one, or else the CPU."""
    _start_jax()
    if device.type == "cuda" and jax.default_backend() == "gpu":
        return jax.devices()[device.index or 0]
    return jax.devices("cpu")[0]
