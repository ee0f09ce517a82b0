"""Leaves that hold one layer after another along an axis, as `scan` wants them."""

import re
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from ._leaves import PyTree, unbox
from ._paths import by_path, dotted

Stack = Mapping[str, int]
# The gain of a normalization layer, as Flax and Equinox name it.
_NORM_GAIN = re.compile(r"(^|\.)(scale|(ln(_?\d+|_f)?|\w*norm\w*)\.weight)$", re.IGNORECASE)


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


def apparent_stacks(params: PyTree) -> set[str]:
    """The paths of the leaves whose shapes show that they hold layers along their first axis.

    A normalization's gain is a vector. Where it is a matrix, the stack is the largest subtree
    around it in which every leaf begins with the same axis.
    """
    leaves = jax.tree.leaves_with_path(unbox(params))
    shapes = {path: jnp.shape(leaf) for path, leaf in leaves}
    found: set[jax.tree_util.KeyPath] = set()
    for gain, shape in shapes.items():
        # A key with dots is a name from PyTorch, which stacks no layers.
        is_gain = _NORM_GAIN.search(dotted(gain)) and "." not in dotted(gain[-1:])
        if gain in found or not is_gain or len(shape) != 2 or shape[1] == 1:
            continue
        for depth in range(len(gain) + 1):
            subtree = [path for path in shapes if path[:depth] == gain[:depth]]
            if all(len(shapes[x]) > 1 and shapes[x][0] == shape[0] for x in subtree):
                found.update(subtree)
                break
    return {dotted(path) for path in found}


def refusing_stacks(
    name: str, tx: optax.GradientTransformationExtraArgs
) -> optax.GradientTransformationExtraArgs:
    """For an optimizer that would take a stack of layers for one of PyTorch's tensors."""

    def init(params: PyTree) -> Any:
        leaves = by_path(params)
        if stacked := [path for path in apparent_stacks(params) if leaves[path].ndim > 2]:
            raise ValueError(
                f"{min(stacked)} holds stacked layers, but {name} must see each layer alone, as "
                "in PyTorch. Name them, as in optax_ext.per_layer(tx, stack={'layers': 0})"
            )
        return tx.init(params)

    return tx._replace(init=init)
