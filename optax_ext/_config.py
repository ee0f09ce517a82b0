"""An optimizer and its schedule from a training config."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import optax

from optax_ext._adafactor_bv import adafactor_bv
from optax_ext._adamw_scale import adamw_scale
from optax_ext._config_values import read_keys
from optax_ext._leaves import PyTree
from optax_ext._lion import lion
from optax_ext._masks import decay_mask
from optax_ext._options import choice, integer, number
from optax_ext._prodigy import prodigy
from optax_ext._sam import sam
from optax_ext._sophia import sophia, sophia_g
from optax_ext._xadam import xadam
from optax_ext.torch_optim import (
    adamw,
    constant_lr,
    cosine_annealing_lr,
    linear_lr,
    polynomial_lr,
    sequential_lr,
)

_FACTORIES: dict[str, Callable[..., optax.GradientTransformationExtraArgs]] = {
    "adamw": adamw,
    "adamw_scale": adamw_scale,
    "lion": lion,
    "sophia": sophia,
    "sophia_g": sophia_g,
    "sam_adamw": adamw,
    "prodigy": prodigy,
    "adafactor_bv": adafactor_bv,
    "xadam": xadam,
}
_SCHEDULERS = ("cosine", "linear", "polynomial", "constant", "none")
KEYS = (
    *("optimizer", "learning_rate", "beta1", "beta2", "eps", "weight_decay", "optimizer_kwargs"),
    *("lr_scheduler", "warmup_steps", "total_steps", "lr_scheduler_kwargs"),
)
_FROM_PYTORCH = {
    "beta1": "b1",
    "beta2": "b2",
    "beta3": "b3",
    "e": "eps",
    "weight_decay_rate": "weight_decay",
    "bs": "batch_size",
}


def get_optimizer(config: Any) -> optax.GradientTransformationExtraArgs:
    """The optimizer that a config names, with its schedule and `decay_mask`.

    Args:
        config: A mapping or an object with attributes. `optimizer` is one of adamw, adamw_scale,
            lion, sophia, sophia_g, sam_adamw, prodigy, adafactor_bv and xadam. `beta1`, `beta2`,
            `eps` and `weight_decay` go to an optimizer that has them, and `optimizer_kwargs`
            gives any other option. `get_schedule` reads the rest. Other keys are ignored, letter
            case does not matter, and numbers may be strings.

    >>> tx = get_optimizer({"optimizer": "Lion", "learning_rate": "1e-3"})
    >>> type(tx.init([1.0, 2.0])).__name__
    'LionState'
    """
    values = _read(config)
    name = choice("optimizer", values.get("optimizer"), _FACTORIES)
    factory = _FACTORIES[name]
    accepted = set(inspect.signature(factory).parameters) - {"learning_rate"}
    options: dict[str, Any] = {"weight_decay_mask": decay_mask}
    for key in ("beta1", "beta2", "eps", "weight_decay"):
        if key in values and (option := _FROM_PYTORCH.get(key, key)) in accepted:
            interval = "[0, 1)" if key.startswith("beta") else "[0, inf)"
            options[option] = number(key, values[key], interval)
    for_sam = {"rho", "adaptive", "axis_name"} if name == "sam_adamw" else set()
    options |= _optimizer_kwargs(values.get("optimizer_kwargs", {}), accepted | for_sam)
    sam_options = {key: options.pop(key) for key in for_sam if key in options}

    schedule = get_schedule(config)
    if name == "adamw_scale":  # One norm for the leaves that decay, and one for the rest.
        groups = {
            "decay": factory(schedule, **options),
            "no_decay": factory(schedule, **options | {"weight_decay": 0.0}),
        }
        return optax.partition(groups, _decay_labels)
    tx = factory(schedule, **options)
    return sam(tx, **sam_options) if for_sam else tx


def get_schedule(config: Any) -> optax.Schedule:
    """The learning rate that a config describes: a linear warm-up, then a decay.

    Args:
        config: As for `get_optimizer`. The peak is `learning_rate` (times 0.3 for lion), or the
            optimizer's default. `lr_scheduler` is cosine, linear (down to a tenth), polynomial,
            or constant, the default. It begins after `warmup_steps` and ends at `total_steps`.
            `lr_scheduler_kwargs` may hold `eta_min` for cosine and `power` for polynomial.

    >>> float(get_schedule({"learning_rate": 1, "lr_scheduler": "polynomial", "total_steps": 4})(1))
    0.75
    """
    values = _read(config)
    name = choice("lr_scheduler", values.get("lr_scheduler", "constant"), _SCHEDULERS)
    base = _base_rate(values)
    warmup = integer("warmup_steps", values.get("warmup_steps", 0), 0)
    kwargs = read_keys("lr_scheduler_kwargs", values.get("lr_scheduler_kwargs", {}))
    kwargs = _given(_known("lr_scheduler_kwargs", kwargs, {"eta_min", "power"}))
    eta = number("eta_min", kwargs.get("eta_min", 0.0), "[0, inf)")
    power = number("power", kwargs.get("power", 1.0), "[0, inf)")
    if name in ("constant", "none"):
        after = constant_lr(base, factor=1.0)
    else:
        total = integer("total_steps", values.get("total_steps"), 0)
        if (span := total - warmup) <= 0:
            raise ValueError(f"total_steps must be above warmup_steps, {warmup}, got {total}")
        after = {
            "cosine": cosine_annealing_lr(base, span, eta_min=eta),
            "linear": linear_lr(base, start_factor=1.0, end_factor=0.1, total_iters=span),
            "polynomial": polynomial_lr(base, total_iters=span, power=power),
        }[name]
    if not warmup:
        return after
    return sequential_lr([linear_lr(base, start_factor=1e-8, total_iters=warmup), after], [warmup])


def ignored_keys(source: object, config: Mapping[Any, Any]) -> str | None:
    """A line for the user that lists the keys of a config that the factories do not read."""
    ignored = [str(key) for key in config if str(key).strip().lower() not in KEYS]
    return f"Ignored in {source}: {', '.join(ignored)}" if ignored else None


def _read(config: Any) -> dict[str, Any]:
    return _given(read_keys("config", config, KEYS))


def _given(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def _base_rate(values: dict[str, Any]) -> float:
    name = choice("optimizer", values["optimizer"], _FACTORIES) if "optimizer" in values else None
    if "learning_rate" in values:
        rate = float(number("learning_rate", values["learning_rate"], "[0, inf)"))
        return 0.3 * rate if name == "lion" else rate
    if name in (None, "xadam"):
        raise ValueError(f"config needs a learning_rate: optimizer={name!r} has no default")
    return inspect.signature(_FACTORIES[str(name)]).parameters["learning_rate"].default


def _optimizer_kwargs(source: Any, accepted: set[str]) -> dict[str, Any]:
    kwargs = {_FROM_PYTORCH.get(k, k): v for k, v in read_keys("optimizer_kwargs", source).items()}
    if "betas" in kwargs:
        betas = kwargs.pop("betas")
        if not isinstance(betas, tuple) or len(betas) != 2:
            raise ValueError(f"betas must be two numbers, got {betas!r}")
        kwargs["b1"], kwargs["b2"] = betas
    return _known("optimizer_kwargs", kwargs, accepted)


def _known(name: str, kwargs: dict[str, Any], accepted: set[str]) -> dict[str, Any]:
    if unknown := sorted(set(kwargs) - accepted):
        raise ValueError(f"{name} may hold {', '.join(sorted(accepted))}, got {', '.join(unknown)}")
    return kwargs


def _decay_labels(params: PyTree) -> PyTree:
    return jax.tree.map(lambda decays: "decay" if decays else "no_decay", decay_mask(params))
