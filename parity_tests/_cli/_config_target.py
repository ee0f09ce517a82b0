"""What `--config FILE` and `--config FILE:SECTION` check."""

import contextlib
import os
from collections.abc import Mapping
from typing import Any

from optax_ext._config._factories import build_optimizer, peak_rate
from optax_ext._config._keys import is_switched_off, looks_like_a_setting, squash
from optax_ext._config._recipe import Recipe, read_recipe
from optax_ext._config._values import flatten
from optax_ext._wording import some
from parity_tests._config_file import read_config
from parity_tests._extras import require
from parity_tests._optimizer._pair import Pair
from parity_tests._report import printable

from ._config_trainer import is_for_trainer, trainer_pair


def split_target(target: str) -> tuple[str, str | None]:
    """The file and the section. A colon in the name of a file that exists is part of the name."""
    path, _, section = target.rpartition(":")
    return (
        (path, section) if os.path.isfile(path) and not os.path.exists(target) else (target, None)
    )


def config_target(target: str, total_steps: int | None = None) -> Pair:
    path, section = split_target(target)
    whole = read_config(path)
    try:
        config, keys = (whole, ()) if section is None else _section(whole, section)
        pair, summary, count = _either_pair(config, target, total_steps)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{target}: {error}") from error
    unrelated = f"; {count} unrelated key{'s' * (count != 1)} ignored" * bool(count)
    print(printable(f"{target}: {summary}{unrelated}"))
    if outside := _settings_outside(whole, keys):
        print(printable(f"Outside the section, and not checked: {some(outside, most=10)}"))
    return pair


def _either_pair(
    config: Mapping[Any, Any], target: str, total_steps: int | None
) -> tuple[Pair, str, int]:
    """A config with the Trainer's keys may also be one that our own factories follow in full.

    They get it unless it is sure to be the Trainer's, and also if the Trainer cannot be checked.
    """
    if not is_for_trainer(config):
        return _factories_pair(config, target, total_steps)
    try:
        ours = _factories_pair(config, target, total_steps)
    except (TypeError, ValueError):
        return trainer_pair(config, total_steps)
    if read_recipe(config).for_trainer:
        with contextlib.suppress(TypeError, ValueError):
            return trainer_pair(config, total_steps)
    return ours


def _factories_pair(
    config: Mapping[Any, Any], target: str, total_steps: int | None
) -> tuple[Pair, str, int]:
    stated = read_recipe(config).settings.get("total_steps")
    if total_steps and stated is None:
        config = {**config, "total_steps": total_steps}
    elif total_steps not in (None, stated):
        raise ValueError(f"--total-steps is {total_steps}, but it gives {stated}: give just one")
    recipe = read_recipe(config)
    try:
        _check(recipe, split_target(target)[0])
    except ValueError as error:
        inner = [key for key, x in config.items() if isinstance(x, Mapping) and is_for_trainer(x)]
        if len(inner) != 1:
            raise
        there = f"{target}{':' if split_target(target)[1] is None else '.'}{inner[0]}"
        raise ValueError(f"{error}. For the Trainer's arguments, use --config {there}") from error
    require("torch")
    from ._config_pair import config_pair

    return config_pair(config), _summary(recipe), recipe.unrelated


def _section(config: Mapping[Any, Any], section: str) -> tuple[Mapping[Any, Any], tuple[str, ...]]:
    """The table that a dotted name leads to, and its keys as the file spells them."""
    keys: tuple[str, ...] = ()
    for part in [section] if section in config else section.split("."):
        tables = {str(k).strip(): v for k, v in config.items() if isinstance(v, Mapping)}
        found = [part] if part in tables else [k for k in tables if squash(k) == squash(part)]
        if len(found) != 1:
            there = f"it has {', '.join(tables)}" if tables else "it has none"
            raise ValueError(f"{'.'.join(keys) or 'the file'} has no section {part!r}: {there}")
        config, keys = tables[found[0]], (*keys, found[0])
    return config, keys


def _check(recipe: Recipe, path: str) -> None:
    """Refuse a config unless the pair would run all that it asks for."""
    if recipe.sections:
        raise ValueError(
            f"each of {', '.join(recipe.sections)} names an optimizer: "
            f"choose one, as in --config {path}:{recipe.sections[0]}"
        )
    complaint = recipe.complaint()
    try:
        if "optimizer" not in recipe.settings:
            raise ValueError("it names no optimizer: add a key such as 'optimizer: adamw'")
        build_optimizer(recipe)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{error}. Also, the {complaint}" if complaint else error) from error
    if complaint:
        raise ValueError(f"the {complaint}")


def _summary(recipe: Recipe) -> str:
    """The recipe as it was read, so that a match is seen to be a match of the right thing."""
    settings = recipe.settings
    parts = [f"{settings['optimizer']} at a peak rate of {peak_rate(settings):g}"]
    for key in ("beta1", "beta2", "eps", "weight_decay", "warmup_steps", "total_steps"):
        parts += [f"{key} {settings[key]}"] if key in settings else []
    parts += [f"lr_scheduler {settings.get('lr_scheduler', 'constant')}"]
    for table in ("lr_scheduler_kwargs", "optimizer_kwargs"):
        parts += [f"{key} {value}" for key, value in sorted(settings.get(table, {}).items())]
    return ", ".join(parts)


def _settings_outside(config: Mapping[Any, Any], section: tuple[str, ...]) -> list[str]:
    return [
        ".".join(path)
        for path, value in flatten(config)
        if path[: len(section)] != section
        and looks_like_a_setting(path, nearby=len(path) == 1)
        and not is_switched_off(path[-1], value)
    ]
