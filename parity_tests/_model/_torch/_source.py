"""A PyTorch model as the source of a JAX model's weights."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from optax_ext._mapping import Trace
from optax_ext.interop import as_numpy, describe, run_converter
from parity_tests._float64 import is_dense


def _constant_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return the model's buffers and its plain tensor attributes, by name."""
    found = dict(model.named_buffers(remove_duplicate=False))
    for prefix, module in model.named_modules(remove_duplicate=False):
        held = ((name, x) for name, x in vars(module).items() if isinstance(x, Tensor))
        found |= {f"{prefix}.{name}".lstrip("."): x for name, x in held}
    params = dict(model.named_parameters(remove_duplicate=False))
    return {name: x for name, x in found.items() if name not in params}


def check_model(model: Any) -> None:
    """Refuse what is no PyTorch model, or is one that cannot be copied and run."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"torch_model must be a torch.nn.Module, got {type(model).__name__}")
    for name, p in model.named_parameters():
        if nn.parameter.is_lazy(p) or p.is_meta or not p.is_floating_point():
            raise ValueError(f"the PyTorch parameter {name} holds no real floating-point values")
        if (kind := type(p.detach())) is not Tensor:
            raise ValueError(
                f"the PyTorch parameter {name} is a {kind.__name__}. Give plain tensors"
            )
        if p._post_accumulate_grad_hooks:  # Such a hook often steps the user's own optimizer.
            raise ValueError(
                f"the PyTorch parameter {name} has a hook that runs after its gradient is stored. "
                "Remove it for this check, or change the gradient with register_hook"
            )


class TorchSource:
    """Reads the tensors of the user's model, or else those of `model`, which is a copy of it."""

    def __init__(
        self, original: nn.Module, loss: Callable[[Any, Any], Any], model: nn.Module | None = None
    ) -> None:
        self.original, self.user_loss = original, loss
        self.model = original if model is None else model
        self.torch_device = next(self.model.parameters(), torch.zeros(())).device
        self.tensors = list(describe(original, run_norms=False))
        constants = _constant_tensors(self.model)
        self.constants = {k: tuple(x.shape) if is_dense(x) else None for k, x in constants.items()}
        self.named = constants | dict(self.model.named_parameters(remove_duplicate=False))

    def values(self, name: str) -> np.ndarray:
        return as_numpy(self.named[name].to_dense())

    def run_converter(self, convert: Any, split: Callable[[Any], Any]) -> tuple[Any, Trace]:
        return run_converter(convert, self.original, split)
