"""The conventions for LSTMs and GRUs.

PyTorch packs a cell's gates into four tensors: a matrix and a bias for the input (`ih`), and the
same for the hidden state (`hh`). The two biases are only ever added, so Flax and Equinox keep one.
The exception is the last third of a GRU's `bias_hh`, which the reset gate multiplies.
"""

import re
from collections.abc import Iterator

from optax_ext._runs import unchanged

from ._conventions import Convention, kernel_layout
from ._description import TensorSpec

_NAME = re.compile(r"(weight|bias)_(ih|hh)(?:_l(\d+))?(_reverse)?")


def recurrent_conventions(x: TensorSpec, is_equinox: bool) -> Iterator[Convention]:
    found = _NAME.fullmatch(x.attribute)
    if not found or x.kind not in ("LSTM", "LSTMCell", "GRU", "GRUCell"):
        return
    kind, source, depth, reverse = found.groups()
    is_lstm, side = x.kind.startswith("LSTM"), source[0]
    gates, shared = ("ifgo", x.shape[0]) if is_lstm else ("rzn", x.shape[0] * 2 // 3)
    # The cell may lie below its module: in a list, in `Bidirectional`, in `RNN`.
    layers = [f"{depth}." if depth else "", *([""] if x.options.get("num_layers") == 1 else [])]
    way = "backward_rnn." if reverse else "forward_rnn." if x.options.get("bidirectional") else ""
    cells = [layer + way + cell for layer in layers for cell in ("", "cell.")]

    def convention(equinox: str, *flax: list[str], **bias: object) -> Convention:
        choices = ([equinox],) if is_equinox else flax
        ends = (tuple(cell + end for end in paths) for cell in cells for paths in choices)
        layout = unchanged(x.ndim) if is_equinox else kernel_layout(x)
        return Convention([(x.attribute, each) for each in ends], (layout,), bias=bias)

    if kind == "weight":
        each = [f"{side}{gate}.kernel" for gate in gates]
        escaped = [path.replace("if.", "if_.") for path in each]  # In NNX, `if` is an attribute.
        yield convention(f"weight_{source}", each, escaped, [f"dense_{side}.kernel"])
    elif source == "ih":
        holder = "h" if is_lstm else "i"
        each = [f"{holder}{gate}.bias" for gate in gates]
        second = "bias_hh".join(x.name.rsplit("bias_ih", 1))
        yield convention("bias", each, [f"dense_{holder}.bias"], second_name=second, added=shared)
    elif not is_lstm:
        yield convention("bias_n", ["hn.bias"], start=shared)
