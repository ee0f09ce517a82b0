"""Showing a transformation the layers of stacked leaves one by one."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_ext._core import PyTree, Stack, checked_stack, dotted, layer_axes
from optax_ext._layout import through_view


class PerLayerState(NamedTuple):
    """The state of `per_layer`.

    Attributes:
        inner_state: The wrapped state, with a tuple of layers in place of each stacked leaf.
    """

    inner_state: Any


def per_layer(
    tx: optax.GradientTransformation, stack: Stack
) -> optax.GradientTransformationExtraArgs:
    """Run a transformation on each layer of the stacked leaves, as if they were not stacked.

    Optimizers that treat every entry alike, such as AdamW and Lion, do not need this. Those that
    take statistics of a whole tensor do: the Adafactors, Muon, and `prodigy` with `slice_p`. So
    does a mask or a partition that tells one layer from another.

    `tx` sees a tuple of layers in place of each stacked leaf, so its state and its masks are trees
    of that form. It takes as long to compile as it would for a model that is not stacked.

    Args:
        tx: Any transformation but Sophia or a schedule-free one. Those treat every entry alike.
        stack: Maps a part of the stacked leaves' paths to the axis that the layers lie along.

    >>> from optax_ext import torch_optim
    >>> tx = per_layer(torch_optim.muon(), {"layers": 0})
    >>> state = tx.init({"layers": {"kernel": jnp.ones((2, 4, 3))}})
    >>> [m.shape for m in state.inner_state.mu["layers"]["kernel"]]
    [(4, 3), (4, 3)]
    """
    stack = checked_stack(stack)
    return layers_apart(tx, lambda params: layer_axes(params, stack))


def layers_apart(
    tx: optax.GradientTransformation, axes_of: Callable[[PyTree], Mapping[str, int]]
) -> optax.GradientTransformationExtraArgs:
    """`per_layer`, given a function that finds the stacked leaves' axes."""

    def view(tree: PyTree) -> PyTree:
        axes = axes_of(tree)

        def layers(path: jax.tree_util.KeyPath, leaf: jax.Array) -> Any:
            axis = axes.get(dotted(path))
            return leaf if axis is None else _layers(leaf, axis)

        return jax.tree.map_with_path(layers, tree)

    return through_view(tx, view, PerLayerState)


def _layers(leaf: jax.Array, axis: int) -> tuple[jax.Array, ...]:
    # Over a mesh with explicit axes, JAX will not take apart an axis that is sharded.
    if (spec := (sharding := jax.typeof(leaf).sharding).spec)[axis] is not None:
        spec = jax.P(*spec[:axis], None, *spec[axis + 1 :])
        leaf = jax.sharding.reshard(leaf, sharding.update(spec=spec))
    return tuple(jnp.unstack(leaf, axis=axis))
