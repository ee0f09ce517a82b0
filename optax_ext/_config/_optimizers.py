"""The optimizers that a config can name, and the options that it can give each."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import optax

from optax_ext import torch_optim
from optax_ext._adafactor_bv import adafactor_bv
from optax_ext._adamw_scale import adamw_scale
from optax_ext._leaves import PyTree
from optax_ext._lion import lion
from optax_ext._masks import decay_mask
from optax_ext._prodigy import prodigy
from optax_ext._sophia import sophia, sophia_g
from optax_ext._xadam import xadam

_TWINS = (
    *("adamw", "adam", "sgd", "adamax", "nadam", "radam", "rmsprop", "adagrad", "adadelta"),
    *("adafactor", "muon"),
)
FACTORIES: dict[str, Callable[..., optax.GradientTransformationExtraArgs]] = {
    **{name: getattr(torch_optim, name) for name in _TWINS},
    "adamw_scale": adamw_scale,
    "lion": lion,
    "sophia": sophia,
    "sophia_g": sophia_g,
    "sam_adamw": torch_optim.adamw,
    "prodigy": prodigy,
    "adafactor_bv": adafactor_bv,
    "xadam": xadam,
}
TRAINER_NAMES = ("adamw_torch", "adamw_torch_fused", "adamw_torch_8bit")
# Names that also ask for 8-bit state.
TORCHAO_NAMES = {
    "adamw_torch_8bit": "adamw",
    "torchao.optim.adamw8bit": "adamw",
    "torchao.optim.adam8bit": "adam",
}
ARGUMENT_NAMES = {"beta1": "b1", "beta2": "b2", "beta3": "b3"}
# These say how to compute a step, not which step. A side that has no such option skips it.
MECHANICS = (
    *("foreach", "fused", "capturable", "differentiable", "fsdp_in_use", "rank"),
    *("state_dtype", "axis_name"),
)


def optimizer_name(value: Any) -> str | None:
    """Our name for what a config calls an optimizer. An unknown name is only lower-cased."""
    if not isinstance(value, str):
        return None
    name = value.lower()
    if name.removeprefix("torch.optim.") in _TWINS:
        return name.removeprefix("torch.optim.")
    return "adamw" if name in TRAINER_NAMES else TORCHAO_NAMES.get(name, name)


def shared_options(name: str) -> set[str]:
    """The options that this optimizer has in both frameworks, as a config spells them."""
    spelling = {argument: key for key, argument in ARGUMENT_NAMES.items()}
    options = {spelling.get(key, key) for key in inspect.signature(FACTORIES[name]).parameters}
    options |= {"sam_adamw": {"rho", "adaptive"}, "muon": {"beta1", "beta2"}}.get(name, set())
    return options - {
        "learning_rate",
        "mask",
        "weight_decay_mask",
        "pack",
        "like_torchao",
        *MECHANICS,
    }


def one_sided_options(name: str) -> dict[str, str]:
    """The options that change the steps, and that only the named framework has."""
    in_pytorch = ("warmup", "t_total", "schedule", "lr_ends") if name == "xadam" else ()
    return {"weight_decay_mask": "Optax"} | dict.fromkeys(in_pytorch, "PyTorch")


def muon_with_adamw(
    schedule: optax.Schedule, b1: float = 0.9, b2: float = 0.999, **options: Any
) -> optax.GradientTransformationExtraArgs:
    """Muon for the matrices that decay, and AdamW at the same rate for every other leaf."""

    def labels(params: PyTree) -> PyTree:
        return jax.tree.map(
            lambda p, decays: "muon" if decays and p.ndim == 2 else "adamw",
            params,
            decay_mask(params),
        )

    shared = ("weight_decay", "weight_decay_mask", "eps", "state_dtype")
    for_adamw = {key: options[key] for key in shared if key in options}
    for_adamw.setdefault("weight_decay", 0.1)  # Muon's default.
    groups = {
        "muon": torch_optim.muon(schedule, **options),
        "adamw": torch_optim.adamw(schedule, b1=b1, b2=b2, **for_adamw),
    }
    return optax.partition(groups, labels)
