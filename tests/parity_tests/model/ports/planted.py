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
    Planted(cnn.nnx_port, "padding", "conv1", "Padding: JAX pads as 'SAME'"),
    Planted(cnn.nnx_port, "circular", "conv2", "padding is circular"),
    Planted(cnn.nnx_port, "eps", "bn", "eps is 1e-05, and JAX's is 0.001"),
    Planted(cnn.nnx_port, "frozen statistics", "bn", "training is True in PyTorch, and False"),
    Planted(cnn.nnx_port, "flatten", "fc", "(H, W, C)"),
    Planted(cnn.nnx_port, "smoothing", "", "smoothing is 0.1 in PyTorch, and 0 in JAX"),
    Planted(cnn.nnx_port, "kink", "act", "kink of relu", "backward"),
    Planted(cnn.nnx_port, "momentum copied", "bn", "write 0.9 for 0.1", "buffers"),
    Planted(cnn.linen_port, "momentum default", "bn", "write 0.9 for 0.99", "buffers"),
    Planted(cnn.linen_port, "padding", "conv1", "Padding: JAX pads as 'SAME'"),
    Planted(cnn.linen_port, "pool", "pool", "Padding: JAX pads as 'SAME'"),
    Planted(cnn.linen_port, "activation", "", "relu where PyTorch uses silu"),
    Planted(cnn.linen_port, "softmax", "", "softmax before a loss"),
    Planted(cnn.equinox_port, "padding", "conv1", "Padding: JAX pads as 'SAME'"),
    Planted(cnn.equinox_port, "average", "pool", "JAX uses avg_pool"),
    Planted(cnn.equinox_port, "momentum default", "bn", "write 0.9 for 0.99", "buffers"),
    Planted(transformer.nnx_port, "eps", "blocks.0.ln1", "eps is 1e-05, and JAX's is 1e-06"),
    Planted(transformer.nnx_port, "gelu", "blocks.0.act", "JAX uses the tanh approximation"),
    Planted(transformer.nnx_port, "second gelu", "blocks.1.act", "JAX uses the tanh"),
    Planted(transformer.nnx_port, "mean", "", "counts every position, padding included"),
    Planted(transformer.nnx_port, "unmasked", "", "counts the label 0"),
    Planted(transformer.nnx_port, "unshifted", "", "does not shift the labels"),
    Planted(transformer.nnx_port, "heads", "blocks.0.attn", "2 heads, and JAX 4"),
    Planted(transformer.nnx_port, "merge", "blocks.0.attn.out", "Order of axes"),
    Planted(transformer.nnx_port, "positions", "places", "indices are PyTorch's +1"),
    Planted(transformer.nnx_port, "embedding scale", "", "scales argument 1 by 4"),
    Planted(transformer.nnx_port, "strange", "blocks.0.down", None),
    Planted(transformer.scanned_port, "scale", "blocks.0.attn", "by 0.3536, and JAX by 1"),
    Planted(transformer.scanned_port, "norm eps", "norm", "eps is 1e-05, and JAX's is 1e-06"),
    Planted(transformer.scanned_port, "residual", "blocks.0", "leaves out the first term"),
    Planted(transformer.scanned_port, "stop", "blocks.0.attn", "stops the gradient", "backward"),
    Planted(transformer.linen_port, "ln2 eps", "blocks.0.ln2", "eps is 1e-05, and JAX's is 1e-06"),
    Planted(transformer.linen_port, "gelu", "blocks.0.act", "JAX uses the tanh approximation"),
    Planted(transformer.linen_port, "mask", "blocks.0.attn", "is_causal is True in PyTorch"),
    Planted(llama.equinox_port, "eps", "layers.0.norm1", "1e-05, and JAX has eps 1e-06"),
    Planted(llama.equinox_port, "pairs", "layers.0.attn", "JAX's pairs are interleaved"),
    Planted(llama.equinox_port, "base", "layers.0.attn", "10000 in PyTorch, and 500000 in JAX"),
    Planted(llama.equinox_port, "tile", "layers.0.attn", "JAX tiles the heads"),
    Planted(llama.equinox_port, "scale", "layers.0.attn", "by 2.828, and JAX divides by 1"),
    Planted(llama.equinox_port, "mask", "layers.0.attn", "does not apply this mask"),
    Planted(recurrent.nnx_port, "cell activation", "rnn", None),
    Planted(recurrent.nnx_port, "padding_idx", "embed", "padding_idx", "backward"),
    Planted(recurrent.linen_port, "reversed", "rnn", None),
    Planted(recurrent.linen_port, "half", "", "0.5 times PyTorch's"),
    Planted(recurrent.equinox_port, "sum", "", "sum where PyTorch takes the mean"),
    Planted(recurrent.plain_port, "gates", "rnn", "JAX's i, g, f, o"),
    Planted(recurrent.plain_port, "forget", "rnn", "adds 1 to the forget gate"),
]
