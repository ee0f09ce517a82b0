"""Many devices and many processes give the one-device run."""

import inspect
import os
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import optax_ext
from benchmarks.optimizer_table import TABLE
from tests.optax_ext.problem import (
    OPTIMIZERS,
    SPECS,
    TRANSFORMS,
    assert_same_path,
    assert_sharded_like,
    both_axis_types,
    every_optimizer,
    every_rule,
    make_mesh,
    make_params,
    plain_run,
    run,
    step,
)

pytestmark = pytest.mark.usefixtures("x64")


def sharded_params(mesh, specs=SPECS):
    return jax.device_put(make_params(), {k: NamedSharding(mesh, s) for k, s in specs.items()})


@both_axis_types
@every_rule
def test_jit_over_a_mesh(name, kind):
    mesh, tx = make_mesh(kind), TRANSFORMS[name]()
    params = sharded_params(mesh)
    with jax.set_mesh(mesh):
        first = jax.jit(tx.init)(params)
        end, last = run(tx, params, state=first)
    assert_same_path(end, plain_run(name), params)
    assert_sharded_like(first, params, name)
    assert_sharded_like(last, params, name)


@every_optimizer
def test_state_memory_per_device_falls(name):
    def bytes_on_one(size):
        state = TRANSFORMS[name]().init(sharded_params(make_mesh(size=size)))
        return sum(x.addressable_shards[0].data.nbytes for x in jax.tree.leaves(state))

    assert bytes_on_one(4) < bytes_on_one(2) < bytes_on_one(1)


@both_axis_types
def test_sophias_helpers_on_a_mesh(kind):
    def program(params):
        def logits(p):
            return jnp.tanh(p["wide"]) * jnp.sum(p["thin"] ** 2)

        key, state = jax.random.key(0), optax_ext.sophia_g().init(params)
        estimate = partial(optax_ext.gauss_newton_bartlett, logits, params, key)
        state = optax_ext.update_hessian(state, estimate, every=2)
        estimate = optax_ext.hutchinson(lambda p: jnp.sum(logits(p)), params, key)
        _, state = step(optax_ext.sophia_g(), params, optax_ext.update_hessian(state, estimate))
        return state.hessian, optax_ext.diagnostics(state)["sophia_unclipped"]

    wanted = jax.jit(program)(make_params())
    params = sharded_params(mesh := make_mesh(kind))
    with jax.set_mesh(mesh):
        found = jax.jit(program)(params)
    assert_same_path(found, wanted, optax.tree.zeros_like(wanted))


def run_in_shards(tx, specs, **options):
    def three_steps(params):
        carry = params, tx.init(params)
        for _ in range(3):
            carry = step(tx, *carry)
        return carry[0]

    mesh = make_mesh()
    mapped = jax.shard_map(three_steps, mesh=mesh, in_specs=(specs,), out_specs=specs, **options)
    return jax.jit(mapped)(sharded_params(mesh, specs))


NEED_WHOLE_LEAVES = {name for name, row in TABLE.items() if row.whole_leaves}
NEED_WHOLE_LEAVES |= {"prodigy-sliced", "scale_by_adafactor_bv", "cautious"}
WITH_SUMS = {
    **{
        name: partial(factory, axis_name="x")
        for name, factory in TRANSFORMS.items()
        if "axis_name" in inspect.signature(factory).parameters
        and name not in (*NEED_WHOLE_LEAVES, "xadam-8bit")  # A shard has other blocks.
    },
    "sam": partial(optax_ext.sam, optax_ext.xadam(0.05, axis_name="x"), axis_name="x"),
}


@pytest.mark.parametrize("name", sorted({*OPTIMIZERS, *WITH_SUMS} - NEED_WHOLE_LEAVES))
def test_shard_map_with_one_leaf_replicated(name):
    end = run_in_shards(WITH_SUMS.get(name, TRANSFORMS[name])(), SPECS | {"thin": P()})
    assert_same_path(end, plain_run(name), make_params())


@pytest.mark.parametrize("name", WITH_SUMS)
def test_shard_map_without_tracking(name):
    end = run_in_shards(WITH_SUMS[name](), SPECS, check_vma=False)
    assert_same_path(end, plain_run(name), make_params())


def traced_in_shards(tx, specs=SPECS):
    def one_step(params):
        return step(tx, params, tx.init(params))[0]

    mapped = jax.shard_map(one_step, mesh=make_mesh(), in_specs=(specs,), out_specs=specs)
    return jax.jit(mapped).trace(make_params())


@pytest.mark.parametrize("name", sorted({*WITH_SUMS, *NEED_WHOLE_LEAVES}))
def test_shards_are_refused_without_axis_name(name):
    remedy = "needs whole leaves" if name in NEED_WHOLE_LEAVES else r"Pass axis_name=\('x',\)"
    with pytest.raises(ValueError, match=remedy):
        traced_in_shards(TRANSFORMS[name]())
    traced_in_shards(TRANSFORMS[name](), P())  # Replicas need no option.
    if name != "sam":  # Its base takes a norm too.
        traced_in_shards(TRANSFORMS[name](axis_name=()))


@pytest.mark.parametrize(
    "make",
    [
        partial(optax_ext.torch_optim.clip_grad_norm, 1.0),
        partial(optax_ext.torch_optim.clip_grad_norm, 1.0, norm_type="inf"),
        partial(optax_ext.torch_optim.adafactor, 0.1),
    ],
)
def test_an_empty_axis_name_makes_the_shards_independent(make):
    def update(g, **options):
        tx = make(**options)
        return tx.update(g, tx.init(g), g)[0]

    grads = jnp.arange(8.0) ** 3
    mapped = partial(jax.shard_map, mesh=make_mesh(), in_specs=P("x"), out_specs=P("x"))
    with pytest.raises(ValueError, match=r"axis_name=\(\)"):
        jax.eval_shape(mapped(update), grads)
    found = jax.jit(mapped(partial(update, axis_name=())))(grads)
    np.testing.assert_allclose(found, jax.vmap(update)(grads.reshape(4, 2)).ravel(), rtol=1e-6)


@pytest.mark.parametrize(
    "function",
    [
        lambda p: optax_ext.hutchinson(jnp.sum, p, jax.random.key(0)),
        lambda p: optax_ext.update_hessian(optax_ext.sophia().init(p), p).hessian,
        lambda p: p * optax_ext.diagnostics(optax_ext.sophia().init(p))["sophia_unclipped"],
        lambda p: optax_ext.sam_value_and_grad(lambda x: jnp.sum(x * x))(p)[1],
        lambda p: step(tx := optax_ext.adafactor_bv(axis_name="x"), p, tx.init(p))[0],
    ],
)
def test_the_helpers_refuse_shards_too(function):
    mapped = jax.shard_map(function, mesh=make_mesh(), in_specs=P("x"), out_specs=P("x"))
    with pytest.raises(ValueError, match="under shard_map"):
        jax.eval_shape(mapped, jnp.ones(8))


def test_one_shards_bad_estimate_is_skipped_on_all():
    def program(params, estimate):
        state = optax_ext.update_hessian(optax_ext.sophia().init(params), estimate, axis_name="x")
        return state.hessian, optax_ext.diagnostics(state, axis_name="x")

    mapped = jax.shard_map(program, mesh=make_mesh(), in_specs=P("x"), out_specs=(P("x"), P()))
    hessian, numbers = jax.jit(mapped)(jnp.ones(8), jnp.ones(8).at[7].set(jnp.nan))
    np.testing.assert_array_equal(hessian, 0)
    assert numbers == {"sophia_skipped_estimates": 1, "sophia_unclipped": 1}


@pytest.mark.slow
def test_two_processes(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, "-m", f"{__package__}.two_processes", address, str(tmp_path)]
    plain = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    ranks = [
        subprocess.Popen([*command, rank], cwd=Path(__file__).parents[2], env=plain)
        for rank in "01"
    ]
    try:
        assert [rank.wait(timeout=400) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
    for name in TRANSFORMS:
        with np.load(tmp_path / f"{name}.npz") as end:
            assert_same_path(dict(end), plain_run(name), make_params())
