"""Float32 copies of half-precision parameters."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_ext._core import (
    PyTree,
    check_nothing_follows,
    check_state,
    float_leaves,
    is_half,
    paired_leaves,
    placeholder,
    restore,
    rounded,
    state_like,
    transformation,
    tree_of,
    widen,
)


class MasterWeightsState(NamedTuple):
    """The state of `master_weights`.

    Attributes:
        master: The float32 copies, with a scalar placeholder for a leaf that needs none.
        inner_state: The state of the wrapped transformation.
    """

    master: PyTree
    inner_state: Any


def _current(master: jax.Array, p: jax.Array, step: jax.Array | float) -> jax.Array:
    """The copy, or the weight where that has been changed from outside.

    An update is rounded too, so a weight may miss its copy by the rounding of a `step`.
    """
    is_near = jnp.abs(widen(p) - master) <= float(jnp.finfo(p.dtype).eps) / 2 * jnp.abs(step)
    return jnp.where(is_near | (rounded(master, p.dtype) == widen(p)), master, widen(p))


def master_weights(tx: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Run a transformation on float32 copies of bfloat16 or float16 parameters.

    Steps too small for the parameters' dtype add up in the copies, and each update takes a
    parameter to its copy's rounded value. So `tx` must be the whole optimizer. A weight that was
    changed from outside, as by loading or pruning, replaces its copy. Wider leaves are not copied.

    Args:
        tx: Any transformation. It sees float32 gradients and parameters.

    >>> tx, params = master_weights(optax.sgd(1e-3)), jnp.ones((), jnp.bfloat16)
    >>> state = tx.init(params)
    >>> for _ in range(4):  # Each step alone would be rounded away.
    ...     updates, state = tx.update(jnp.ones_like(params), state, params)
    ...     params = optax.apply_updates(params, updates)
    >>> float(params)
    0.99609375
    """
    inner = transformation("tx", tx)

    def init(params: PyTree) -> MasterWeightsState:
        params = tree_of(float_leaves("params", params), params)
        master = state_like(lambda p: widen(p) if is_half(p) else placeholder(), params)
        return MasterWeightsState(master, inner.init(jax.tree.map(widen, params)))

    def update(
        grads: PyTree, state: MasterWeightsState, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, MasterWeightsState]:
        gs, ps = paired_leaves(grads, params)
        check_state(state, *MasterWeightsState._fields)
        if any(map(is_half, ps)):
            check_nothing_follows("Put the whole chain inside master_weights")
        masters = jax.tree.leaves(state.master)
        # The last step is not stored. Until the next shows its size, it may have been as long as 1.
        pairs = zip(masters, ps, strict=True)
        wide = tree_of((_current(m, p, 1.0) if is_half(p) else p for m, p in pairs), params)
        if callable(grad_fn := extra.get("grad_fn")):  # The model still runs in half precision.
            extra["grad_fn"] = lambda point: restore(grad_fn(restore(point, params)), wide)
        steps, inner_state = inner.update(restore(gs, wide), state.inner_state, wide, **extra)

        updates = jax.tree.leaves(restore(steps, wide))
        for k, p in enumerate(ps):
            if is_half(p):
                masters[k] = _current(masters[k], p, 8 * updates[k]) + updates[k]
                updates[k] = rounded(masters[k], p.dtype) - widen(p)
        new_state = MasterWeightsState(restore(masters, state.master), inner_state)
        return restore(updates, params), new_state

    return optax.GradientTransformationExtraArgs(init, update)
