"""Find the pairs that the command line names."""

import importlib
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from parity_tests._extras import require
from parity_tests._optimizer._pair import Pair
from parity_tests.pairs import load_pairs

from ._config_target import config_target


def _import(module: str) -> Any:
    """Import a module by its name, looking in the working folder too, or by its file."""
    folder = Path.cwd()
    if module.endswith(".py"):
        path = Path(module).resolve()
        if not path.is_file():
            raise ValueError(f"there is no file {module}")
        folder, module = path.parent, path.stem
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    try:
        return importlib.import_module(module)
    except (Exception, SystemExit) as error:
        raise ValueError(f"cannot import {module}: {type(error).__name__}: {error}") from error


def _users_pair(target: str) -> Pair:
    module, _, name = target.rpartition(":")
    if not module or not name:
        raise ValueError(
            f"name your own pair as my_module:my_pair or file.py:my_pair, got {target!r}"
        )
    found = getattr(_import(module), name, None)
    if found is None:
        raise ValueError(f"{module} has no attribute {name!r}")
    if callable(found):
        try:
            found = found()
        except (Exception, SystemExit) as error:
            raise ValueError(f"{target}() raised {type(error).__name__}: {error}") from error
    if type(found) in (tuple, list) and len(found) == 2:
        found = Pair(*found)
    if not isinstance(found, Pair):
        raise ValueError(
            f"{target} must be a parity_tests.Pair, a tuple (make_torch, tx) or a function that "
            f"returns one, got {type(found).__name__}"
        )
    return found


def _own_pairs(name: str) -> dict[str, Pair]:
    """Return the pair of that name, and those under it: torch_optim has torch_optim.adam."""
    pairs = load_pairs()
    chosen = {key: pair for key, pair in pairs.items() if f"{key}.".startswith(f"{name.lower()}.")}
    if not chosen:
        raise ValueError(
            f"there is no pair {name!r}; give my_module:my_pair or one of {', '.join(pairs)}"
        )
    return chosen


def find_pairs(names: Sequence[str], configs: Sequence[str]) -> dict[str, Pair]:
    """Return the pairs for these names and config files; or all of ours if there are none."""
    pairs = {path: config_target(path) for path in configs}
    require("torch")
    for name in names:
        is_users = ":" in name or name.endswith(".py")
        pairs |= {name: _users_pair(name)} if is_users else _own_pairs(name)
    return pairs or load_pairs()
