"""An optimizer and its schedule from a training config.

`_config_recipe` turns a config in any spelling into one in ours. This file builds from that.
"""

import inspect
import re
from typing import Any

import jax
import optax

from optax_ext._config._optimizers import (
    ARGUMENT_NAMES,
    FACTORIES,
    MECHANICS,
    muon_with_adamw,
    one_sided_options,
    shared_options,
)
from optax_ext._config._recipe import SCHEDULERS, Recipe, is_eight_bit, read_recipe
from optax_ext._leaves import PyTree
from optax_ext._masks import decay_mask
from optax_ext._options import choice, integer, number
from optax_ext._paths import by_path
from optax_ext._sam import sam
from optax_ext._stacks import apparent_stacks
from optax_ext._torchao import with_torchaos_state
from optax_ext.torch_optim import (
    constant_lr,
    cosine_annealing_lr,
    linear_lr,
    polynomial_lr,
    sequential_lr,
)


def get_optimizer(config: Any) -> optax.GradientTransformationExtraArgs:
    """The optimizer that a config names, with its schedule and `decay_mask`.

    Args:
        config: A mapping or an object with attributes. `optimizer` is adamw_scale, lion, sophia,
            sophia_g, sam_adamw, prodigy, adafactor_bv, xadam or an optimizer of `torch_optim`.
            `beta1`, `beta2`, `eps` and `weight_decay` go to an optimizer that has them, and
            `optimizer_kwargs` gives any other option. `get_schedule` reads the rest. Letter case
            does not matter, numbers may be strings, spellings such as `lr` and `betas` are read,
            and the settings may be in a section.

    Warns:
        UserWarning: Names each key that looks like an optimizer or schedule setting and is not
            followed. Other keys are ignored.

    >>> tx = get_optimizer({"optimizer": "Lion", "learning_rate": "1e-3"})
    >>> type(tx.init([1.0, 2.0])).__name__
    'LionState'
    """
    recipe = read_recipe(config)
    tx = build_optimizer(recipe)
    recipe.warn()
    return tx


def get_schedule(config: Any) -> optax.Schedule:
    """The learning rate that a config describes: a linear warm-up, then a decay.

    Args:
        config: As for `get_optimizer`. The peak is `learning_rate` (times 0.3 for lion), or the
            optimizer's default. `lr_scheduler` is cosine, linear (down to a tenth), polynomial,
            or constant, the default. It begins after `warmup_steps` and ends at `total_steps`.
            `lr_scheduler_kwargs` may hold `eta_min` for cosine and `power` for polynomial.

    Warns:
        UserWarning: As `get_optimizer` does, but not of the optimizer's own options.

    >>> float(get_schedule({"learning_rate": 1, "lr_scheduler": "polynomial", "total_steps": 4})(1))
    0.75
    """
    recipe = read_recipe(config)
    schedule = _schedule(recipe.settings)
    recipe.warn(options=False)
    return schedule


def build_optimizer(recipe: Recipe) -> optax.GradientTransformationExtraArgs:
    """`get_optimizer`, for a caller that reports what is not followed in its own way."""
    if recipe.sections:
        raise ValueError(
            f"config names an optimizer in each of {', '.join(sorted(recipe.sections))}: "
            "pass one section"
        )
    name = _name(recipe.settings)
    options, schedule = _options(name, recipe.settings), _schedule(recipe.settings)
    factory = FACTORIES[name]
    if name == "adamw_scale":  # One norm for the leaves that decay, and one for the rest.
        groups = {
            "decay": factory(schedule, **options),
            "no_decay": factory(schedule, **options | {"weight_decay": 0.0}),
        }
        return optax.partition(groups, _decay_labels)
    if name == "sam_adamw":
        for_sam = {k: options.pop(k) for k in ("rho", "adaptive", "axis_name") if k in options}
        return sam(factory(schedule, **options), **for_sam)
    if name in ("adam", "adamw") and is_eight_bit(options.get("state_dtype")):
        del options["state_dtype"]
        return with_torchaos_state(factory, schedule, **options)
    tx = muon_with_adamw(schedule, **options) if name == "muon" else factory(schedule, **options)
    return _refusing_stacks(name, tx) if name in ("muon", "adafactor", "adafactor_bv") else tx


def _refusing_stacks(
    name: str, tx: optax.GradientTransformationExtraArgs
) -> optax.GradientTransformationExtraArgs:
    """For an optimizer that would take a stack of layers for one of PyTorch's tensors."""

    def init(params: PyTree) -> Any:
        leaves = by_path(params)
        if stacked := [path for path in apparent_stacks(params) if leaves[path].ndim > 2]:
            raise ValueError(
                f"{min(stacked)} holds stacked layers, but {name} must see each layer alone, as "
                "in PyTorch. Name them, as in optax_ext.per_layer(tx, stack={'layers': 0})"
            )
        return tx.init(params)

    return tx._replace(init=init)


def peak_rate(settings: dict[str, Any]) -> float:
    """The rate at the end of the warm-up."""
    name = _name(settings) if "optimizer" in settings else None
    if "learning_rate" in settings:
        rate = float(number("learning_rate", settings["learning_rate"], "[0, inf)"))
        return 0.3 * rate if name == "lion" else rate
    if name is None or name == "xadam":
        raise ValueError(f"config needs a learning_rate: optimizer={name!r} has no default")
    return inspect.signature(FACTORIES[name]).parameters["learning_rate"].default


def _name(settings: dict[str, Any]) -> str:
    if settings.get("optimizer") == "adamwscale":
        raise ValueError(
            "optimizer must be one that we have, got 'adamwscale', which is nanoT5's. "
            "Our adamw_scale is another algorithm"
        )
    if re.search(r"[48]bit|fp8", name := str(settings.get("optimizer"))):
        raise ValueError(
            f"optimizer must be one that we have, got {name!r}, whose low-bit state has no twin. "
            "The nearest is adamw_torch_8bit, or another optimizer with state_dtype: 8bit"
        )
    return choice("optimizer", settings.get("optimizer"), FACTORIES)


def _options(name: str, settings: dict[str, Any]) -> dict[str, Any]:
    """The factory's keywords."""
    shared, one_sided = shared_options(name), one_sided_options(name)
    kwargs = settings.get("optimizer_kwargs", {})
    if unknown := sorted(set(kwargs) - {*shared, *one_sided, *MECHANICS}):
        raise ValueError(
            f"optimizer_kwargs for {name} may hold {', '.join(sorted(shared))}, "
            f"got {', '.join(unknown)}"
        )
    options: dict[str, Any] = {"weight_decay_mask": decay_mask}
    for key in ("beta1", "beta2", "eps", "weight_decay"):
        if key in settings:
            options[key] = number(key, settings[key], "[0, 1)" if "beta" in key else "[0, inf)")
    accepted = {*shared, *inspect.signature(FACTORIES[name]).parameters}
    accepted |= {"axis_name"} if name == "sam_adamw" else set()
    for key in accepted & set(kwargs):
        is_a_name = isinstance(kwargs[key], str) and key != "axis_name"
        options[key] = kwargs[key].lower() if is_a_name else kwargs[key]
    return {ARGUMENT_NAMES.get(key, key): value for key, value in options.items()}


def _schedule(settings: dict[str, Any]) -> optax.Schedule:
    name = choice("lr_scheduler", settings.get("lr_scheduler", "constant"), SCHEDULERS)
    base = peak_rate(settings)
    warmup = integer("warmup_steps", settings.get("warmup_steps", 0), 0)
    kwargs = settings.get("lr_scheduler_kwargs", {})
    eta = number("eta_min", kwargs.get("eta_min", 0.0), "[0, inf)")
    power = number("power", kwargs.get("power", 1.0), "[0, inf)")
    if name == "constant":
        after = constant_lr(base, factor=1.0)
    else:
        if "total_steps" not in settings:
            raise ValueError(f"total_steps is required by lr_scheduler {name!r}")
        total = integer("total_steps", settings["total_steps"], 0)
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


def _decay_labels(params: PyTree) -> PyTree:
    return jax.tree.map(lambda decays: "decay" if decays else "no_decay", decay_mask(params))
