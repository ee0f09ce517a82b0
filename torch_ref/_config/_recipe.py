"""Decide what a config asks for, and which of its settings we do not follow."""

import math
import warnings
from collections.abc import Callable, Collection
from dataclasses import replace
from itertools import groupby
from typing import Any

from torch_ref import _checks as check
from torch_ref._config import _keys as words
from torch_ref._config._eight_bit import EIGHT_BIT_NAMES, HAVE_EIGHT_BITS, is_eight_bit
from torch_ref._config._optimizers import (
    CLASSES,
    HUGGING_FACE_NAMES,
    IMPLEMENTATION,
    canonical_name,
    lopsided_options,
    options_of,
)
from torch_ref._config._sections import OPTIMIZER_ZONES, Item, items_of

SCHEDULERS = ("cosine", "linear", "polynomial", "constant", "none")  # "none" is read as None.
COMMON_OPTIONS = ("beta1", "beta2", "eps", "weight_decay")
_LAST_RESORT = 2  # The distance of an item that gives way to any other, and never conflicts.
_TRAINERS_DEFAULT = "missing, and the Trainer's default is not ours"


class Reading:
    """One config, read. The values are parsed, and are left for the factories to check."""

    def __init__(self, config: Any) -> None:
        self.values: dict[str, Any] = {}  # The optimizer's name, the rate and the schedule.
        self.options: dict[str, Any] = {}
        self.overrides: dict[str, Any] = {}  # From optimizer_kwargs.
        self.has_eight_bits = False
        self._reasons: dict[str, str] = {}
        self._offers: list[tuple[str, Item]] = []
        items, self.rival_sections = items_of(config)

        present = {item.word for item in items}
        lengths = {"perdevicetrainbatchsize", "numtrainepochs"}
        is_axolotls = present >= {"basemodel", "microbatchsize", "sequencelen"}
        self._is_trainers = is_axolotls or (
            "lrschedulertype" in present and bool(present & lengths)
        )
        self._is_foreign = self._is_trainers

        others = [item for item in items if not self._offer(item)]
        named = self._pick_name("optimizer", canonical_name, CLASSES)
        if named is not None:
            name = self.values["optimizer"] = canonical_name(named.value) or named.value
            if isinstance(name, str) and name in CLASSES:
                others = [item for item in others if not self._offer_option(name, item)]
                for item in self._offered("optimizer"):
                    if EIGHT_BIT_NAMES.get(str(item.value).lower()) == name:
                        self._offers.append(("state_dtype", replace(item, value="8bit")))
                self._settle_options(name)
                self._settle_eight_bits(name)
                self._doubt_the_name(name, named, items)
        self._of_options = set(self._reasons)
        self._settle_schedule()
        for item in filter(_seems_meant_for_us, others):
            clips = "clip" in item.word or item.word.endswith("norm")
            self._drop(item, "clipping is left to the training loop" if clips else "not read")

    def warn(self, *, of_options: bool) -> None:
        """Give one warning, at the factory's caller, with the keys grouped by their reason."""
        keys = sorted(key for key in self._reasons if of_options or key not in self._of_options)
        order = [self._reasons[key] for key in keys]
        keys.sort(key=lambda key: order.index(self._reasons[key]))
        groups = [f"{', '.join(group)} ({why})" for why, group in groupby(keys, self._reasons.get)]
        if groups:
            message = f"config has settings that are not followed: {'; '.join(groups)}"
            warnings.warn(message, stacklevel=3)

    def _drop(self, item: Item, reason: str) -> None:
        if not words.asks_for_nothing(item.keys[-1], item.value):
            self._reasons[str(item)] = reason

    def _offer(self, item: Item) -> bool:
        """Record an item that gives a setting which any optimizer could have."""
        if item.value is None or (setting := _meaning(item)) is None:
            return False
        text = item.value.lower() if isinstance(item.value, str) else None
        if setting == "stop":
            if type(item.value) is int and item.value >= 1:
                self._offers.append(("total_steps", replace(item, distance=_LAST_RESORT)))
        elif (
            text is not None and not item.is_ours and (text in ("", "auto", "???") or "${" in text)
        ):
            self._reasons[str(item)] = "its value is filled in elsewhere"
        elif setting == "betas":
            self._offers += zip(("beta1", "beta2"), _halves(str(item), item), strict=True)
        else:
            self._offers.append((setting, item))
        return True

    def _offer_option(self, name: str, item: Item) -> bool:
        """Record an item that gives one of this optimizer's own options."""
        own = options_of(name)
        everything = (*own, *IMPLEMENTATION, *lopsided_options(name))
        option = next((key for key in everything if words.fold(key) == item.word), None)
        option = option or words.OPTION_SYNONYMS.get(item.word, item.keys[-1].lower())
        if item.zone == "optimizer_kwargs":
            if option == "betas" and "beta1" in own:
                self._offers += zip(("**beta1", "**beta2"), _halves(option, item), strict=True)
            elif option == "eps" and name == "adafactor":
                self._offers += zip(("**eps1", "**eps2"), _halves(option, item), strict=True)
            else:
                self._offers.append((f"**{option}", item))
        elif item.zone in OPTIMIZER_ZONES and option == "state_dtype" and is_eight_bit(item.value):
            self._offers.append((option, replace(item, value="8bit")))
        elif item.zone == "root" and option == "state_dtype":
            self._drop(item, "unless it is 8bit, it belongs in optimizer_kwargs")
        elif item.zone in ("mixed", "optimizer") and option in own | IMPLEMENTATION:
            if item.value is not None or (name == "adafactor_bv" and option == "momentum"):
                self._offers.append((option, item))
        elif item.zone == "root" and option in own and item.word not in words.OPTION_SYNONYMS:
            if item.value is not None and item.word in words.TOP_LEVEL_OPTIONS:
                self._offers.append((option, item))
            elif item.word not in ("batchsize", "d"):
                self._drop(item, "it belongs in optimizer_kwargs")
        else:
            return False
        return True

    def _offered(self, setting: str) -> list[Item]:
        items = [item for offered, item in self._offers if offered == setting]
        return sorted(items, key=lambda item: (item.distance, not item.is_ours))

    def _pick(self, setting: str, meaning: Callable[[Any], Any] = lambda x: x) -> Item | None:
        """The nearest item for a setting. Two that are equally near must agree."""
        items = self._offered(setting)
        for item in items[1:]:
            first = items[0]
            if meaning(item.value) != meaning(first.value):
                if item.distance == first.distance != _LAST_RESORT:
                    raise ValueError(
                        f"config must set {setting.lstrip('*')} once, got {first.value!r} and "
                        f"{item.value!r} from {first} and {item}"
                    )
                self._reasons[str(item)] = f"{first} is used instead"
        return items[0] if items else None

    def _pick_name(
        self, setting: str, meaning: Callable[[Any], Any], known: Collection[str]
    ) -> Item | None:
        """A key that is not ours may name something else, so an unknown name there gives way."""
        for index, (offered, item) in enumerate(self._offers):
            if offered == setting and not item.is_ours and meaning(item.value) not in known:
                self._offers[index] = setting, replace(item, distance=_LAST_RESORT)
        return self._pick(setting, meaning)

    def _settle_options(self, name: str) -> None:
        allowed = options_of(name) | IMPLEMENTATION
        for option in sorted(allowed.union(COMMON_OPTIONS)):
            item = self._pick(option)
            if item and option in allowed:
                self.options[option] = item.value
            elif item and (name, option) == ("adafactor", "eps") and isinstance(item.value, tuple):
                self.options["eps1"], self.options["eps2"] = (h.value for h in _halves("eps", item))
            elif item:
                self._drop(item, f"{name} has no such option")
        for starred in sorted({setting for setting, _ in self._offers if setting[:2] == "**"}):
            if item := self._pick(starred):
                self.overrides[starred[2:]] = item.value
                if framework := lopsided_options(name).get(starred[2:]):
                    self._drop(item, f"only {framework} has it")

    def _settle_eight_bits(self, name: str) -> None:
        item = self._pick("**state_dtype") or self._pick("state_dtype")
        if item and is_eight_bit(item.value):
            self.has_eight_bits = name in HAVE_EIGHT_BITS
            if not self.has_eight_bits:
                self._drop(item, f"only Optax has 8-bit state for {name}")

    def _doubt_the_name(self, name: str, item: Item, items: list[Item]) -> None:
        """In another trainer's file, the same name or a missing key may mean something else."""
        written = item.value.lower()
        self._is_trainers = self._is_trainers or written in HUGGING_FACE_NAMES
        self._is_foreign = self._is_trainers or item.word != "optimizer"
        if self._is_trainers and not self._offered("weight_decay"):
            self._reasons["weight_decay"] = _TRAINERS_DEFAULT
        if self._is_trainers and all(i.value is None for i in items if i.word == "maxgradnorm"):
            self._reasons["max_grad_norm"] = _TRAINERS_DEFAULT
        if not self._is_foreign or written.startswith("torch.optim."):
            return
        match name, item.word:
            case "lion", _:
                doubt = "we run Lion at 0.3 times the rate"
            case "adafactor", _:
                doubt = "we run torch.optim's Adafactor, and other trainers have their own"
            case "muon", _:
                doubt = "trainers differ in which leaves Muon gets"
            case "sgd", "opt":
                doubt = "timm's sgd has Nesterov momentum"
            case "adam", "type" if self.options.get("weight_decay"):
                doubt = "DeepSpeed's Adam decays as AdamW does"
            case _:
                return
        self._reasons[str(item)] = doubt

    def _store(self, setting: str) -> Item | None:
        if item := self._pick(setting):
            self.values[setting] = item.value
        return item

    def _settle_schedule(self) -> None:
        self._store("learning_rate")
        named = self._pick_name("lr_scheduler", _schedule_name, SCHEDULERS)
        typed = named is not None and named.word == "lrschedulertype"
        as_trainer = typed or self._is_trainers
        if named is None and as_trainer:
            self._reasons["lr_scheduler_type"] = _TRAINERS_DEFAULT
        name = "constant" if named is None else self._schedule_to_run(named, as_trainer)
        self.values["lr_scheduler"] = name
        if name != "constant":
            self._store("total_steps")
        elif lengths := self._offered("total_steps"):  # They need not agree.
            self.values["total_steps"] = lengths[0].value

        if as_trainer and named is not None and str(named.value).lower() == "constant":
            for item in self._offered("warmup_steps") + self._offered("warmup_ratio"):
                self._drop(item, "the Trainer's constant schedule has no warm-up")
        else:
            steps, ratio = self._store("warmup_steps"), self._pick("warmup_ratio")
            if steps and isinstance(steps.value, float) and 0 < steps.value < 1:
                # Only the Trainer takes this for a ratio, and it rounds up.
                self._apply_ratio(replace(steps, value=self.values.pop("warmup_steps")), None, True)
                if ratio and ratio.value != steps.value:
                    self._drop(ratio, f"{steps} is used instead")
            elif ratio and check.fraction("warmup_ratio", ratio.value):
                self._apply_ratio(ratio, steps, typed)
        warmup = self.values.get("warmup_steps")
        if self._is_foreign and named is None and type(warmup) is int and warmup > 0:
            self._reasons["lr_scheduler"] = "missing, and many trainers decay after a warm-up"

        extras = {"cosine": self._pick("eta_min"), "polynomial": self._pick("power")}
        in_kwargs = {k: bool(i and i.zone == "lr_scheduler_kwargs") for k, i in extras.items()}
        for (user, extra), key in zip(extras.items(), ("eta_min", "power"), strict=True):
            if extra and (name == user or in_kwargs[user]):
                self.values[key] = extra.value
            # Kwargs that hold both are meant for whichever scheduler is chosen.
            if extra and name != user and not all(in_kwargs.values()):
                self._drop(extra, f"a {name} schedule has no such option")

    def _schedule_to_run(self, item: Item, as_trainer: bool) -> Any:
        name, reason = _schedule_name(item.value), None
        if not item.is_ours and name not in SCHEDULERS:
            name, reason = "constant", f"there is no schedule {item.value!r}"
        elif not item.is_ours and name != "constant" and not self._offered("total_steps"):
            name, reason = "constant", "a decay needs total_steps"
        elif as_trainer and name == "linear":
            name = "polynomial"  # With a power of 1, this falls to zero as the Trainer's does.
        elif as_trainer and name == "polynomial":
            reason = "ours ends at 0, and the Trainer's at 1e-7"
        elif name == "linear" and (self._is_foreign or item.word != "lrscheduler"):
            reason = "our linear ends at a tenth, and polynomial at 0"
        if reason:
            self._reasons[str(item)] = reason
        return name

    def _apply_ratio(self, ratio: Item, steps: Item | None, round_up: bool) -> None:
        total = self.values.get("total_steps")
        if type(total) is not int or total < 1:
            self._drop(ratio, "it needs total_steps")
            return
        length = total * float(ratio.value)
        if steps and steps.value != 0:
            if math.ceil(length) != steps.value:
                self._drop(ratio, f"{steps} is used instead")
        elif length % 1 and not round_up:
            self._drop(ratio, "trainers round it differently, so give warmup_steps")
        else:
            self.values["warmup_steps"] = math.ceil(length)


def _meaning(item: Item) -> str | None:
    if item.zone in OPTIMIZER_ZONES:
        if item.word in words.KWARGS_TABLES:
            raise TypeError(f"{item} must be a mapping, got {item.value!r}")
        if isinstance(item.value, str) and item.word in ("b1", "b2", "wd"):
            return None  # So short a key, with text for a value, is about something else.
        spellings = [*words.OF_THE_OPTIMIZER.items(), *words.OF_THE_SCHEDULE.items()]
        if item.zone != "root":
            spellings += [("optimizer", words.CLASS_KEYS), ("eps", frozenset(["epsilon"]))]
    elif item.zone == "scheduler":
        spellings = [*words.OF_THE_SCHEDULE.items(), ("lr_scheduler", words.CLASS_KEYS)]
        spellings += [("power", frozenset(["power"]))]
    elif item.zone == "lr_scheduler_kwargs":
        spellings = [("eta_min", frozenset(["etamin"])), ("power", frozenset(["power"]))]
    else:
        return None
    return next((setting for setting, keys in spellings if item.word in keys), None)


def _halves(name: str, item: Item) -> list[Item]:
    if not (isinstance(item.value, tuple) and len(item.value) == 2):
        raise ValueError(f"{name} must be two numbers, got {item.value!r}")
    return [replace(item, value=half) for half in item.value]


def _schedule_name(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    last = value.lower().split(".")[-1]
    if last in ("cosine_with_warmup", "get_cosine_schedule_with_warmup"):
        return "cosine"
    return "constant" if last == "constant_with_warmup" else value.lower()


def _seems_meant_for_us(item: Item) -> bool:
    """Judge an item that nothing has read."""
    if item.zone == "other":
        tables = [key for key in item.keys[:-1] if words.fold(key) not in words.MIXED_TABLES]
        return words.sounds_like_a_setting([*tables, item.keys[-1]], beside_settings=False)
    if item.zone == "optimizer_kwargs" or item.word in map(words.fold, IMPLEMENTATION):
        return False
    if item.zone in ("root", "mixed"):
        return words.sounds_like_a_setting(item.keys[-1:], beside_settings=True)
    is_about_data = "batch" in item.word or "accum" in item.word or "gradacc" in item.word
    return not (is_about_data or words.is_a_chore(item.keys[-1:]))
