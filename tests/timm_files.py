"""timm's optimizers and schedulers, without the rest of timm, which needs torchvision."""

import importlib
import importlib.util
import sys


def from_timm(module, name):
    """As in `from_timm("optim.lion", "Lion")`. The packages' `__init__` files are not run."""
    for package in ("timm", f"timm.{module.partition('.')[0]}"):
        if package not in sys.modules:
            sys.modules[package] = importlib.util.module_from_spec(
                importlib.util.find_spec(package)
            )
    return getattr(importlib.import_module(f"timm.{module}"), name)
