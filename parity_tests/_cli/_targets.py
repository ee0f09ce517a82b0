"""Find the optimizers and the models that the command line names."""

import contextlib
import dataclasses
import functools
import importlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from parity_tests._model import checker_for
from parity_tests._optimizer import Pair

from ._config_target import config_target
from ._folders import Folder, import_file

_OWN_HORIZON = 10_000  # Our own pairs have nothing that begins later.


class Target(NamedTuple):
    """A pair of optimizers, or the arguments of `compare_models` or `compare_recording`.

    It runs in the context `modules`, where a user's functions can import what is beside their file.
    """

    value: Pair | Mapping[str, Any]
    modules: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext


def _users_target(target: str, folder_at: Callable[[Path], Folder]) -> Target:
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
        return Target(_as_target(getattr(loaded, name, None), target), folder.active)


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
    if isinstance(found, Pair):
        return found
    if not isinstance(found, Mapping):
        raise ValueError(
            f"{target} must be a parity_tests.Pair, a tuple (make_torch, tx), a dict of the "
            f"arguments of compare_models or a function that returns one, "
            f"got {type(found).__name__}"
        )
    try:
        inspect.signature(check := checker_for(found)).bind(**found)
    except TypeError as error:
        raise ValueError(f"{target} must hold the arguments of {check.__name__}: {error}") from None
    return found


def _own_target(pair: Pair) -> Target:
    """Our cases are many and alike, so the first looks ahead and the others do not."""
    horizons = [_OWN_HORIZON] + [0] * (len(pair.cases) - 1)
    cases = [
        dataclasses.replace(case, settings={"horizon": horizon, **case.settings})
        for case, horizon in zip(pair.cases, horizons, strict=True)
    ]
    return Target(dataclasses.replace(pair, cases=cases))


def _own_targets(name: str) -> dict[str, Target]:
    """Return the pair of that name, and those under it: torch_optim has torch_optim.adam."""
    from parity_tests.pairs import left_out, load_pairs  # A recording is checked with no PyTorch.

    pairs = load_pairs()
    chosen = {key: pair for key, pair in pairs.items() if f"{key}.".startswith(f"{name.lower()}.")}
    if not chosen and (cause := left_out().get(name.lower().partition(".")[0])):
        raise ValueError(cause)
    if not chosen:
        raise ValueError(
            f"there is no pair {name!r}; give my_module:my_pair or one of {', '.join(pairs)}"
        )
    return {key: _own_target(pair) for key, pair in chosen.items()}


def find_targets(
    names: Sequence[str] = (), configs: Sequence[str] = (), total_steps: int | None = None
) -> dict[str, Target]:
    """Return the targets for these names and config files; or all our pairs if there are none."""
    if total_steps and not configs:
        raise ValueError(
            "--total-steps goes with --config; to set the length of a check, use --steps"
        )
    targets = {path: Target(config_target(path, total_steps)) for path in configs}
    folder_at = functools.cache(Folder)
    for name in names:
        is_users = ":" in name or name.endswith(".py")
        targets |= {name: _users_target(name, folder_at)} if is_users else _own_targets(name)
    if targets:
        return targets
    from parity_tests.pairs import left_out, load_pairs

    for cause in left_out().values():
        print(f"Left out: {cause}")
    return {name: _own_target(pair) for name, pair in load_pairs().items()}
