"""Sophia's estimators against exact diagonals, and `update_hessian` wherever the state lies."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

import optax_ext
from optax_ext import diagnostics, update_hessian
from tests.optax_ext.problem import assert_identical, make_params, step

RNG = np.random.default_rng(0)
X = RNG.normal(size=(2, 3, 4)).astype(np.float32)
MODEL = {k: RNG.normal(size=s).astype(np.float32) for k, s in (("a", (4, 3)), ("b", (3, 5)))}
both_variants = pytest.mark.parametrize("sophia", [optax_ext.sophia, optax_ext.sophia_g])


def logits(params):
    return jnp.tanh(X @ params["a"]) @ params["b"]


def assert_unbiased(estimator, exact):
    keys = jax.random.split(jax.random.key(0), 20_000)
    samples = jax.jit(jax.vmap(lambda key: ravel_pytree(estimator(key))[0]))(keys)
    error = samples.std(0) / np.sqrt(len(keys))
    assert np.linalg.norm(error) < 0.03 * np.linalg.norm(exact)
    np.testing.assert_array_less(np.abs(samples.mean(0) - exact), 4 * error)


@pytest.mark.parametrize("where", [None, np.array([[True, True, False], [True, False, False]])])
def test_gauss_newton_bartlett_is_unbiased(where):
    flat, unravel = ravel_pytree(MODEL)
    kept = np.ones((2, 3), bool) if where is None else where
    jacobian = jax.jit(jax.jacobian(lambda x: logits(unravel(x))))(flat)[kept]
    p = np.asarray(jax.nn.softmax(logits(MODEL)))[kept]
    curvature = p[:, :, None] * (np.eye(5) - p[:, None, :])
    exact = np.einsum("nik,nij,njk->k", jacobian, curvature, jacobian) / kept.sum()
    assert_unbiased(
        lambda key: optax_ext.gauss_newton_bartlett(logits, MODEL, key, where=where),
        exact / kept.sum(),
    )


def test_hutchinson_is_unbiased():
    def loss(params):
        return jnp.mean(jax.nn.logsumexp(logits(params), -1))

    flat, unravel = ravel_pytree(MODEL)
    exact = np.diag(jax.jit(jax.hessian(lambda x: loss(unravel(x))))(flat))
    assert_unbiased(lambda key: optax_ext.hutchinson(loss, MODEL, key), exact)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda tx: optax.chain(optax.clip(1.0), tx),
        lambda tx: optax.MultiSteps(optax.apply_if_finite(optax_ext.master_weights(tx), 3), 2),
        lambda tx: optax.masked(tx, {"thin": False, "wide": True}),
        lambda tx: optax_ext.sam(
            optax.partition({"a": tx, "b": optax.sgd(0.1)}, {"thin": "b", "wide": "a"})
        ),
    ],
)
@both_variants
def test_the_state_is_found_wherever_it_lies(sophia, wrap):
    tx, params = wrap(sophia(b2=0.75)), make_params()
    state = jax.jit(update_hessian)(tx.init(params), optax.tree.full_like(params, 8.0))
    _, state = jax.jit(lambda p, s: step(tx, p, s))(params, state)
    np.testing.assert_array_equal(optax.tree.get(state, "hessian")["wide"], 2.0)


def test_each_state_uses_its_own_b2():
    groups = {"thin": optax_ext.sophia(b2=0.5), "wide": optax_ext.sophia_g(b2=0.75)}
    params = make_params()
    state = optax.partition(groups, {k: k for k in groups}).init(params)
    state = update_hessian(state, optax.tree.full_like(params, 8.0), every=3)
    assert [state.inner_states[k].inner_state.hessian[k].max() for k in groups] == [4, 2]


@pytest.mark.parametrize("micro_batches", [1, 3])
def test_the_estimate_is_computed_once_per_k_optimizer_steps(micro_batches):
    tx, params, calls = optax.MultiSteps(optax_ext.sophia_g(b2=0.5), micro_batches), jnp.ones(2), []

    @jax.jit
    def advance(params, state):
        def estimate():
            jax.debug.callback(lambda t: calls.append(int(t)), state.gradient_step)
            return jnp.ones(2)

        return step(tx, params, update_hessian(state, estimate, every=4))

    state = tx.init(params)
    for _ in range(9 * micro_batches):
        params, state = advance(params, state)
    jax.effects_barrier()
    assert calls == [0, 4, 8]
    np.testing.assert_array_equal(state.inner_opt_state.hessian, 0.875)


@pytest.mark.parametrize("bad", [jnp.nan, jnp.inf])
@both_variants
def test_an_estimate_that_is_not_finite_is_skipped_and_counted(sophia, bad):
    params = make_params()
    state = update_hessian(sophia().init(params), params)
    after = update_hessian(state, params | {"thin": params["thin"].at[0, 0].set(bad)})
    assert_identical(after.hessian, state.hessian)
    assert [diagnostics(s)["sophia_skipped_estimates"] for s in (state, after)] == [0, 1]


def test_a_bad_estimate_is_skipped_in_every_group_as_in_pytorch():
    params = make_params()
    groups = {name: optax_ext.sophia_g() for name in params}
    state = optax.partition(groups, {name: name for name in params}).init(params)
    after = update_hessian(state, params | {"thin": params["thin"].at[0, 0].set(jnp.nan)})
    for group in after.inner_states.values():
        assert not any(x.any() for x in jax.tree.leaves(group.inner_state.hessian))
        assert group.inner_state.skipped == 1


def test_a_bad_estimate_is_not_retried_for_later_micro_batches():
    tx, params, calls = optax.MultiSteps(optax_ext.sophia_g(), 3), jnp.ones(2), []

    @jax.jit
    def advance(params, state):
        def estimate():
            jax.debug.callback(lambda t: calls.append(int(t)), state.gradient_step)
            return jnp.full(2, jnp.nan)

        return step(tx, params, update_hessian(state, estimate, every=2))

    state = tx.init(params)
    for _ in range(9):
        params, state = advance(params, state)
    jax.effects_barrier()
    assert calls == [0, 2]
    assert diagnostics(state)["sophia_skipped_estimates"] == 2


def test_bad_input():
    params = make_params()
    state = optax_ext.sophia().init(params)
    with pytest.raises(ValueError, match="must hold the state of sophia or sophia_g"):
        update_hessian(optax_ext.lion().init(params), params)
    with pytest.raises(
        ValueError, match=r"like the parameters: \['thin'\] is \(8, 4\), not \(4, 8\)"
    ):
        update_hessian(state, jax.tree.map(jnp.transpose, params))
    with pytest.raises(ValueError, match="every must be at least 1, got 0"):
        update_hessian(state, params, every=0)
