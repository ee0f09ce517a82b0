"""The conventions for LSTMs and GRUs.

PyTorch packs a cell's gates into four tensors: a matrix and a bias for the input (`ih`), and the
same for the hidden state (`hh`). The two biases are only ever added, so Flax and Equinox keep one.
The exception is the last third of a GRU's `bias_hh`, which the reset gate multiplies.
"""

import re
from collections.abc import Iterator

from torch import nn

from optax_ext._runs._arrangement import unchanged

from ._conventions import Convention, kernel_layout
from ._places import Place

CELLS = (nn.LSTM, nn.LSTMCell, nn.GRU, nn.GRUCell)
_NAME = re.compile(r"(weight|bias)_(ih|hh)(?:_l(\d+))?(_reverse)?")


def recurrent_conventions(place: Place, is_equinox: bool) -> Iterator[Convention]:
    module, name, x = place.module, place.attribute, place.tensor
    if not isinstance(module, CELLS) or not (found := _NAME.fullmatch(name)):
        return
    kind, source, depth, reverse = found.groups()
    is_lstm, side = isinstance(module, nn.LSTM | nn.LSTMCell), source[0]
    gates = "ifgo" if is_lstm else "rzn"
    added = len(x) if is_lstm else 2 * module.hidden_size

    def convention(*choices: str | list[str], **link: object) -> Convention:
        paths = [[ends] if isinstance(ends, str) else ends for ends in choices]
        cells = _cells(module, depth, bool(reverse))
        spellings = [(name, tuple(cell + end for end in ends)) for cell in cells for ends in paths]
        layout = unchanged(x.ndim) if is_equinox else kernel_layout(x)
        return Convention(spellings, (layout,), **link)  # type: ignore[arg-type]

    if kind == "weight" and is_equinox:
        yield convention(f"weight_{source}")
    elif kind == "weight":
        each = [f"{side}{gate}.kernel" for gate in gates]
        escaped = [path.replace("if.", "if_.") for path in each]  # In NNX, `if` is an attribute.
        yield convention(each, escaped, f"dense_{side}.kernel")
    elif source == "ih":
        holder = "h" if is_lstm else "i"
        flax = [[f"{holder}{gate}.bias" for gate in gates], f"dense_{holder}.bias"]
        second = getattr(module, name.replace("_ih", "_hh"))
        yield convention(*(["bias"] if is_equinox else flax), second=second, added=added)
    elif not is_lstm:
        yield convention("bias_n" if is_equinox else "hn.bias", start=added)


def _cells(module: nn.Module, depth: str | None, is_reverse: bool) -> list[str]:
    """Where the cell may lie below its module: in a list, in `Bidirectional`, in `RNN`."""
    if not isinstance(module, nn.RNNBase):
        return ["", "cell."]
    layers = [f"{depth}.", *[""] * (module.num_layers == 1)]
    way = ("backward_rnn." if is_reverse else "forward_rnn.") if module.bidirectional else ""
    return [layer + way + cell for layer in layers for cell in ("", "cell.")]
