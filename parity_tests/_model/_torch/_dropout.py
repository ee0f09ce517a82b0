"""Switching PyTorch's dropout off, while keeping a record of where it would have acted."""

from typing import Any

from torch import Tensor

from .._runs import RECURRENT, Dropout, by_name, replaced


def watch(use: Dropout, x: Tensor, name: str, *, in_place: bool) -> Tensor:
    """Take the two norms of a PyTorch function's input, and return the function's result."""
    x, values = x.mul_(1) if in_place else x.clone(), x.detach().clone()
    use.size, use.needs_gradient = values.norm().item(), x.requires_grad
    shared = int(name[-2]) if name.endswith(("1d", "2d", "3d")) else 0

    def on_gradient(gradient: Tensor | None) -> None:
        if use.effect is None and gradient is not None:
            terms = values * gradient
            use.effect = (terms.flatten(-shared).sum(-1) if shared else terms).norm().item()

    if x.requires_grad:
        x.register_hook(on_gradient)
    return x


def without_dropout(name: str, function: Any, args: Any, kwargs: Any) -> tuple[Any, Any, list[Any]]:
    """Return the arguments of a PyTorch call with a rate of 0, and the rate of each use in it."""
    if name in RECURRENT:  # The rate is their only float argument. It acts between the layers.
        i = next(i for i, each in enumerate(args) if isinstance(each, float))
        layers, rate, is_training = args[i - 1 : i + 2]
        rates = [rate] * (layers - 1) if rate and is_training else []
        return (*args[:i], 0.0, *args[i + 1 :]), kwargs, rates
    if "dropout" in name or "attention" in name:
        options = by_name(function, args, kwargs)
        argument = "p" if "dropout" in name else "dropout_p"
        if options.get(argument) and options.get("training", options.get("train", True)):
            return *replaced(function, args, kwargs, **{argument: 0.0}), [float(options[argument])]
    return args, kwargs, []
