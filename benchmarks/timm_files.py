"""timm's optimizers and schedulers, without the rest of timm, which needs torchvision."""

import importlib
import importlib.util
import sys
from typing import Any


def from_timm(module: str, name: str) -> Any:
    """As in `from_timm("optim.lion", "Lion")`. The packages' `__init__` files are not run."""
    for package in ("timm", f"timm.{module.partition('.')[0]}"):
        if package not in sys.modules:
            spec: Any = importlib.util.find_spec(package)
            sys.modules[package] = importlib.util.module_from_spec(spec)
    return getattr(importlib.import_module(f"timm.{module}"), name)
