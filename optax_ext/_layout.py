"""Showing a transformation its leaves in another layout."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_ext._core import PyTree, check_state, float_leaves, restore, transformation, unbox
from optax_ext._schedule_free import ScheduleFreeState
from optax_ext._sophia import SophiaState

# The optimizers whose state a function pairs with a tree like the parameters.
_READ_FROM_OUTSIDE: dict[type, tuple[str, str]] = {
    SophiaState: ("sophia or sophia_g", "update_hessian"),
    ScheduleFreeState: ("schedule_free_adamw or schedule_free_sgd", "schedule_free_eval_params"),
}


class InLayoutState(NamedTuple):
    """The state of `in_layout`.

    Attributes:
        inner_state: The wrapped state, with leaves laid out like the view, not the parameters.
    """

    inner_state: Any


def in_layout(
    tx: optax.GradientTransformation, view: Callable[[PyTree], PyTree]
) -> optax.GradientTransformationExtraArgs:
    """Run a transformation on the leaves as PyTorch lays them out.

    Most optimizers do not care which axis is which. These do: Muon, PyTorch's Adafactor,
    `prodigy` with `slice_p`, and `adafactor_bv` with `legacy` or with axes of equal size.

    `tx` sees `view(grads)` and `view(params)`, so its state and masks are trees like the view.
    Its updates are put back in the parameters' layout and dtypes.

    Args:
        tx: Any transformation but Sophia or a schedule-free one. Those treat every entry alike.
        view: Maps a tree like the parameters, without Flax's boxes, to any tree that holds each
            entry once. It may transpose, reshape, flip, split and concatenate.

    >>> import optax_ext
    >>> def transposed(tree):
    ...     return jax.tree.map(jnp.transpose, tree)
    >>> tx = in_layout(optax_ext.prodigy(slice_p=2), transposed)
    >>> tx.init(jnp.array([[1.0, 2.0], [3.0, 4.0]])).inner_state.p0.tolist()
    [1.0, 2.0]
    """
    if not callable(view):
        raise TypeError(f"view must be a function of a tree like the parameters, got {view!r}")
    return through_view(tx, view, InLayoutState)


def through_view(
    tx: optax.GradientTransformation, view: Callable[[PyTree], PyTree], mark: Callable[[Any], Any]
) -> optax.GradientTransformationExtraArgs:
    """`in_layout`, with the state in a named tuple of the class `mark`."""
    inner = transformation("tx", tx)

    def init(params: PyTree) -> Any:
        float_leaves("params", params)
        _check_view(view, unbox(params))
        state = inner.init(view(unbox(params)))
        nodes = jax.tree.leaves(state, is_leaf=lambda x: isinstance(x, (*_READ_FROM_OUTSIDE,)))
        for kind, (names, reader) in _READ_FROM_OUTSIDE.items():
            if any(isinstance(x, kind) for x in nodes):
                raise ValueError(
                    f"tx must not hold {names}: {reader} would find its state in another layout. "
                    "They take the same steps in any layout, so use them directly."
                )
        return mark(state)

    def update(grads: PyTree, state: Any, params: PyTree = None, **extra: Any) -> Any:
        check_state(state, "inner_state")
        like = grads if params is None else params
        shown, transpose = jax.vjp(view, unbox(like))

        def undo(tree: PyTree) -> PyTree:  # The transpose of a permutation is its inverse.
            return restore(transpose(restore(tree, shown)), like)

        if callable(grad_fn := extra.get("grad_fn")):
            extra["grad_fn"] = lambda point: view(unbox(grad_fn(undo(point))))
        if callable(value_fn := extra.get("value_fn")):  # With `grad`, for Optax's line searches.
            extra["value_fn"] = lambda point, **kwargs: value_fn(undo(point), **kwargs)
        if "grad" in extra:
            extra["grad"] = view(unbox(extra["grad"]))
        updates, inner_state = inner.update(
            view(unbox(grads)), state.inner_state, None if params is None else shown, **extra
        )
        return undo(updates), mark(inner_state)

    return optax.GradientTransformationExtraArgs(init, update)


def _check_view(view: Callable[[PyTree], PyTree], params: PyTree) -> None:
    # Booleans can be moved about, but arithmetic turns them into numbers.
    flags = jax.tree.map(lambda p: jax.ShapeDtypeStruct(jnp.shape(p), bool), params)
    shown = jax.eval_shape(view, flags)
    if any(x.dtype != bool for x in jax.tree.leaves(shown)):
        raise ValueError("view must only move entries about, got one that computes or casts")
    wanted, found = (sum(math.prod(x.shape) for x in jax.tree.leaves(t)) for t in (flags, shown))
    if found != wanted:
        raise ValueError(f"view must keep each of the {wanted} entries once, got {found} entries")
