"""Sophia's Hessian diagonal: the two estimators, and the update that stores an estimate."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

from optax_ext._core import (
    AxisName,
    Key,
    Leaves,
    Packing,
    PyTree,
    check_whole,
    dequantize,
    ema,
    float_leaves,
    integer,
    is_function,
    is_packed,
    next_key,
    quantize,
    read,
    restore,
    total,
    unbox,
    weak,
    wide_leaves,
    widen,
)
from optax_ext._packing import unpacked
from optax_ext._sophia import SophiaState
from optax_ext._stochastic_rounding import StochasticRoundingState, narrowed


def update_hessian(
    opt_state: PyTree,
    estimate: PyTree | Callable[[], PyTree],
    *,
    every: int | None = None,
    axis_name: AxisName = None,
) -> PyTree:
    """Fold an estimate into Sophia's Hessian diagonal: h ← β₂h + (1−β₂)·estimate.

    An estimate that is not finite leaves h alone, and is counted in `diagnostics`. Inside the
    state of `stochastic_rounding`, a bfloat16 h is rounded at random, with one draw for each step.

    Args:
        opt_state: Any tree that holds the state of `sophia` or `sophia_g`, however deeply.
        estimate: A tree like the parameters, or a function of no arguments that returns one.
        every: Act only once per this many optimizer steps, from step 0. A function is then run
            only when due, also under jit, and not again for later micro-batches of that step,
            even if its estimate was not finite.
        axis_name: Under `shard_map`, the axes over which the parameters are sharded.

    Returns:
        `opt_state` with the new diagonal.

    >>> import optax_ext
    >>> state = optax_ext.sophia_g(b2=0.5).init(jnp.ones(2))
    >>> update_hessian(state, lambda: jnp.array([2.0, 4.0]), every=10).hessian.tolist()
    [1.0, 2.0]
    """
    nodes, structure = jax.tree.flatten(opt_state, is_leaf=lambda x: isinstance(x, SophiaState))
    states = {i: unbox(x) for i, x in enumerate(nodes) if isinstance(x, SophiaState)}
    if not states:
        raise ValueError(
            f"opt_state must hold the state of sophia or sophia_g, got {type(opt_state).__name__} "
            "with neither inside"
        )
    period = None if every is None else integer("every", every, 1)
    due = {
        i: period is None or (s.count % period == 0) & (s.refreshed_at != s.count)
        for i, s in states.items()
    }

    def refresh() -> dict[int, SophiaState]:
        tree = unbox(estimate() if is_function(estimate) else estimate)
        values = {i: _share_of(tree, s) for i, s in states.items()}
        finite = total((jnp.any(~jnp.isfinite(x)) for x in jax.tree.leaves(values)), axis_name) == 0
        pairs = zip(states.items(), _rounding_keys(opt_state), strict=True)
        return {i: _refresh(s, values[i], due[i], finite, key) for (i, s), key in pairs}

    if period is None:
        new = refresh()
    else:
        new = lax.cond(jnp.any(jnp.stack(list(due.values()))), refresh, lambda: states)
    return jax.tree.unflatten(
        structure, [restore(new[i], x) if i in new else x for i, x in enumerate(nodes)]
    )


def _rounding_keys(tree: PyTree, key: Key | None = None) -> Iterator[Key | None]:
    """For each Sophia in a state, a key of its own if it is inside `stochastic_rounding`."""
    kinds = SophiaState, StochasticRoundingState
    for k, node in enumerate(jax.tree.leaves(tree, lambda x: isinstance(x, kinds))):
        if isinstance(node, SophiaState):
            yield None if key is None else next_key(key, k + 1)
        elif isinstance(node, StochasticRoundingState):
            yield from _rounding_keys(node.inner_state, unbox(node.key))


def _share_of(estimate: PyTree, state: SophiaState) -> Leaves:
    """The part of the estimate that one state averages, packed as that state is."""
    hessian = jax.eval_shape(dequantize, state.hessian)
    if not is_packed(hessian):
        return _own_leaves(hessian, estimate)
    shapes = jax.eval_shape(unpacked, hessian)
    values = [widen(x) for x in _own_leaves(shapes, estimate)]
    return Packing.recorded(hessian, shapes).gather("estimate", values)


def _refresh(
    state: SophiaState, values: Leaves, due: Any, finite: jax.Array, key: Key | None
) -> SophiaState:
    hessian = dequantize(state.hessian)
    old = wide_leaves(hessian)
    average = ema(old, read(values, old), weak(state.b2))
    if key is not None:
        average = narrowed(average, hessian, key, "hessian")
    new = quantize(average, state.hessian)
    accept = due & finite
    refreshed = state._replace(
        hessian=jax.tree.map(lambda a, b: jnp.where(accept, a, b), new, state.hessian),
        refreshed_at=jnp.where(due, state.count, state.refreshed_at),
        skipped=jnp.where(due & ~finite, state.skipped + 1, state.skipped),
    )
    return restore(refreshed, state)


def _own_leaves(hessian: PyTree, estimate: PyTree) -> Leaves:
    """The estimate without the leaves that `optax.partition` or `masked` hid from this state."""

    def hidden(h: Any) -> bool:
        return isinstance(h, optax.MaskedNode)

    def own(path: jax.tree_util.KeyPath, h: Any, x: Any) -> Any:
        if hidden(h):
            return None
        if jnp.shape(x) != h.shape:
            raise ValueError(f"{jax.tree_util.keystr(path)} is {jnp.shape(x)}, not {h.shape}")
        return x

    try:
        tree = jax.tree.map_with_path(own, hessian, estimate, is_leaf=hidden)
    except ValueError as error:
        raise ValueError(f"estimate must be a tree like the parameters: {error}") from None
    return float_leaves("estimate", tree)


def gauss_newton_bartlett(
    logits_fn: Callable[[PyTree], jax.Array],
    params: PyTree,
    key: jax.Array,
    *,
    where: jax.Array | None = None,
) -> PyTree:
    """The squared gradient of the mean cross-entropy, on labels sampled from the model.

    Times the number of examples or tokens in that mean, it is an unbiased estimate of the
    Gauss-Newton diagonal. Give that number to `sophia_g` as `batch_size`.

    Args:
        logits_fn: Maps parameters to logits, with the classes on the last axis.
        params: Where to estimate.
        key: For sampling the labels. Use a new one each time.
        where: Booleans, one per example or token: False leaves it out, as for padding.

    >>> gauss_newton_bartlett(lambda p: p, jnp.zeros(2), jax.random.key(0)).tolist()
    [0.25, 0.25]
    """
    float_leaves("params", params)

    def loss(params: PyTree) -> jax.Array:
        log_p = jax.nn.log_softmax(widen(logits_fn(params)))
        noisy = lax.stop_gradient(log_p) + jax.random.gumbel(key, log_p.shape, log_p.dtype)
        sampled = jnp.argmax(noisy, -1, keepdims=True) == lax.broadcasted_iota(
            int, log_p.shape, log_p.ndim - 1
        )
        return -jnp.mean(jnp.sum(log_p, -1, where=sampled), where=where)

    return jax.tree.map(lambda g: jnp.square(widen(g)), jax.grad(loss)(params))


def hutchinson(
    loss_fn: Callable[[PyTree], jax.Array],
    params: PyTree,
    key: jax.Array,
    *,
    axis_name: AxisName = None,
) -> PyTree:
    """z ⊙ Hz for random signs z: an unbiased estimate of the Hessian diagonal of any loss.

    Pair it with `batch_size=1` in `sophia_g`.

    Args:
        loss_fn: Maps parameters to a scalar.
        params: Where to estimate.
        key: For sampling z. Use a new one each time.
        axis_name: Under `shard_map`, pass () if each device has a model of its own. Shards of a
            leaf are refused, since they would draw the same signs.

    >>> hutchinson(lambda p: jnp.sum(p**3), jnp.array([1.0, 2.0]), jax.random.key(0)).tolist()
    [6.0, 12.0]
    """
    check_whole(float_leaves("params", params), axis_name)

    def signs(p: jax.Array, key: jax.Array) -> jax.Array:
        ones = jnp.ones_like(p)  # The product has the sharding of p.
        return ones * jax.random.rademacher(key, ones.shape, ones.dtype)

    z = jax.tree.map(signs, params, optax.tree.split_key_like(key, params))
    _, hz = jax.jvp(jax.grad(loss_fn), (params,), (z,))
    return jax.tree.map(lambda a, b: widen(a * b), z, hz)
