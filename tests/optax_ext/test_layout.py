"""`in_layout` equals running the transformation on rearranged leaves."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import optax_ext
from optax_ext import in_layout


def packed(tree):
    return {"qk": jnp.concatenate([tree["q"], tree["k"]], -1).T}


def transposed(tree):
    return jax.tree.map(jnp.transpose, tree)


def draw(seed, dtype=jnp.float32):
    rng = np.random.default_rng(seed)
    return {name: jnp.asarray(rng.normal(size=(3, 3)), dtype) for name in "qk"}


def gradient(params):
    return jax.tree.map(lambda p: jnp.cos(3 * p), params)


def train(tx, params, grad_fn=gradient):
    @jax.jit
    def step(params, state):
        updates, state = tx.update(grad_fn(params), state, params, grad_fn=grad_fn)
        return optax.apply_updates(params, updates), state

    state = tx.init(params)
    for _ in range(6):
        params, state = step(params, state)
    return params


def test_it_equals_the_transformation_on_the_view():
    tx, params = optax_ext.prodigy(slice_p=4, d0=0.01), draw(0)
    wanted = train(tx, packed(params))["qk"]
    np.testing.assert_allclose(packed(train(in_layout(tx, packed), params))["qk"], wanted, 1e-5)
    assert np.abs(packed(train(tx, params))["qk"] - wanted).max() > 1e-3


def test_sam_inside_takes_its_second_gradient_in_the_parameters_layout():
    def lopsided(params):
        return {"q": params["q"] @ params["k"], "k": jnp.triu(params["k"])}

    tx = optax_ext.sam(optax.sgd(0.1), rho=0.5)
    found, wanted = (train(x, draw(0), lopsided) for x in (in_layout(tx, packed), tx))
    np.testing.assert_allclose(found["q"], wanted["q"], 1e-5)


def test_a_line_search_inside_evaluates_the_loss_in_the_parameters_layout():
    def loss(params):
        return jnp.sum(jnp.triu(params["q"]) ** 4) + jnp.sum(params["k"][0] ** 2)

    def first_update(tx):
        value, grads = jax.value_and_grad(loss)(params := draw(0))
        return tx.update(grads, tx.init(params), params, value=value, grad=grads, value_fn=loss)[0]

    tx = optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(20))
    found, wanted = (
        jax.jit(first_update, static_argnums=0)(x) for x in (in_layout(tx, transposed), tx)
    )
    np.testing.assert_allclose(found["q"], wanted["q"], 1e-5)


def test_updates_have_the_parameters_dtypes_and_params_may_be_left_out():
    tx, params, grads = in_layout(optax.sgd(1.0), packed), draw(0, jnp.bfloat16), draw(1)
    assert tx.update(grads, tx.init(params), params)[0]["q"].dtype == jnp.bfloat16
    np.testing.assert_array_equal(tx.update(grads, tx.init(grads))[0]["k"], -grads["k"])


def test_under_partition_in_an_nnx_optimizer():
    model = nnx.Linear(2, 3, rngs=nnx.Rngs(0))
    rule = optax_ext.adafactor_bv(min_dim_size_to_factor=2, legacy=True)
    tx = optax.partition(
        {2: in_layout(rule, transposed), 1: optax.sgd(1.0)}, lambda p: jax.tree.map(jnp.ndim, p)
    )
    weight = model.kernel[...].T
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    nnx.jit(lambda m, o: o.update(m, gradient(nnx.state(m))))(model, optimizer)
    update, _ = jax.jit(rule.update)(gradient(weight), rule.init(weight), weight)
    np.testing.assert_allclose(model.kernel[...].T, weight + update, 1e-6)


def test_diagnostics_see_through_it():
    state = in_layout(optax_ext.prodigy(d0=0.5), packed).init(draw(0))
    assert optax_ext.diagnostics(state)["prodigy_d"] == 0.5


@pytest.mark.parametrize(
    ("tx", "view", "error", "message"),
    [
        (optax.chain(optax_ext.sophia_g()), transposed, ValueError, "must not hold sophia"),
        (optax_ext.sophia(), transposed, ValueError, "must not hold sophia"),
        (optax.sgd(1.0), lambda t: t["q"], ValueError, "each of the 18 entries once, got 9"),
        (optax.sgd(1.0), lambda t: (t["q"], 2 * t["k"]), ValueError, "only move entries"),
        (optax.sgd(1.0), (1, 0), TypeError, "view must be a function"),
        (optax.sgd, transposed, TypeError, "tx must be an Optax transformation"),
    ],
)
def test_bad_input(tx, view, error, message):
    with pytest.raises(error, match=message):
        in_layout(tx, view).init(draw(0))
