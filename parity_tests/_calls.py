"""Reading a call of a PyTorch function. It needs no PyTorch."""

from collections.abc import Callable
from typing import Any


def function_name(function: Any) -> str:
    """Return "add" for `Tensor.__add__` or `Tensor.add_`, and "T" for the getter of `Tensor.T`."""
    name = getattr(function, "__name__", str(function))
    name = getattr(function.__self__, "__name__", name) if name == "__get__" else name
    return name.strip("_")


def map_instances(function: Callable[[Any], Any], tree: Any, kind: Any) -> Any:
    """Apply a function to each instance of `kind` in arguments or results."""
    if type(tree) is dict:
        return {key: map_instances(function, value, kind) for key, value in tree.items()}
    if isinstance(tree, kind):
        return function(tree)
    if type(tree) in (tuple, list):
        return type(tree)(map_instances(function, each, kind) for each in tree)
    return tree
