"""What to ask the user where a layout fits, but only the JAX model's code could show it right."""

import itertools
from collections.abc import Iterator

from optax_ext._runs import Layout

from ._description import TensorSpec

_LINEARS, _CONVOLUTIONS = ("Linear", "out_proj"), ("Conv", "ConvTranspose")


def flattened_images(weights: list[TensorSpec]) -> Iterator[tuple[str, str]]:
    """The weights of Linears that seem to read or write a flattened image, each with its question.

    The sign of it is a Linear next to a convolution, with several features for each channel.
    """
    for first, second in itertools.pairwise(x for x in weights if x.ndim > 1):
        if first.kind in _CONVOLUTIONS and second.kind in _LINEARS:
            (outputs, inputs), channels = second.shape, first.options["out_channels"]
            if 1 < channels < inputs and inputs % channels == 0:
                layout = Layout((2, 1, 0), unflatten=(outputs, channels, inputs // channels))
                yield second.name, _image_question(second, "read", {second.stem: layout})
        elif first.kind in _LINEARS and second.kind in _CONVOLUTIONS:
            (outputs, inputs), channels = first.shape, second.options["in_channels"]
            if 1 < channels < outputs and outputs % channels == 0:
                image = (channels, outputs // channels)
                layouts = {first.stem: Layout((2, 1, 0), unflatten=(*image, inputs))}
                bias = first.stem.removesuffix("weight") + "bias"
                if any(x.stem == bias for x in weights):
                    layouts[bias] = Layout((1, 0), unflatten=image)
                yield first.name, _image_question(first, "write", layouts)


def _image_question(x: TensorSpec, verb: str, layouts: dict[str, Layout]) -> str:
    return (
        f"{x.name} may {verb} a flattened image, whose channels are first in PyTorch and last "
        f"in Flax. If so, pass layouts={layouts}. If its features have the same order in both "
        f"models, pass layouts={ {x.stem: (1, 0)} }"
    )
