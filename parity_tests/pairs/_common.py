"""What the pairs of optax_ext and torch_ref share. Cases spell their options as Optax does."""

import importlib.util
import inspect
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
import torch

import optax_ext
import torch_ref
from parity_tests._optimizer import Case

# Each pair runs on all the awkward leaves at least once. Its other cases save time with these.
FEW_LEAVES: Mapping[str, Any] = {"leaves": {"tall": (6, 4), "zero": (5,), "tiny": (2, 3)}}
# The Optax side rounds its state to float32, and PyTorch has no such option.
FLOAT32_STATE: Mapping[str, Any] = {**FEW_LEAVES, "min_tolerance": 1e-5}
# Three packs and a leaf that is in none. Under `some_leaves`, a pack's rows differ in their decay.
ALIKE_LEAVES: Mapping[str, tuple[int, ...]] = {
    **dict.fromkeys(("tall", "tall too", "zero"), (6, 4)),
    **dict.fromkeys(("bias", "bias too"), (5,)),
    **dict.fromkeys(("scalar", "scalar too"), ()),
    "wide": (3, 5),
}

TORCH_NAMES = {
    "learning_rate": "lr",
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


def matrices(params: Mapping[str, Any]) -> dict[str, bool]:
    """A mask that both frameworks' parameters can be given to."""
    return {name: leaf.ndim >= 2 for name, leaf in params.items()}


def some_leaves(params: Mapping[str, Any]) -> dict[str, bool]:
    """A mask that tells leaves of one shape apart."""
    return {name: "too" not in name for name in params}


def packed(leaves: Mapping[str, Any] = ALIKE_LEAVES, /, **options: Any) -> Case:
    """A case with `pack=True`, which PyTorch's side does not get, and masked decay."""
    decay = dict(weight_decay=0.1, weight_decay_mask=some_leaves)
    return Case("packed", {**decay, **options, "pack": True}, settings={"leaves": leaves})


def torch_arguments(
    name: str,
    params: Mapping[str, torch.Tensor],
    weight_decay_mask: Callable[[Any], Mapping[str, bool]] | None = None,
    state_dtype: Any = None,
    pack: bool = False,
    **options: Any,
) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """Turn Optax's options into the groups and keywords of the torch_ref class `name`."""
    known = inspect.signature(getattr(torch_ref, name)).parameters

    def renamed(key: str) -> str:
        return key if key in known else TORCH_NAMES.get(key, key)

    options = {renamed(key): value for key, value in options.items()}
    if "betas" in known:
        b1, b2 = known["betas"].default
        options["betas"] = options.pop("b1", b1), options.pop("b2", b2)
    if weight_decay_mask is None:
        return [{"params": list(params.values())}], options
    decays = weight_decay_mask(params)
    groups: list[dict[str, Any]] = [
        {"params": [p for key, p in params.items() if decays[key]]},
        {"params": [p for key, p in params.items() if not decays[key]], renamed("weight_decay"): 0},
    ]
    return groups, options


def torch_factory(name: str) -> Callable[..., Any]:
    """A pair's `make_torch`. `ramp_steps` raises the rate from zero over that many steps."""

    def make(params: Mapping[str, torch.Tensor], ramp_steps: int = 0, **options: Any) -> Any:
        groups, options = torch_arguments(name, params, **options)
        optimizer = getattr(torch_ref, name)(groups, **options)
        if not ramp_steps:
            return optimizer
        ramp = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda t: min(1, t / ramp_steps))
        return optimizer, ramp

    return make


def optax_factory(factory: Callable[..., Any]) -> Callable[..., Any]:
    """A pair's `make_optax`, with the same `ramp_steps`. Only PyTorch reads `foreach`."""

    def make(ramp_steps: int = 0, foreach: bool | None = None, **options: Any) -> Any:
        if ramp_steps:
            peak = options.pop("learning_rate", None)
            if peak is None:
                peak = inspect.signature(factory).parameters["learning_rate"].default
            options["learning_rate"] = lambda t: peak * jnp.minimum(1, t.astype(float) / ramp_steps)
        return factory(**options)

    return make


def optimizer_and_scheduler(params: Mapping[str, Any], config: Mapping[str, Any]) -> Any:
    """What torch_ref's factories build from a config."""
    optimizer = torch_ref.get_optimizer(torch.nn.ParameterDict(params), config)
    return optimizer, torch_ref.get_scheduler(optimizer, config)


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


def refused(base: Mapping[str, Any] | None = None, /, **values: list[Any]) -> list[Case]:
    """Bad inputs, one for each value, whose error must name the option, a rule and the value."""
    spellings = {**TORCH_NAMES, "b1": r"betas\[0\]", "b2": r"betas\[1\]"}
    return [
        Case(
            rf"\b({option}|{spellings.get(option, option)}) must be .*{re.escape(str(value))}",
            {**(base or {}), option: value},
        )
        for option, bad in values.items()
        for value in bad
    ]


NEGATIVE = [-0.1, math.nan, math.inf, "0.1"]
NOT_A_BETA = [-0.1, 1.0, math.nan]
NOT_A_FLAG = ["false"]
ADAM_LIKE: dict[str, list[Any]] = dict(
    learning_rate=NEGATIVE, b1=NOT_A_BETA, b2=NOT_A_BETA, weight_decay=NEGATIVE, rounding=["up"]
)
