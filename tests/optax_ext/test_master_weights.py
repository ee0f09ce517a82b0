from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ext
from tests.optax_ext.problem import (
    OPTIMIZERS,
    assert_identical,
    descend,
    make_params,
    run,
    step,
)

pytestmark = pytest.mark.real_compiler


def test_prodigys_d_grows_in_bfloat16():
    def final_d(tx, dtype):
        _, state = descend(tx, jnp.ones(8, dtype), 200, lambda p: p)
        return float(optax_ext.diagnostics(state)["prodigy_d"])

    tx = optax_ext.prodigy()
    assert final_d(optax_ext.prodigy(rounding="nearest"), jnp.bfloat16) == np.float32(1e-6)
    wanted = final_d(tx, jnp.float32)
    assert final_d(optax_ext.master_weights(tx), jnp.bfloat16) == pytest.approx(wanted, rel=0.02)


def test_lion_moves_bfloat16_weights():
    params = jax.random.normal(jax.random.key(0), (2000,), jnp.bfloat16)
    tx = optax_ext.lion(1e-4, rounding="nearest")
    assert np.mean(descend(tx, params, 200, jnp.ones_like)[0] == params) > 0.95
    wanted, _ = descend(tx, params.astype(jnp.float32), 200, jnp.ones_like)
    found, state = descend(optax_ext.master_weights(tx), params, 200, jnp.ones_like)
    assert_identical(state.master, wanted)
    np.testing.assert_allclose(found.astype(jnp.float32), wanted, rtol=2**-8, atol=2**-8 * 1e-4)


# The wrapper is the same for all. These read the weights by their decay, θ₀, norm and size.
@pytest.mark.parametrize("name", ["sophia_g", "prodigy", "adamw_scale", "torch_optim.adafactor"])
@pytest.mark.slow
def test_the_copies_follow_the_float32_run(name):
    def five_steps(tx, start):
        # The gradient is an argument. XLA would sum a constant's norm in another order.
        carry, advance = (start, tx.init(start)), jax.jit(partial(step, tx))
        for _ in range(5):
            carry = advance(*carry, start)
        return carry

    tx, params = OPTIMIZERS[name](1e-3), make_params(jnp.float16)
    wanted, _ = five_steps(tx, optax.tree.cast(params, jnp.float32))
    _, state = five_steps(optax_ext.master_weights(tx), params)
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-6), state.master, wanted)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_weight_that_was_changed_from_outside_replaces_its_copy(dtype):
    tx = optax_ext.master_weights(optax_ext.lion(1e-5, weight_decay=0.5))
    params, state = descend(tx, jnp.ones(3, dtype), 3, jnp.ones_like)
    loaded = params.at[1:].set(jnp.array([0.5, 0], dtype))
    end, new = step(tx, loaded, state, jnp.ones_like(loaded))
    start = np.array([state.master[0], 0.5, 0])
    assert start[0] != 1 == params[0]
    np.testing.assert_allclose(new.master, start - 1e-5 * (1 + start / 2), rtol=1e-7)
    assert_identical(end, new.master.astype(dtype))


def test_wide_leaves_are_not_copied():
    params = {"half": jnp.ones(4, jnp.bfloat16), "single": jnp.ones(4)}
    end, state = run(optax_ext.master_weights(optax.adam(0.1)), params)
    assert state.master["single"].shape == ()
    assert_identical(end["single"], run(optax.adam(0.1), params["single"])[0])


def test_sam_inside_runs_the_model_in_half_precision():
    tx, params = optax_ext.master_weights(optax_ext.sam(optax.adam(0.1))), jnp.ones(4, jnp.bfloat16)
    seen = []
    _, state = tx.update(params, tx.init(params), params, grad_fn=lambda p: seen.append(p) or p)
    assert seen[0].dtype == jnp.bfloat16
    assert state.inner_state[0].mu.dtype == jnp.float32
