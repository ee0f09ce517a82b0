"""A model of two leaves with given gradients, for all that does not need a real network."""

import jax
import numpy as np
import optax
import pytest
import torch
from torch import nn

from tests.optax_ext.interop.network import error, snapshot, weights


def linear(inputs=3, outputs=3, dtype=torch.float64, seed=0):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return nn.Linear(inputs, outputs, dtype=dtype)


def like(inputs=3, outputs=3):
    return shapes(kernel=(inputs, outputs), bias=(outputs,))


def shapes(**leaves):
    return {
        name: shapes(**x) if isinstance(x, dict) else jax.ShapeDtypeStruct(x, np.float32)
        for name, x in leaves.items()
    }


def gradient(p, step):
    """Entry by entry, so it is the same in any layout. It serves tensors and arrays."""
    return p * p * p + (step % 3 - 0.7) * p + 0.1


def train(model, optimizer, scheduler, steps, every=1):
    for step in steps:
        for p in model.parameters():
            p.grad = gradient(p.detach(), step) if p.requires_grad else None
        optimizer.step()
        if scheduler is not None and (step + 1) % every == 0:
            scheduler.step()


def go_on(run, steps, state=None, **extra):
    @jax.jit
    def advance(params, state, step):
        grads = jax.tree.map(lambda p: gradient(p, step).astype(p.dtype), params)
        updates, state = run.tx.update(grads, state, params, **extra)
        return optax.apply_updates(params, updates), state

    params, state = run.params, run.opt_state if state is None else state
    for step in steps:
        params, state = advance(params, state, step)
    return params, state


def drift(run, model, optimizer, scheduler, steps, every=1):
    """How far a run by PyTorch's names, or a moved `linear`, strays from PyTorch's."""
    start = weights(model)
    train(model, optimizer, scheduler, steps, every)
    params, _ = go_on(run, steps)
    if "kernel" in params:
        params = {"weight": params["kernel"].T, "bias": params["bias"]}
    return error(jax.tree.map(np.asarray, params), weights(model), start)


def refusal(move, *objects):
    """The problems listed by a move that must fail, and must leave PyTorch's objects alone."""
    before = snapshot(*objects) if objects else None
    with pytest.raises(ValueError, match="nothing was changed") as caught:
        move()
    assert not objects or snapshot(*objects) == before
    return str(caught.value)
