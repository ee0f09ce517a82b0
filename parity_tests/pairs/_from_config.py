"""The pair for a config in each of the two formats, with the recipe in words."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from _optax_ext_common.config import (
    Arguments,
    is_for_trainer,
    options_of,
    read_arguments,
    read_recipe,
    setting_of,
)
from optax_ext import _config
from optax_ext.huggingface import build_optimizer, lengths, optimizer_options
from parity_tests._optimizer import LARGE_LEAVES, LEAVES, Arrays, Case, Pair, bowl, starting_point
from parity_tests._report import counted

from . import _trainer, torchao
from ._common import hessian_every
from .config import optimizer_and_scheduler

# With matrices that only their names exempt from decay.
_LEAVES = {**LEAVES, "LayerNorm_scale": (2, 3), "position_bias": (3, 2)}
_FLOATS = ("learning_rate", "adam_beta1", "adam_beta2", "adam_epsilon", "weight_decay")
_EIGHT_BIT = "checked with torchao's rounding of the state"


def pair_from_config(config: Mapping[Any, Any], total_steps: int | None) -> tuple[Pair, str]:
    """Return the pair, and the recipe in words."""
    return (_trainer_pair if is_for_trainer(config) else _our_pair)(config, total_steps)


def _our_pair(config: Mapping[Any, Any], total_steps: int | None) -> tuple[Pair, str]:
    """What the two `get_optimizer`s build, with Hessian updates or a closure if it needs them."""
    config = {**config, "--total-steps": total_steps}  # It is read as one more spelling.
    recipe = read_recipe(config)
    name, has_eight_bits = recipe["optimizer"], options_of(recipe).get("state_dtype") == "8bit"
    tx = _config.build_optimizer(recipe, like_torchao=True)
    if has_eight_bits and name in ("adam", "adamw"):
        _require_torchao()
    make_torch = partial(optimizer_and_scheduler, config=config)
    optimizer, _ = make_torch({"weight": torch.nn.Parameter(torch.zeros(2, 2))})
    leaves = _LEAVES | LARGE_LEAVES if has_eight_bits else _LEAVES
    settings = _settings(leaves, recipe.get("total_steps"), recipe.get("max_grad_norm", 0))
    if name == "sam_adamw":
        settings["closure"] = True
    if name.startswith("sophia"):
        settings |= hessian_every(5)

    shown = options_of(recipe) | {"lr_scheduler": recipe.get("lr_scheduler", "constant")}
    shown |= recipe.get("lr_scheduler_kwargs", {})
    shown |= {k: recipe[k] for k in ("warmup_steps", "total_steps", "max_grad_norm") if k in recipe}
    parts = [f"{name} at a peak rate of {_config.peak_rate(recipe):g}"]
    parts += [f"{key} {value}" for key, value in sorted(shown.items())]
    if has_eight_bits:
        parts.append(_EIGHT_BIT)
    summary = ", ".join(parts) + _ignored(sum(not setting_of(key) for key in config))
    return Pair(make_torch, tx, cases=[Case(type(optimizer).__name__)], settings=settings), summary


def _trainer_pair(config: Mapping[Any, Any], total_steps: int | None) -> tuple[Pair, str]:
    """What Hugging Face's Trainer builds, and its twin."""
    arguments = read_arguments(config, is_file=True)
    options = optimizer_options(arguments)
    warmup, total = lengths(arguments, total_steps, "--total-steps")
    tx = build_optimizer(arguments, warmup, total, like_torchao=True)
    if missing := _trainer.missing_packages():
        raise ValueError(f"it is for Hugging Face's Trainer, so the check needs {missing}")
    leaves = dict(_trainer.LEAVES)
    if arguments.optimizer == "adamw_torch_8bit":
        _require_torchao()
        leaves["h.0.mlp.weight"] = torchao.LEAVES["tall"]
    args = _for_trainer(arguments, total)
    make_torch = partial(_trainer.trainer_objects, args=args, total_steps=total)
    settings = _settings(leaves, total, arguments["max_grad_norm"])
    summary = _trainer_summary(arguments, options, warmup, total) + _ignored(arguments.unrelated)
    return Pair(make_torch, tx, cases=[Case("Trainer")], settings=settings), summary


def _require_torchao() -> None:
    if torchao.NEEDS:
        raise ValueError(f"it has 8-bit state, so the check needs {torchao.NEEDS}")


def _ignored(count: int) -> str:
    return f"; {counted(count, 'unrelated key')} ignored" if count else ""


def _settings(leaves: Mapping[str, Any], total: int | None, limit: float) -> dict[str, Any]:
    """Options of `compare`. With clipping, the norm swings from a third of the limit to thrice."""
    rng = np.random.default_rng(0)
    plain = bowl(starting_point(leaves, rng), rng)

    def gradients(params: Arrays, step: int) -> Arrays:
        grads = plain(params, step)
        norm = math.hypot(*map(np.linalg.norm, grads.values()))
        return {name: g * (limit * 3 ** math.cos(step) / norm) for name, g in grads.items()}

    settings: dict[str, Any] = {"leaves": leaves, "named": True}
    if total:
        settings["horizon"] = total
    if 0 < limit < math.inf:
        settings["gradients"] = gradients
    return settings


def _for_trainer(arguments: Arguments, total: int | None) -> dict[str, Any]:
    """Only what the file gives, so that the defaults and the warm-up are the Trainer's own."""
    args = {key: float(x) if key in _FLOATS else x for key, x in arguments.given.items()}
    args |= {key: str(args[key]).lower() for key in ("optim", "lr_scheduler_type") if key in args}
    args["lr_scheduler_kwargs"] = arguments.scheduler_kwargs
    args.pop("deepspeed", None)  # The reader has found that it leaves the steps as they are.
    # The rest is what transformers 4 does otherwise.
    if arguments.is_version_4:
        args.pop("optim_args", None)
    if args.pop("adafactor", False):
        args["optim"] = "adafactor"
    if (ratio := args.pop("warmup_ratio", 0)) and not args.get("warmup_steps"):
        args["warmup_steps"] = ratio if ratio < 1 else total or 0
    return args


def _trainer_summary(
    arguments: Arguments, options: dict[str, Any], warmup: int, total: int | None
) -> str:
    name, limit = arguments.scheduler, arguments["max_grad_norm"]
    kwargs, followed = arguments.scheduler_kwargs or {}, options.keys() - {"weight_decay"}
    ignored = [f"{key} in optim_args" for key in arguments.optim_args if key not in followed]
    if name.startswith("constant"):
        ignored, kwargs = [*ignored, *kwargs], {}
    if name == "constant":
        ignored += [key for key in ("warmup_steps", "warmup_ratio") if arguments[key]]
        warmup = 0
    elif arguments["warmup_steps"] and arguments["warmup_ratio"]:
        ignored.append("warmup_ratio")
    parts = [
        f"the Trainer's {arguments.optimizer} at a peak rate of {arguments['learning_rate']:g}",
        *(f"{key} {value}" for key, value in options.items()),
        f"max_grad_norm {limit:g}" if limit > 0 else "no clipping",
        f"lr_scheduler_type {name}",
        *(f"{key} {value}" for key, value in sorted(kwargs.items())),
        f"{warmup} steps of warm-up" + (f" in {total}" if total else ""),
    ]
    if arguments.optimizer == "adamw_torch_8bit":
        parts.append(_EIGHT_BIT)
    if (batches := arguments["gradient_accumulation_steps"]) > 1:
        parts.append(f"each step on {batches} accumulated batches")
    return ", ".join(parts) + (f"; the Trainer ignores {', '.join(ignored)}" if ignored else "")
