"""The project's own pairs. Each public module here has `PAIRS`, a dict from names to pairs.

One whose PyTorch side is another library's also has `NEEDS`, which says what is not installed.
"""

import importlib
import pkgutil
from types import ModuleType

from _optax_ext_common import require
from parity_tests._optimizer import Pair

__all__ = ["load_pairs"]


def _modules() -> dict[str, ModuleType]:
    require("parity_tests", "torch")
    names = [x.name for x in pkgutil.iter_modules(__path__) if not x.name.startswith("_")]
    return {name: importlib.import_module(f"{__name__}.{name}") for name in names}


def left_out() -> dict[str, str]:
    """Return why, for each family of pairs that cannot run here."""
    return {
        name: f"the {name} pairs need {needs}"
        for name, module in _modules().items()
        if (needs := getattr(module, "NEEDS", None))
    }


def load_pairs() -> dict[str, Pair]:
    """Return every pair, by name. Those that need a missing library are left out."""
    pairs: dict[str, Pair] = {}
    for name, module in _modules().items():
        if not getattr(module, "NEEDS", None):
            if repeated := pairs.keys() & module.PAIRS.keys():
                raise ValueError(f"pairs/{name}.py repeats the names {sorted(repeated)}")
            pairs |= module.PAIRS
    return dict(sorted(pairs.items()))
