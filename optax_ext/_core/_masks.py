"""Masks: which leaves an option applies to."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from ._leaves import PyTree, tree_of, unbox
from ._options import flag, static_args_hint
from ._paths import dotted
from ._stacks import Stack, apparent_stacks, layer_axes

Mask = PyTree | Callable[[PyTree], PyTree] | None


def is_function(value: Any) -> bool:
    """Tell a function from a tree of values that happens to be callable, as a module is."""
    return callable(value) and (
        isinstance(value, jax.tree_util.Partial) or all(map(callable, jax.tree.leaves(value)))
    )


def selected(name: str, mask: Mask, params: PyTree) -> list[bool]:
    """One flag per leaf, from a tree of booleans, a prefix of one, or a function that gives one."""
    count = len(jax.tree.leaves(params))
    if mask is None or not count:
        return [True] * count
    if is_function(mask):
        mask = mask(params)
    elif isinstance(mask, bool | np.bool_ | jax.Array) and not (
        mask is True and isinstance(params, jax.Array | np.ndarray)
    ):
        # inject_hyperparams takes a function for a schedule, and hands us its value at the step
        # count: one boolean. To accept that would switch the option on or off everywhere.
        raise TypeError(
            f"{name} must be a tree of booleans like params, or a function that returns one, "
            f"got {mask!r}. {static_args_hint(name)}"
        )
    flags = jax.tree.map(lambda value: flag(name, value), unbox(mask))
    try:
        return jax.tree.leaves(jax.tree.broadcast(flags, unbox(params)))
    except ValueError as error:
        raise ValueError(f"{name} must be a prefix of params, got {mask!r}: {error}") from None


def decay_mask(params: PyTree, *, stack: Stack | None = None) -> PyTree:
    """The usual rule for weight decay: not on vectors, biases or normalization layers.

    Args:
        params: Any tree of arrays.
        stack: As for `per_layer`. The axis of the layers is not counted. By default, layers are
            taken to be stacked on the first axis around any norm whose scale is a matrix.

    Returns:
        The same tree of booleans. A leaf is False if it has fewer than two axes, if its path
        holds "bias", or if its lower-cased path holds "norm".

    >>> import jax.numpy as jnp
    >>> decay_mask({"kernel": jnp.ones((2, 2)), "LayerNorm": {"scale": jnp.ones(2)}})
    {'LayerNorm': {'scale': False}, 'kernel': True}
    """

    stacked = apparent_stacks(params) if stack is None else layer_axes(params, stack)

    def decays(path: jax.tree_util.KeyPath, leaf: jax.Array, is_stacked: bool) -> bool:
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        axes = np.ndim(leaf) - is_stacked
        return axes >= 2 and "bias" not in name and "norm" not in name.lower()

    flags = [dotted(path) in stacked for path, _ in jax.tree.leaves_with_path(unbox(params))]
    return jax.tree.map_with_path(decays, params, tree_of(flags, params))
