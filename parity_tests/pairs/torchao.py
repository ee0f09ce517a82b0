"""`state_dtype="8bit"` against torchao's optimizers. Options are the twins'."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from optax_ext import torch_optim
from optax_ext._torchao import with_torchaos_state
from parity_tests._optimizer import Case, Pair
from parity_tests.pairs._common import is_installed, matrices

Params = Mapping[str, torch.nn.Parameter]

# One of each sort: blocks that span rows, the least size that is quantised, one entry less, and a
# size that is no multiple of a block.
LEAVES = {"tall": (80, 64), "zero": (4096,), "small": (63, 65), "ragged": (65, 65), "bias": (7,)}
_OTHER_NUMBERS: dict[str, Any] = dict(
    learning_rate=0.01, b1=0.8, b2=0.95, eps=1e-6, weight_decay=0.1, weight_decay_mask=matrices
)


def _pair(name: str, twin: Callable[..., Any], *cases: Case) -> Pair:
    def make_torch(
        params: Params,
        learning_rate: float = 1e-3,
        b1: float = 0.9,
        b2: float = 0.999,
        weight_decay_mask: Callable[[Params], Mapping[str, bool]] | None = None,
        **options: Any,
    ) -> Any:
        import torchao.optim

        decays = weight_decay_mask(params) if weight_decay_mask else dict.fromkeys(params, True)
        groups = [
            {"params": [p]} | ({} if decays[k] else {"weight_decay": 0}) for k, p in params.items()
        ]
        return getattr(torchao.optim, name)(groups, learning_rate, (b1, b2), **options)

    make_optax = partial(with_torchaos_state, twin, weight_decay_mask=None, like_torchao=True)
    # torchao computes in float32, even for float64 weights.
    settings = {"named": True, "leaves": LEAVES, "min_tolerance": 1e-4}
    return Pair(make_torch, make_optax, cases=cases, settings=settings)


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
