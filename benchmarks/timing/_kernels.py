"""What this machine can run of the table of optimizers."""

import inspect
from collections.abc import Collection
from importlib.util import find_spec

import torch

from benchmarks.optimizer_table import TABLE


def installed(names: Collection[str] | None) -> list[str]:
    """The optimizers of these names, or else all whose PyTorch side is installed."""
    if names:
        return [name for name in TABLE if name in names]
    return [name for name, row in TABLE.items() if find_spec(row.torch_name.partition(".")[0])]


def kernels(name: str, device: str) -> set[str]:
    """Those of foreach, fused and capturable that an optimizer of the table takes on a device."""
    if not TABLE[name].torch_name.startswith(("torch.", "torch_ref.")):
        return set()
    options = {"foreach", "fused"} | (set() if device == "cpu" else {"capturable"})
    if name == "torch_optim.adagrad" and device != "cpu" and torch.__version__ < "2.13":
        options.remove("fused")  # Its kernel was for the CPU only.
    return options & inspect.signature(TABLE[name].torch_class).parameters.keys()
