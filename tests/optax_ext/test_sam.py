from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ext
from tests.optax_ext.problem import assert_identical


def test_a_zero_gradient_stays_zero():
    tx, params = optax_ext.sam(optax.sgd(1.0), adaptive=True), jnp.zeros(2)
    assert_identical(tx.update(params, tx.init(params), params, grad_fn=jnp.sin)[0], params)


def test_only_the_masked_leaves_are_perturbed_and_counted_in_the_norm():
    params = {"a": jnp.array([3.0, 4.0]), "b": jnp.array(100.0)}
    tx = optax_ext.sam(optax.identity(), rho=5.0, mask={"a": True, "b": False})
    point, _ = tx.update(params, tx.init(params), params, grad_fn=lambda p: p)
    assert_identical(point, {"a": jnp.array([6.0, 8.0]), "b": jnp.float32(100)})


def test_grad_fn_is_required():
    tx, params = optax_ext.sam(optax.sgd(1.0)), jnp.ones(2)
    with pytest.raises(ValueError, match=r"grad_fn must be .* sam_value_and_grad"):
        tx.update(params, tx.init(params), params)


def test_clipping_inside_bounds_the_step():
    tx, params = optax_ext.sam(optax.clip_by_global_norm(1.0)), jnp.full(4, 10.0)
    updates, _ = tx.update(params, tx.init(params), params, grad_fn=lambda p: p)
    assert np.linalg.norm(updates) == pytest.approx(1)


def test_apply_if_finite_inside_skips_a_bad_second_gradient():
    tx, params = optax_ext.sam(optax.apply_if_finite(optax_ext.lion(), 3)), jnp.ones(2)
    updates, state = tx.update(params, tx.init(params), params, grad_fn=lambda p: p * jnp.nan)
    assert_identical(updates, jnp.zeros(2))
    assert (state.total_notfinite, state.inner_state.count) == (1, 0)


@pytest.mark.parametrize(
    ("wrap", "remedy"),
    [
        (lambda tx: optax.MultiSteps(tx, 2), "sam_value_and_grad"),
        (lambda tx: optax.MultiSteps(optax.chain(tx), 2), "sam_value_and_grad"),
        (lambda tx: optax.apply_if_finite(tx, 2), r"sam\(optax.apply_if_finite"),
        (lambda tx: optax.chain(optax.clip_by_global_norm(1.0), tx), r"sam\(optax.chain"),
        (lambda tx: optax.chain(optax.clip(1.0), optax_ext.master_weights(tx)), "clipping"),
        (lambda tx: optax.named_chain(("clip", optax.clip(1.0)), ("sam", tx)), "clipping"),
    ],
)
def test_a_wrapper_that_would_miss_the_second_gradient_is_refused(wrap, remedy):
    tx, params = wrap(optax_ext.sam(optax.sgd(1.0))), jnp.ones(2)
    with pytest.raises(ValueError, match=f"sam cannot be inside optax.*{remedy}"):
        jax.eval_shape(partial(tx.update, grad_fn=jnp.sin), params, tx.init(params), params)


@pytest.mark.parametrize(
    "make",
    [
        lambda sam: optax.chain(sam(-1.0), optax.scale(-1.0)),
        lambda sam: optax.named_chain(("sam", sam(-1.0)), ("sign", optax.scale(-1.0))),
        lambda sam: optax.inject_hyperparams(sam)(1.0),
    ],
)
def test_a_wrapper_that_leaves_the_gradient_alone_is_not(make):
    tx = make(lambda rate: optax_ext.sam(optax.sgd(rate), rho=0.5))
    params = jnp.array([2.0])
    assert tx.update(params, tx.init(params), params, grad_fn=lambda p: p)[0] == -2.5


def test_accumulation_uses_every_micro_batch():
    tx, params = optax.MultiSteps(optax.sgd(1.0), 2), jnp.zeros(2)
    state = tx.init(params)
    for batch in 10 * jnp.eye(2):
        updates, state = tx.update(optax_ext.sam_value_and_grad(jnp.dot)(params, batch)[1], state)
    assert_identical(updates, jnp.array([-5.0, -5.0]))


@pytest.mark.parametrize("adaptive", [False, True])
def test_the_two_forms_agree(adaptive):
    def loss(params, *, power):
        return jnp.sum(params**power), params

    params, options = jnp.array([1.0, -2.0]), dict(rho=0.5, adaptive=adaptive)
    value, grads = optax_ext.sam_value_and_grad(loss, has_aux=True, **options)(params, power=4)
    assert_identical(value, loss(params, power=4))
    tx = optax_ext.sam(optax.identity(), **options)
    grad_fn = jax.grad(lambda p: partial(loss, power=4)(p)[0])
    assert_identical(grads, tx.update(grad_fn(params), tx.init(params), params, grad_fn=grad_fn)[0])
