"""The format of Hugging Face's Trainer: a set of `TrainingArguments`, as the Trainer reads it."""

import difflib
import json
import pathlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from ._keys import Path, is_switched_off, is_unfollowed, setting_of, squash
from ._values import flatten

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
# Keys of the Trainer, TRL and LLaMA-Factory that few other trainers have.
_MARKS = {
    *("lrschedulertype", "numtrainepochs", "perdevicetrainbatchsize", "optimargs"),
    *("modelnameorpath", "finetuningtype"),
}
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
_VERSION_4 = {"adafactor", "savesafetensors", "pastindex", "jitmodeeval"}


def is_from_version_4(keys: Collection[str]) -> bool:
    return not _VERSION_4.isdisjoint(map(squash, keys))


def is_for_trainer(config: Any) -> bool:
    """Whether a config has a key of the Trainer's, and names no optimizer except by `optim`."""
    values = {squash(path[0]): value for path, value in flatten(config) if value is not None}
    optim = str(values.pop("optim", "")).lower()
    if any(setting_of(key) == "optimizer" for key in values):
        return False
    return not _MARKS.isdisjoint(values) or ("adamw_" in optim and optim != "adamw_scale")


@dataclass
class Arguments:
    """`arguments[key]` is the value that was given, or the Trainer's default."""

    given: dict[str, Any] = field(default_factory=dict)
    unrelated: int = 0  # How many other keys there were.
    is_version_4: bool = False

    def __getitem__(self, key: str) -> Any:
        return self.given.get(key, DEFAULTS[key])

    @property
    def optimizer(self) -> str:
        if self["adafactor"] not in (True, False):
            raise TypeError(f"adafactor must be True or False, got {self['adafactor']!r}")
        return "adafactor" if self["adafactor"] else str(self["optim"]).lower()

    @property
    def scheduler(self) -> str:
        return str(self["lr_scheduler_type"]).lower()

    @property
    def scheduler_kwargs(self) -> Any:
        """On a command line they are JSON."""
        if not isinstance(text := self["lr_scheduler_kwargs"], str):
            return text
        try:
            return _dotted(json.loads(text or "{}"))
        except (TypeError, ValueError):
            raise ValueError(
                f"lr_scheduler_kwargs must be a dict or its JSON, got {text!r}"
            ) from None

    @property
    def optim_args(self) -> dict[str, str]:
        text = self["optim_args"] or ""
        pairs = [part.split("=") for part in str(text).replace(" ", "").split(",") if text]
        if not isinstance(text, str) or any(len(x) != 2 or x[0] != x[0].lower() for x in pairs):
            raise ValueError(
                f"optim_args must be text such as 'momentum=0.9', in lower case, got {text!r}"
            )
        return dict(pairs)


def read_arguments(args: Any, *, is_file: bool = False) -> Arguments:
    """Read `TrainingArguments`, or any mapping or object with some of its keys, or raise."""
    leaves = flatten(args)
    arguments = Arguments(is_version_4=is_from_version_4([path[0] for path, _ in leaves]))
    written, unread = dict[str, str](), {}
    for path, value in leaves:
        key = _SPELLINGS.get(squash(path[0]))
        if key is None:
            unread[path] = value
        elif value is None and len(path) == 1:
            if key == "max_grad_norm":  # In transformers 4, None turns the clipping off.
                arguments.given.setdefault(key, 0)
        elif written.setdefault(key, path[0]) != path[0]:
            raise ValueError(f"{key} is given twice, as {written[key]} and {path[0]}")
        elif len(path) == 1:
            arguments.given[key] = value
        else:
            arguments.given.setdefault(key, {})[".".join(path[1:]).lower()] = value
    arguments.unrelated = len(unread)
    _refuse_unread(unread)
    if change := _deepspeed_change(arguments["deepspeed"], arguments["max_grad_norm"]):
        raise ValueError(
            f"deepspeed is not followed: {change}. Leave it out, and give its optimizer, schedule "
            "and clipping as the Trainer's own arguments"
        )
    # Keys that mean nothing here show that a mapping was read from a trainer's file.
    if (is_file or unread) and "learning_rate" not in arguments.given:
        raise ValueError(
            "a file for the Trainer must give learning_rate, since TRL and other trainers that "
            "build on it have defaults of their own"
        )
    return arguments


def _dotted(config: Any) -> dict[str, Any]:
    return {".".join(path).lower(): value for path, value in flatten(config)}


def _refuse_unread(unread: dict[Path, Any]) -> None:
    unknown = []
    for path, value in unread.items():
        key = squash(path[-1])
        if key in _SWITCHES and value:
            raise ValueError(
                f"{'.'.join(path)} replaces the Trainer's optimizer with one that has no twin. "
                "Leave it out, or build that optimizer on huggingface.get_scheduler"
            )
        if key in (*_SWITCHES, *_OTHER_SUBJECTS) or key.startswith(tuple(_SWITCHES.values())):
            continue
        if path[0].startswith(("_", "hf_deepspeed", "deepspeed")):  # The Trainer's own notes.
            continue
        is_misspelt = len(path) == 1 and difflib.get_close_matches(key, _SPELLINGS, 1, 0.9)
        if is_unfollowed(path, value) or (is_misspelt and not is_switched_off(key, value)):
            unknown.append(".".join(path))
    if unknown:
        raise ValueError(
            f"the Trainer has no argument {', '.join(sorted(unknown))}. Leave out each such key, "
            f"or write it as one of the Trainer's: {', '.join(DEFAULTS)}"
        )


def _deepspeed_change(config: Any, max_grad_norm: Any) -> str | None:
    """What a DeepSpeed config, or the file that it names, takes out of the Trainer's hands."""
    if not config:
        return None
    if not isinstance(config, dict):
        try:
            file = pathlib.Path(config)
            config = _dotted(json.loads(file.read_bytes() if file.is_file() else ""))
        except (OSError, TypeError, ValueError):
            return f"{config} cannot be read as JSON, and may replace the optimizer"
    for part in ("optimizer", "scheduler"):
        if f"{part}.type" in config:
            return f"it has its own {part}"
    if config.get("gradient_clipping", 0) not in ("auto", max_grad_norm):
        return "its gradient_clipping is not max_grad_norm"
    return None
