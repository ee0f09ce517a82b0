"""Importing packages that were written for older libraries, or that lack their dependencies."""

import importlib
import importlib.machinery
import sys
from pathlib import Path
from types import ModuleType
from typing import Any


def stub(name: str, **attributes: Any) -> Any:
    """Put a module with these attributes in the place of one that cannot be imported."""
    sys.modules[name] = module = ModuleType(name)
    vars(module).update(attributes)
    return module


def skip_inits(package: str, *folders: str, **attributes: Any) -> None:
    """Let a package's modules load without the `__init__` files, which import everything."""
    if (spec := importlib.machinery.PathFinder.find_spec(package)) is None or spec.origin is None:
        raise ModuleNotFoundError(f"{package} is not on PYTHONPATH; see --help", name=package)
    for name in (package, *(f"{package}.{folder}" for folder in folders)):
        path = Path(spec.origin).parents[1].joinpath(*name.split("."))
        stub(name, __path__=[str(path)], **attributes)


def skip_compiled_operators() -> None:
    """Let torchvision load with any build of PyTorch. transformers and timm import it too."""
    stub("torchvision._meta_registrations")
    stub("torchvision._autograd_registrations")


def eqxvision() -> tuple[Any, Any]:
    """eqxvision, and torchvision's models."""
    import equinox

    removed = {name: getattr(equinox.nn, name) for name in ("BatchNorm", "StateIndex")}
    vars(equinox)["experimental"] = stub("equinox.experimental", **removed)
    return importlib.import_module("eqxvision"), importlib.import_module("torchvision.models")


def tunix(family: str, loader: str) -> tuple[Any, Any]:
    """The module of one of tunix's models, and that of its converter."""
    import flax

    skip_inits("tunix", "generate", "models", f"models.{family}", "oss", "utils")
    stub("tunix.models.gemma.params", Params=dict)  # It reads Kaggle's checkpoints.
    flax.config.update("flax_always_shard_variable", False)
    load = importlib.import_module
    return load(f"tunix.models.{family}.model"), load(f"tunix.models.{family}.{loader}")


def diffusers(*names: str) -> list[Any]:
    """Modules of diffusers 0.7."""
    import huggingface_hub
    import jax

    skip_inits("diffusers", "models", __version__="0.7.2", is_torch_available=lambda: True)
    vars(huggingface_hub).update(dict.fromkeys(("HfFolder", "Repository", "cached_download")))
    vars(jax.random)["KeyArray"] = jax.Array
    return [importlib.import_module(f"diffusers.{name}") for name in names]
