import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ext
from optax_ext import diagnostics
from tests.optax_ext.problem import make_params, run


def test_prodigy_in_a_nested_state():
    tx = optax.MultiSteps(optax.chain(optax.clip(9.0), optax_ext.prodigy(0.5)), 1)
    before, after = (jax.jit(diagnostics)(run(tx, make_params(), n)[1]) for n in (9, 10))
    assert after["prodigy_d"] > before["prodigy_d"] > 1e-6
    assert after["prodigy_effective_rate"] == before["prodigy_d"] * 0.5


@pytest.mark.parametrize(
    ("tx", "limit"),
    [
        (optax_ext.scale_by_sophia(b2=0.0, rho=0.5), 0.5),
        (optax_ext.scale_by_sophia_g(b2=0.0, batch_size=2), 1.0),
    ],
)
def test_sophias_share_is_that_of_the_step(tx, limit):
    params = make_params()
    state = optax_ext.update_hessian(tx.init(params), optax.tree.ones_like(params))
    directions, state = tx.update(params, state)
    share = np.mean(np.concatenate([np.abs(u).ravel() < limit for u in directions.values()]))
    assert 0.2 < share < 0.99
    assert jax.jit(diagnostics)(state)["sophia_unclipped"] == pytest.approx(share)


def test_groups_are_told_apart():
    params = {"kernel": jnp.ones((2, 2)), "bias": jnp.ones(16)}
    _, state = run(optax_ext.get_optimizer({"optimizer": "adamw_scale"}), params, 1)
    wanted = {"adamw_scale_factor/decay": 0.5, "adamw_scale_factor/no_decay": 0.25}
    assert diagnostics(state) == wanted


def test_other_optimizers_give_nothing():
    assert diagnostics(optax.adam(0.1).init(jnp.ones(2))) == {}
