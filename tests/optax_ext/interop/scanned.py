"""A network with a list of layers in PyTorch, and the same scanned in NNX."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from flax import nnx
from torch import nn

import optax_ext

DEPTH, WIDTH, HIDDEN = 3, 3, 5  # As deep as wide, so that no shape tells the axis of the layers.
STACK = {"layers": 0}


class TorchBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.ln1 = nn.LayerNorm(WIDTH, eps=1e-6)
        self.up = nn.Linear(WIDTH, HIDDEN)
        self.down = nn.Linear(HIDDEN, WIDTH, bias=False)

    def forward(self, x):
        return x + self.down(torch.tanh(self.up(self.ln1(x))))


class TorchNet(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        self.layers = nn.ModuleList(TorchBlock() for _ in range(DEPTH))
        self.head = nn.Linear(WIDTH, 2, bias=False)
        self.double()
        generator = torch.Generator().manual_seed(seed)
        for param in self.parameters():
            nn.init.normal_(param, std=0.5, generator=generator)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


class FlaxBlock(nnx.Module):
    def __init__(self, rngs):
        self.ln1 = nnx.LayerNorm(WIDTH, use_fast_variance=False, rngs=rngs)
        self.up = nnx.Linear(WIDTH, HIDDEN, rngs=rngs)
        self.down = nnx.Linear(HIDDEN, WIDTH, use_bias=False, rngs=rngs)

    def __call__(self, x):
        return x + self.down(jnp.tanh(self.up(self.ln1(x))))


class FlaxNet(nnx.Module):
    def __init__(self, rngs, axis):
        self.axis = axis
        keys = jax.random.split(rngs(), DEPTH)
        self.layers = nnx.vmap(lambda key: FlaxBlock(nnx.Rngs(key)), out_axes=axis)(keys)
        self.head = nnx.Linear(WIDTH, 2, use_bias=False, rngs=rngs)

    def __call__(self, x):
        axes = dict(in_axes=(nnx.Carry, self.axis), out_axes=nnx.Carry)
        return self.head(nnx.scan(lambda x, layer: layer(x), **axes)(x, self.layers))


@functools.cache
def abstract(axis=0):
    """The graph and the parameters' shapes."""
    return nnx.split(nnx.eval_shape(lambda: FlaxNet(nnx.Rngs(0), axis)))


def batch(step):
    x = np.random.default_rng(step).normal(size=(8, WIDTH))
    return x, np.sin(x[:, :2] * x[:, 1:3])


def train_torch(model, optimizers, schedulers, steps):
    for step in steps:
        x, y = map(torch.as_tensor, batch(step))

        def closure(x=x, y=y):
            (model(x) - y).square().mean().backward()

        model.zero_grad()
        closure()
        for optimizer in optimizers:
            if hasattr(optimizer, "update_hessian") and step % 4 == 0:
                optimizer.update_hessian()
            optimizer.step(*[closure] * hasattr(optimizer, "base_optimizer"))
        for scheduler in filter(None, schedulers):
            scheduler.step()


@functools.partial(jax.jit, static_argnums=0)
def gradient(axis, params, x, y):
    return jax.grad(lambda p: jnp.mean((nnx.merge(abstract(axis)[0], p)(x) - y) ** 2))(params)


def train_flax(run, steps, *, axis=0, hessian=False):
    @jax.jit
    def advance(params, state, grads, data):
        grad_fn = lambda point: gradient(axis, point, *data)  # noqa: E731
        updates, state = run.tx.update(grads, state, params, grad_fn=grad_fn)
        return optax.apply_updates(params, updates), state

    refresh = jax.jit(lambda s, g: optax_ext.update_hessian(s, jax.tree.map(jnp.square, g)))
    params, state = run.params, run.opt_state
    for step in steps:
        grads = gradient(axis, params, *batch(step))
        if hessian and step % 4 == 0:
            state = refresh(state, grads)
        params, state = advance(params, state, grads, batch(step))
    return params, state


def as_weights(params, axis=0):
    """Flax's parameters in PyTorch's layout, written out here so as not to depend on interop."""
    p = jax.tree.map(np.asarray, nnx.to_pure_dict(params))
    weights = {"head.weight": p["head"]["kernel"].T}
    for module, leaves in p["layers"].items():
        for leaf, stacked in leaves.items():
            for index, layer in enumerate(np.moveaxis(stacked, axis, 0)):
                weights[f"layers.{index}.{module}.{'bias' if leaf == 'bias' else 'weight'}"] = (
                    layer.T
                )
    return weights
