"""The transformation that a set of `TrainingArguments` describes."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import optax

from _optax_ext_common.config import Arguments, read_arguments
from optax_ext import torch_optim
from optax_ext._core import BLOCK, AxisName, Mask, choice, integer, number, refusing_stacks
from optax_ext._torchao import rounding_weights_at_random, with_torchaos_state
from optax_ext.huggingface._adafactor import adafactor
from optax_ext.huggingface._decay import trainer_decay_mask
from optax_ext.huggingface._schedules import get_scheduler, needs_length

_TRUE, _FALSE = ("y", "yes", "t", "true", "on", "1"), ("n", "no", "f", "false", "off", "0")


def _adamw_8bit(
    *args: Any, block_size: float = BLOCK, bf16_stochastic_round: bool = False, **options: Any
) -> optax.GradientTransformationExtraArgs:
    """`torchao.optim.AdamW8bit`."""
    if block_size != BLOCK:
        raise ValueError(f"block_size in optim_args must be {BLOCK}, got {block_size:g}")
    tx = with_torchaos_state(torch_optim.adamw, *args, **options)
    return rounding_weights_at_random(tx) if bf16_stochastic_round else tx


def _adafactor(*args: Any, **options: Any) -> optax.GradientTransformationExtraArgs:
    """As the Trainer sets it."""
    return refusing_stacks("adafactor", adafactor(*args, scale_parameter=False, **options))


# Each optimizer's twin, and the keys of `optim_args` that reach it.
TWINS: Mapping[str, tuple[Callable[..., Any], tuple[str, ...]]] = {
    "adamw_torch": (torch_optim.adamw, ()),
    "adamw_torch_fused": (torch_optim.adamw, ()),
    "adamw_torch_8bit": (_adamw_8bit, ("block_size", "bf16_stochastic_round")),
    "adafactor": (_adafactor, ()),
    "sgd": (torch_optim.sgd, ("momentum", "dampening", "nesterov")),
    "adagrad": (torch_optim.adagrad, ("lr_decay", "eps")),
    "rmsprop": (torch_optim.rmsprop, ("momentum", "alpha", "eps", "centered")),
}
# For an optimizer with no twin: a word of its name, and what comes nearest. The first word wins.
NEAREST = {
    "galore": "optax.contrib.galore",
    "schedule_free": "optax_ext.schedule_free_adamw or schedule_free_sgd",
    "ademamix": "optax.contrib.ademamix",
    "lion_8bit": "optax_ext.lion with state_dtype='8bit'",
    "lion_": "optax_ext.lion",
    "rmsprop_": "optim='rmsprop'",
    "lomo": "optim='sgd' or 'adafactor'",
    **dict.fromkeys(("adamw_8bit", "adamw_bnb", "adamw_torch_4bit"), "optim='adamw_torch_8bit'"),
    "adamw": "optim='adamw_torch'",
}


def nearest(name: str) -> str:
    """A sentence to add to the refusal of an optimizer, if any of ours comes near it."""
    text = next((text for word, text in NEAREST.items() if word in name), None)
    return f". The nearest is {text}, whose steps are not the same" if text else ""


def _twin(name: str) -> tuple[Callable[..., Any], tuple[str, ...]]:
    if name in TWINS:
        return TWINS[name]
    advice = nearest(name) and f", which has no twin{nearest(name)}"
    raise ValueError(f"optim must be one of {', '.join(TWINS)}, got {name!r}{advice}")


def optimizer_options(arguments: Arguments) -> dict[str, Any]:
    """The options that the Trainer gives its optimizer, but for the rate, by the twin's names."""
    twin, keys = _twin(arguments.optimizer)
    options = {"weight_decay": number("weight_decay", arguments["weight_decay"], "[0, inf)")}
    if twin in (torch_optim.adamw, _adamw_8bit):
        options["b1"] = number("adam_beta1", arguments["adam_beta1"], "[0, 1)")
        options["b2"] = number("adam_beta2", arguments["adam_beta2"], "[0, 1)")
        options["eps"] = number("adam_epsilon", arguments["adam_epsilon"], "[0, inf)")
    if arguments.is_version_4:  # It gives `optim_args` to none of these optimizers.
        return options
    if "warmup_ratio" in arguments.given and not arguments.optim_args.keys().isdisjoint(keys):
        raise ValueError(
            f"transformers 4 ignores optim_args for {arguments.optimizer} and 5.27 follows them, "
            "and warmup_ratio leaves open which was used. For 4, leave out optim_args. For 5, give "
            "warmup_ratio's value as warmup_steps"
        )
    for key, text in arguments.optim_args.items():
        if key in keys and key in ("nesterov", "centered"):
            options[key] = text.lower() in ("true", "1", "yes")
        elif key in keys and key == "bf16_stochastic_round":  # The Trainer is stricter with this.
            options[key] = choice(f"{key} in optim_args", text, _TRUE + _FALSE) in _TRUE
        elif key in keys:
            try:
                options[key] = float(text)
            except ValueError:
                raise ValueError(f"{key} in optim_args must be a number, got {text!r}") from None
    return options


def lengths(arguments: Arguments, total_steps: int | None, asked_as: str) -> tuple[int, int | None]:
    """The steps of the warm-up and of the run. The second may be None if nothing depends on it."""
    total = None if total_steps is None else integer(asked_as, total_steps, 1)
    if (stated := integer("max_steps", arguments["max_steps"], -1)) > 0:
        if total not in (None, stated):
            raise ValueError(f"{asked_as} is {total}, but max_steps is {stated}: give just one")
        total = stated
    steps = float(number("warmup_steps", arguments["warmup_steps"], "[0, inf)"))
    ratio = float(number("warmup_ratio", arguments["warmup_ratio"], "[0, 1]"))
    share = 0 if steps >= 1 or arguments.scheduler == "constant" else steps or ratio
    if total is None and (share or needs_length(arguments.scheduler, arguments.scheduler_kwargs)):
        raise ValueError(
            f"the {'warm-up' if share else 'schedule'} depends on the length of the run, which "
            f"is given in epochs. Give the number of optimizer steps as {asked_as}: the "
            "Trainer's is ⌈epochs·⌈batches per epoch / gradient_accumulation_steps⌉⌉"
        )
    return math.ceil(share * total) if share and total else int(steps), total


def build_optimizer(
    arguments: Arguments,
    warmup: int,
    total: int | None,
    weight_decay_mask: Mask = None,
    axis_name: AxisName = None,
    like_torchao: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """`get_optimizer`, for a caller that asks for the length and reports in its own way."""
    integer("gradient_accumulation_steps", arguments["gradient_accumulation_steps"], 1)
    schedule = get_scheduler(
        arguments.scheduler, arguments["learning_rate"], warmup, total, arguments.scheduler_kwargs
    )
    options, mask = optimizer_options(arguments), weight_decay_mask
    if mask is None and options["weight_decay"]:  # With no decay, there is nothing to refuse.
        mask = trainer_decay_mask
    twin, _ = _twin(arguments.optimizer)
    if twin is _adafactor:
        options["axis_name"] = axis_name
    elif twin is _adamw_8bit:
        options["like_torchao"] = like_torchao
    limit = number("max_grad_norm", arguments["max_grad_norm"], "(-inf, inf]")
    return optax.chain(
        torch_optim.clip_grad_norm(limit, axis_name=axis_name) if limit > 0 else optax.identity(),
        twin(schedule, weight_decay_mask=mask, **options),
    )


def get_optimizer(
    args: Any,
    *,
    total_steps: int | None = None,
    weight_decay_mask: Mask = None,
    axis_name: AxisName = None,
) -> optax.GradientTransformationExtraArgs:
    """The clipping, optimizer, weight decay and schedule that the Trainer makes from `args`.

    One `update` is one of the Trainer's optimizer steps, and takes the gradient of the whole
    batch. So `gradient_accumulation_steps` is not applied: to feed it parts of a batch, wrap the
    result in `optax.MultiSteps`.

    Args:
        args: `TrainingArguments` of transformers 4 or 5, or a mapping or an object with some of its
            keys. The rest have the Trainer's defaults. Numbers may be strings. A trainer's whole
            file must give `learning_rate`, since TRL has other defaults for it.
        total_steps: The number of optimizer steps, where `args` gives the length in epochs.
        weight_decay_mask: The leaves that decay: a tree of booleans, or a function of params. By
            default, the Trainer's rule: all but biases and layer norms, stacked or not. If the
            tree does not show what kind a norm is, the first `update` asks for this mask.
        axis_name: Under `shard_map`, the axes along which leaves are sharded, for the clipping's
            norm, or () if each device has a model of its own. Adafactor refuses shards.

    Raises:
        ValueError: For an optimizer or a schedule that has no twin, with what to use instead. Also
            for a key that looks like one of their settings and cannot be followed. Other keys are
            ignored.

    >>> import jax.numpy as jnp
    >>> tx = get_optimizer({"optim": "sgd", "learning_rate": 0.5}, total_steps=100)
    >>> params = {"w": jnp.zeros(())}
    >>> round(float(tx.update({"w": jnp.array(3.0)}, tx.init(params), params)[0]["w"]), 5)
    -0.5
    """
    arguments = read_arguments(args)
    optimizer_options(arguments)  # An optimizer with no twin is refused before a length is asked.
    warmup, total = lengths(arguments, total_steps, "total_steps")
    return build_optimizer(arguments, warmup, total, weight_decay_mask, axis_name)
