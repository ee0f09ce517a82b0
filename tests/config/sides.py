"""What each side's factories make of a config, in a form that can be compared."""

import jax
import numpy as np
import optax
import torch

import optax_ext
import torch_ref

STEPS = 12
_RANDOM = np.random.default_rng(0)
_START = {"kernel": _RANDOM.normal(size=(3, 2)), "bias": _RANDOM.normal(size=2)}
_PUSHES = [{k: _RANDOM.normal(size=v.shape) for k, v in _START.items()} for _ in range(STEPS)]


def in_optax(config):
    return optax_ext.get_optimizer(config), optax_ext.get_schedule(config)


def in_torch(config):
    model = torch.nn.ParameterDict({k: torch.tensor(v) for k, v in _START.items()})
    optimizer = torch_ref.get_optimizer(model, config)
    return model, optimizer, torch_ref.get_scheduler(optimizer, config)


def optax_travel(tx, schedule=None):
    """How far each weight moves in a few steps. Needs x64."""

    @jax.jit
    def step(params, state, push):
        def grad_fn(params):
            return optax.tree.add(params, push)

        updates, state = tx.update(grad_fn(params), state, params, grad_fn=grad_fn)
        return optax.apply_updates(params, updates), state

    params, state = _START, tx.init(_START)
    for push in _PUSHES:
        params, state = step(params, state, push)
    return np.concatenate([np.ravel(params[k] - _START[k]) for k in _START])


def torch_travel(model, optimizer, scheduler):
    for push in _PUSHES:

        def closure(push=push):
            for key, param in model.items():
                param.grad = param.detach() + torch.tensor(push[key])

        closure()
        optimizer.step(closure) if isinstance(optimizer, torch_ref.SAM) else optimizer.step()
        scheduler.step()
    return np.concatenate([np.ravel(model[k].detach().numpy() - _START[k]) for k in _START])
