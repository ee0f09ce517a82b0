"""The pair for a config in the spelling of Hugging Face's Trainer: the Trainer and its twin."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from optax_ext._config._keys import OPTIMIZER_KEYS, TABLES, squash
from optax_ext.huggingface._arguments import Arguments, read_arguments
from optax_ext.huggingface._optimizer import build_optimizer, optimizer_options
from parity_tests._extras import require
from parity_tests._optimizer._pair import Case, Pair
from parity_tests._optimizer._problem import Arrays, Gradients, bowl, starting_point

# Keys of the Trainer, TRL and LLaMA-Factory that few other trainers have.
_MARKS = {
    *("lrschedulertype", "numtrainepochs", "perdevicetrainbatchsize", "optimargs"),
    *("modelnameorpath", "finetuningtype"),
}
_FLOATS = ("learning_rate", "adam_beta1", "adam_beta2", "adam_epsilon", "weight_decay")


def is_for_trainer(config: Mapping[Any, Any]) -> bool:
    """Whether a config has the Trainer's keys, and names no optimizer in another way."""
    values = {squash(key): value for key, value in config.items() if value is not None}
    optim = values.pop("optim", "")
    if not isinstance(optim, str) or any(
        "optimizer" in (OPTIMIZER_KEYS.get(key), TABLES.get(key)) for key in values
    ):
        return False
    return not _MARKS.isdisjoint(values) or "adamw_" in optim.lower()


def trainer_pair(config: Mapping[Any, Any], total_steps: int | None) -> tuple[Pair, str, int]:
    """Return the pair, the recipe as it was read, and the number of unrelated keys."""
    arguments = read_arguments(config)
    options = optimizer_options(arguments)
    warmup, total = arguments.lengths(total_steps, "--total-steps")
    tx = build_optimizer(arguments, warmup, total, like_torchao=True)
    require("torch")
    from parity_tests.pairs import torchao
    from parity_tests.pairs._trainer import LEAVES, missing_packages, trainer_objects

    if missing := missing_packages():
        raise ValueError(f"it is for Hugging Face's Trainer, so the check needs {missing}")
    leaves = dict(LEAVES)
    if arguments.optimizer == "adamw_torch_8bit":
        if torchao.NEEDS:
            raise ValueError(f"it has 8-bit state, so the check needs {torchao.NEEDS}")
        leaves["h.0.mlp.weight"] = torchao.LEAVES["tall"]
    settings: dict[str, Any] = {"leaves": leaves, "named": True}
    if total:
        settings["horizon"] = total
    if 0 < arguments["max_grad_norm"] < math.inf:
        settings["gradients"] = _around(arguments["max_grad_norm"], leaves)
    make_torch = partial(trainer_objects, args=_for_trainer(arguments, total), total_steps=total)
    pair = Pair(make_torch, tx, cases=[Case("Trainer")], settings=settings)
    return pair, _summary(arguments, options, warmup, total), arguments.unrelated


def _for_trainer(arguments: Arguments, total: int | None) -> dict[str, Any]:
    """Only what the file gives, so that the defaults and the warm-up are the Trainer's own."""
    args = {key: float(x) if key in _FLOATS else x for key, x in arguments.given.items()}
    args |= {key: str(args[key]).lower() for key in ("optim", "lr_scheduler_type") if key in args}
    args["lr_scheduler_kwargs"] = arguments.scheduler_kwargs
    args.pop("deepspeed", None)  # It was seen to leave the steps as they are.
    # The rest is what transformers 4 does otherwise.
    if arguments.is_version_4:
        args.pop("optim_args", None)
    if args.pop("adafactor", False):
        args["optim"] = "adafactor"
    if (ratio := args.pop("warmup_ratio", 0)) and not args.get("warmup_steps"):
        args["warmup_steps"] = ratio if ratio < 1 else total or 0
    return args


def _around(limit: float, leaves: Mapping[str, Any]) -> Gradients:
    """Gradients whose norm swings from a third of the limit to three times it."""
    rng = np.random.default_rng(0)
    plain = bowl(starting_point(leaves, rng), rng)

    def gradients(params: Arrays, step: int) -> Arrays:
        grads = plain(params, step)
        norm = math.hypot(*map(np.linalg.norm, grads.values()))
        return {name: g * (limit * 3 ** math.cos(step) / norm) for name, g in grads.items()}

    return gradients


def _summary(arguments: Arguments, options: dict[str, Any], warmup: int, total: int | None) -> str:
    name, limit = arguments.scheduler, arguments["max_grad_norm"]
    kwargs = arguments.scheduler_kwargs or {}
    idle = [f"{key} in optim_args" for key in arguments.optim_args if key not in options]
    if "weight_decay" in arguments.optim_args:
        idle.append("weight_decay in optim_args")
    if arguments["warmup_steps"] and arguments["warmup_ratio"] and name != "constant":
        idle.append("warmup_ratio")
    if name.startswith("constant"):
        idle, kwargs = [*idle, *kwargs], {}
    if name == "constant":
        idle, warmup = idle + [key for key in ("warmup_steps", "warmup_ratio") if arguments[key]], 0
    parts = [
        f"the Trainer's {arguments.optimizer} at a peak rate of {arguments['learning_rate']:g}"
    ]
    parts += [f"{key} {value}" for key, value in options.items()]
    parts += [f"max_grad_norm {limit:g}" if limit > 0 else "no clipping"]
    parts += [f"lr_scheduler_type {name}", *(f"{key} {x}" for key, x in sorted(kwargs.items()))]
    parts += [f"{warmup} steps of warm-up" + (f" in {total}" if total else "")]
    if arguments.optimizer == "adamw_torch_8bit":
        parts.append("checked with torchao's rounding of the state")
    if (batches := arguments["gradient_accumulation_steps"]) > 1:
        parts += [f"each step on {batches} accumulated batches"]
    return ", ".join(parts) + (f"; the Trainer ignores {', '.join(idle)}" if idle else "")
