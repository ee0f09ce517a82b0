"""The pair that the two config factories build from one config."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

import optax_ext
import torch_ref
from optax_ext._config._recipe import is_eight_bit, read_recipe
from parity_tests._optimizer._eight_bit import LARGE_LEAVES
from parity_tests._optimizer._pair import Case, Pair
from parity_tests._optimizer._problem import LEAVES
from parity_tests.pairs import torchao
from parity_tests.pairs._common import hessian_every, optimizer_and_scheduler
from parity_tests.pairs.torch_optim import MUON_BOUND

# Matrices that only their names exempt from decay.
_LEAVES = {**LEAVES, "LayerNorm_scale": (2, 3), "position_bias": (3, 2)}


def config_pair(config: Mapping[str, Any]) -> Pair:
    """Return the pair for `config`, with Hessian updates or a closure if it needs them."""

    recipe = read_recipe(config).settings
    has_eight_bits = is_eight_bit(recipe.get("optimizer_kwargs", {}).get("state_dtype"))
    if has_eight_bits and recipe["optimizer"] not in ("adam", "adamw"):
        raise ValueError(
            f"only Optax has 8-bit state for {recipe['optimizer']}, so there is nothing to check "
            "it against; to check the rest, leave state_dtype out"
        )
    if has_eight_bits and torchao.NEEDS:
        raise ValueError(f"it has 8-bit state, so the check needs {torchao.NEEDS}")
    make_torch = partial(optimizer_and_scheduler, config=config)
    tx = optax_ext.get_optimizer(config)
    optimizer, _ = make_torch({"weight": torch.nn.Parameter(torch.zeros(2, 2))})
    settings: dict[str, Any] = {"leaves": _LEAVES, "named": True}
    if has_eight_bits:
        settings["leaves"] = _LEAVES | LARGE_LEAVES
    if isinstance(optimizer, torch_ref.SAM):
        settings["closure"] = True
    if hasattr(optimizer, "update_hessian"):
        settings |= hessian_every(5)
    if type(total := recipe.get("total_steps")) is int and total > 0:
        settings["horizon"] = total
    if recipe["optimizer"] == "muon":
        settings["min_tolerance"] = MUON_BOUND
    defaults = optimizer.defaults
    if defaults.get("momentum") and "16" in str(defaults.get("momentum_dtype")):
        settings["min_tolerance"] = 1e-3  # A value on an edge may be rounded either way.
    return Pair(make_torch, tx, cases=[Case(type(optimizer).__name__)], settings=settings)
