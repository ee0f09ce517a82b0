"""The ways in which a PyTorch optimizer can be told to compute its step."""

import inspect

import torch

from tests.optimizer_table import TABLE


def kernels(name: str, device: str) -> set[str]:
    """Those of foreach, fused and capturable that an optimizer of the table takes on a device."""
    options = {"foreach", "fused"} | (set() if device == "cpu" else {"capturable"})
    if name == "torch_optim.adagrad" and device != "cpu" and torch.__version__ < "2.13":
        options.remove("fused")  # Its kernel was for the CPU only.
    return options & inspect.signature(TABLE[name].torch_class).parameters.keys()
