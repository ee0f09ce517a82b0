"""Move a training run between PyTorch and Optax: parameters, optimizer state and schedule."""

try:
    import torch as _torch  # noqa: F401
except ModuleNotFoundError as _error:
    if _error.name != "torch":
        raise
    raise ModuleNotFoundError(
        "optax_ext.interop needs PyTorch: pip install 'optax-ext[torch]'", name="torch"
    ) from None

from optax_ext.interop._links import Layout
from optax_ext.interop._run import Run
from optax_ext.interop._to_optax import to_optax
from optax_ext.interop._to_torch import to_torch

__all__ = ["Layout", "Run", "to_optax", "to_torch"]
