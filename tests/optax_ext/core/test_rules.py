"""The rules on state, precision and NaN that hold for every optimizer."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ext
from tests.optax_ext.problem import (
    OPTIMIZERS,
    RATE,
    TRANSFORMS,
    assert_same_path,
    every_optimizer,
    every_transform,
    gradient,
    make_params,
    plain_run,
    run,
    step,
    types,
)


@every_optimizer
def test_the_state_is_one_flat_tuple_whatever_the_options(name):
    params = make_params()
    plain = jax.eval_shape(OPTIMIZERS[name](RATE).init, params)
    other = OPTIMIZERS[name](
        optax.linear_schedule(0.0, 1.0, 9), weight_decay=0.1, weight_decay_mask=optax_ext.decay_mask
    )
    assert types(jax.eval_shape(other.init, params)) == types(plain)
    assert "count" in plain._fields
    assert not any(isinstance(field, tuple) for field in plain)
    assert all(leaf.size for leaf in jax.tree.leaves(plain))


@pytest.mark.parametrize("dtypes", [("bfloat16", "float16"), ("float32", "float64")])
@every_transform
def test_dtypes_hold_under_strict_promotion(name, dtypes, x64):
    tx = TRANSFORMS[name]()
    if name == "stochastic_rounding" and "float16" in dtypes:  # Its own tests show the refusal.
        dtypes = "bfloat16", "float64"
    params = {k: p.astype(d) for (k, p), d in zip(make_params().items(), dtypes, strict=True)}
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        state = jax.eval_shape(tx.init, params)
        result = jax.eval_shape(partial(tx.update, grad_fn=gradient), params, state, params)
    assert types(result) == types((params, state))


@every_transform
def test_bfloat16_under_multi_steps_cond_and_scan(name):
    tx = optax.apply_if_finite(optax.MultiSteps(TRANSFORMS[name](), 2).gradient_transformation(), 1)
    if name == "sam":
        tx = optax_ext.sam(optax.MultiSteps(optax_ext.xadam(RATE), 2))
    params = make_params(jnp.bfloat16)
    carry = params, jax.eval_shape(tx.init, params)
    end = jax.eval_shape(
        lambda c: jax.lax.scan(lambda c, _: (step(tx, *c), None), c, length=2)[0], carry
    )
    assert types(end) == types(carry)


@every_optimizer
def test_state_is_float32_unless_less_is_asked_for(name):
    def widths(**options):
        if name == "adafactor_bv":
            options["momentum"] = None  # It has a dtype of its own.
        tx, params = OPTIMIZERS[name](RATE, **options), make_params(jnp.bfloat16)
        _, state = jax.eval_shape(lambda p: step(tx, p, tx.init(p)), params)
        return {x.dtype.name for x in jax.tree.leaves(state) if x.ndim}

    assert widths() == {"float32"}
    bases = {"float32"} if name == "soap" else set()
    assert widths(state_dtype="bfloat16") == {"bfloat16", *bases}


@every_optimizer
def test_bfloat16_state_stays_near_the_float32_run(name):
    params = make_params()
    found, _ = run(OPTIMIZERS[name](RATE, state_dtype="bfloat16"), params)
    assert_same_path(found, plain_run(name), params, 0.05)


@every_optimizer
@pytest.mark.real_compiler
def test_float16_zero_and_huge_gradients_stay_finite_and_nan_gets_through(name):
    warm_up = optax.linear_schedule(0.0, RATE, 1)
    tx, params = OPTIMIZERS[name](warm_up), make_params(jnp.float16)
    state, advance = tx.init(params), jax.jit(partial(step, tx))
    for value in (0.0, 0.0, 300.0, 0.0, 300.0):
        params, state = advance(params, state, optax.tree.full_like(params, value))
        assert all(np.isfinite(x).all() for x in jax.tree.leaves((params, state)))
    grads = jax.tree.map(lambda g: g.at[1, 2].set(jnp.nan), gradient(params))
    assert all(np.isnan(p[1, 2]) for p in advance(params, state, grads)[0].values())


@pytest.mark.parametrize("options", [{"caution": True}, {"clipping_threshold": 1, "legacy": True}])
@pytest.mark.real_compiler
def test_nan_gets_through_adafactors_comparisons(options):
    tx, params = optax_ext.adafactor_bv(**options), jnp.ones(2)
    end, _ = jax.jit(partial(step, tx))(params, tx.init(params), jnp.array([jnp.nan, 1.0]))
    assert np.isnan(end[0])


@every_optimizer
def test_the_mask_chooses_the_leaves_that_decay(name):
    params = make_params()
    tx = OPTIMIZERS[name](RATE, weight_decay=0.5, weight_decay_mask={"thin": True, "wide": False})
    grads = {"thin": jnp.zeros((4, 8)).at[0, 0].set(1), "wide": jnp.zeros((16, 20))}
    state = tx.init(params)._replace(count=jnp.int32(1))  # SOAP's first call moves nothing.
    end, _ = jax.jit(partial(step, tx))(params, state, grads)
    assert np.abs(end["thin"][1:]).sum() < np.abs(params["thin"][1:]).sum()
    np.testing.assert_array_equal(end["wide"], params["wide"])


@every_transform
def test_a_transformation_built_before_x64_is_switched_on_is_exact_after(name):
    def program(tx):
        return jax.jit(lambda p: step(tx, p, tx.init(p))).lower(make_params()).as_text()

    early = TRANSFORMS[name]()
    with jax.enable_x64(True):
        assert program(early) == program(TRANSFORMS[name]())
