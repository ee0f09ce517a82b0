"""Our format: flat keys, in any of their spellings."""

import math
import numbers
from typing import Any

from ._keys import BARE_OPTIONS, KWARGS, Path, is_switched_off, is_unfollowed, setting_of, squash
from ._optimizers import (
    EIGHT_BIT_NAMES,
    FRAMEWORK_SPECIFIC,
    IMPLEMENTATION,
    OPTION_SPELLINGS,
    OPTIONS,
    TRAINER_NAMES,
    optimizer_name,
)
from ._trainer import is_for_trainer
from ._values import flatten

Recipe = dict[str, Any]  # Its keys are those of OWN_KEYS that the config gives.
OWN_KEYS = (
    *("optimizer", "learning_rate", "beta1", "beta2", "eps", "weight_decay", "max_grad_norm"),
    *("optimizer_kwargs", "lr_scheduler", "warmup_steps", "total_steps", "lr_scheduler_kwargs"),
)
_COMMON_OPTIONS = ("beta1", "beta2", "eps", "weight_decay")
_SCHEDULERS = ("cosine", "linear", "polynomial", "constant", "none")  # "none" is parsed as None.
_STATE_DTYPES = ("8bit", "float16", "bfloat16", "float32", "float64")
_TWIN = "optax_ext.huggingface.get_optimizer"


class _Given(dict[str, Any]):
    """Values by the name of what they set. Two keys that set one thing must agree."""

    def __init__(self) -> None:
        self.keys_as_written: dict[str, str] = {}

    def add(self, name: str, key: str, value: Any) -> None:
        if isinstance(value, str) and name != "axis_name":
            value = value.lower()
        if name == "betas":
            self.add_pair(("beta1", "beta2"), key, value)
        elif name not in self:
            self[name], self.keys_as_written[name] = value, key
        elif self[name] != value:
            raise ValueError(
                f"config must set {name} once, got {self[name]!r} and {value!r} from "
                f"{self.keys_as_written[name]} and {key}"
            )

    def add_pair(self, names: tuple[str, str], key: str, value: Any) -> None:
        if not isinstance(value, tuple) or len(value) != 2:
            raise ValueError(f"{key} must be two numbers, got {value!r}")
        for name, half in zip(names, value, strict=True):
            self.add(name, key, half)

    def key(self, name: str) -> str:
        """The spelling under which a setting was given, squashed."""
        return squash(self.keys_as_written.get(name, name))


def read_recipe(
    config: Any, *, needs_optimizer: bool = True, total_steps: int | None = None
) -> Recipe:
    """Read a config in our format, or raise. `total_steps` replaces the length that it gives."""
    if is_for_trainer(config):
        raise ValueError(
            "config is for Hugging Face's Trainer, which has its own defaults and schedules: give "
            f"it to {_TWIN}. For our recipe instead, name the optimizer under the key optimizer, "
            "and write the Trainer's defaults that you want, such as max_grad_norm: 1"
        )
    given, kwargs, unread = _Given(), {table: dict[str, Any]() for table in KWARGS}, {}
    for path, value in flatten(config):
        setting = setting_of(path[0])
        if setting in KWARGS and len(path) == 2:
            kwargs[setting][path[1]] = value
        elif setting is None or len(path) > 1:
            unread[path] = value
        elif setting in KWARGS and value is not None:
            raise TypeError(f"{path[0]} must be a mapping, got {value!r}")
        elif setting == "max_steps":
            if type(value) is int and value > 0:  # Trainers write -1 for a length in epochs.
                given.add("total_steps", path[0], value)
        elif value is not None:
            given.add(setting, path[0], value)
    name = optimizer_name(given["optimizer"]) if "optimizer" in given else None
    _refuse_unread(unread, name)
    if total_steps is not None:
        given["total_steps"] = total_steps

    if needs_optimizer and not name:
        raise ValueError(
            f"config names no optimizer: optimizer must be one of {', '.join(OPTIONS)}, got None. "
            f"Write it under the key optimizer. If the config is for Hugging Face's Trainer, add "
            f"optim: adamw_torch, and check it or give it to {_TWIN}"
        )
    recipe = _read_optimizer(name, given, kwargs["optimizer_kwargs"]) if name else {}
    return recipe | _read_schedule(given, kwargs["lr_scheduler_kwargs"])


def options_of(recipe: Recipe) -> dict[str, Any]:
    """All of the optimizer's options but the rate. Those in optimizer_kwargs win."""
    common = {key: recipe[key] for key in _COMMON_OPTIONS if key in recipe}
    return common | recipe.get("optimizer_kwargs", {})


def _refuse_unread(unread: dict[Path, Any], name: str | None) -> None:
    """Refuse what seems to be a setting, and any table for the optimizer or the scheduler."""
    # batch_size and d are more often the data's and the model's than the optimizer's.
    options = {squash(key) for key in OPTIONS[name] - {"batch_size", "d"}} if name else set()
    paths = [
        path
        for path, value in unread.items()
        if is_unfollowed(path, value)
        or (value is not None and (setting_of(path[0]) or squash(".".join(path)) in options))
    ]
    if not paths:
        return
    message = (
        f"config has settings that are not followed: {', '.join(map('.'.join, paths))}. Leave "
        f"each out, or write it with the flat keys {', '.join(OWN_KEYS)}. Other options of the "
        "optimizer go in optimizer_kwargs. Clipping is by the norm alone, and lr_scheduler is one "
        f"of {', '.join(_SCHEDULERS)}"
    )
    named = [path for path in paths if setting_of(path[-1]) == "optimizer"]
    named = named or [x for x in paths if x[-1].lower() == "learning_rate" and not setting_of(x[0])]
    if sections := [".".join(path[:-1]) for path in named if len(path) > 1]:
        message += (
            f". If a section holds them all ({' or '.join(sections)}), pass that section alone, "
            f"or to the command, --config FILE:{sections[0]}"
        )
    raise ValueError(message)


def _read_optimizer(name: str, given: _Given, kwargs: dict[str, Any]) -> Recipe:
    _refuse_other_meanings(given)
    if given["optimizer"] in EIGHT_BIT_NAMES:
        given.add("state_dtype", given.keys_as_written["optimizer"], "8bit")
    if name == "adafactor" and isinstance(given.get("eps"), tuple):
        given.add_pair(("eps1", "eps2"), "eps", given.pop("eps"))
    # The configs of these two optimizers' source give Adam's eps to every optimizer.
    if name in ("lion", "sophia") and given.get("eps") == 1e-8:
        del given["eps"]

    options = {}
    for option in (*_COMMON_OPTIONS, *BARE_OPTIONS, "eps1", "eps2"):
        if option in OPTIONS[name] | IMPLEMENTATION and option in given:
            options[option] = given[option]
        elif option in given and not is_switched_off(option, given[option]):
            key = given.keys_as_written[option]
            raise ValueError(f"{name} has no option {option}, so leave out {key}")
    recipe = {"optimizer": name} | {k: options.pop(k) for k in _COMMON_OPTIONS if k in options}
    if "max_grad_norm" in given:
        limit = given["max_grad_norm"]
        limit = 0 if limit is False or limit == math.inf else limit
        limit = _number(given.keys_as_written["max_grad_norm"], limit, least=-math.inf)
        if name == "xadam":  # It clips by itself, and by default.
            options["max_grad_norm"] = limit
        elif limit > 0:
            recipe["max_grad_norm"] = limit
    if options := options | _read_optimizer_kwargs(name, kwargs):
        recipe["optimizer_kwargs"] = options

    # The frameworks check the other options, but would call these by other names, or skip them.
    for key in recipe.keys() & {"eps", "weight_decay"}:
        _number(key, recipe[key])
    for key, value in (*recipe.items(), *options.items()):
        if key in ("beta1", "beta2"):
            _number(key, value, below=1)
        elif key == "state_dtype" and isinstance(value, str) and value not in _STATE_DTYPES:
            raise ValueError(f"{key} must be one of {', '.join(_STATE_DTYPES)}, got {value!r}")
    return recipe


def _refuse_other_meanings(given: _Given) -> None:
    """Refuse a config whose spelling shows that its trainer would run another recipe."""
    name, key = given["optimizer"], given.key("optimizer")
    # Their Lion gets the whole rate, their Adafactor and Muon differ, and timm's SGD is Nesterov's.
    differs = name in ("lion", "adafactor", "muon") or (name, key) == ("sgd", "opt")
    if differs and key != "optimizer":
        raise ValueError(
            f"{given.keys_as_written['optimizer']}: {name} means another recipe to other trainers. "
            f"For ours, write optimizer: {name}. For Hugging Face's Trainer's, use {_TWIN}"
        )
    missing = [x for x in ("weight_decay", "max_grad_norm", "lr_scheduler") if x not in given]
    if name in TRAINER_NAMES and missing:
        raise ValueError(
            f"{name} is the name of Hugging Face's Trainer, whose defaults are not ours, so config "
            f"must also give {' and '.join(missing)}. The Trainer's are weight_decay: 0, "
            "max_grad_norm: 1 and lr_scheduler: linear"
        )


def _read_optimizer_kwargs(name: str, kwargs: dict[str, Any]) -> dict[str, Any]:
    allowed = OPTIONS[name] | IMPLEMENTATION | FRAMEWORK_SPECIFIC
    spellings = OPTION_SPELLINGS | {squash(option): option for option in (*allowed, "betas")}
    options = _Given()
    for key, value in kwargs.items():
        option = spellings.get(squash(key), key)
        if (name, squash(key)) == ("adafactor", "eps"):
            options.add_pair(("eps1", "eps2"), key, value)
        else:
            options.add(option, key, value)
    if unknown := sorted(options.keys() - allowed):
        raise ValueError(
            f"optimizer_kwargs for {name} may hold {', '.join(sorted(OPTIONS[name]))}, "
            f"got {', '.join(unknown)}"
        )
    return options


def _read_schedule(given: _Given, kwargs: dict[str, Any]) -> Recipe:
    recipe: Recipe = {}
    if "learning_rate" in given:
        recipe["learning_rate"] = _number("learning_rate", given["learning_rate"])
    if "total_steps" in given:
        recipe["total_steps"] = _steps("total_steps", given["total_steps"])
    total = recipe.get("total_steps")
    if (warmup := _warmup_steps(given, total)) is not None:
        recipe["warmup_steps"] = warmup
    if "lr_scheduler" in given:
        recipe["lr_scheduler"] = _scheduler(given, warmup, kwargs)
    name = recipe.get("lr_scheduler", "constant")
    if name != "constant" and total is None:
        raise ValueError(f"total_steps is required by lr_scheduler {name!r}")
    if name != "constant" and recipe["total_steps"] <= (warmup or 0):
        raise ValueError(f"total_steps must be above warmup_steps, {warmup or 0}, got {total}")

    for key, value in kwargs.items():
        if (option := {"etamin": "eta_min", "power": "power"}.get(squash(key))) is None:
            raise ValueError(f"lr_scheduler_kwargs may hold eta_min and power, got {key}")
        if value is not None:
            given.add(option, f"lr_scheduler_kwargs.{key}", value)
    # lr_scheduler_kwargs with both options serves whichever scheduler is chosen.
    serves_any = len(kwargs) == 2 and None not in kwargs.values()
    for option, user in (("eta_min", "cosine"), ("power", "polynomial")):
        if option not in given:
            continue
        recipe.setdefault("lr_scheduler_kwargs", {})[option] = _number(option, given[option])
        if name != user and not serves_any and not is_switched_off(option, given[option]):
            key = given.keys_as_written[option]
            raise ValueError(f"only lr_scheduler {user} has {option}, so leave out {key}")
    return recipe


def _number(name: str, value: Any, least: float = 0, below: float = math.inf) -> Any:
    """Check that a value is a number in [least, below)."""
    message = f"{name} must be a number in [{least:g}, {below:g}), got {value!r}"
    if not isinstance(value, numbers.Real) or isinstance(value, bool):
        raise TypeError(message)
    if not least <= float(value) < below:
        raise ValueError(message)
    return value


def _steps(name: str, value: Any) -> int:
    if type(value) is not int or value < 0:
        raise ValueError(f"{name} must be a whole number of at least 0, got {value!r}")
    return value


def _warmup_steps(given: _Given, total: int | None) -> int | None:
    steps, ratio = given.get("warmup_steps"), given.get("warmup_ratio", 0)
    rounds_up = given.key("lr_scheduler") == "lrschedulertype"  # As the Trainer does.
    if isinstance(steps, float) and 0 < steps < 1:  # The Trainer's way to write a ratio.
        given.add("warmup_ratio", given.keys_as_written["warmup_steps"], steps)
        steps, ratio, rounds_up = None, steps, True
    if ratio == 0:
        return None if steps is None else _steps("warmup_steps", steps)
    if total is None:
        raise ValueError("a warm-up that is given as a ratio needs total_steps")
    exact = total * (1 if ratio == 1 else _number("warmup_ratio", ratio, below=1))
    if steps and steps not in (math.floor(exact), math.ceil(exact)):
        raise ValueError(f"warmup_steps is {steps!r}, but warmup_ratio gives {exact:g}: give one")
    if steps or rounds_up:
        return steps or math.ceil(exact)
    if not math.isclose(exact, round(exact)):
        raise ValueError(
            f"warmup_ratio gives {exact:g} steps, which trainers round differently: write "
            "warmup_steps instead"
        )
    return round(exact)


def _scheduler(given: _Given, warmup: int | None, kwargs: dict[str, Any]) -> str:
    """Our name for the schedule. Beside the Trainer's key or optimizer, a name is the Trainer's."""
    name, key = given["lr_scheduler"], given.key("lr_scheduler")
    if name in ("constant_with_warmup", "cosine_with_warmup"):
        return name.removesuffix("_with_warmup")
    if name not in _SCHEDULERS:
        raise ValueError(f"lr_scheduler must be one of {', '.join(_SCHEDULERS)}, got {name!r}")
    if key == "lrschedulertype" or given.get("optimizer") in TRAINER_NAMES:
        if name == "polynomial" or (name == "constant" and warmup) or (name == "linear" and kwargs):
            raise ValueError(
                f"the {name} schedule of Hugging Face's Trainer is not ours. For theirs, use "
                f"{_TWIN}. For ours, write lr_scheduler: {name}, and our name for the optimizer"
            )
        return "polynomial" if name == "linear" else name  # Theirs falls to 0.
    if name == "linear" and (key != "lrscheduler" or given.key("optimizer") != "optimizer"):
        raise ValueError(
            "other trainers' linear schedules end at 0: for that, write lr_scheduler: polynomial. "
            "For ours, which ends at a tenth, use the keys optimizer and lr_scheduler"
        )
    return name
