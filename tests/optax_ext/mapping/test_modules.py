"""Equinox's layers, recurrent cells and other modules give PyTorch's outputs after a move."""

from functools import partial

import equinox as eqx
import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from torch import nn, optim

import torch_ref
from optax_ext import interop
from tests.optax_ext.interop import small
from tests.optax_ext.interop.network import error, snapshot, weights

pytestmark = pytest.mark.usefixtures("x64")
KEY, WIDE = jax.random.key(0), dict(param_dtype=jnp.float64)


def randomized(module, seed=0):
    generator = torch.Generator().manual_seed(seed)
    for param in module.double().parameters():
        nn.init.normal_(param, std=0.5, generator=generator)
    return module


def noise(*shape):
    return np.random.default_rng(len(shape)).normal(size=shape)


def output(module, *inputs):
    result = module(*jax.tree.map(torch.tensor, inputs))
    return jax.tree.map(lambda x: x.detach().numpy(), result)


def assert_close(found, wanted):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-12), found, wanted)


def in_nnx(module, net, **options):
    nnx.update(net, interop.to_optax(module, like=nnx.state(net, nnx.Param), **options).params)
    return net


def in_equinox(module, net):
    return eqx.combine(interop.to_optax(module, like=net).params, net)


EQUINOX = {
    "linear": (nn.Linear(3, 3), eqx.nn.Linear(3, 3, key=KEY), (3,)),
    "conv": (nn.Conv2d(4, 4, 2, groups=2), eqx.nn.Conv2d(4, 4, 2, groups=2, key=KEY), (4, 3, 3)),
    "transposed": (
        nn.ConvTranspose2d(2, 2, 2, stride=2),
        eqx.nn.ConvTranspose2d(2, 2, 2, stride=2, key=KEY),
        (2, 3, 3),
    ),
    "transposed_groups": (
        nn.ConvTranspose1d(4, 6, 3, groups=2),
        eqx.nn.ConvTranspose1d(4, 6, 3, groups=2, key=KEY),
        (4, 5),
    ),
    "layer_norm": (nn.LayerNorm((2, 3)), eqx.nn.LayerNorm((2, 3)), (2, 3)),
    "rms_norm": (nn.RMSNorm(3, 1e-5), eqx.nn.RMSNorm(3, use_bias=False), (3,)),
    "prelu": (nn.PReLU(), eqx.nn.PReLU(), (5,)),
}


@pytest.mark.parametrize("name", EQUINOX)
def test_an_equinox_layer_needs_no_layout(name):
    module, net, shape = EQUINOX[name]
    x = noise(*shape)
    assert_close(in_equinox(randomized(module), net)(x), output(module, x))


class TorchNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(5, 4)
        self.attend = nn.MultiheadAttention(4, 2)
        self.mlp = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 5))
        self.gain = nn.Parameter(torch.ones(5))

    def forward(self, tokens):
        x = self.embed(tokens)
        return self.gain * self.mlp(x + self.attend(x, x, x)[0])


class EquinoxNet(eqx.Module):
    embed: eqx.nn.Embedding
    attend: eqx.nn.MultiheadAttention
    mlp: eqx.nn.Sequential
    gain: jax.Array
    dropout: eqx.nn.Dropout  # Its rate and its flag are leaves, but no weights.

    def __init__(self):
        biases = {f"use_{role}_bias": True for role in ("query", "key", "value", "output")}
        self.embed = eqx.nn.Embedding(5, 4, key=KEY)
        self.attend = eqx.nn.MultiheadAttention(2, 4, **biases, key=KEY)
        dense = eqx.nn.Linear(4, 4, key=KEY), eqx.nn.Linear(4, 5, key=KEY)
        self.mlp = eqx.nn.Sequential([dense[0], eqx.nn.Lambda(jnp.tanh), dense[1]])
        self.gain, self.dropout = jnp.ones(5), eqx.nn.Dropout(0.0)

    def __call__(self, tokens):
        x = jax.vmap(self.embed)(tokens)
        return self.gain * jax.vmap(self.mlp)(self.dropout(x + self.attend(x, x, x)))


@pytest.mark.parametrize("optimizer", [optim.AdamW, optim.Adafactor])
@pytest.mark.slow
def test_a_run_goes_on_in_equinox_and_comes_back(optimizer):
    def make(seed):
        model = randomized(TorchNet(), seed)
        return model, optimizer(model.parameters(), 0.01)

    def batch(step):
        return np.random.default_rng(step).integers(5, size=6), noise(6, 5)

    def train(model, optimizer, steps):
        for tokens, y in map(batch, steps):
            optimizer.zero_grad()
            penalty = sum(p.square().sum() for p in model.parameters())  # For the keys' bias.
            ((model(torch.tensor(tokens)) - torch.tensor(y)).square().sum() + penalty).backward()
            optimizer.step()

    @eqx.filter_jit
    def step(net, state, tokens, y):
        def loss(net):
            arrays = jax.tree.leaves(eqx.filter(net, eqx.is_array))
            return jnp.sum((net(tokens) - y) ** 2) + sum(jnp.sum(p**2) for p in arrays)

        updates, state = run.tx.update(
            eqx.filter_grad(loss)(net), state, eqx.filter(net, eqx.is_array)
        )
        return eqx.apply_updates(net, updates), state

    stayed, back, abstract = make(0), make(1), eqx.filter_eval_shape(EquinoxNet)
    train(*stayed, range(30))
    run, start = interop.to_optax(*stayed, like=abstract), weights(stayed[0])
    net, state = eqx.combine(run.params, abstract), run.opt_state
    interop.to_torch(net, state, *back, tx=run.tx)
    assert snapshot(*back) == snapshot(*stayed)
    train(*stayed, range(30, 60))
    for index in range(30, 60):
        net, state = step(net, state, *batch(index))
    interop.to_torch(net, state, *back, trial=False, tx=run.tx)
    assert error(weights(back[0]), weights(stayed[0]), start) < 1e-9


@pytest.mark.slow
def test_equinox_layers_may_be_stacked():
    model = randomized(nn.ModuleDict({"layers": nn.ModuleList(nn.Linear(3, 3) for _ in range(3))}))
    layers = eqx.filter_vmap(lambda key: eqx.nn.Linear(3, 3, key=key))(jax.random.split(KEY, 3))
    run = interop.to_optax(
        model,
        optim.Muon([x.weight for x in model.layers]),
        like={"layers": layers},
        stack={"layers": 0},
    )
    np.testing.assert_array_equal(run.params["layers"].weight[1], model.layers[1].weight.detach())
    updates, _ = run.tx.update(run.params, run.opt_state, run.params)
    assert optax.apply_updates(run.params, updates)["layers"].weight.shape == (3, 3, 3)


def test_the_statistics_of_an_equinox_batch_norm_are_no_weights():
    model, net = randomized(nn.BatchNorm1d(3)), eqx.nn.BatchNorm(3, "batch", mode="ema")
    run = interop.to_optax(model, like=net, buffers=small.shapes(mean=(3,), var=(3,)))
    assert len(jax.tree.leaves(run.params)) == 2
    np.testing.assert_array_equal(eqx.combine(run.params, net).weight, model.weight.detach())


def test_a_matrix_of_the_users_own_equinox_module_is_not_guessed():
    class Own(eqx.Module):
        weight: jax.Array

    model, net = nn.Linear(3, 3, bias=False), Own(jnp.ones((3, 3)))
    assert "layout is not known" in small.refusal(lambda: interop.to_optax(model, like=net))
    run = interop.to_optax(model, like=net, layouts={"weight": (1, 0)})
    np.testing.assert_array_equal(run.params.weight, model.weight.detach().T)


def linen_cell(cls):
    def moved(module, carry, x):
        cell = cls(3, **WIDE)
        like = jax.eval_shape(cell.init, KEY, carry, x)
        params = interop.to_optax(module, like=like).params
        return params, cell.apply(params, carry, x)[0]

    return moved


def nnx_cell(cls):
    def moved(module, carry, x):
        cell = in_nnx(module, cls(3, 3, **WIDE, rngs=nnx.Rngs(0)))
        return nnx.state(cell, nnx.Param), cell(carry, x)[0]

    return moved


def equinox_cell(cls):
    def moved(module, carry, x):
        cell = in_equinox(module, cls(3, 3, key=KEY))
        return cell, cell(x, carry[::-1])[::-1] if isinstance(carry, tuple) else cell(x, carry)

    return moved


@pytest.mark.parametrize(
    ("cls", "moved"),
    [
        (nn.LSTMCell, linen_cell(linen.LSTMCell)),
        (nn.LSTMCell, linen_cell(linen.OptimizedLSTMCell)),
        (nn.LSTMCell, nnx_cell(nnx.LSTMCell)),
        (nn.LSTMCell, nnx_cell(nnx.OptimizedLSTMCell)),
        (nn.LSTMCell, equinox_cell(eqx.nn.LSTMCell)),
        (nn.GRUCell, linen_cell(linen.GRUCell)),
        (nn.GRUCell, equinox_cell(eqx.nn.GRUCell)),
    ],
)
def test_a_cell_gives_the_same_output_there_and_back(cls, moved):
    module, other, x = randomized(cls(3, 3)), randomized(cls(3, 3), 1), noise(3)
    carry = (x + 1, x - 1) if cls is nn.LSTMCell else x + 1
    before, wanted = snapshot(module, None), output(module, x, carry)
    flipped = (lambda pair: pair[::-1]) if cls is nn.LSTMCell else (lambda h: h)  # Flax has (c, h).
    params, found = moved(module, flipped(carry), x)
    assert_close(flipped(found), wanted)
    assert snapshot(module, None) == before
    interop.to_torch(params, None, other, None)
    assert_close(output(other, x, carry), wanted)


def test_the_gru_of_nnx_is_refused_unless_the_bias_that_it_lacks_is_zero():
    module, other, x = randomized(nn.GRUCell(3, 3)), randomized(nn.GRUCell(3, 3), 1), noise(3)
    assert "nnx.GRUCell lacks it" in small.refusal(lambda: nnx_cell(nnx.GRUCell)(module, x, x))
    module.bias_hh.data[6:] = 0
    params, found = nnx_cell(nnx.GRUCell)(module, x, x)
    interop.to_torch(params, None, other, None)
    assert_close([found, output(other, x, x)], [output(module, x, x)] * 2)


@pytest.mark.slow
def test_a_deep_bidirectional_lstm_is_a_list_of_cells():
    def layer(inputs):
        cell = lambda: nnx.OptimizedLSTMCell(inputs, 2, **WIDE, rngs=nnx.Rngs(0))  # noqa: E731
        return nnx.Bidirectional(nnx.RNN(cell()), nnx.RNN(cell()))

    module, x = randomized(nn.LSTM(3, 2, 2, batch_first=True, bidirectional=True)), noise(1, 4, 3)
    net = in_nnx(module, nnx.List([layer(3), layer(4)]))
    assert_close(net[1](net[0](x)), output(module, x)[0])


def test_two_biases_cannot_be_trained_as_one():
    model = randomized(nn.ModuleDict({"rnn": nn.LSTM(3, 3)}))
    like = nnx.state(nnx.Dict(rnn=nnx.RNN(nnx.LSTMCell(3, 3, rngs=nnx.Rngs(0)))), nnx.Param)
    optimizer = optim.Adam(model.parameters())
    text = small.refusal(lambda: interop.to_optax(model, optimizer, like=like))
    assert "each takes a full step in PyTorch" in text
    assert "Pass optimizer=None" in text
    assert "hold its sum with bias_hh" in str(interop.to_optax(model, like=like))

    model.rnn.bias_hh_l0.requires_grad_(False)
    for other in (optim.AdamW, optim.Adafactor, torch_ref.Prodigy):
        move = partial(interop.to_optax, model, other(model.parameters()), like=like)
        assert "would see their sum" in small.refusal(move)


@pytest.mark.parametrize("kind", ["LSTMCell", "GRUCell"])
@pytest.mark.slow
def test_a_cell_whose_second_bias_is_frozen_goes_on_and_comes_back(kind):
    def make(seed):
        model = randomized(getattr(nn, kind)(3, 3), seed)
        model.bias_hh.requires_grad_(False)
        return model, optim.Adam(model.parameters(), 0.01)

    def loss(cell, x):
        return sum((y * y).sum() for y in jax.tree.leaves(cell(x, (x, x) if "LSTM" in kind else x)))

    def train(model, optimizer, steps):
        for _ in steps:
            optimizer.zero_grad()
            loss(model, torch.tensor(x)).backward()
            optimizer.step()

    @jax.jit
    def step(cell, state):
        updates, state = run.tx.update(jax.grad(loss)(cell, x), state, cell)
        return optax.apply_updates(cell, updates), state

    stayed, back, x = make(0), make(1), noise(3)
    train(*stayed, range(30))
    run = interop.to_optax(*stayed, like=getattr(eqx.nn, kind)(3, 3, key=KEY))
    cell, state = run.params, run.opt_state
    for _ in range(30):
        cell, state = step(cell, state)
    interop.to_torch(cell, state, *back, tx=run.tx)
    train(*stayed, range(35))
    train(*back, range(5))
    assert_close(output(back[0], x), output(stayed[0], x))


@pytest.mark.slow
def test_a_constant_buffer_may_be_a_frozen_leaf_of_like():
    model = nn.ModuleDict({"embed": nn.Embedding(3, 2, padding_idx=0)})
    model.register_buffer("positions", torch.arange(2.0))
    like = {"embed": eqx.nn.Embedding(3, 2, key=KEY), "positions": jnp.zeros(2)}
    optimizer = optim.AdamW(model.parameters())
    run = interop.to_optax(model, optimizer, like=like)
    params, state = small.go_on(run, range(2))
    interop.to_torch(params, state, model, optimizer, tx=run.tx)
    assert params["positions"].tolist() == model.positions.tolist() == [0, 1]
    assert "no gradient to the row at padding_idx of embed" in str(run)


def test_a_cell_that_keeps_both_biases_trains_as_pytorchs():
    model = randomized(nn.GRUCell(3, 3))
    like = small.shapes(
        dense_i=dict(kernel=(3, 9)), dense_h=dict(kernel=(3, 9)), bias_ih=(9,), bias_hh=(9,)
    )
    run = interop.to_optax(model, optim.Adam(model.parameters()), like=like)
    np.testing.assert_array_equal(run.params["bias_hh"], model.bias_hh.detach())
    assert "sum" not in str(run)


@pytest.mark.parametrize("transpose_kernel", [False, True])
@pytest.mark.slow
def test_conv_transpose_is_told_by_its_shape_or_by_layouts(transpose_kernel):
    def moved(channels, **options):
        module, x = randomized(nn.ConvTranspose2d(2, channels, 3, stride=2)), noise(1, 2, 4, 4)
        net = nnx.ConvTranspose(
            2,
            channels,
            (3, 3),
            2,
            padding="VALID",
            transpose_kernel=transpose_kernel,
            rngs=nnx.Rngs(0),
        )
        found = in_nnx(module, net, **options)(x.transpose(0, 2, 3, 1))
        return np.allclose(found.transpose(0, 3, 1, 2), output(module, x), atol=1e-12)

    assert moved(3)
    assert "layouts=" in small.refusal(lambda: moved(2))
    layout = (2, 3, 1, 0) if transpose_kernel else interop.Layout((2, 3, 0, 1), flip=(2, 3))
    assert moved(2, layouts={"weight": layout})


@pytest.mark.slow
def test_prelu_and_a_layer_norm_over_two_axes_go_on_in_flax():
    model = randomized(nn.Sequential(nn.LayerNorm((2, 3), 1e-6), nn.PReLU()))
    axes, x = dict(reduction_axes=(-2, -1), feature_axes=(-2, -1)), noise(4, 2, 3)
    net = nnx.Sequential(nnx.LayerNorm(6, **axes, rngs=nnx.Rngs(0)), nnx.PReLU())
    dense = linen.Sequential([linen.LayerNorm(**axes), linen.PReLU()])
    optimizer = optim.Adafactor(model.parameters())
    small.train(model, optimizer, None, range(30))
    likes = nnx.state(net), jax.eval_shape(dense.init, KEY, x)
    runs = [interop.to_optax(model, optimizer, like=like) for like in likes]
    small.train(model, optimizer, None, range(30, 60))
    nnx.update(net, small.go_on(runs[0], range(30, 60))[0])
    found = net(x), dense.apply(small.go_on(runs[1], range(30, 60))[0], x)
    assert_close(found, (output(model, x),) * 2)
