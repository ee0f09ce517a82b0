"""The one-line error for a missing optional dependency."""

import importlib

_PRODUCTS = {"torch": "PyTorch", "rich": "Rich", "matplotlib": "Matplotlib", "yaml": "PyYAML"}


def require(*modules: str) -> None:
    """Import each module, or raise an error that says what to install."""
    for module in modules:
        try:
            importlib.import_module(module)
        except ModuleNotFoundError as error:
            if error.name != module:
                raise
            raise ModuleNotFoundError(
                f"parity_tests needs {_PRODUCTS[module]}: pip install 'optax-ext[torch]'",
                name=module,
            ) from None
