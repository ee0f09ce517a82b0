"""The project's own pairs, in one file for each family, and the pair that a config describes."""

from _optax_ext_common import require

require("parity_tests", "torch")

from parity_tests._optimizer import Pair

from . import cautious, config, huggingface, optimizers, torch_optim, torchao
from ._from_config import pair_from_config

__all__ = ["load_pairs"]


def left_out() -> dict[str, str]:
    """Return why, for each family of pairs that cannot run here."""
    needs = {"huggingface": huggingface.NEEDS, "torchao": torchao.NEEDS}
    return {name: f"the {name} pairs need {what}" for name, what in needs.items() if what}


def load_pairs() -> dict[str, Pair]:
    """Return every pair, by name. Those that need a missing library are left out."""
    pairs = optimizers.PAIRS | config.PAIRS | torch_optim.PAIRS | huggingface.PAIRS | torchao.PAIRS
    pairs |= cautious.PAIRS
    return {name: pairs[name] for name in sorted(pairs) if name.split(".")[0] not in left_out()}
