"""A recurrent tagger: an LSTM in NNX, and a GRU in Linen, in Equinox and as plain functions."""

import equinox as eqx
import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import torch
from flax import nnx
from torch import nn
from torch.nn import functional

WIDTH = 6


class Net(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.embed = nn.Embedding(9, 4, padding_idx=0)
        self.rnn, self.head = kind(4, WIDTH, batch_first=True), nn.Linear(WIDTH, 2)

    def forward(self, ids):
        return self.head(self.rnn(self.embed(ids))[0].mean(1))


def arguments(kind, model, parts, faults, seed, **naming):
    """`parts` gives a model's table of embeddings, its recurrence and its head."""

    def jax_loss(model, batch):
        (table, rnn, head), (ids, targets) = parts(model), batch
        x = table[ids] if "padding_idx" in faults else table[ids] * (ids != 0)[..., None]
        states = rnn(x)
        errors = head(states.sum(1) if "sum" in faults else states.mean(1)) - targets
        return jnp.mean(errors**2) * (0.5 if "half" in faults else 1)

    rng = np.random.default_rng(seed)
    ids = rng.integers(1, 9, (3, 5))
    ids[0, -1] = 0
    torch.manual_seed(seed)
    return dict(
        torch_model=Net(kind),
        jax_model=model,
        batches=[(torch.tensor(ids), torch.tensor(rng.normal(size=(3, 2))).float())],
        torch_loss=lambda net, batch: functional.mse_loss(net(batch[0]), batch[1]),
        jax_loss=jax_loss,
        **naming,
    )


class NnxNet(nnx.Module):
    def __init__(self, faults, rngs):
        activation = jax.nn.relu if "cell activation" in faults else jnp.tanh
        cell = nnx.OptimizedLSTMCell(4, WIDTH, activation_fn=activation, rngs=rngs)
        self.embed, self.rnn = nnx.Embed(9, 4, rngs=rngs), nnx.RNN(cell, rngs=rngs)
        self.head = nnx.Linear(WIDTH, 2, rngs=rngs)


def nnx_port(*faults, seed=0):
    def parts(model):
        return model.embed.embedding[...], model.rnn, model.head

    return arguments(nn.LSTM, NnxNet(faults, nnx.Rngs(seed)), parts, faults, seed)


def linen_port(*faults, seed=0):
    rnn, head = linen.RNN(linen.GRUCell(WIDTH), reverse="reversed" in faults), linen.Dense(2)
    params = {
        "embed": {"embedding": jnp.zeros((9, 4))},
        "rnn": jax.eval_shape(rnn.init, jax.random.key(0), jnp.zeros((3, 5, 4)))["params"],
        "head": jax.eval_shape(head.init, jax.random.key(0), jnp.zeros(WIDTH))["params"],
    }

    def parts(p):
        return (
            p["embed"]["embedding"],
            lambda x: rnn.apply({"params": p["rnn"]}, x),
            lambda x: head.apply({"params": p["head"]}, x),
        )

    return arguments(nn.GRU, params, parts, faults, seed)


class EquinoxNet(eqx.Module):
    embed: eqx.nn.Embedding
    rnn: eqx.nn.GRUCell
    head: eqx.nn.Linear


def over_time(cell, start, x):
    return jax.lax.scan(lambda h, x: (new := cell(x, h), new), start, x)[1]


def equinox_port(*faults, seed=0):
    key = jax.random.key(seed)
    layers = eqx.nn.Embedding(9, 4, key=key), eqx.nn.GRUCell(4, WIDTH, key=key)

    def parts(model):
        rnn = jax.vmap(lambda x: over_time(model.rnn, jnp.zeros(WIDTH), x))
        return model.embed.weight, rnn, jax.vmap(model.head)

    model = EquinoxNet(*layers, eqx.nn.Linear(WIDTH, 2, key=key))
    return arguments(nn.GRU, model, parts, faults, seed)


def plain_port(*faults, seed=0):
    """An LSTM whose weights have PyTorch's own names and shapes."""

    def parts(p):
        def cell(carry, x):
            gates = x @ p["rnn.weight_ih_l0"].T + carry[0] @ p["rnn.weight_hh_l0"].T
            i, f, g, o = jnp.split(gates + p["rnn.bias_ih_l0"] + p["rnn.bias_hh_l0"], 4, -1)
            f, g = (g, f) if "gates" in faults else (f + ("forget" in faults), g)
            c = jax.nn.sigmoid(f) * carry[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
            return (h := jax.nn.sigmoid(o) * jnp.tanh(c), c), h

        def rnn(x):
            return jax.lax.scan(cell, (jnp.zeros((3, WIDTH)),) * 2, x.swapaxes(0, 1))[1].swapaxes(
                0, 1
            )

        return p["embed.weight"], rnn, lambda x: x @ p["head.weight"].T + p["head.bias"]

    params = {name: np.zeros(p.shape, "float32") for name, p in Net(nn.LSTM).named_parameters()}
    return arguments(nn.LSTM, params, parts, faults, seed)
