"""The classes that a config can name, and how its options become their arguments."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from _optax_ext_common import require
from _optax_ext_common.config import IMPLEMENTATION, OPTIONS, Recipe, options_of
from torch_ref import _checks as check
from torch_ref._adafactor_bv import AdafactorBigVision
from torch_ref._adamw_scale import AdamWScale
from torch_ref._lion import Lion
from torch_ref._prodigy import Prodigy
from torch_ref._sophia import Sophia, SophiaG
from torch_ref._xadam import XAdam

CLASSES: dict[str, Callable[..., Optimizer]] = {
    **{x.lower(): getattr(torch.optim, x) for x in torch.optim.__all__ if x.lower() in OPTIONS},
    "adamw_scale": AdamWScale,
    "lion": Lion,
    "sophia": Sophia,
    "sophia_g": SophiaG,
    "sam_adamw": torch.optim.AdamW,
    "prodigy": Prodigy,
    "adafactor_bv": AdafactorBigVision,
    "xadam": XAdam,
}
# A class's other name for an option.
_ARGUMENT_NAMES = {
    "beta1": "b1",
    "beta2": "b2",
    "eps": "e",
    "weight_decay": "weight_decay_rate",
    "batch_size": "bs",
}
# The options, with their defaults, of what is built around the class.
_ADDED: dict[str, dict[str, Any]] = {
    "sam_adamw": {"adaptive": False, "rho": 0.05},
    "muon": {"betas": (0.9, 0.999)},
}
# torch.optim checks little, so its options are checked here. Any other number must not be negative.
_RULES = {
    "alpha": check.fraction,
    "beta2_decay": check.number("a number <= 0", lambda x: x <= 0),
    "dampening": check.fraction,
    "eps1": check.optional(check.non_negative),
    "eps2": check.non_negative,
    "ns_steps": check.integer(0),
}


def arguments(recipe: Recipe) -> dict[str, Any]:
    """The keywords of the recipe's class."""
    name, options = recipe["optimizer"], options_of(recipe)
    parameters = inspect.signature(CLASSES[name]).parameters
    defaults = {key: p.default for key, p in parameters.items()} | _ADDED.get(name, {})
    for key in ("min_dim_size_to_factor", "slice_p", "momentum"):
        # In Optax, None stands for their defaults. To adafactor_bv it means no momentum.
        if key in options and options[key] is None and (name, key) != ("adafactor_bv", "momentum"):
            del options[key]
    if CLASSES[name].__module__.startswith("torch.optim"):
        for key in options.keys() - IMPLEMENTATION:
            if key in _RULES:
                options[key] = _RULES[key](key, options[key])
            elif isinstance(default := defaults.get(key), int | float):
                rule = check.flag if isinstance(default, bool) else check.non_negative
                options[key] = rule(key, options[key])
    if "betas" in defaults:
        betas = map(options.pop, ("beta1", "beta2"), defaults["betas"])
        options["betas"] = tuple(map(float, betas))
    if name == "adafactor":
        options["eps"] = tuple(map(options.pop, ("eps1", "eps2"), defaults["eps"]))
    if "learning_rate" in recipe:
        options["lr"] = float(recipe["learning_rate"]) * (0.3 if name == "lion" else 1)
    elif name == "xadam":
        raise ValueError("learning_rate is required by xadam, which has no default rate")

    keywords = {k if k in defaults else _ARGUMENT_NAMES.get(k, k): v for k, v in options.items()}
    for key in keywords.keys() - defaults.keys() - IMPLEMENTATION:
        raise ValueError(f"{name} has no option {key} in PyTorch, so leave it out of the config")
    return {key: value for key, value in keywords.items() if key in defaults}


def eight_bit_adam(name: str, groups: list[dict[str, Any]], options: dict[str, Any]) -> Optimizer:
    """torchao's optimizer, from the arguments of the ``torch.optim`` class of that name."""
    if name not in ("adam", "adamw"):
        raise ValueError(
            f"only Optax has 8-bit state for {name}: for PyTorch, leave out state_dtype"
        )
    for key in ("amsgrad", "maximize"):
        if options.get(key):
            raise ValueError(f"{key} must be false with state_dtype 8bit, since torchao lacks it")
    require("state_dtype 8bit", "torchao")
    from torchao.optim import Adam8bit, AdamW8bit

    own = {key: options[key] for key in ("lr", "betas", "eps", "weight_decay") if key in options}
    if name == "adam" and options.get("decoupled_weight_decay"):
        return AdamW8bit(groups, **{"weight_decay": 0.0} | own)
    return (AdamW8bit if name == "adamw" else Adam8bit)(groups, **own)
