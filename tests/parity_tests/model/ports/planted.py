"""Every planted fault, with what the checker should say of it."""

from collections.abc import Callable
from typing import NamedTuple

from . import cnn, llama, recurrent, transformer

RIGHT = {
    f"{port.__module__.rpartition('.')[2]}.{port.__name__}": port
    for port in (
        *(cnn.nnx_port, cnn.linen_port, cnn.equinox_port),
        *(transformer.nnx_port, transformer.scanned_port, transformer.linen_port),
        llama.equinox_port,
        *(recurrent.nnx_port, recurrent.linen_port, recurrent.equinox_port, recurrent.plain_port),
    )
}


class Planted(NamedTuple):
    port: Callable
    fault: str
    module: str
    cause: str | None  # How the cause begins, or a part of it. None if the checker knows none.
    stage: str = "forward"

    def __str__(self):
        name = next(name for name, port in RIGHT.items() if port is self.port)
        return f"{name}-{self.fault}"


FAULTS = [
    Planted(cnn.nnx_port, "padding", "conv1", "with 'SAME' padding"),
    Planted(cnn.nnx_port, "circular", "conv2", "with circular padding"),
    Planted(cnn.nnx_port, "eps", "bn", "eps=0.001 in place of 1e-05"),
    Planted(cnn.nnx_port, "frozen statistics", "bn", "training=False in place of True"),
    Planted(cnn.nnx_port, "flatten", "", "(H, W, C)"),
    Planted(cnn.nnx_port, "smoothing", "", "label_smoothing=0 in place of 0.1"),
    Planted(cnn.nnx_port, "kink", "act", "kink of relu", "backward"),
    Planted(cnn.nnx_port, "momentum copied", "bn", "write 0.9 for 0.1", "buffers"),
    Planted(cnn.linen_port, "momentum default", "bn", "write 0.9 for 0.99", "buffers"),
    Planted(cnn.linen_port, "padding", "conv1", "with 'SAME' padding"),
    Planted(cnn.linen_port, "pool", "pool", "with 'SAME' padding"),
    Planted(cnn.linen_port, "activation", "", "relu in place of this silu"),
    Planted(cnn.linen_port, "softmax", "", "softmax before this loss"),
    Planted(cnn.equinox_port, "padding", "conv1", "with 'SAME' padding"),
    Planted(cnn.equinox_port, "average", "pool", "with avg_pool"),
    Planted(cnn.equinox_port, "momentum default", "bn", "write 0.9 for 0.99", "buffers"),
    Planted(transformer.nnx_port, "eps", "blocks.0.ln1", "eps=1e-06 in place of 1e-05"),
    Planted(transformer.nnx_port, "gelu", "blocks.0.act", "with the tanh approximation"),
    Planted(transformer.nnx_port, "second gelu", "blocks.1.act", "with the tanh"),
    Planted(transformer.nnx_port, "mean", "", "counts every position, padding included"),
    Planted(transformer.nnx_port, "unmasked", "", "counting the label 0"),
    Planted(transformer.nnx_port, "unshifted", "", "without shifting the labels"),
    Planted(transformer.nnx_port, "heads", "blocks.0.attn", "4 heads in place of 2"),
    Planted(transformer.nnx_port, "merge", "blocks.0.attn", "Order of axes"),
    Planted(transformer.nnx_port, "positions", "places", "indices moved by +1"),
    Planted(transformer.nnx_port, "embedding scale", "", "of this add scaled by 4"),
    Planted(transformer.nnx_port, "strange", "blocks.0.down", None),
    Planted(transformer.scanned_port, "scale", "blocks.0.attn", "by 1 in place of 0.3536"),
    Planted(transformer.scanned_port, "norm eps", "norm", "eps=1e-06 in place of 1e-05"),
    Planted(transformer.scanned_port, "residual", "blocks.0", "without the first term"),
    Planted(transformer.scanned_port, "stop", "blocks.0.attn", "stopped", "backward"),
    Planted(transformer.linen_port, "ln2 eps", "blocks.0.ln2", "eps=1e-06 in place of 1e-05"),
    Planted(transformer.linen_port, "gelu", "blocks.0.act", "with the tanh approximation"),
    Planted(transformer.linen_port, "mask", "blocks.0.attn", "is_causal=False"),
    Planted(llama.equinox_port, "eps", "layers.0.norm1", "eps=1e-06 in place of 1e-05"),
    Planted(llama.equinox_port, "pairs", "layers.0.attn", "pairs of interleaved"),
    Planted(llama.equinox_port, "base", "", "base 500000 in place of 10000"),
    Planted(llama.equinox_port, "tile", "layers.0.attn", "tiled (0, 1, 0, 1)"),
    Planted(llama.equinox_port, "scale", "layers.0.attn", "dividing by 1 in place of 2.828"),
    Planted(llama.equinox_port, "mask", "layers.0.attn", "without this mask"),
    Planted(recurrent.nnx_port, "cell activation", "rnn", None),
    Planted(recurrent.nnx_port, "padding_idx", "embed", "padding_idx", "backward"),
    Planted(recurrent.linen_port, "reversed", "rnn", None),
    Planted(recurrent.linen_port, "half", "", "loss times 0.5"),
    Planted(recurrent.equinox_port, "sum", "", "sum in place of this mean"),
    Planted(recurrent.plain_port, "gates", "rnn", "order i, g, f, o"),
    Planted(recurrent.plain_port, "forget", "rnn", "1 added to the forget gate"),
]
