"""The classes that a config can name, and how its options become their arguments."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from torch_ref import _checks as check
from torch_ref._adafactor_bv import AdafactorBigVision
from torch_ref._adamw_scale import AdamWScale
from torch_ref._config._eight_bit import EIGHT_BIT_NAMES
from torch_ref._lion import Lion
from torch_ref._prodigy import Prodigy
from torch_ref._sophia import Sophia, SophiaG
from torch_ref._xadam import XAdam

_PYTORCHS = {
    name.lower(): getattr(torch.optim, name)
    for name in (
        *("AdamW", "Adam", "SGD", "Adamax", "NAdam", "RAdam", "RMSprop", "Adagrad", "Adadelta"),
        *("Adafactor", "Muon"),
    )
}
CLASSES: dict[str, Callable[..., Optimizer]] = _PYTORCHS | {
    "adamw_scale": AdamWScale,
    "lion": Lion,
    "sophia": Sophia,
    "sophia_g": SophiaG,
    "sam_adamw": torch.optim.AdamW,
    "prodigy": Prodigy,
    "adafactor_bv": AdafactorBigVision,
    "xadam": XAdam,
}
HUGGING_FACE_NAMES = dict.fromkeys(
    ("adamw_torch", "adamw_torch_fused", "adamw_torch_8bit"), "adamw"
)
# Options of either framework that leave the algorithm alone. Each goes to a class that has it.
IMPLEMENTATION = {"axis_name", "state_dtype", "capturable", "differentiable", "foreach", "fused"}
IMPLEMENTATION |= {"fsdp_in_use", "rank"}
_AS_IN_A_CONFIG = {
    "b1": "beta1",
    "b2": "beta2",
    "bs": "batch_size",
    "e": "eps",
    "weight_decay_rate": "weight_decay",
}
# The options, with their defaults, of what is built around the class.
_ADDED: dict[str, dict[str, Any]] = {
    "sam_adamw": {"adaptive": False, "rho": 0.05},
    "muon": {"betas": (0.9, 0.999)},
}
_XADAM_SCHEDULE = ("lr_ends", "schedule", "t_total", "warmup")
# torch.optim checks little, so its numbers are checked here. Any other must not be negative.
_RULES = {
    "beta1": check.beta,
    "beta2": check.beta,
    "alpha": check.fraction,
    "beta2_decay": check.number("a number <= 0", lambda x: x <= 0),
    "dampening": check.fraction,
    "eps1": check.optional(check.non_negative),
    "ns_steps": check.integer(0),
}


def canonical_name(value: Any) -> str | None:
    """Turn ``torch.optim.AdamW`` or ``adamw_torch`` into ``adamw``, and lower-case any other."""
    if not isinstance(value, str):
        return None
    module, _, name = value.lower().rpartition(".")
    if module == "torch.optim" and name in _PYTORCHS:
        return name
    return (HUGGING_FACE_NAMES | EIGHT_BIT_NAMES).get(value.lower(), value.lower())


def _defaults(name: str) -> dict[str, Any]:
    parameters = inspect.signature(CLASSES[name]).parameters
    return {key: p.default for key, p in parameters.items()} | _ADDED.get(name, {})


def lopsided_options(name: str) -> dict[str, str]:
    """Options that alter the steps in one framework alone, with that framework."""
    options = dict.fromkeys(_XADAM_SCHEDULE, "PyTorch") if name == "xadam" else {}
    return {**options, "weight_decay_mask": "Optax"}


def options_of(name: str) -> set[str]:
    """The options that both frameworks have, under a config's names."""
    options = {_AS_IN_A_CONFIG.get(key, key) for key in _defaults(name)}
    if "betas" in options:
        options |= {"beta1", "beta2"}
    if name == "adafactor":
        options ^= {"eps", "eps1", "eps2"}
    return options - {"params", "lr", "betas", *IMPLEMENTATION, *lopsided_options(name)}


def arguments(name: str, options: dict[str, Any]) -> dict[str, Any]:
    """The keywords of the class, from options under a config's names."""
    defaults = _defaults(name)
    options = {k: v.lower() if isinstance(v, str) else v for k, v in options.items()}
    # On the Optax side, None stands for the default of these.
    may_be_none = ["min_dim_size_to_factor", "slice_p"]
    if name in ("sgd", "rmsprop"):
        may_be_none.append("momentum")
    options = {k: v for k, v in options.items() if v is not None or k not in may_be_none}

    for key in options.keys() - IMPLEMENTATION:
        is_pytorchs = CLASSES[name] in _PYTORCHS.values()
        if key in ("beta1", "beta2") or (is_pytorchs and key in _RULES):
            options[key] = _RULES[key](key, options[key])
        elif is_pytorchs and isinstance(defaults.get(key), bool):
            options[key] = check.flag(key, options[key])
        elif is_pytorchs and (key == "eps2" or isinstance(defaults.get(key), int | float)):
            options[key] = check.non_negative(key, options[key])

    pairs = {"betas": ("beta1", "beta2")} | (
        {"eps": ("eps1", "eps2")} if name == "adafactor" else {}
    )
    for pair, halves in pairs.items():
        if pair in defaults:
            options[pair] = tuple(map(options.pop, halves, defaults[pair]))
    spelling = {_AS_IN_A_CONFIG.get(key, key): key for key in defaults}
    return {spelling[key]: value for key, value in options.items() if key in spelling}
