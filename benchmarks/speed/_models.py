"""The parameter shapes of the measured models."""

from typing import NamedTuple

Shape = tuple[int, ...]


class Model(NamedTuple):
    shapes: list[Shape]
    rounds: int  # How many steps each contender is timed for.
    compiles: int  # The most times that a program is compiled, when the comparison is close.


def transformer(layers: int, width: int, vocabulary: int, context: int) -> list[Shape]:
    """Two embeddings, twelve leaves a layer, and a last norm."""

    def linear(inputs: int, outputs: int) -> list[Shape]:
        return [(inputs, outputs), (outputs,)]

    norm: list[Shape] = [(width,), (width,)]
    attention = norm + linear(width, 3 * width) + linear(width, width)
    mlp = norm + linear(width, 4 * width) + linear(4 * width, width)
    return [(vocabulary, width), (context, width), *(attention + mlp) * layers, *norm]


MODELS = {
    "base": Model(transformer(6, 512, 16384, 1024), rounds=11, compiles=3),
    "large": Model(transformer(6, 1600, 57344, 1024), rounds=3, compiles=1),
    "many": Model(transformer(48, 64, 1024, 128), rounds=15, compiles=2),
}

QUICK = {
    "base": Model(transformer(0, 32, 64, 16), rounds=3, compiles=2),
    "large": Model(transformer(0, 32, 784, 34), rounds=3, compiles=1),
    "many": Model(transformer(1, 16, 32, 16), rounds=3, compiles=1),
}
