"""How to follow torchao's optimizers, where they differ from our options of the same meaning."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import optax

from optax_ext._core import (
    BLOCK,
    EIGHT_BIT,
    SMALL,
    Mask,
    PyTree,
    by_path,
    check_state,
    from_paths,
    selected,
    tree_of,
    unbox,
)
from optax_ext._stochastic_rounding import stochastic_rounding

Transformation: TypeAlias = optax.GradientTransformationExtraArgs


def is_quantized_by_torchao(size: int) -> bool:
    """Whether a tensor of so many entries gets 8-bit state there."""
    return size >= SMALL and size % BLOCK == 0


def with_torchaos_state(
    factory: Callable[..., Transformation], *args: Any, weight_decay_mask: Mask, **options: Any
) -> Transformation:
    """`state_dtype="8bit"`, but for the leaves that would end in a short block."""

    def label(leaf: jax.Array) -> str:
        size = math.prod(leaf.shape)
        return EIGHT_BIT if size < SMALL or is_quantized_by_torchao(size) else "float32"

    def partition(params: PyTree) -> Transformation:
        # The mask is for the whole tree, of which each part sees only its own leaves.
        flags = by_path(tree_of(selected("weight_decay_mask", weight_decay_mask, params), params))
        own = options | {"weight_decay_mask": lambda part: from_paths(flags, unbox(part))}
        parts = {
            EIGHT_BIT: factory(*args, **own, state_dtype=EIGHT_BIT),
            "float32": factory(*args, **own),
        }
        return optax.partition(parts, lambda tree: jax.tree.map(label, tree))

    def update(grads: PyTree, state: Any, params: PyTree = None, **extra: Any) -> Any:
        check_state(state, "inner_states")
        return partition(grads if params is None else params).update(grads, state, params, **extra)

    factory(*args, **options)  # Checks the options.
    return Transformation(lambda params: partition(params).init(params), update)


def rounding_weights_at_random(tx: Transformation) -> Transformation:
    """`bf16_stochastic_round`, which still rounds bfloat16 state to the nearest."""

    def wrapped(update: Callable[..., Any]) -> Transformation:
        return stochastic_rounding(Transformation(tx.init, update), jax.random.key(0))

    def update(grads: PyTree, state: Any, params: PyTree = None, **extra: Any) -> Any:
        def on_narrow_state(grads: PyTree, _: Any, params: PyTree = None, **extra: Any) -> Any:
            return tx.update(grads, state.inner_state, params, **extra)

        return wrapped(on_narrow_state).update(grads, state, params, **extra)

    return Transformation(wrapped(tx.update).init, update)
