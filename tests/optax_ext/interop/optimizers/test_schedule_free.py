"""A schedule-free run moves in either mode, and Optax always has the weights of train mode."""

import copy

import jax
import numpy as np
import pytest
import schedulefree
import torch

import optax_ext
import torch_ref
from optax_ext import interop
from tests.optax_ext.interop import small
from tests.optax_ext.interop.network import error, snapshot, weights


def trained(kind=torch_ref.AdamWScheduleFree, steps=6, mode="train", **linear):
    model = small.linear(seed=steps, **linear)
    optimizer = kind(model.parameters(), lr=0.05, weight_decay=0.1, warmup_steps=8)
    optimizer.train()
    small.train(model, optimizer, None, range(steps))
    getattr(optimizer, mode)()
    return model, optimizer


def as_weights(params):
    return {"weight": np.asarray(params["kernel"]).T, "bias": np.asarray(params["bias"])}


@pytest.mark.parametrize(
    ("kind", "source_mode", "target_mode"),
    [
        (schedulefree.AdamWScheduleFree, "eval", "eval"),
        (torch_ref.SGDScheduleFree, "eval", "train"),
        (torch_ref.AdamWScheduleFree, "train", "eval"),
    ],
)
def test_a_run_moves_in_either_mode(kind, source_mode, target_mode, x64):
    model, optimizer = stayed = trained(kind, mode=source_mode)
    before, start, trial = snapshot(*stayed), weights(model), "torch_ref" not in kind.__module__
    run = interop.to_optax(*stayed, like=small.like(), trial=trial)
    assert snapshot(*stayed) == before

    params, state = small.go_on(run, range(6, 12))
    optimizer.train()
    small.train(*stayed, None, range(6, 12))
    assert error(as_weights(params), weights(model), start) < 1e-12
    optimizer.eval()
    averaged = optax_ext.schedule_free_eval_params(state, params)
    assert error(as_weights(averaged), weights(model), start) < 1e-12

    back = trained(kind, steps=2, mode=target_mode)
    interop.to_torch(params, state, *back, tx=run.tx, trial=trial)
    getattr(optimizer, target_mode)()
    assert error(weights(back[0]), weights(model), start) < 1e-12
    for objects in stayed, back:
        objects[1].train()
        small.train(*objects, None, range(12, 15))
    assert error(weights(back[0]), weights(model), start) < 1e-12


def test_bfloat16_weights_and_their_residual_move_in_eval_mode():
    stayed, back = (trained(steps=n, mode="eval", dtype=torch.bfloat16) for n in (6, 0))
    run = interop.to_optax(*stayed, trial=False)
    interop.to_torch(run.params, run.opt_state, *back, tx=run.tx, trial=False)
    model, optimizer = stayed
    optimizer.train()
    residual = optimizer.state[model.weight]["residual"]
    assert residual.any()
    np.testing.assert_array_equal(run.opt_state.residual["weight"], residual)
    np.testing.assert_array_equal(np.float32(run.params["weight"]), weights(model, float)["weight"])
    optimizer.eval()
    assert snapshot(back[0], None) == snapshot(model, None)
    assert torch.equal(back[1].state[back[0].weight]["residual"], residual)

    source = trained(schedulefree.AdamWScheduleFree, 0, dtype=torch.bfloat16)
    move = lambda: interop.to_torch(run.params, run.opt_state, *source, tx=run.tx)  # noqa: E731
    assert "no place for residual" in small.refusal(move, *source)


@pytest.mark.slow
@pytest.mark.parametrize("steps", [0, 3])
def test_a_run_that_began_in_optax_moves_to_a_new_optimizer(steps, x64):
    tx = optax_ext.schedule_free_adamw(0.05, weight_decay=0.1, warmup_steps=8)
    model = small.linear(seed=steps)
    params = jax.device_put(weights(model))
    run = interop.Run(params=params, tx=tx, opt_state=tx.init(params), buffers={}, step=0)
    optimizer = schedulefree.AdamWScheduleFree(
        model.parameters(), lr=0.05, weight_decay=0.1, warmup_steps=8
    )
    interop.to_torch(*small.go_on(run, range(steps)), model, optimizer, tx=tx)
    optimizer.train()
    small.train(model, optimizer, None, range(steps, 6))
    assert error(weights(model), small.go_on(run, range(6))[0], params) < 1e-12


def test_groups_whose_rates_were_once_different_keep_their_own_averages(x64):
    model = small.linear()
    groups = [{"params": [model.weight]}, {"params": [model.bias], "lr": 0.3}]
    optimizer = torch_ref.SGDScheduleFree(groups, lr=0.1)
    optimizer.train()
    for rate in 0.02, 0.1:
        small.train(model, optimizer, None, range(2))
        optimizer.param_groups[1]["lr"] = rate
    run = interop.to_optax(model, optimizer, trial=False)
    assert small.drift(run, model, optimizer, None, range(4)) < 1e-12


def test_weights_whose_mode_is_unclear_are_refused(x64):
    model, optimizer = trained(schedulefree.SGDScheduleFree)
    model.extra = copy.deepcopy(model.bias)
    optimizer.add_param_group({"params": [model.extra]})
    model.bias.requires_grad_(False)
    text = small.refusal(lambda: interop.to_optax(model, optimizer), model, optimizer)
    assert "group 1 is not in the mode of group 0" in text
    assert "group 0 has a parameter that was frozen after it had been trained" in text
