"""Hints that change no value, only how XLA divides a step into kernels."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


def is_traced(tree: Any) -> bool:
    return any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(tree))


def stored(tree: Any) -> Any:
    """The same values, computed once and kept in memory.

    XLA would otherwise copy the arithmetic behind them into every kernel that reads them, and
    compile each copy.
    """
    if not is_traced(tree):
        return tree
    return lax.platform_dependent(tree, cpu=_through_a_branch, default=lax.optimization_barrier)


def _through_a_branch(tree: Any) -> Any:
    # For a CPU, XLA removes barriers before it fuses, but too late to see that this test is true.
    always = lax.optimization_barrier(True)
    return lax.cond(always, lambda: tree, lambda: jax.tree.map(jnp.zeros_like, tree))
