"""A PyTorch module as the plain data that the mapping works on."""

import copy
import re
from collections.abc import Iterator

import numpy as np
import torch
from torch import nn

from optax_ext._mapping import TensorSpec

_SIZES = ("groups", "in_channels", "out_channels", "num_heads", "head_dim", "num_layers")
_LISTS = nn.ModuleList | nn.Sequential | nn.ParameterList


def check_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        is_trainer = hasattr(model, "create_optimizer_and_scheduler")
        remedy = "; for a Hugging Face Trainer use from_trainer" if is_trainer else ""
        raise TypeError(f"model must be a torch.nn.Module, got a {type(model).__name__}{remedy}")


def describe(model: nn.Module, *, run_norms: bool = True) -> Iterator[TensorSpec]:
    """Each name of each tensor. With `run_norms`, it finds the norms that add 1 to their weight."""
    modules, first_names = dict(model.named_modules(remove_duplicate=False)), dict[int, str]()
    for is_buffer, named in ((False, model.named_parameters), (True, model.named_buffers)):
        for name, x in named(remove_duplicate=False):
            owners = ["", *(name[: dot.start()] for dot in re.finditer(r"\.", name))]
            module, parent = modules[owners[-1]], modules[owners[-2:][0]]
            classes = type(module).__mro__
            nearest = next(cls for cls in classes if getattr(nn, cls.__name__, None) is cls)
            kind, attributes = re.sub(r"^Sync|\dd$", "", nearest.__name__), vars(module)
            if isinstance(parent, nn.MultiheadAttention) and module is parent.out_proj:
                kind, attributes = "out_proj", vars(parent)
            if any(
                cls.__name__ == "Conv1D" and "transformers." in cls.__module__ for cls in classes
            ):
                kind = "Conv1D"  # GPT-2's Linear, whose weight is (in, out).
            values = {key: attributes.get(key) for key in (*_SIZES, "bidirectional")}
            options = {k: int(v) for k, v in values.items() if isinstance(v, int | np.integer)}
            if run_norms and name.rpartition(".")[2] == "weight" and x.ndim == 1:
                options["adds_one"] = _adds_one(module, len(x))
            yield TensorSpec(
                name=name,
                first_name=first_names.setdefault(id(x), name),
                shape=x.shape,
                dtype=str(x.dtype),
                is_buffer=is_buffer,
                requires_grad=x.requires_grad,
                classes=[f"{cls.__module__}.{cls.__qualname__}" for cls in classes],
                kind=kind,
                options=options,
                lists={k: len(each) for k in owners if isinstance(each := modules[k], _LISTS)},
            )


def _adds_one(module: nn.Module, width: int) -> bool:
    """Whether this is a norm that multiplies by 1 + weight, as Gemma's does."""
    cls = type(module)
    is_own_norm = "norm" in cls.__name__.lower() and not cls.__module__.startswith("torch.")
    if not is_own_norm or any(module.children()):
        return False
    zeroed = copy.copy(module)  # It gets tensors of its own. Its hooks are not called.
    vars(zeroed).update({k: x.copy() for k, x in vars(module).items() if isinstance(x, dict)})
    for name, x in module.named_buffers():
        setattr(zeroed, name, x.clone())
    for name, x in module.named_parameters():
        vars(zeroed)[name] = torch.zeros(x.shape, device="cpu")
    try:
        output = cls.forward(zeroed, torch.arange(2.0 * width, device="cpu").reshape(2, -1))
    except Exception:  # It is the user's code, and may want other inputs, such as an image.
        return False
    return isinstance(output, torch.Tensor) and bool(output.any())
