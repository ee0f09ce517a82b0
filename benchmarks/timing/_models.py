"""The parameter shapes of the measured models."""

from itertools import cycle, islice
from typing import NamedTuple

Shape = tuple[int, ...]


class Model(NamedTuple):
    shapes: list[Shape]
    rounds: int = 0  # How many steps each contender is timed for.


def transformer(layers: int, width: int, vocabulary: int, context: int) -> list[Shape]:
    """Two embeddings, twelve leaves a layer, and a last norm."""

    def linear(inputs: int, outputs: int) -> list[Shape]:
        return [(inputs, outputs), (outputs,)]

    norm: list[Shape] = [(width,), (width,)]
    attention = norm + linear(width, 3 * width) + linear(width, width)
    mlp = norm + linear(width, 4 * width) + linear(4 * width, width)
    return [(vocabulary, width), (context, width), *(attention + mlp) * layers, *norm]


def adapters(leaves: int) -> list[Shape]:
    """LoRA's two matrices of rank 8, for each of the seven projections of a Llama's layers."""
    width, keys, hidden, rank = 576, 192, 1536, 8
    attention = [(width, width), (width, keys), (width, keys), (width, width)]
    projections = [*attention, (width, hidden), (width, hidden), (hidden, width)]
    layer = [
        shape for inputs, outputs in projections for shape in [(inputs, rank), (rank, outputs)]
    ]
    return list(islice(cycle(layer), leaves))


def hidden(layers: int, width: int) -> list[Shape]:
    """The four matrices of each of a transformer's layers."""
    return [shape for shape in transformer(layers, width, 1, 1)[2:] if len(shape) == 2]


MODELS = {
    "base": Model(transformer(6, 512, 16384, 1024), rounds=9),
    "large": Model(transformer(6, 1600, 57344, 1024), rounds=3),
    "many": Model(adapters(560), rounds=21),
}
MATRICES = ("4 large matrices", "48 small matrices")
MODELS |= {MATRICES[0]: Model(hidden(1, 512), 5), MATRICES[1]: Model(hidden(12, 128), 5)}

# These are compiled or weighed, and no step on them is timed.
GROWTH = ("before growth", "after growth")
OTHERS = {
    GROWTH[0]: Model(adapters(500)),
    GROWTH[1]: Model(adapters(2000)),
    "one leaf": Model([(2048, 2048)]),
}

QUICK = {
    "base": Model(transformer(0, 32, 64, 16), rounds=3),
    "large": Model(transformer(0, 32, 784, 34), rounds=3),
    "many": Model(adapters(4), rounds=3),
    **dict.fromkeys(MATRICES, Model(hidden(1, 4), rounds=3)),
    GROWTH[0]: Model(adapters(1)),
    GROWTH[1]: Model(adapters(4)),
    "one leaf": Model([(64, 64)]),
}
