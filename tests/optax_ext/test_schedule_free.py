"""The weights to evaluate, and long runs. The pairs and the contract tests have the steps."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import optax_ext
from optax_ext import schedule_free_eval_params as eval_params
from parity_tests.suite.older_versions import multi_steps
from tests.optax_ext.problem import (
    SPECS,
    alike_params,
    assert_identical,
    assert_same_path,
    both_axis_types,
    descend,
    gradient,
    make_mesh,
    make_params,
    run,
    step,
)

sgd = partial(optax_ext.schedule_free_sgd, 0.1)


def average_of_z(params, steps):
    """x by its definition, for `sgd`."""
    z, iterates = params, []
    y = z
    for _ in range(steps):
        iterates.append(z := z - 0.1 * (np.sin(3 * y) + y / 2))
        y = 0.9 * np.mean(iterates, 0) + 0.1 * z
    return np.mean(iterates, 0)


@pytest.mark.parametrize(
    ("make", "steps"),
    [
        (lambda: optax.chain(optax.identity(), multi_steps(sgd(pack=True), 2)), 9),
        (lambda: optax.inject_hyperparams(optax_ext.schedule_free_sgd)(0.1), 4),
    ],
    ids=["chain, MultiSteps and packs", "inject_hyperparams"],
)
def test_the_weights_to_evaluate_are_the_average_of_z(make, steps, x64):
    start = {key: alike_params()[key] for key in "acd"}
    params, state = run(make(), start, steps)
    wanted = jax.tree.map(lambda p: average_of_z(np.asarray(p), 4), start)
    assert_same_path(jax.jit(eval_params)(state, params), wanted, start)


def test_each_part_of_a_partition_has_its_own_average(x64):
    start = dict.fromkeys("abc", np.linspace(1, 2, 3))
    parts = {"a": sgd(), "b": sgd(momentum=0.5), "c": optax.sgd(0.1)}
    params, state = run(optax.partition(parts, {key: key for key in parts}), start, 4)
    found = eval_params(state, params)
    assert_same_path(found["a"], average_of_z(start["a"], 4), start["a"])
    np.testing.assert_allclose((found["b"] + state.inner_states["b"][0].z["b"]) / 2, params["b"])
    assert found["c"] is params["c"]


class Adapted(nnx.Module):
    def __init__(self):
        self.frozen = nnx.Param(jnp.ones(3))
        self.adapters = nnx.List([nnx.LoRAParam(jnp.linspace(1, 2, 3))])
        self.tied = self.adapters[0]


def test_an_nnx_module_gives_a_new_one_with_only_what_is_trained_averaged(x64):
    model, start = Adapted(), np.linspace(1, 2, 3)
    optimizer = nnx.Optimizer(model, sgd(), wrt=nnx.LoRAParam)
    advance = nnx.jit(lambda m, o: o.update(m, gradient(nnx.state(m, nnx.LoRAParam))))
    for _ in range(4):
        advance(model, optimizer)
    before = jax.tree.leaves(model)
    for averaged in eval_params(optimizer, model), nnx.jit(eval_params)(optimizer, model):
        for variable in averaged.adapters[0], averaged.tied:
            assert_same_path(variable[...], average_of_z(start, 4), start)
        np.testing.assert_array_equal(averaged.frozen[...], 1)
    assert_identical(jax.tree.leaves(model), before)
    as_state = eval_params(optimizer.opt_state, nnx.state(model))
    assert_same_path(as_state["adapters"][0][...], average_of_z(start, 4), start)


def test_weights_that_are_loaded_after_init_are_where_it_starts():
    loaded, state = jnp.arange(3.0), sgd().init(jnp.ones(3))
    assert_identical(eval_params(state, loaded), loaded)
    assert_identical(run(sgd(), loaded, state=state), run(sgd(), loaded))


def test_a_state_or_a_tree_that_does_not_fit_is_refused():
    params = {"w": jnp.ones(3)}
    state = sgd().init(params)
    with pytest.raises(ValueError, match="opt_state must hold the state of schedule_free_adamw"):
        eval_params(params, state)
    for other in {"params": params}, {"w": jnp.ones(1)}:
        with pytest.raises(ValueError, match=r"params must hold 'w' with shape \(3,\)"):
            eval_params(state, other)
    with pytest.raises(ValueError, match="schedule_free_eval_params would find its state in"):
        optax_ext.per_layer(sgd(), {"w": 0}).init(params)
    with pytest.raises(ValueError, match="rounding must be one of compensated, nearest"):
        sgd(rounding="stochastic")


def test_a_later_link_is_refused_unless_both_are_masked():
    params = {"a": jnp.ones(3), "b": jnp.ones(3)}
    a, b = {"a": True, "b": False}, {"a": False, "b": True}

    def traced(*links):
        tx = optax.chain(*links)
        return jax.eval_shape(lambda p: tx.update(p, tx.init(p), p)[0], params)

    for first, second in [
        (sgd(), optax.scale(0.5)),
        (sgd(), optax.freeze(b)),
        (optax.partition({True: sgd(), False: sgd()}, a), optax.freeze(b)),
        (optax.masked(sgd(), a), optax.add_decayed_weights(0.1)),
    ]:
        with pytest.raises(ValueError, match=r"must be last in optax\.chain"):
            traced(first, second)
    assert traced(optax.masked(sgd(), a), optax.masked(sgd(), b)).keys() == params.keys()


def test_a_step_that_is_skipped_leaves_the_average_alone(x64):
    tx, start = optax.apply_if_finite(sgd(), 1), jnp.linspace(1, 2, 3)
    params, state = step(tx, *run(tx, start, 2), jnp.full(3, jnp.nan))
    params, state = run(tx, params, 2, state)
    assert_same_path(eval_params(state, params), average_of_z(np.asarray(start), 4), start)


@pytest.mark.real_compiler
@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float16", marks=pytest.mark.slow)])
def test_the_average_of_half_precision_weights_is_that_of_float32_after_a_long_run(dtype):
    start = jnp.linspace(1, 2, 256).astype(dtype)
    noise = np.random.default_rng(0).normal(size=(20_000, 256)).astype(dtype)

    def average(params, **options):
        tx = optax_ext.schedule_free_adamw(1e-3, **options)

        def advance(carry, g):
            return step(tx, *carry, g), None

        (params, state), _ = jax.lax.scan(advance, (params, tx.init(params)), noise)
        return np.float32(eval_params(state, params))

    wanted, spacing = average(start.astype("float32")), float(jnp.finfo(dtype).eps)
    assert np.abs(average(start) - wanted).max() < 1.01 * spacing  # Half of it, above 2.
    assert np.abs(average(start, rounding="nearest") - wanted).max() > 20 * spacing


@pytest.mark.real_compiler
def test_the_sum_of_the_weights_keeps_growing_in_float32():
    tx = optax_ext.schedule_free_sgd(1.0)
    late = tx._replace(init=lambda p: tx.init(p)._replace(weight_sum=jnp.float32(2**25)))
    _, state = descend(late, jnp.ones(()), 1000, gradient)
    assert state.weight_sum == 2**25 + 1000


@both_axis_types
@pytest.mark.slow
def test_bfloat16_weights_on_a_mesh_have_the_average_of_one_device_and_stay_sharded(kind):
    def average(params):
        # The gradient is the weight, since XLA may skip the rounding of one that is computed.
        tx = optax_ext.schedule_free_sgd(2**-8, momentum=0.5)
        params, state = descend(tx, params, 2, lambda p: p)
        return jax.jit(eval_params)(state, params)

    wanted = average(params := make_params("bfloat16"))
    with jax.set_mesh(make_mesh(kind)):
        found = average(params := jax.device_put(params, SPECS))
    assert_identical(found, wanted)
    assert all(found[k].sharding.is_equivalent_to(p.sharding, 2) for k, p in params.items())
