"""Hints that change no value, only how XLA divides a step into kernels."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def is_traced(tree: Any) -> bool:
    return any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(tree))


@jax.custom_jvp
def stored(tree: Any) -> Any:
    """The same values, computed once and kept in memory.

    XLA would otherwise copy the arithmetic behind them into every kernel that reads them, and
    compile each copy.
    """
    if not is_traced(tree):
        return tree
    return lax.platform_dependent(tree, cpu=_through_a_loop, default=barriers)


stored.defjvp(lambda primals, tangents: (stored(*primals), *tangents))


def barriers(tree: Any) -> Any:
    # Under `shard_map`, one barrier for all would make every leaf vary over the same axes.
    return jax.tree.map(lax.optimization_barrier, tree)


def _through_a_loop(tree: Any) -> Any:
    # For a CPU, XLA removes barriers before it fuses, but too late to see that this loop never
    # runs. A branch would do too, but it copies what passes through it.
    start = lax.optimization_barrier(False), tree
    return lax.while_loop(lambda carry: carry[0], barriers, start)[1]


def in_one_kernel(*scalars: jax.Array) -> list[jax.Array]:
    """The same scalars. A GPU would give each one, and each use of one, a kernel of its own."""
    if not is_traced(scalars):
        return list(scalars)
    stack = jnp.stack(scalars)
    return list(lax.platform_dependent(stack, cuda=lax.optimization_barrier, default=lambda x: x))


@jax.custom_jvp
def unstacked(stacks: list[jax.Array]) -> list[list[jax.Array]]:
    """The rows of each array, which is computed whole and not once for each row."""
    if not is_traced(stacks):
        return _rows(stacks)
    return lax.platform_dependent(
        stacks, cpu=_rows_at_run_time, default=lambda same: _rows(barriers(same))
    )


@unstacked.defjvp
def _unstacked_jvp(primals: Any, tangents: Any) -> Any:
    return unstacked(*primals), _rows(*tangents)


def _rows(stacks: list[jax.Array]) -> list[list[jax.Array]]:
    return [list(jnp.unstack(x)) for x in stacks]


def _rows_at_run_time(stacks: list[jax.Array]) -> list[list[jax.Array]]:
    # An offset that XLA knew would be written into a kernel, and each row would need its own.
    stacks, offsets = _through_a_loop((stacks, list(np.arange(max(map(len, stacks)), dtype="i"))))
    return [[_row(x, k) for k in offsets[: len(x)]] for x in stacks]


@jax.jit  # It is then traced once for all the rows.
def _row(stack: jax.Array, offset: jax.Array) -> jax.Array:
    return lax.dynamic_index_in_dim(stack, offset, keepdims=False, allow_negative_indices=False)
