"""Find the pairs and the ports that the command line names."""

import dataclasses
import functools
import importlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from _optax_ext_common import require
from parity_tests._optimizer import Case, Pair
from parity_tests._report import Report
from parity_tests.pairs import left_out, load_pairs

from ._config_target import config_target
from ._folders import Folder, import_file
from ._ports import Port, checked_port

_OWN_HORIZON = 10_000  # Our own pairs have nothing that begins later.


@dataclasses.dataclass(frozen=True, kw_only=True)
class _UsersPair(Pair):
    """Runs among the modules of its own folder, which its functions may import late."""

    pair: Pair
    folder: Folder

    def compare(self, case: Case, **settings: Any) -> Report:
        with self.folder.active():
            return self.pair.compare(case, **settings)


def _users_pair(target: str, folder_at: Callable[[Path], Folder]) -> Pair | Port:
    """Load `module:name`, looking in the working folder too, or `file.py:name`."""
    module, _, name = target.rpartition(":")
    if not module or not name:
        raise ValueError(
            f"name your own pair as my_module:my_pair or file.py:my_pair, got {target!r}"
        )
    file = Path(module).resolve() if module.endswith(".py") else None
    if file and not file.is_file():
        raise ValueError(f"there is no file {module}")
    folder = folder_at(file.parent if file else Path.cwd())
    with folder.active():
        try:
            loaded = import_file(file) if file else importlib.import_module(module)
        except (Exception, SystemExit) as error:
            raise ValueError(f"cannot import {module}: {type(error).__name__}: {error}") from error
        pair = _as_target(getattr(loaded, name, None), target)
    if isinstance(pair, Mapping):
        return checked_port(pair, target, folder)
    sides = pair.make_torch, pair.make_optax
    return _UsersPair(*sides, cases=pair.cases, settings=pair.settings, pair=pair, folder=folder)


def _as_target(found: Any, target: str) -> Pair | Mapping[str, Any]:
    module, _, name = target.rpartition(":")
    if found is None:
        raise ValueError(f"{module} has no attribute {name!r}")
    if callable(found):
        try:
            found = found()
        except (Exception, SystemExit) as error:
            raise ValueError(f"{target}() raised {type(error).__name__}: {error}") from error
    if type(found) in (tuple, list) and len(found) == 2:
        found = Pair(*found)
    if not isinstance(found, Pair | Mapping):
        raise ValueError(
            f"{target} must be a parity_tests.Pair, a tuple (make_torch, tx), a dict of the "
            f"arguments of compare_models or a function that returns one, "
            f"got {type(found).__name__}"
        )
    return found


def _looking_ahead_once(pair: Pair) -> Pair:
    """Our cases are many and alike, so the first looks ahead and the others do not."""
    horizons = [_OWN_HORIZON] + [0] * (len(pair.cases) - 1)
    cases = [
        dataclasses.replace(case, settings={"horizon": horizon, **case.settings})
        for case, horizon in zip(pair.cases, horizons, strict=True)
    ]
    return dataclasses.replace(pair, cases=cases)


def _own_pairs(name: str) -> dict[str, Pair]:
    """Return the pair of that name, and those under it: torch_optim has torch_optim.adam."""
    pairs = load_pairs()
    chosen = {key: pair for key, pair in pairs.items() if f"{key}.".startswith(f"{name.lower()}.")}
    if not chosen and (cause := left_out().get(name.lower().partition(".")[0])):
        raise ValueError(cause)
    if not chosen:
        raise ValueError(
            f"there is no pair {name!r}; give my_module:my_pair or one of {', '.join(pairs)}"
        )
    return {key: _looking_ahead_once(pair) for key, pair in chosen.items()}


def find_pairs(
    names: Sequence[str], configs: Sequence[str], total_steps: int | None = None
) -> dict[str, Pair | Port]:
    """Return the pairs for these names and config files; or all of ours if there are none."""
    if total_steps and not configs:
        raise ValueError(
            "--total-steps goes with --config; to set the length of a check, use --steps"
        )
    pairs: dict[str, Pair | Port] = {path: config_target(path, total_steps) for path in configs}
    require("parity_tests", "torch")
    folder_at = functools.cache(Folder)
    for name in names:
        is_users = ":" in name or name.endswith(".py")
        pairs |= {name: _users_pair(name, folder_at)} if is_users else _own_pairs(name)
    for cause in () if pairs else left_out().values():
        print(f"Left out: {cause}")
    return pairs or {name: _looking_ahead_once(pair) for name, pair in load_pairs().items()}
