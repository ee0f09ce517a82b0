"""Training in bfloat16 with no float32 copies: Zamirai et al. 2020, arXiv:2010.06192."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from optax_ext._core import (
    Key,
    PyTree,
    Stream,
    check_nothing_follows,
    check_state,
    first_key,
    float_leaves,
    key_words,
    next_key,
    paired_leaves,
    random_update,
    randomly_rounded,
    restore,
    transformation,
    tree_of,
    widen,
)


class StochasticRoundingState(NamedTuple):
    """The state of `stochastic_rounding`.

    Attributes:
        key: Two uint32 scalars, from which the last step's noise came.
        inner_state: The state of the wrapped transformation.
    """

    key: Key
    inner_state: Any


def _is_bfloat16(x: Any) -> bool:
    return getattr(x, "dtype", None) == jnp.bfloat16


def _widened(state: PyTree) -> PyTree:
    """The state with float32 in place of bfloat16."""
    return jax.tree.map(lambda x: widen(jnp.asarray(x)) if _is_bfloat16(x) else x, state)


# Under jit these are traced once for each shape, and their noise is sharded even in an eager step.
@jax.jit
def _rounded(x: jax.Array, stream: Stream) -> jax.Array:
    return randomly_rounded(x, stream.bits(x.shape), jnp.bfloat16)


@jax.jit
def _update(step: jax.Array, p: jax.Array, stream: Stream) -> jax.Array:
    return random_update(step, p, stream.bits(p.shape))


def narrowed(state: PyTree, like: PyTree, key: Key, name: str) -> PyTree:
    """The state, rounded at random where `like` is bfloat16. Each name has noise of its own."""
    pairs = enumerate(zip(jax.tree.leaves(state), jax.tree.leaves(like), strict=True))
    leaves = (
        _rounded(jnp.astype(x, jnp.float32), Stream.named(key, f"{name} {k}"))
        if _is_bfloat16(old) and not _is_bfloat16(x)
        else x
        for k, (x, old) in pairs
    )
    return tree_of(leaves, state)


def _check_dtypes(name: str, tree: PyTree) -> None:
    for path, x in jax.tree.leaves_with_path(tree):
        floating = hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.floating)
        if floating and x.dtype.itemsize < 4 and not _is_bfloat16(x):
            raise TypeError(
                f"{name}{jax.tree_util.keystr(path)} is {x.dtype}, but stochastic_rounding rounds "
                "only to bfloat16. Make it bfloat16 or float32, or use master_weights instead."
            )


def _check_hyperparameters(state: PyTree) -> None:
    def injected(node: Any) -> bool:
        return isinstance(node, optax.InjectStatefulHyperparamsState)

    for node in filter(injected, jax.tree.leaves(state, injected)):
        if any(map(_is_bfloat16, jax.tree.leaves(node.hyperparams))):
            raise ValueError(
                "tx holds its hyperparameters in bfloat16, in which 0.999 is 1. Pass "
                "hyperparam_dtype=jnp.float32 to optax.inject_hyperparams."
            )


def stochastic_rounding(
    tx: optax.GradientTransformation, key: ArrayLike
) -> optax.GradientTransformationExtraArgs:
    """Round bfloat16 parameters and state up or down at random, so that no step is lost on average.

    `tx` computes in float32. After `optax.apply_updates`, the mean of a bfloat16 parameter is what
    float32 would have given, and so is the mean of each bfloat16 leaf of the state. Wider leaves
    are left alone, and float16 is refused. The state is that of `tx`, and a key.

    Each update is made for the very parameter that it is added to. So `tx` must be the whole
    optimizer, and nothing may scale the updates afterwards. State that `tx` rounds itself, as
    Optax's own optimizers do under `mu_dtype`, is still rounded to the nearest.

    Under jit, the noise is the same on any number of devices. Under `shard_map`, every device draws
    the same noise: replicas stay equal and each entry is unbiased, but shards are not independent.

    Args:
        tx: Any transformation. Its `init` sees the parameters as they are, and its `update` sees
            float32 gradients, parameters and state.
        key: A JAX key, typed or raw, which must be the same in every process. Only `init` reads it.

    >>> tx = stochastic_rounding(optax.sgd(1e-3), jax.random.key(0))
    >>> params = jnp.ones(100_000, jnp.bfloat16)  # The next bfloat16 below 1 is 0.996.
    >>> updates, state = tx.update(jnp.ones_like(params), tx.init(params), params)
    >>> round(float(optax.apply_updates(params, updates).mean(dtype=jnp.float32)), 4)
    0.999
    """
    inner, words = transformation("tx", tx), key_words("key", key)

    def init(params: PyTree) -> StochasticRoundingState:
        params = tree_of(float_leaves("params", params), params)
        _check_dtypes("params", params)
        state = inner.init(params)
        _check_dtypes("the state of tx", state)
        _check_hyperparameters(state)
        return StochasticRoundingState(first_key(words), state)

    def update(
        grads: PyTree, state: StochasticRoundingState, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, StochasticRoundingState]:
        gs, ps = paired_leaves(grads, params)
        check_state(state, *StochasticRoundingState._fields)
        _check_dtypes("params", params)
        if any(map(_is_bfloat16, ps)):
            check_nothing_follows("Put the whole chain inside stochastic_rounding")
        wide = tree_of(map(widen, ps), params)
        if callable(grad_fn := extra.get("grad_fn")):  # The model still runs in bfloat16.
            extra["grad_fn"] = lambda point: restore(grad_fn(restore(point, params)), wide)
        steps, new = inner.update(restore(gs, wide), _widened(state.inner_state), wide, **extra)

        key, updates = next_key(state.key), jax.tree.leaves(restore(steps, wide))
        for k, p in enumerate(ps):
            if _is_bfloat16(p):
                updates[k] = _update(updates[k], p, Stream.named(key, f"params {k}"))
        new_state = StochasticRoundingState(key, narrowed(new, state.inner_state, key, "state"))
        return tree_of(updates, params), new_state

    return optax.GradientTransformationExtraArgs(init, update)
