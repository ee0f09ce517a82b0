"""A set of `TrainingArguments` as the Trainer reads it."""

import difflib
import json
import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from optax_ext._config._keys import is_switched_off, looks_like_a_setting, squash
from optax_ext._config._values import flatten
from optax_ext._options import flag, integer, number
from optax_ext.huggingface._schedules import needs_length

DEFAULTS: Mapping[str, Any] = {
    "optim": "adamw_torch",
    "optim_args": None,
    "adafactor": False,  # Only in transformers 4.
    "learning_rate": 5e-5,
    "adam_beta1": 0.9,
    "adam_beta2": 0.999,
    "adam_epsilon": 1e-8,
    "weight_decay": 0.0,
    "max_grad_norm": 1.0,
    "lr_scheduler_type": "linear",
    "lr_scheduler_kwargs": None,
    "warmup_steps": 0,
    "warmup_ratio": 0,  # Only in transformers 4.
    "max_steps": -1,
    "gradient_accumulation_steps": 1,
    "deepspeed": None,
}
_SPELLINGS = {squash(key): key for key in DEFAULTS}
# Trainers that build on this one have switches that replace its optimizer. Each has options of its
# own, which begin with its name and mean nothing while it is off.
_SWITCHES = {
    "usegalore": "galore",
    "useapollo": "apollo",
    "usebadam": "badam",
    "useadammini": "adammini",
    "usemuon": "muon",
    "lorapluslrratio": "loraplus",
}
# These look like settings, and belong to GaLore or to the losses of TRL.
_OTHER_SUBJECTS = ("optimtargetmodules", "epsilon", "gamma")
# Every `TrainingArguments` of transformers 4 has these fields, and none of transformers 5.
_VERSION_4 = ("adafactor", "save_safetensors", "past_index", "jit_mode_eval")


def is_from_version_4(keys: Collection[str]) -> bool:
    return any(key in keys for key in _VERSION_4)


@dataclass
class Arguments:
    """`arguments[key]` is the value that was given, or the Trainer's default."""

    given: dict[str, Any] = field(default_factory=dict)
    unrelated: int = 0
    is_version_4: bool = False

    def __getitem__(self, key: str) -> Any:
        return self.given.get(key, DEFAULTS[key])

    @property
    def optimizer(self) -> str:
        return "adafactor" if flag("adafactor", self["adafactor"]) else str(self["optim"]).lower()

    @property
    def scheduler(self) -> str:
        return str(self["lr_scheduler_type"]).lower()

    @property
    def scheduler_kwargs(self) -> Any:
        """On a command line they are JSON."""
        if not isinstance(text := self["lr_scheduler_kwargs"], str):
            return text
        try:
            return {".".join(path): value for path, value in flatten(json.loads(text or "{}"))}
        except (TypeError, ValueError):
            raise ValueError(
                f"lr_scheduler_kwargs must be a dict or its JSON, got {text!r}"
            ) from None

    @property
    def optim_args(self) -> dict[str, str]:
        text = self["optim_args"] or ""
        pairs = [part.split("=") for part in str(text).replace(" ", "").split(",") if text]
        if not isinstance(text, str) or any(len(pair) != 2 for pair in pairs):
            raise ValueError(f"optim_args must be text such as 'momentum=0.9', got {text!r}")
        return dict(pairs)

    def lengths(self, total_steps: int | None, asked_as: str) -> tuple[int, int | None]:
        """The steps of the warm-up, and of the run if that is known. It is if it matters."""
        total = None if total_steps is None else integer(asked_as, total_steps, 1)
        if (stated := integer("max_steps", self["max_steps"], -1)) > 0:
            if total not in (None, stated):
                raise ValueError(f"{asked_as} is {total}, but max_steps is {stated}: give just one")
            total = stated
        steps = float(number("warmup_steps", self["warmup_steps"], "[0, inf)"))
        ratio = float(number("warmup_ratio", self["warmup_ratio"], "[0, 1]"))
        share = 0 if steps >= 1 or self.scheduler == "constant" else steps or ratio
        if total is None and (share or needs_length(self.scheduler, self.scheduler_kwargs)):
            raise ValueError(
                f"the {'warm-up' if share else 'schedule'} depends on the length of the run, which "
                f"is given in epochs. Give the number of optimizer steps as {asked_as}: the "
                "Trainer's is ⌈epochs·⌈batches per epoch / gradient_accumulation_steps⌉⌉"
            )
        return math.ceil(share * total) if share and total else int(steps), total


def read_arguments(args: Any) -> Arguments:
    """Read `TrainingArguments`, or any mapping or object with some of its keys.

    It raises for a key that seems meant to change the steps, and cannot be followed.
    """
    arguments, spelt, rest = Arguments(), dict[str, str](), []
    for path, value in flatten(args):
        key = _SPELLINGS.get(squash(path[0]))
        arguments.is_version_4 |= is_from_version_4([key or path[0]])
        if key is None:
            rest.append((path, value))
        elif value is None and len(path) == 1:
            if key == "max_grad_norm":  # In transformers 4, None turns the clipping off.
                arguments.given.setdefault(key, 0)
        elif spelt.setdefault(key, path[0]) != path[0]:
            raise ValueError(f"{key} is given twice, as {spelt[key]} and {path[0]}")
        elif len(path) == 1:
            arguments.given[key] = value
        else:
            arguments.given.setdefault(key, {})[".".join(path[1:])] = value
    unknown = []
    for path, value in rest:
        key = squash(path[-1])
        if key in _SWITCHES and value:
            raise ValueError(
                f"{'.'.join(path)} replaces the Trainer's optimizer with one that has no twin. "
                "Leave it out, or build that optimizer on huggingface.get_scheduler"
            )
        if _is_suspect(path, value):
            unknown.append(".".join(path))
        else:
            arguments.unrelated += 1
    if unknown:
        raise ValueError(
            f"the Trainer has no argument {', '.join(sorted(unknown))}. Leave out each such key, "
            f"or write it as one of the Trainer's: {', '.join(DEFAULTS)}"
        )
    if changes := list(_deepspeed_changes(arguments["deepspeed"], arguments["max_grad_norm"])):
        raise ValueError(
            f"deepspeed is not followed: {' and '.join(changes)}. Leave it out, and give its "
            "optimizer, schedule and clipping as the Trainer's own arguments"
        )
    return arguments


def _is_suspect(path: tuple[str, ...], value: Any) -> bool:
    """Whether a key that the Trainer does not have seems to be meant for its optimizer."""
    key = squash(path[-1])
    if key in (*_SWITCHES, *_OTHER_SUBJECTS) or key.startswith(tuple(_SWITCHES.values())):
        return False
    if is_switched_off(path[-1], value) or path[0].startswith(("_", "hf_deepspeed", "deepspeed")):
        return False
    is_misspelt = len(path) == 1 and bool(difflib.get_close_matches(key, _SPELLINGS, 1, 0.9))
    return is_misspelt or looks_like_a_setting(path, nearby=len(path) == 1)


def _deepspeed_changes(config: Any, max_grad_norm: Any) -> Iterator[str]:
    """What a DeepSpeed config, or the file that it names, takes out of the Trainer's hands."""
    if not config:
        return
    if not isinstance(config, dict):
        try:
            text = Path(config).read_bytes() if Path(config).is_file() else ""
            config = {".".join(path): value for path, value in flatten(json.loads(text))}
        except (OSError, TypeError, ValueError):
            yield f"{config} cannot be read as JSON, and may replace the optimizer"
            return
    for part in ("optimizer", "scheduler"):
        if f"{part}.type" in config:
            yield f"it has its own {part}"
    if config.get("gradient_clipping", 0) not in ("auto", max_grad_norm):
        yield "its gradient_clipping is not max_grad_norm"
