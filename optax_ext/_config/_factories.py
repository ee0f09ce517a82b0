"""The Optax transformation and the schedule that a recipe describes."""

import inspect
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import optax

from _optax_ext_common.config import IMPLEMENTATION, OPTIONS, Recipe, options_of, read_recipe
from optax_ext import torch_optim
from optax_ext._adafactor_bv import adafactor_bv
from optax_ext._adamw_scale import adamw_scale
from optax_ext._core import PyTree, decay_mask, refusing_stacks
from optax_ext._lion import lion
from optax_ext._prodigy import prodigy
from optax_ext._sam import sam
from optax_ext._sophia import sophia, sophia_g
from optax_ext._torchao import with_torchaos_state
from optax_ext._xadam import xadam

Transformation: TypeAlias = optax.GradientTransformationExtraArgs
FACTORIES: dict[str, Callable[..., Transformation]] = {
    **{name: getattr(torch_optim, name) for name in OPTIONS if name in torch_optim.__all__},
    **{x.__name__: x for x in (adamw_scale, lion, sophia, sophia_g, prodigy, adafactor_bv, xadam)},
    "sam_adamw": torch_optim.adamw,
}
_ARGUMENT_NAMES = {"beta1": "b1", "beta2": "b2", "beta3": "b3"}


def get_optimizer(config: Any) -> optax.GradientTransformationExtraArgs:
    """The optimizer that a config names, with its clipping, its schedule and `decay_mask`.

    Args:
        config: A mapping or an object with attributes. `optimizer` is adamw_scale, lion, sophia,
            sophia_g, sam_adamw, prodigy, adafactor_bv, xadam or an optimizer of `torch_optim`.
            `beta1`, `beta2`, `eps` and `weight_decay` are its options, and `optimizer_kwargs`
            gives any other. `max_grad_norm` clips the gradient, and adds no state. `get_schedule`
            reads the rest. Letter case does not matter, numbers may be strings, and spellings
            such as `lr` and `betas` are read.

    Raises:
        ValueError: For a key that looks like an optimizer or schedule setting and is not followed,
            and for the arguments of Hugging Face's Trainer. Other keys are ignored.

    >>> tx = get_optimizer({"optimizer": "Lion", "learning_rate": "1e-3"})
    >>> type(tx.init([1.0, 2.0])).__name__
    'LionState'
    """
    return build_optimizer(read_recipe(config))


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
    return _schedule(read_recipe(config, needs_optimizer=False))


def build_optimizer(recipe: Recipe, *, like_torchao: bool = False) -> Transformation:
    """`like_torchao` rounds 8-bit state as torchao does, for a comparison with its classes."""
    name, schedule, options = recipe["optimizer"], _schedule(recipe), _arguments(recipe)
    factory, axis_name = FACTORIES[name], options_of(recipe).get("axis_name")
    sam_keys = options.keys() & {"rho", "adaptive"} if name == "sam_adamw" else set()
    for_sam = {key: options.pop(key) for key in sam_keys}
    if name == "adamw_scale":  # One norm for the leaves that decay, and one for the rest.
        groups = {
            "decay": factory(schedule, **options),
            "no_decay": factory(schedule, **options | {"weight_decay": 0.0}),
        }
        tx = optax.partition(groups, _decay_labels)
    elif name in ("adam", "adamw") and options.get("state_dtype") == "8bit":
        del options["state_dtype"]
        tx = with_torchaos_state(factory, schedule, **options, like_torchao=like_torchao)
    elif name == "muon":
        tx = _muon_with_adamw(schedule, **options)
    else:
        tx = factory(schedule, **options)
    if name in ("muon", "adafactor", "adafactor_bv"):
        tx = refusing_stacks(name, tx)
    if "max_grad_norm" in recipe:
        tx = _after(torch_optim.clip_grad_norm(recipe["max_grad_norm"], axis_name=axis_name), tx)
    return sam(tx, **for_sam, axis_name=axis_name) if name == "sam_adamw" else tx


def peak_rate(recipe: Recipe) -> float:
    """The rate at the end of the warm-up."""
    name = recipe.get("optimizer")
    if "learning_rate" in recipe:
        return 0.3 * recipe["learning_rate"] if name == "lion" else float(recipe["learning_rate"])
    if name is None or name == "xadam":
        raise ValueError(f"config needs a learning_rate: optimizer={name!r} has no default")
    return inspect.signature(FACTORIES[name]).parameters["learning_rate"].default


def _arguments(recipe: Recipe) -> dict[str, Any]:
    """The recipe's options under the factory's names."""
    name = recipe["optimizer"]
    accepted = {*OPTIONS[name], *inspect.signature(FACTORIES[name]).parameters}
    arguments: dict[str, Any] = {"weight_decay_mask": decay_mask}
    for key, value in options_of(recipe).items():
        if key in accepted:
            arguments[_ARGUMENT_NAMES.get(key, key)] = value
        elif key not in IMPLEMENTATION:
            raise ValueError(f"{name} has no option {key} in Optax, so leave it out of the config")
    return arguments


def _schedule(recipe: Recipe) -> optax.Schedule:
    peak, warmup = peak_rate(recipe), recipe.get("warmup_steps", 0)
    span, kwargs = recipe.get("total_steps", 0) - warmup, recipe.get("lr_scheduler_kwargs", {})
    match recipe.get("lr_scheduler"):
        case "cosine":
            after = torch_optim.cosine_annealing_lr(peak, span, eta_min=kwargs.get("eta_min", 0))
        case "linear":
            after = torch_optim.linear_lr(peak, start_factor=1, end_factor=0.1, total_iters=span)
        case "polynomial":
            after = torch_optim.polynomial_lr(peak, total_iters=span, power=kwargs.get("power", 1))
        case _:
            after = torch_optim.constant_lr(peak, factor=1.0)
    if not warmup:
        return after
    ramp = torch_optim.linear_lr(peak, start_factor=1e-8, total_iters=warmup)
    return torch_optim.sequential_lr([ramp, after], [warmup])


def _decay_labels(params: PyTree) -> PyTree:
    return jax.tree.map(lambda decays: "decay" if decays else "no_decay", decay_mask(params))


def _muon_with_adamw(
    schedule: optax.Schedule, b1: float = 0.9, b2: float = 0.999, **options: Any
) -> Transformation:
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


def _after(clip: Transformation, tx: Transformation) -> Transformation:
    """Unlike `optax.chain`, this leaves the state as it is, so checkpoints load with or without."""

    def update(grads: PyTree, state: Any, params: PyTree = None, **extra: Any) -> Any:
        return tx.update(clip.update(grads, optax.EmptyState())[0], state, params, **extra)

    return tx._replace(update=update)
