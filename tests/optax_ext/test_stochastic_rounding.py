from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization
from jax.sharding import PartitionSpec as P

import optax_ext
from tests.optax_ext.problem import (
    OPTIMIZERS,
    SPECS,
    alike_params,
    assert_identical,
    both_axis_types,
    descend,
    make_mesh,
    make_params,
    run,
    step,
    types,
)


def rounding(tx, seed=0):
    return optax_ext.stochastic_rounding(tx, jax.random.key(seed))


def half_lion(**options):
    return optax_ext.lion(1e-3, state_dtype="bfloat16", **options)


def exact(x):
    return np.asarray(x).astype(np.float64)


def assert_mean(samples, wanted):
    """Within four standard errors."""
    errors = exact(samples) - wanted
    assert abs(errors.mean()) < 4 * errors.std() / np.sqrt(errors.size)


@pytest.mark.real_compiler
def test_a_thousand_small_steps_add_up_with_the_spread_of_independent_draws():
    params, tx = dict.fromkeys("ab", jnp.full(4096, 1.5, jnp.bfloat16)), optax.sgd(1e-4)
    assert_identical(descend(tx, params, 1000, optax.tree.ones_like)[0], params)
    a, b = map(exact, descend(rounding(tx), params, 1000, optax.tree.ones_like)[0].values())
    assert_mean([a, b], 1.4)
    odds = 1e-4 / 2**-7
    assert np.std([a, b]) == pytest.approx(2**-7 * np.sqrt(1000 * odds * (1 - odds)), rel=0.03)
    assert abs(np.corrcoef(a, b)[0, 1]) < 4 / 64


def test_bfloat16_state_decays_even_for_float32_parameters():
    def momentum(wrap):
        tx, params = wrap(half_lion(b2=0.999)), jnp.zeros(4096)
        state = optax.tree.set(tx.init(params), mu=jnp.ones(4096, jnp.bfloat16))
        state = jax.lax.fori_loop(0, 500, lambda _, s: tx.update(params, s, params)[1], state)
        return optax.tree.get(state, "mu")

    np.testing.assert_array_equal(exact(momentum(lambda tx: tx)), 1)
    assert_mean(momentum(rounding), 0.999**500)


@pytest.mark.parametrize(
    "tx",
    [
        optax.adamw(1e-3),
        optax_ext.adafactor_bv(1e-3),
        optax.inject_hyperparams(optax.adam, hyperparam_dtype=jnp.float32)(1e-3),
        optax_ext.in_layout(half_lion(), partial(jax.tree.map, jnp.transpose)),
        optax_ext.sam(half_lion()),
        *(
            pytest.param(factory(1e-3, state_dtype="bfloat16"), marks=pytest.mark.slow, id=name)
            for name, factory in OPTIMIZERS.items()
        ),
    ],
)
def test_a_step_is_the_float32_step_rounded_without_bias(tx):
    start = jax.random.uniform(jax.random.key(1), (64, 96), jnp.bfloat16, 1, 2)
    params, state = run(rounding(tx), start, steps=2)
    assert types(state.inner_state) == types(jax.eval_shape(tx.init, start))

    def wide(x):
        return x.astype(jnp.float32) if x.dtype == jnp.bfloat16 else x

    @jax.jit
    def both(params, state, grads):
        def advance(tx, params, state, grads):
            updates, state = tx.update(grads, state, params, grad_fn=lambda _: grads)
            return optax.apply_updates(params, updates), state

        ours, new = advance(rounding(tx), params, state, grads)
        widened = jax.tree.map(wide, (params, state.inner_state, grads))
        return (ours, new.inner_state), advance(optax.with_extra_args_support(tx), *widened)

    for found, wanted in zip(*map(jax.tree.leaves, both(params, state, start - 1.5)), strict=True):
        half = found.dtype == jnp.bfloat16
        np.testing.assert_allclose(exact(found), wanted, rtol=2**-7 if half else 1e-6)
        if half and found.size > 1000 and (found != wanted).any():
            assert_mean(found, exact(wanted))
            assert (found != wanted.astype(jnp.bfloat16)).any()


def test_float32_leaves_are_left_alone():
    params = {"half": jnp.ones(4, jnp.bfloat16), "single": jnp.ones(4)}
    end, _ = run(rounding(optax.adam(0.1)), params)
    assert_identical(end["single"], run(optax.adam(0.1), params["single"])[0])


def test_prodigys_start_stays_exact_and_narrow_and_its_d_grows():
    params = jax.random.normal(jax.random.key(1), (4096,), jnp.bfloat16)
    tx = optax_ext.prodigy(state_dtype="bfloat16")
    _, state = descend(rounding(tx), params, 200, lambda p: p)
    assert_identical(state.inner_state.p0, params)
    _, wanted = descend(optax_ext.prodigy(), params.astype(jnp.float32), 200, lambda p: p)
    assert 0.5 < optax_ext.diagnostics(state)["prodigy_d"] / wanted.d < 2


@pytest.mark.parametrize("every", [None, 1])
def test_a_bfloat16_hessian_decays_only_inside_it(every):
    params, tx = jnp.zeros(4096), optax_ext.sophia_g(b2=0.999, state_dtype="bfloat16")
    both = optax.chain(tx, rounding(optax.chain(tx, tx)))

    def advance(_, state):
        return both.update(params, optax_ext.update_hessian(state, params, every=every), params)[1]

    state = optax.tree.set(both.init(params), hessian=jnp.ones(4096, jnp.bfloat16))
    outside, inside = jax.lax.fori_loop(0, 200, advance, state)
    np.testing.assert_array_equal(exact(outside.hessian), 1)
    first, second = (exact(x.hessian) for x in inside.inner_state)
    assert_mean([first, second], 0.999**200)
    assert abs(np.corrcoef(first, second)[0, 1]) < 4 / 64


def test_8_bit_state_is_left_to_its_optimizer():
    params, tx = jnp.ones((64, 64), jnp.bfloat16), optax_ext.lion(1e-3, state_dtype="8bit")
    grads = jax.random.uniform(jax.random.key(1), params.shape, params.dtype, 0.5, 1)
    ends = [jax.jit(partial(step, x))(params, x.init(params), grads) for x in (tx, rounding(tx))]
    assert_identical(ends[1][1].inner_state, ends[0][1])
    assert_mean(ends[1][0], 0.999)


def test_sam_inside_runs_the_model_in_bfloat16():
    tx, params, seen = rounding(optax_ext.sam(half_lion())), jnp.ones(4, jnp.bfloat16), []
    tx.update(params, tx.init(params), params, grad_fn=lambda p: seen.append(p) or p)
    assert seen[0].dtype == jnp.bfloat16


@pytest.mark.parametrize(
    ("wrap", "calls"),
    [
        (partial(optax.MultiSteps, every_k_schedule=2), 2),
        (lambda x: optax.apply_if_finite(x, 1), 1),
    ],
)
def test_wrappers_around_it_change_no_bit(wrap, calls):
    tx, params = rounding(half_lion()), make_params("bfloat16")
    assert_identical(run(wrap(tx), params, 3 * calls)[0], run(tx, params)[0])


def test_nnx_and_a_bare_addition_apply_it_as_optax_does():
    model = nnx.Linear(8, 8, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    tx = rounding(optax_ext.sophia_g(1e-3, state_dtype="bfloat16"))
    params = nnx.to_pure_dict(nnx.state(model))
    state = optax_ext.update_hessian(tx.init(params), params)
    updates, state = jax.jit(tx.update)(params, state, params)
    wanted = optax.apply_updates(params, updates)
    assert_identical(jax.tree.map(jnp.add, params, updates), wanted)  # As Equinox does.
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    optimizer.opt_state = optax_ext.update_hessian(optimizer.opt_state, nnx.state(model))
    nnx.jit(lambda model, optimizer: optimizer.update(model, nnx.state(model)))(model, optimizer)
    assert_identical(nnx.to_pure_dict(nnx.state(model)), wanted)
    assert_identical(jax.tree.leaves(optimizer.opt_state), jax.tree.leaves(state))


def test_a_packed_state_of_mixed_dtypes_can_be_repacked():
    params = alike_params("bfloat16") | {"f": alike_params("float32")["f"]}
    packed, plain = (rounding(optax_ext.lion(1e-3, pack=pack)) for pack in (True, False))
    middle, state = run(packed, params)
    end, _ = run(plain, middle, state=optax_ext.repack(state, like=plain.init(params)))
    assert_identical(*({**x, "f": None} for x in (end, run(plain, params, 6)[0])))


@both_axis_types
@pytest.mark.parametrize("partitionable", [False, True])
def test_a_mesh_gives_the_bits_of_one_device_and_exchanges_nothing(kind, partitionable):
    def three_steps(params):
        # Products with these rates are exact, so XLA's choice of instructions cannot matter.
        tx = rounding(optax.sgd(2**-9, momentum=0.5))
        return descend(tx, params, 3, lambda p: p)

    params = make_params("bfloat16")
    wanted, mesh = three_steps(params), make_mesh(kind)
    with jax.set_mesh(mesh), jax.threefry_partitionable(partitionable):
        sharded = jax.device_put(params, SPECS)
        compiled = jax.jit(three_steps).lower(sharded).compile()
        found = compiled(sharded)
    assert_identical(found, wanted)
    assert found[0]["wide"].sharding.is_equivalent_to(sharded["wide"].sharding, 2)
    assert not any(
        name in compiled.as_text() for name in ("all-gather", "all-reduce", "all-to-all")
    )


@pytest.mark.parametrize("check_vma", [True, False])
def test_under_shard_map_each_device_takes_the_step_that_its_shard_would_alone(check_vma):
    tx, params = rounding(half_lion()), make_params("bfloat16")
    specs = {"thin": P(), "wide": P("x")}
    mapped = jax.shard_map(
        lambda p: step(tx, p, tx.init(p))[0],
        mesh=make_mesh(),
        in_specs=(specs,),
        out_specs=specs,
        check_vma=check_vma,
    )
    found = jax.device_get(jax.jit(mapped)(params))
    wanted, _ = run(tx, params | {"wide": params["wide"][-4:]}, steps=1)
    assert_identical(found | {"wide": found["wide"][-4:]}, wanted)


def test_it_resumes_bit_for_bit_whatever_key_the_new_process_gives(tmp_path):
    params, tx, other = make_params("bfloat16"), rounding(half_lion()), rounding(half_lion(), 1)
    saved = dict(zip(("params", "state"), run(tx, params), strict=True))
    like, wanted = {"params": params, "state": other.init(params)}, run(tx, params, 6)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step", saved)
        checkpointer.wait_until_finished()
        from_orbax = checkpointer.restore(tmp_path / "step", like)
    for opened in from_orbax, serialization.from_bytes(like, serialization.to_bytes(saved)):
        assert_identical(run(other, opened["params"], state=opened["state"]), wanted)
    assert (run(other, params, 6)[0]["wide"] != wanted[0]["wide"]).any()


def test_any_kind_of_key_serves_and_outlives_a_donated_state():
    keys = [jax.random.key(7), jax.random.PRNGKey(7), jax.random.key(7, impl="rbg")]
    txs, params = [optax_ext.stochastic_rounding(optax.sgd(0.1), x) for x in keys], jnp.ones(2)
    for tx in txs:
        jax.jit(tx.update, donate_argnums=1)(params, tx.init(params), params)
    typed, raw, rbg = (tx.init(params) for tx in txs)
    assert_identical(typed, raw)
    assert types(rbg) == types(raw)
    assert not any(key.is_deleted() for key in keys)


def test_the_derivative_is_that_of_the_mean():
    def end(rate):
        tx, params = rounding(optax.sgd(rate, momentum=0.5)), jnp.ones((), jnp.bfloat16)
        return descend(tx, params, 2, jnp.ones_like)[0].astype(jnp.float32)

    assert jax.grad(end)(1e-3) == -2.5


def test_what_it_cannot_round_is_refused():
    tx, half = rounding(optax.sgd(0.1)), {"w": jnp.ones(2, jnp.float16)}
    with pytest.raises(TypeError, match=r"params\['w'\] is float16, .* master_weights"):
        tx.init(half)
    with pytest.raises(TypeError, match=r"params\['w'\] is float16"):
        tx.update(half, tx.init(optax.tree.cast(half, jnp.bfloat16)), half)
    with pytest.raises(TypeError, match=r"the state of tx\.mu is float16"):
        rounding(optax_ext.lion(state_dtype="float16")).init(jnp.ones(2))
    with pytest.raises(ValueError, match="hyperparam_dtype"):
        rounding(optax.inject_hyperparams(optax.adam)(0.1)).init(jnp.ones(2, jnp.bfloat16))
    for key in (0, None, jnp.zeros(2, int), jax.random.split(jax.random.key(0))):
        with pytest.raises(TypeError, match="key must be one JAX key"):
            optax_ext.stochastic_rounding(optax.sgd(0.1), key)
