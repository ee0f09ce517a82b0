"""`state_dtype="8bit"` against torchao's optimizers. Options are the twins'."""

from functools import partial
from typing import Any

from optax_ext import torch_optim
from optax_ext._torchao import with_torchaos_state
from parity_tests._optimizer import Case, Pair

from ._common import MASKED_DECAY, is_installed, torch_factory

# One of each sort: blocks that span rows, the least size that is quantised, one entry less, and a
# size that is no multiple of a block.
LEAVES = {"tall": (80, 64), "zero": (4096,), "small": (63, 65), "ragged": (65, 65), "bias": (7,)}
_OTHER_NUMBERS = dict(MASKED_DECAY, learning_rate=0.01, b1=0.8, b2=0.95, eps=1e-6)


def _pair(name: str, twin: Any, *cases: Case) -> Pair:
    make_optax = partial(with_torchaos_state, twin, weight_decay_mask=None, like_torchao=True)
    # torchao computes in float32, even for float64 weights.
    settings = {"named": True, "leaves": LEAVES, "min_tolerance": 1e-4}
    return Pair(torch_factory(f"torchao.optim.{name}"), make_optax, cases=cases, settings=settings)


NEEDS = None if is_installed("torchao") else "torchao: pip install torchao"
PAIRS = {
    "torchao.adamw8bit": _pair(
        "AdamW8bit",
        torch_optim.adamw,
        Case("defaults"),
        Case("other numbers, with masked decay", _OTHER_NUMBERS),
        Case("gradients below the least scale", settings={"leaves": {"tiny": (128, 32)}}),
    ),
    "torchao.adam8bit": _pair(
        "Adam8bit", torch_optim.adam, Case("masked decay, added to the gradient", _OTHER_NUMBERS)
    ),
}
