"""Runs of the small model that many tests move, and short forms of the two calls."""

from functools import partial

import jax
import jax.numpy as jnp
import torch
from torch import nn, optim
from torch.optim import lr_scheduler as lr

from optax_ext import interop
from tests.optax_ext.interop import small
from tests.optax_ext.interop.network import weights

decay = partial(lr.ExponentialLR, gamma=0.9)


def make(scheduler=decay, optimizer=torch.optim.Adam, seed=0):
    model = small.linear(seed=seed)
    optimizer = optimizer(model.parameters(), lr=0.01)
    return model, optimizer, scheduler(optimizer)


def usual(objects):
    """The trial is most of a small move's cost, so the tests that bear on it ask for it."""
    return {"scheduler": objects[2], "steps_per_epoch": 1, "trial": False}


def to_optax(objects, **options):
    return interop.to_optax(*objects[:2], **usual(objects) | options)


def to_torch(params, state, objects, **options):
    interop.to_torch(params, state, *objects[:2], **usual(objects) | options)


def two_rates(params, lr, second=0.03):
    weight, bias = params
    return torch.optim.AdamW([{"params": [weight]}, {"params": [bias], "lr": second}], lr)


def trained(make, steps=4, seed=0, second=None, **linear):
    model = small.linear(seed=seed, **linear)
    optimizer = make([{"params": [model.weight]}, {"params": [model.bias], **(second or {})}])
    small.train(model, optimizer, None, range(steps))
    return model, optimizer


def native(tx, steps=4):
    """A run that began in Flax."""
    params = jax.tree.map(jnp.asarray, weights(small.linear(seed=5)))
    params = {"kernel": params["weight"], "bias": params["bias"]}
    run = interop.Run(params=params, tx=tx, opt_state=tx.init(params), buffers={}, step=0)
    return run, *small.go_on(run, range(steps))


def channels_last(optimizer, seed):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = nn.Conv2d(4, 8, 3).to(memory_format=torch.channels_last)
    return model, optimizer(model.parameters(), fused=True)


def mixed_adafactor(**options):
    model = nn.Sequential(*(small.linear(dtype=d) for d in (torch.bfloat16, torch.float32)))
    return model, optim.Adafactor(model.parameters(), **options)
