"""Corners of single optimizers that a comparison of trajectories does not reach."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ext
from tests.optax_ext.problem import (
    TRANSFORMS,
    assert_identical,
    assert_same_path,
    every_rule,
    make_params,
    plain_run,
    run,
    step,
)

pytestmark = pytest.mark.real_compiler


def first_update(tx, grads):
    return jax.jit(tx.update)(grads, tx.init(grads), grads)[0]


@every_rule
@pytest.mark.slow
def test_a_leaf_with_no_entries_changes_nothing_and_leaves_the_state_finite(name, x64):
    empty = {"no rows": jnp.zeros((0, 20)), "no columns": jnp.zeros((20, 0))}
    end, state = run(TRANSFORMS[name](), make_params() | empty)
    assert not any(np.isnan(x).any() for x in jax.tree.leaves(state))
    assert_same_path({key: end[key] for key in make_params()}, plain_run(name), make_params())


def test_adafactor_commutes_with_transposing(x64):
    rng = np.random.default_rng(0)
    g = jnp.asarray(rng.normal(size=(30, 20)) * np.logspace(-2, 0, 30)[:, None])
    fixed, legacy = (optax_ext.adafactor_bv(momentum=None, legacy=x) for x in (False, True))
    np.testing.assert_allclose(first_update(fixed, g), first_update(fixed, g.T).T, rtol=1e-12)
    assert not np.allclose(first_update(legacy, g), first_update(legacy, g.T).T, rtol=0.3)


def test_adafactor_with_a_zero_row_beside_huge_gradients():
    g = jnp.full((16, 32), 1e17).at[3].set(0).at[:, 5].set(0)
    update = first_update(optax_ext.adafactor_bv(), g)
    assert np.isfinite(update).all()
    np.testing.assert_array_equal(update == 0, g == 0)


def test_adafactors_eps_is_chosen_per_leaf():
    grads = {"half": jnp.zeros(2, jnp.float16), "single": jnp.zeros(2)}
    tx = optax_ext.adafactor_bv()
    v = tx.update(grads, tx.init(grads), grads)[1].v
    np.testing.assert_allclose([v["half"][0], v["single"][0]], [1e-7, 1e-30], rtol=1e-6)


def test_float16_momentum_keeps_subnormal_values():
    tx = optax_ext.adafactor_bv(momentum=0.0, momentum_dtype="float16", eps=1.0)
    assert first_update(tx, jnp.array([2.0**-20]))[0] == -(2.0**-20)


@pytest.mark.parametrize("b2", [0.95, 0.999, 0.99999])
def test_radam_starts_at_the_fifth_step_in_float32(b2):
    tx, params = optax_ext.xadam(1.0, b2=b2, with_radam=True), jnp.zeros(1)
    state, advance = tx.init(params), jax.jit(partial(step, tx))
    for n in range(1, 6):
        params, state = advance(params, state, jnp.ones(1))
        assert (params[0] != 0) == (n == 5)


def test_xadams_grad_scale_is_undone_before_clipping(x64):
    tx, params = optax_ext.xadam(0.1), make_params()
    scaled, _ = tx.update(optax.tree.scale(64.0, params), tx.init(params), params, grad_scale=64)
    plain, _ = tx.update(params, tx.init(params), params)
    assert_same_path(scaled, plain, optax.tree.zeros_like(params))


def test_prodigy_at_a_rate_of_zero_only_counts():
    tx, params = optax_ext.prodigy(0.0, weight_decay=0.1, safeguard_warmup=True), make_params()
    end, state = run(tx, params)
    assert_identical((end, state), (params, tx.init(params)._replace(count=jnp.int32(3))))


def test_prodigy_stores_only_what_it_needs():
    state = optax_ext.prodigy(b1=0.0, slice_p=11, state_dtype="bfloat16").init(jnp.ones((10, 10)))
    assert state.mu is None
    assert (state.s.shape, state.s.dtype) == ((10,), jnp.bfloat16)
    assert (state.p0.shape, state.p0.dtype) == ((10,), jnp.float32)


def test_prodigy_with_a_traced_b1_of_zero(x64):
    injected = optax.inject_hyperparams(optax_ext.prodigy)(b1=0.0, eps=1e-2)
    wanted, state = run(optax_ext.prodigy(b1=0.0, eps=1e-2), make_params(), 20)
    assert state.d > 1e-3
    assert_same_path(run(injected, make_params(), 20)[0], wanted, make_params())


def test_schedule_boundaries_are_decided_in_integers(x64):
    schedule = jax.jit(optax_ext.xadam_schedule("warmup_linear", 1.0, 100, warmup=0.1))
    found = [schedule(jnp.int32(t)) for t in (9, 10, 99, 100)]
    np.testing.assert_allclose(found, [0.9, 0.9, 0.01, 0.0], rtol=1e-14)
    assert found[0].dtype == jnp.float64


def test_a_warmup_of_minus_one_is_none():
    schedule = optax_ext.xadam_schedule("warmup_linear_cosine", 1.0, 3, warmup=-1)
    np.testing.assert_allclose(schedule(1), (1 + math.cos(math.pi / 3)) / 2, rtol=1e-6)
