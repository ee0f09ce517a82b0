"""What the families of pairs share. Every case spells its options as Optax does."""

import importlib.util
import inspect
import pkgutil
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
import torch

import optax_ext
from parity_tests._optimizer import Case

Params = Mapping[str, torch.nn.Parameter]

# Each pair runs on all the awkward leaves at least once. Its other cases save time with these.
FEW_LEAVES: Mapping[str, Any] = {"leaves": {"tall": (6, 4), "zero": (5,), "tiny": (2, 3)}}
# Three packs and a leaf that is in none. Under `packed`'s mask, a pack's rows differ in decay.
_ALIKE_LEAVES: Mapping[str, tuple[int, ...]] = {
    **dict.fromkeys(("tall", "tall too", "zero"), (6, 4)),
    **dict.fromkeys(("bias", "bias too"), (5,)),
    **dict.fromkeys(("scalar", "scalar too"), ()),
    "wide": (3, 5),
}
# What an option is called by a PyTorch class that lacks Optax's name for it.
TORCH_NAMES = {
    "learning_rate": "lr",
    "b1": "beta1",
    "b3": "beta3",
    "batch_size": "bs",
    "eps": "e",
    "weight_decay": "weight_decay_rate",
    "total_steps": "t_total",
    "ends": "lr_ends",
}


def is_installed(name: str) -> bool:
    """Whether a package is there. It is not imported."""
    try:
        return importlib.util.find_spec(name) is not None
    except ModuleNotFoundError:
        return False


def defaults(function: Callable[..., Any]) -> dict[str, Any]:
    """Return the default of each parameter."""
    return {name: p.default for name, p in inspect.signature(function).parameters.items()}


def matrices(params: Mapping[str, Any]) -> dict[str, bool]:
    """A mask that both frameworks' parameters can be given to."""
    return {name: leaf.ndim >= 2 for name, leaf in params.items()}


MASKED_DECAY: dict[str, Any] = dict(weight_decay=0.1, weight_decay_mask=matrices)


def case(description: str, settings: Mapping[str, Any] | None = None, /, **options: Any) -> Case:
    return Case(description, options, settings=settings or {})


def float32_state(settings: Mapping[str, Any] = FEW_LEAVES, /, **options: Any) -> Case:
    """Only Optax has the option, so the bound allows for its rounding."""
    settings = {**settings, "min_tolerance": 1e-5}
    return case("float32 state", settings, **options, state_dtype="float32")


def packed(leaves: Mapping[str, Any] = _ALIKE_LEAVES, /, **options: Any) -> Case:
    """A case with `pack=True`, and a mask that tells leaves of one shape apart."""
    decay = dict(weight_decay=0.1, weight_decay_mask=lambda p: {k: "too" not in k for k in p})
    return case("packed", {"leaves": leaves}, **decay | options, pack=True)


def torch_arguments(
    kind: type, params: Params, weight_decay_mask: Any = None, **options: Any
) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """Turn Optax's options into the groups and the keywords of a PyTorch class."""
    known = defaults(kind)

    def renamed(key: str) -> str:
        return key if key in known else TORCH_NAMES.get(key, key)

    for key, halves in {"betas": ("b1", "b2"), "eps": ("eps1", "eps2")}.items():
        if key in known and options.keys() & halves:
            options[key] = tuple(map(options.pop, halves, known[key]))
    only_in_optax = "state_dtype", "like_torchao", "pack", "precision"
    options = {renamed(key): value for key, value in options.items() if key not in only_in_optax}
    if weight_decay_mask is None:
        return [{"params": list(params.values())}], options
    decays = weight_decay_mask(params)
    groups: list[dict[str, Any]] = [
        {"params": [p for key, p in params.items() if decays[key]]},
        {"params": [p for key, p in params.items() if not decays[key]], renamed("weight_decay"): 0},
    ]
    return groups, options


def torch_factory(name: str) -> Callable[..., Any]:
    """A pair's `make_torch`, for a class such as "torch.optim.SGD", which is imported on use.

    `ramp_steps` raises the rate from zero over that many steps.
    """

    def make(params: Params, ramp_steps: int = 0, **options: Any) -> Any:
        kind = pkgutil.resolve_name(name)
        groups, options = torch_arguments(kind, params, **options)
        optimizer = kind(groups, **options)
        if not ramp_steps:
            return optimizer
        ramp = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda t: min(1, t / ramp_steps))
        return optimizer, ramp

    return make


@jax.jit
def _refresh_hessian(state: optax.OptState, grads: optax.Updates) -> optax.OptState:
    return optax_ext.update_hessian(state, jax.tree.map(jnp.square, grads))


def hessian_every(period: int) -> dict[str, Any]:
    """Settings that feed the squared gradient to the Hessian, from step 0."""

    def torch_hook(step: int, optimizer: Any) -> None:
        if step % period == 0:
            optimizer.update_hessian()

    def optax_hook(step: int, grads: Any, state: Any, params: Any) -> tuple[Any, Any]:
        return grads, _refresh_hessian(state, grads) if step % period == 0 else state

    return {"torch_hook": torch_hook, "optax_hook": optax_hook}


def refused(base: Mapping[str, Any], /, **values: list[Any]) -> list[Case]:
    """Bad inputs, one for each value, whose error must name the option, a rule and the value."""
    spellings = {**TORCH_NAMES, "b1": r"betas\[0\]", "b2": r"betas\[1\]"}
    return [
        Case(
            rf"\b({option}|{spellings.get(option, option)}) must be .*{re.escape(str(value))}",
            {**base, option: value},
        )
        for option, bad in values.items()
        for value in bad
    ]
