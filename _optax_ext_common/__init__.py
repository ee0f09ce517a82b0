"""What the three packages share. It holds no maths, and imports neither framework."""

import importlib
from collections.abc import Sequence

__version__ = "0.1.0"

_INSTALLS = {
    "flax": ("Flax", "'optax-ext[flax]'"),
    "matplotlib": ("Matplotlib", "'optax-ext[check]'"),
    "rich": ("Rich", "'optax-ext[check]'"),
    "safetensors": ("safetensors", "'optax-ext[check]'"),
    "tensorstore": ("TensorStore", "'optax-ext[orbax]'"),
    "torch": ("PyTorch", "'optax-ext[torch]'"),
    "torchao": ("torchao", "torchao"),
    "transformers": ("transformers", "'optax-ext[hub]'"),
    "yaml": ("PyYAML", "'optax-ext[torch]'"),
}


def require(feature: str, *modules: str) -> None:
    """Import the optional modules that a feature needs, or say in one line what to install."""
    for module in modules:
        try:
            importlib.import_module(module)
        except ModuleNotFoundError as error:
            if error.name != module:
                raise
            product, package = _INSTALLS[module]
            message = f"{feature} needs {product}: pip install {package}"
            raise ModuleNotFoundError(message, name=module) from None


def packages_of(obj: object) -> list[str]:
    """The packages of an object's class and its bases. It recognizes them without an import."""
    return [cls.__module__.partition(".")[0] for cls in type(obj).__mro__]


def some(items: Sequence[str], most: int = 3, between: str = ", ") -> str:
    """The first few items of a list that may be long, as in "a, b, c and 2 more"."""
    rest = len(items) - most
    return between.join(items[:most]) + (f" and {rest} more" if rest > 0 else "")
