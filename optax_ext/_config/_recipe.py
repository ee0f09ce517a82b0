"""A config in any spelling, as one in ours, with a list of what was not followed."""

import math
import warnings
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from optax_ext._config import _keys as keys
from optax_ext._config._optimizers import (
    FACTORIES,
    MECHANICS,
    TORCHAO_NAMES,
    TRAINER_NAMES,
    one_sided_options,
    optimizer_name,
    shared_options,
)
from optax_ext._config._sections import Entry, entries
from optax_ext._options import number
from optax_ext._quantization import EIGHT_BIT

SCHEDULERS = ("cosine", "linear", "polynomial", "constant", "none")
_SCHEDULER_NAMES = {
    "cosine_with_warmup": "cosine",
    "get_cosine_schedule_with_warmup": "cosine",
    "constant_with_warmup": "constant",
}
_COMMON = ("beta1", "beta2", "eps", "weight_decay")
# Keys that together show that a file is for Hugging Face's Trainer, or for axolotl on top of it.
_TRAINER_MARKS = (
    {"lrschedulertype", "perdevicetrainbatchsize"},
    {"lrschedulertype", "numtrainepochs"},
    {"basemodel", "sequencelen", "microbatchsize"},
)
_RUN_LENGTH = 2  # The rank of a key that only stands in for total_steps.
_NEARBY = ("top", "group", "optimizer")  # The places where an optimizer's settings are read.
_UNREAD = "not read"


def complaint_about(unfollowed: dict[str, str]) -> str | None:
    """One sentence with the keys that are not followed, grouped by their reasons."""
    by_reason = defaultdict(list)
    for label, reason in sorted(unfollowed.items()):
        by_reason[reason].append(label)
    parts = [f"{', '.join(labels)} ({reason})" for reason, labels in by_reason.items()]
    return f"config has settings that are not followed: {'; '.join(parts)}" if parts else None


@dataclass(frozen=True)
class Recipe:
    """What a config asks for. The values are not yet checked."""

    settings: dict[str, Any]  # Under our own keys.
    unfollowed: dict[str, str]  # The reason, by key.
    about_options: set[str]  # Those of `unfollowed` that the schedule does not depend on.
    unrelated: int
    sections: list[str]  # Those that name an optimizer, if there is a choice.
    for_trainer: bool  # It was seen to be written for Hugging Face's Trainer.

    def complaint(self, *, options: bool = True) -> str | None:
        skipped = set() if options else self.about_options
        return complaint_about({k: why for k, why in self.unfollowed.items() if k not in skipped})

    def warn(self, *, options: bool = True) -> None:
        if complaint := self.complaint(options=options):
            warnings.warn(complaint, stacklevel=3)


def read_recipe(config: Any, total_steps: int | None = None) -> Recipe:
    """Read a config. `total_steps` replaces the length that it gives."""
    found, sections = entries(config)
    reader = _Reader(found)
    reader.read_optimizer()
    about_options = set(reader.unfollowed)
    reader.read_schedule(total_steps)
    unrelated = reader.name_the_rest()
    return Recipe(
        reader.settings, reader.unfollowed, about_options, unrelated, sections, reader.for_trainer
    )


def _setting(entry: Entry) -> str | None:
    """The setting that an entry gives, whichever the optimizer is."""
    key, place = entry.key, entry.place
    if place == "lr_scheduler_kwargs":
        return {"etamin": "eta_min", "power": "power"}.get(key)
    if place == "scheduler":
        if key in keys.NAME_KEYS:
            return "lr_scheduler"
        return "power" if key == "power" else keys.SCHEDULE_KEYS.get(key)
    if place not in _NEARBY:
        return None
    if keys.TABLES.get(key) in ("optimizer_kwargs", "lr_scheduler_kwargs"):
        raise TypeError(f"{entry.label} must be a mapping, got {entry.value!r}")
    if key in ("wd", "b1", "b2") and isinstance(entry.value, str):  # Perhaps a working directory.
        return None
    if place != "top" and key in keys.NAME_KEYS:
        return "optimizer"
    if place != "top" and key == "epsilon":
        return "eps"
    return keys.OPTIMIZER_KEYS.get(key) or keys.SCHEDULE_KEYS.get(key)


def _is_ours(entry: Entry) -> bool:
    return len(entry.path) == 1 and entry.path[0].lower() in keys.OWN_KEYS


def _precedence(entry: Entry) -> tuple[int, bool]:
    return entry.rank, not _is_ours(entry)


def is_eight_bit(state_dtype: Any) -> bool:
    return isinstance(state_dtype, str) and state_dtype.lower() == EIGHT_BIT


def _is_count(value: Any) -> bool:
    return type(value) is int and value > 0


def _is_placeholder(value: Any) -> bool:
    return isinstance(value, str) and (value.lower() in ("auto", "???", "") or "${" in value)


def _split(entry: Entry, name: str, halves: tuple[str, str]) -> list[tuple[str, Entry]]:
    if not isinstance(entry.value, tuple) or len(entry.value) != 2:
        raise ValueError(f"{name} must be two numbers, got {entry.value!r}")
    return [(half, entry._replace(value=x)) for half, x in zip(halves, entry.value, strict=True)]


class _Reader:
    """Takes each setting out of the entries. What is left at the end was not read."""

    def __init__(self, found: list[Entry]) -> None:
        self.settings: dict[str, Any] = {}
        self.unfollowed: dict[str, str] = {}
        self.given: dict[str, list[Entry]] = defaultdict(list)
        self.rest: list[Entry] = []
        self.for_trainer = any(marks <= {e.key for e in found} for marks in _TRAINER_MARKS)
        self.foreign = self.for_trainer
        self.clips = any(entry.key == "maxgradnorm" for entry in found if entry.value is not None)
        for entry in found:
            setting = None if entry.value is None else _setting(entry)
            if setting is None:
                self.rest.append(entry)
            elif _is_placeholder(entry.value) and not _is_ours(entry):
                if setting != "run_steps":
                    self.unfollowed[entry.label] = "its value is filled in elsewhere"
            elif setting == "betas":
                for half, part in _split(entry, entry.label, ("beta1", "beta2")):
                    self.given[half].append(part)
            elif setting == "run_steps":
                if _is_count(entry.value):
                    self.given["total_steps"].append(entry._replace(rank=_RUN_LENGTH))
            else:
                self.given[setting].append(entry)

    def skip(self, entry: Entry | None, reason: str) -> None:
        if entry is not None and not keys.is_switched_off(entry.path[-1], entry.value):
            self.unfollowed[entry.label] = reason

    def choose(self, setting: str, among: list[Entry], same: Any = lambda x: x) -> Entry | None:
        """The entry that gives a setting. Its equals in rank must agree with it."""
        if not among:
            return None
        best, *others = sorted(among, key=_precedence)
        for other in others:
            if same(other.value) == same(best.value):
                continue
            if other.rank == best.rank < _RUN_LENGTH:
                raise ValueError(
                    f"config must set {setting} once, got {best.value!r} and {other.value!r} "
                    f"from {best.label} and {other.label}"
                )
            self.unfollowed[other.label] = f"{best.label} is used instead"
        return best

    def take(self, setting: str) -> Entry | None:
        return self.choose(setting, self.given[setting])

    def take_name(self, setting: str, translate: Any, known: Any) -> Entry | None:
        """As `take`. A name that we do not know, under a key that is not ours, gives way."""
        among = [
            e if _is_ours(e) or translate(e.value) in known else e._replace(rank=_RUN_LENGTH)
            for e in self.given[setting]
        ]
        return self.choose(setting, among, translate)

    def read_optimizer(self) -> None:
        if (entry := self.take_name("optimizer", optimizer_name, FACTORIES)) is None:
            return
        name = optimizer_name(entry.value)
        self.settings["optimizer"] = name or entry.value
        if name not in FACTORIES:
            return
        self.for_trainer |= entry.value.lower() in TRAINER_NAMES
        self.foreign = self.for_trainer or entry.key != "optimizer"
        for named in self.given["optimizer"]:
            if TORCHAO_NAMES.get(str(named.value).lower()) == name:
                self.given["state_dtype"].append(named._replace(value=EIGHT_BIT))
        self._read_options(name)
        if self.foreign and not entry.value.lower().startswith("torch.optim."):
            doubts = {
                "lion": "we run Lion at 0.3 times the rate",
                "adafactor": "we run torch.optim's Adafactor, and other trainers have their own",
                "muon": "trainers differ in which leaves Muon gets",
            }
            if entry.key == "opt":
                doubts["sgd"] = "timm's sgd has Nesterov momentum"
            if entry.key == "type" and self.settings.get("weight_decay"):
                doubts["adam"] = "DeepSpeed's Adam decays as AdamW does"
            if name in doubts:
                self.unfollowed[entry.label] = doubts[name]
        if self.for_trainer:
            stated = {"weight_decay": self.given["weight_decay"], "max_grad_norm": self.clips}
            for key in (key for key, is_stated in stated.items() if not is_stated):
                self.unfollowed[key] = "missing, and the Trainer's default is not ours"

    def _read_options(self, name: str) -> None:
        shared, one_sided = shared_options(name), one_sided_options(name)
        spelling = {keys.squash(key): key for key in (*shared, *one_sided, *MECHANICS)}
        spelling = keys.OPTION_KEYS | spelling
        overrides: dict[str, list[Entry]] = defaultdict(list)
        rest = []
        for entry in self.rest:
            option = spelling.get(entry.key, entry.path[-1].lower())
            if entry.place == "optimizer_kwargs":
                parts = [(option, entry)]
                if option == "betas" and "beta1" in shared:
                    parts = _split(entry, "betas", ("beta1", "beta2"))
                elif option == "eps" and name == "adafactor":
                    parts = _split(entry, "eps", ("eps1", "eps2"))
                for half, part in parts:
                    overrides[half].append(part)
            elif entry.place in _NEARBY and option == "state_dtype" and is_eight_bit(entry.value):
                self.given[option].append(entry._replace(value=EIGHT_BIT))
            elif entry.place == "top" and option == "state_dtype":
                self.skip(entry, "unless it is 8bit, it belongs in optimizer_kwargs")
            elif entry.place in ("group", "optimizer") and option in (*shared, *MECHANICS):
                if entry.value is not None or (name, option) == ("adafactor_bv", "momentum"):
                    self.given[option].append(entry)
            elif entry.place == "top" and option in shared and entry.key not in keys.OPTION_KEYS:
                if option in keys.BARE_OPTIONS and entry.value is not None:
                    self.given[option].append(entry)
                elif option not in ("batch_size", "d"):
                    self.skip(entry, "it belongs in optimizer_kwargs")
            else:
                rest.append(entry)
        self.rest = rest

        kwargs: dict[str, Any] = {}
        for option in sorted({*_COMMON, *shared, *MECHANICS}):
            if (chosen := self.take(option)) is None:
                continue
            if option == "eps" and name == "adafactor" and isinstance(chosen.value, tuple):
                kwargs |= {half: e.value for half, e in _split(chosen, "eps", ("eps1", "eps2"))}
            elif option not in (*shared, *MECHANICS):
                self.skip(chosen, f"{name} has no such option")
            elif option in _COMMON:
                self.settings[option] = chosen.value
            else:
                kwargs[option] = chosen.value
        for option, among in sorted(overrides.items()):
            if chosen := self.choose(option, among):
                kwargs[option] = chosen.value
                if option in one_sided:
                    self.skip(chosen, f"only {one_sided[option]} has it")
        if kwargs:
            self.settings["optimizer_kwargs"] = kwargs

    def read_schedule(self, total_steps: int | None) -> None:
        if rate := self.take("learning_rate"):
            self.settings["learning_rate"] = rate.value
        named = self.take_name("lr_scheduler", _scheduler_name, SCHEDULERS)
        name = self._scheduler(named, has_length=bool(total_steps or self.given["total_steps"]))
        if named is not None:
            self.settings["lr_scheduler"] = name
        elif self.for_trainer:
            self.unfollowed["lr_scheduler_type"] = "missing, and the Trainer's default is not ours"

        lengths = self.given["total_steps"]
        if name == "constant":  # Nothing depends on where the run stops.
            lengths = sorted(lengths, key=_precedence)[:1]
        if total_steps is not None:
            self.settings["total_steps"] = total_steps
        elif length := self.choose("total_steps", lengths):
            self.settings["total_steps"] = length.value

        as_trainer = named is not None and (self.for_trainer or named.key == "lrschedulertype")
        if named is not None and as_trainer and str(named.value).lower() == "constant":
            for entry in self.given["warmup_steps"] + self.given["warmup_ratio"]:
                self.skip(entry, "the Trainer's constant schedule has no warm-up")
        else:
            self._read_warmup(rounds_up=named is not None and named.key == "lrschedulertype")
        if named is None and self.foreign and _is_count(self.settings.get("warmup_steps")):
            self.unfollowed["lr_scheduler"] = "missing, and many trainers decay after a warm-up"

        kwargs = {key: taken for key in ("eta_min", "power") if (taken := self.take(key))}
        # lr_scheduler_kwargs with both keys is written for whichever scheduler is chosen.
        for_any = [entry.place for entry in kwargs.values()] == ["lr_scheduler_kwargs"] * 2
        used = {"cosine": "eta_min", "polynomial": "power"}.get(str(name))
        for key, entry in kwargs.items():
            if key == used or entry.place == "lr_scheduler_kwargs":
                self.settings.setdefault("lr_scheduler_kwargs", {})[key] = entry.value
            if key != used and not for_any:
                self.skip(entry, f"a {name} schedule has no such option")

    def _scheduler(self, entry: Entry | None, *, has_length: bool) -> Any:
        """The name of the schedule to run. A wrong one under our own key is left to be refused."""
        if entry is None:
            return "constant"
        name = _scheduler_name(entry.value)
        if not _is_ours(entry):
            if name not in SCHEDULERS:
                self.unfollowed[entry.label] = f"there is no schedule {entry.value!r}"
                return "constant"
            if name != "constant" and not has_length:
                self.unfollowed[entry.label] = "a decay needs total_steps"
                return "constant"
        if self.for_trainer or entry.key == "lrschedulertype":
            if name == "linear":  # The Trainer's falls to zero.
                return "polynomial"
            if name == "polynomial":
                self.unfollowed[entry.label] = "ours ends at 0, and the Trainer's at 1e-7"
        elif name == "linear" and (self.foreign or entry.key != "lrscheduler"):
            self.unfollowed[entry.label] = "our linear ends at a tenth, and polynomial at 0"
        return name

    def _read_warmup(self, *, rounds_up: bool) -> None:
        steps, ratio = self.take("warmup_steps"), self.take("warmup_ratio")
        if steps is not None and isinstance(steps.value, float) and 0 < steps.value < 1:
            if ratio is not None and ratio.value != steps.value:
                self.skip(ratio, f"{steps.label} is used instead")
            steps, ratio, rounds_up = None, steps, True  # The Trainer's way to write a ratio.
        if steps is not None:
            self.settings["warmup_steps"] = steps.value
        if ratio is None or not (share := number("warmup_ratio", ratio.value, "[0, 1]")):
            return
        total = self.settings.get("total_steps")
        if not _is_count(total):
            self.skip(ratio, "it needs total_steps")
            return
        exact = float(share) * self.settings["total_steps"]
        if steps is not None and steps.value != 0:
            if steps.value != math.ceil(exact):
                self.skip(ratio, f"{steps.label} is used instead")
        elif rounds_up or exact.is_integer():
            self.settings["warmup_steps"] = math.ceil(exact)
        else:
            self.skip(ratio, "trainers round it differently, so give warmup_steps")

    def name_the_rest(self) -> int:
        """Note each remaining entry that looks like a setting, and count the others."""
        unrelated = 0
        for entry in self.rest:
            if entry.place == "optimizer_kwargs":  # No optimizer was named.
                continue
            if not _is_suspect(entry):
                unrelated += 1
            elif "clip" in entry.key or entry.key.endswith("norm"):
                self.skip(entry, "clipping is left to the training loop")
            else:
                self.skip(entry, _UNREAD)
        return unrelated


def _scheduler_name(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    return _SCHEDULER_NAMES.get(value.lower().rpartition(".")[2], value.lower())


def _is_suspect(entry: Entry) -> bool:
    if entry.place == "away":
        inner = [
            table for table in entry.path[:-1] if keys.TABLES.get(keys.squash(table)) != "group"
        ]
        return keys.looks_like_a_setting((*inner, entry.path[-1]), nearby=False)
    if entry.key in map(keys.squash, MECHANICS):
        return False
    if entry.place in ("top", "group"):
        return keys.looks_like_a_setting(entry.path[-1:], nearby=True)
    about_batches = any(word in entry.key for word in ("batch", "accum", "gradacc"))
    return not about_batches and not keys.is_housekeeping(entry.path[-1:])
