"""The project's own pairs. Each public module here has `PAIRS`, a dict from names to pairs."""

import importlib
import pkgutil

from parity_tests._extras import require
from parity_tests._optimizer._pair import Pair

__all__ = ["load_pairs"]


def load_pairs() -> dict[str, Pair]:
    """Return every pair, by name."""
    require("torch")
    pairs: dict[str, Pair] = {}
    for module in pkgutil.iter_modules(__path__):
        if not module.name.startswith("_"):
            found = importlib.import_module(f"{__name__}.{module.name}").PAIRS
            if repeated := pairs.keys() & found.keys():
                raise ValueError(f"pairs/{module.name}.py repeats the names {sorted(repeated)}")
            pairs |= found
    return dict(sorted(pairs.items()))
