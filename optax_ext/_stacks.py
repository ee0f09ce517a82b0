"""Leaves that hold one layer after another along an axis, as `scan` wants them."""

import re
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optax_ext._leaves import PyTree, unbox
from optax_ext._paths import dotted

Stack = Mapping[str, int]


def checked_stack(stack: Any) -> dict[str, int]:
    """The argument `stack`, which maps the name of some layers to their axis."""
    items = stack.items() if isinstance(stack, Mapping) else [(None, None)]
    if not all(isinstance(name, str) and name and type(axis) is int for name, axis in items):
        raise TypeError(
            f"stack must map the name of the layers to their axis, as in {{'layers': 0}}, got "
            f"{stack!r}"
        )
    return dict(stack)


def layer_axes(params: PyTree, stack: Stack) -> dict[str, int]:
    """The axis of the layers in each stacked leaf, by its path."""
    # A leaf that `optax.partition` hides still shows that its name is no mistake.
    leaves = jax.tree.leaves_with_path(unbox(params), lambda x: isinstance(x, optax.MaskedNode))
    axes: dict[str, int] = {}
    for name, axis in checked_stack(stack).items():
        # A name that is followed by a number is that of a plain list, like `nnx.Sequential`'s.
        pattern = re.compile(rf"(^|\.){re.escape(name)}(?!\.\d+(\.|$))(\.|$)")
        named = {dotted(path): x for path, x in leaves if pattern.search(dotted(path))}
        if not named:
            raise ValueError(f"stack has {name!r}, which is in the path of no stacked leaf")
        counts: dict[tuple[str, int], str] = {}
        for path, leaf in named.items():
            if isinstance(leaf, optax.MaskedNode):
                continue
            shape = jnp.shape(leaf)
            if not -len(shape) <= axis < len(shape):
                raise ValueError(f"{path} has shape {shape}, so its layers are not on axis {axis}")
            if path in axes:
                raise ValueError(f"{path} is named twice in stack; a leaf has one axis of layers")
            axes[path] = axis % len(shape)
            owner = pattern.split(path, maxsplit=1)[0]
            counts.setdefault((owner, shape[axis]), path)
            if len(sizes := {p: n for (own, n), p in counts.items() if own == owner}) > 1:
                raise ValueError(f"the leaves of {name!r} differ in size on axis {axis}: {sizes}")
    return axes
