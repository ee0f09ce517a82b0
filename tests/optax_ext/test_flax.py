"""Stock `nnx.Optimizer` and `linen.TrainState`, with every optimizer."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from jax.sharding import AxisType, PartitionSpec

import optax_ext
import optax_ext.nnx
from parity_tests.suite.older_versions import sharded
from tests.optax_ext.problem import (
    OPTIMIZERS,
    TRANSFORMS,
    assert_identical,
    assert_same_path,
    assert_sharded_like,
    every_rule,
    gradient,
    make_params,
    plain_run,
    reordered_bound,
    run,
)

X = np.random.default_rng(0).normal(size=(8, 4)).astype(np.float32)


class Weights(nnx.Module):
    def __init__(self, dtype=None, **metadata):
        for name, value in make_params(dtype).items():
            setattr(self, name, nnx.Param(jnp.copy(value), **metadata))


@jax.jit
def nnx_step(model, optimizer):
    optimizer.update(model, gradient(nnx.state(model, nnx.Param)), grad_fn=gradient)
    return model, optimizer


def train(tx, model):
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    for _ in range(3):
        model, optimizer = nnx_step(model, optimizer)
    return nnx.state(model), optimizer


@every_rule
def test_nnx_optimizer_with_sharded_parameters(name, x64):
    with jax.set_mesh(jax.make_mesh((2, 2), ("x", "y"), (AxisType.Auto,) * 2)):
        end, optimizer = train(TRANSFORMS[name](), Weights(**sharded("x", "y")))
    assert_same_path(end, plain_run(name), make_params(), reordered_bound(name))
    assert all(p.sharding.spec == PartitionSpec("x", "y") for p in jax.tree.leaves(end))
    assert_sharded_like(optimizer.opt_state, end, name)


def test_nnx_with_a_mask_made_from_variables_and_master_weights():
    def make(mask):
        tx = optax_ext.adafactor_bv(0.1, weight_decay=1.0, weight_decay_mask=mask)
        return optax_ext.master_weights(tx)

    model = Weights(jnp.bfloat16)
    end, _ = train(make(jax.tree.map(lambda p: p.size > 99, nnx.state(model))), model)
    wanted, _ = run(make({"thin": False, "wide": True}), make_params(jnp.bfloat16))
    assert_identical(jax.tree.leaves(end), jax.tree.leaves(wanted))


def test_nnx_hessian_and_diagnostics_in_one_jitted_step():
    model = nnx.Linear(4, 3, rngs=nnx.Rngs(0))
    tx = optax_ext.get_optimizer({"optimizer": "sophia_g"})
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

    @nnx.jit
    def advance(model, optimizer, key):
        graph, params = nnx.split(model)
        optimizer.opt_state = optax_ext.update_hessian(
            optimizer.opt_state,
            lambda: optax_ext.gauss_newton_bartlett(lambda p: nnx.merge(graph, p)(X), params, key),
            every=2,
        )
        optimizer.update(model, nnx.grad(lambda m: m(X).mean())(model))
        return optax_ext.diagnostics(optimizer.opt_state)

    sums = []
    for seed in range(3):
        assert advance(model, optimizer, jax.random.key(seed))["sophia_unclipped"] > 0
        sums.append(optimizer.opt_state.hessian["kernel"][...].sum())
    assert 0 < sums[0] == sums[1] < sums[2]


class Noisy(nnx.Module):
    def __init__(self):
        self.linear = nnx.Linear(4, 6, rngs=nnx.Rngs(0))
        self.norm = nnx.BatchNorm(6, rngs=nnx.Rngs(0))
        self.dropout = nnx.Dropout(0.5)


def noisy_loss(model, x, *, rngs):
    y = model.dropout(model.norm(model.linear(x)), rngs=rngs)
    return jnp.sum(jnp.sin(y)), y


@pytest.mark.parametrize("rho", [0.0, 0.5])
def test_nnx_sam_repeats_dropout_and_keeps_the_first_statistics(rho):
    plain, plain_rngs, model, rngs = Noisy(), nnx.Rngs(1), Noisy(), nnx.Rngs(1)
    first, grads = nnx.value_and_grad(lambda m, r: noisy_loss(m, X, rngs=r), has_aux=True)(
        plain, plain_rngs
    )
    moved = Noisy()
    scale = rho / optax.tree.norm(grads)
    nnx.update(moved, optax.tree.add_scale(nnx.state(moved, nnx.Param), scale, grads))
    wanted = nnx.grad(lambda m, r: noisy_loss(m, X, rngs=r)[0])(moved, nnx.Rngs(1))

    sam = optax_ext.nnx.sam_value_and_grad(noisy_loss, rho=rho, has_aux=True)
    value, found = nnx.jit(lambda m, r: sam(m, X, rngs=r))(model, rngs)
    pairs = (value, found, nnx.state(model)), (first, wanted, nnx.state(plain))
    for a, b in zip(*map(jax.tree.leaves, pairs), strict=True):
        np.testing.assert_allclose(a, b, atol=2e-5)
    assert rngs.default.count[...] == plain_rngs.default.count[...] == 1


@pytest.mark.parametrize("name", [*OPTIMIZERS, "prodigy-sliced", "master_weights"])
def test_train_state_with_partitioned_parameters(name, x64):
    params = {k: nn.Partitioned(p, ("x", None)) for k, p in make_params().items()}
    state = TrainState.create(apply_fn=None, params=params, tx=TRANSFORMS[name]())
    boxes = jax.tree.leaves(state.opt_state, is_leaf=lambda x: isinstance(x, nn.Partitioned))
    is_boxed = [isinstance(box, nn.Partitioned) for box in boxes]
    assert is_boxed == [nn.unbox(box).shape in [(4, 8), (16, 20)] for box in boxes]
    assert any(is_boxed) == (name != "torch_optim.adafactor")  # It factors both leaves.
    advance = jax.jit(lambda s: s.apply_gradients(grads=gradient(s.params)))
    for _ in range(3):
        state = advance(state)
    assert_same_path(state.params, plain_run(name), params)


def test_train_state_with_sam_over_sophia(x64):
    def loss(params):
        return sum(jnp.sum(p**2 / 4 - jnp.cos(3 * p) / 3) for p in params.values())

    @jax.jit
    def advance(state):
        state = optax_ext.update_hessian(state, ones, every=100)
        return state.apply_gradients(grads=optax_ext.sam_value_and_grad(loss)(state.params)[1])

    tx, params = optax_ext.sophia_g(0.1), make_params()
    ones = optax.tree.ones_like(params)
    state = TrainState.create(apply_fn=None, params=params, tx=tx)
    for _ in range(3):
        state = advance(state)
    wanted, _ = run(
        optax_ext.sam(tx), params, state=optax_ext.update_hessian(tx.init(params), ones)
    )
    assert_same_path(state.params, wanted, params)
