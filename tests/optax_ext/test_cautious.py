"""The cautious pieces against timm, and against the formula. The contract tests have the rest."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ext
from benchmarks.timm_files import from_timm
from parity_tests import compare

DIRECTIONS = {
    "adamw.AdamWLegacy": optax.scale_by_adam,
    "lion.Lion": optax_ext.scale_by_lion,
}


@pytest.mark.parametrize("name", DIRECTIONS)
def test_a_chain_takes_the_steps_of_timm_s_cautious_optimizer(name):
    kind = from_timm(*f"optim.{name}".rsplit(".", 1))
    direction = optax_ext.cautious(DIRECTIONS[name]())
    tx = optax.chain(direction, optax.add_decayed_weights(0.1), optax.scale_by_learning_rate(0.01))
    check = partial(compare, tx=tx, steps=60, horizon=0, diagnose=False)
    assert check(partial(kind, lr=0.01, weight_decay=0.1, caution=True)).max_error < 1e-9
    assert check(partial(kind, lr=0.01, weight_decay=0.1)).max_error > 1e-3


def test_cautious_decay_takes_a_schedule_and_a_mask():
    tx = optax_ext.add_cautious_weight_decay(lambda count: count / 2, {"a": True, "b": False})
    u, params = jnp.array([1.0, -1.0, 0.0, -1.0]), jnp.array([2.0, 2.0, 2.0, -2.0])
    u, params = ({"a": x, "b": x} for x in (u, params))
    first, state = tx.update(u, tx.init(params), params)
    second, _ = tx.update(u, state, params)
    np.testing.assert_array_equal([first["a"], second["b"]], [u["a"]] * 2)
    np.testing.assert_array_equal(second["a"], [2, -1, 1, -2])


def test_the_share_that_is_kept_is_counted_in_float32():
    grads = jnp.where(jnp.arange(999) < 333, 1, -1).astype(jnp.bfloat16)
    tx = optax_ext.cautious(optax.stateless(lambda g, _: jnp.abs(g)))
    found, _ = tx.update(grads, tx.init(grads))
    np.testing.assert_array_equal(
        found, jnp.where(grads > 0, 3, 0).astype(jnp.bfloat16), strict=True
    )


@pytest.mark.parametrize(
    "whole", [optax.adamw(optax.linear_schedule(0.0, 1.0, 9)), optax_ext.lion(1e-4)]
)
def test_an_optimizer_in_place_of_a_direction_is_refused(whole):
    with pytest.raises(ValueError, match="direction must not hold the learning rate"):
        jax.jit(optax_ext.cautious(whole).init)({"w": jnp.ones((3, 2))})


def test_cautious_decay_after_the_rate_is_refused():
    params, decay = jnp.ones(2), optax_ext.add_cautious_weight_decay(0.5)
    tx = optax.chain(optax.chain(optax.identity(), decay), optax.scale(-1.0))
    np.testing.assert_array_equal(tx.update(params, tx.init(params), params)[0], [-1.5, -1.5])
    tx = optax.chain(optax.adam(0.01), decay)
    with pytest.raises(ValueError, match="cannot end a chain"):
        tx.update(params, tx.init(params), params)
