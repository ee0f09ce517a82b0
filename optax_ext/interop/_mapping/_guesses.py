"""Tensors whose meaning in the JAX model depends on code that a move cannot see.

Each function returns the question to put to the user, whose answer is an entry in `layouts`.
"""

import copy
import itertools
from collections.abc import Iterator

import torch
from torch import nn

from optax_ext._runs._arrangement import Layout

from ._places import Place

_CONVOLUTIONS = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)


def flattened_images(weights: list[Place]) -> Iterator[tuple[str, str]]:
    """The weights of Linears that seem to read or write a flattened image, each with its question.

    PyTorch flattens channels first, and Flax last. The sign of it is a Linear next to a
    convolution, with several features for each channel.
    """
    for first, second in itertools.pairwise(x for x in weights if x.tensor.ndim > 1):
        if isinstance(first.module, _CONVOLUTIONS) and isinstance(second.module, nn.Linear):
            (outputs, inputs), channels = second.tensor.shape, first.module.out_channels
            if _is_image(inputs, channels):
                layout = Layout((2, 1, 0), unflatten=(outputs, channels, inputs // channels))
                yield second.name, _order_question(second, "read", {second.stem: layout})
        elif isinstance(first.module, nn.Linear) and isinstance(second.module, _CONVOLUTIONS):
            (outputs, inputs), channels = first.tensor.shape, second.module.in_channels
            if _is_image(outputs, channels):
                image = (channels, outputs // channels)
                layouts = {first.stem: Layout((2, 1, 0), unflatten=(*image, inputs))}
                if first.module.bias is not None:
                    bias = first.stem.removesuffix("weight") + "bias"
                    layouts[bias] = Layout((1, 0), unflatten=image)
                yield first.name, _order_question(first, "write", layouts)


def _is_image(features: int, channels: int) -> bool:
    return 1 < channels < features and features % channels == 0


def _order_question(place: Place, verb: str, layouts: dict[str, Layout]) -> str:
    return (
        f"{place.name} may {verb} a flattened image, whose channels are first in PyTorch and last "
        f"in Flax. If so, pass layouts={layouts}. If its features have the same order in both "
        f"models, pass layouts={ {place.stem: (1, 0)} }"
    )


def offset_gain(place: Place) -> str | None:
    """Whether a norm multiplies by 1 + weight, as Gemma's does. Flax's and Equinox's do not."""
    kind, x = type(place.module), place.tensor
    is_own_norm = "norm" in kind.__name__.lower() and not kind.__module__.startswith("torch.")
    if (
        not is_own_norm
        or place.attribute != "weight"
        or x.ndim != 1
        or any(place.module.children())
    ):
        return None
    # A shallow copy, in which plain attributes hide the parameters. Its hooks are not called.
    zeroed = copy.copy(place.module)
    for name, param in place.module.named_parameters():
        vars(zeroed)[name] = torch.zeros(param.shape, device="cpu")
    try:
        output = kind.forward(zeroed, torch.arange(2.0 * len(x), device="cpu").reshape(2, -1))
    except (RuntimeError, TypeError, ValueError, IndexError, AssertionError):
        return None  # It wants other inputs, such as an image or a gate.
    if not isinstance(output, torch.Tensor) or not output.any():
        return None
    return (
        f"a {kind.__name__} multiplies by 1 + weight, which the norms of Flax and Equinox do not. "
        f"Give the JAX model a norm that does, and say so with layouts={{{kind.__name__}: (0,)}}"
    )
