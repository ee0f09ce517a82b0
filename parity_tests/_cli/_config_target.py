"""What `--config FILE` and `--config FILE:SECTION` check."""

import os
from collections.abc import Mapping
from typing import Any

from _optax_ext_common import some
from _optax_ext_common.config import flatten, is_unfollowed, squash
from parity_tests._config_file import read_config
from parity_tests._optimizer import Pair
from parity_tests._report import printable


def config_target(target: str, total_steps: int | None = None) -> Pair:
    """Return the pair, and print the recipe, so that a match is seen to be of the right thing."""
    from parity_tests.pairs import pair_from_config  # It needs PyTorch.

    path, _, section = target.rpartition(":")
    if os.path.exists(target) or not os.path.isfile(path):  # A file's own name may hold a colon.
        path, section = target, ""
    whole = read_config(path)
    try:
        config, keys = _section(whole, section) if section else (whole, ())
        pair, summary = pair_from_config(config, total_steps)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{target}: {error}") from error
    print(printable(f"{target}: {summary}"))
    outside = ((path, value) for path, value in flatten(whole) if path[: len(keys)] != keys)
    if settings := [".".join(path) for path, value in outside if is_unfollowed(path, value)]:
        print(printable(f"Outside the section, and not checked: {some(settings, most=10)}"))
    return pair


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
