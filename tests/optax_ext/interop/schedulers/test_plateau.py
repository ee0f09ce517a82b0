"""ReduceLROnPlateau is moved both ways with its state."""

import math
from functools import partial
from types import SimpleNamespace

import jax
import pytest
import torch
from torch.optim import lr_scheduler as lr

import optax_ext
from optax_ext import torch_optim
from tests.optax_ext.interop import network as net
from tests.optax_ext.interop import small
from tests.optax_ext.interop.moves import decay, make, to_optax, to_torch, two_rates
from tests.optax_ext.interop.setups import SETUPS

pytestmark = pytest.mark.usefixtures("x64")

plateau = partial(lr.ReduceLROnPlateau, factor=0.5, patience=1, cooldown=1)
report = jax.jit(torch_optim.report_metric)


def metric(step):
    return 2 + math.exp(-step / 8) + 0.05 * math.sin(step)


def rates(objects):
    return [group["lr"] for group in objects[1].param_groups]


def stall(objects, reports):
    for _ in range(reports):
        small.train(*objects[:2], None, range(2))
        objects[2].step(1.0)


@pytest.mark.parametrize(
    "name",
    [
        "torch_optim.adafactor",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("prodigy", "xadam", "sophia_g")),
    ],
)
def test_a_moved_run_goes_on_with_cuts_on_both_sides_and_comes_back(name):
    def train_torch(objects, steps):
        for step in steps:
            net.train_torch(*objects[:2], SimpleNamespace(step=lambda: None), [step])
            if step % 3 == 2:
                objects[2].step(metric(step))

    floors = 0.0 if name == "prodigy" else [0.0, 1e-3]
    setup = SETUPS[name]._replace(scheduler=partial(plateau, threshold=0.1, min_lr=floors))
    model, _, scheduler = stayed = setup.make()
    back = setup.make(seed=1)
    train_torch(stayed, range(30))
    before, start, moved_at = net.snapshot(*stayed), net.weights(model), rates(stayed)
    assert moved_at[0] < rates(back)[0]

    run = to_optax(stayed, like=net.abstract()[1], trial=name == "prodigy")
    to_torch(run.params, run.opt_state, back, tx=run.tx, trial=name == "prodigy")
    assert net.snapshot(*back) == net.snapshot(*stayed) == before

    train_torch(stayed, range(30, 60))
    assert rates(stayed)[0] < moved_at[0]
    params, state = run.params, run.opt_state
    for first in range(30, 60, 3):
        epoch = range(first, first + 3)
        params, state = net.train_flax(run.tx, params, state, epoch, hessian=name == "sophia_g")
        state = report(state, metric(first + 2))
    error = net.error(net.as_weights(params), net.weights(model), start)
    print(f"{name} on a plateau: {error:.0e}")
    assert error <= 1e-9

    to_torch(params, state, back, tx=run.tx)
    assert back[2].state_dict() == scheduler.state_dict()
    assert rates(back) == rates(stayed)


def plain_sgd(params, lr):
    """It has no state to show which group a plateau belongs to."""
    return torch.optim.SGD([{"params": [p]} for p in params], lr)


@pytest.mark.parametrize("optimizer", [two_rates, plain_sgd])
@pytest.mark.parametrize("floors", [pytest.param(0.0, marks=pytest.mark.slow), [0.004, 0.002]])
def test_each_group_keeps_its_floor_through_a_saved_run(optimizer, floors, tmp_path):
    objects, back = (make(partial(plateau, min_lr=floors), optimizer) for _ in range(2))
    stall(objects, 4)
    to_optax(objects, trial=True).save(tmp_path / "run")
    run = optax_ext.load_run(tmp_path / "run")
    assert "under reduce_lr_on_plateau(factor=0.5, patience=1, cooldown=1" in str(run)
    params, state = small.go_on(run, range(12), value=1.0)
    for step in range(12):
        small.train(*objects[:2], None, [step])
        objects[2].step(1.0)
    to_torch(params, state, back, tx=run.tx, trial=optimizer is two_rates)
    assert back[2].state_dict() == objects[2].state_dict()
    assert rates(back) == rates(objects)
    torch.testing.assert_close(back[0].weight, objects[0].weight, rtol=1e-12, atol=0)


def test_in_float32_the_rate_comes_back_with_all_its_digits():
    def build():
        model = small.linear(dtype=torch.float32)
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        return model, optimizer, plateau(optimizer, mode="max", factor=0.3)

    objects, back = build(), build()
    stall(objects, 3)
    with jax.enable_x64(False):
        run = to_optax(objects)
        state = run.opt_state
        for _ in range(6):
            state = report(state, 1.0)
            objects[2].step(1.0)
        to_torch(run.params, state, back, tx=run.tx)
    assert net.snapshot(*back) == net.snapshot(*objects)


@pytest.mark.parametrize(
    ("there", "back", "problem"),
    [
        (plateau, partial(plateau, patience=2), "holds patience=1, but the scheduler has 2"),
        (plateau, partial(plateau, mode="max"), "holds mode=min, but the scheduler has max"),
        (plateau, decay, "cuts its rate on a plateau; pass a ReduceLROnPlateau"),
        (decay, plateau, "no state of torch_optim.reduce_lr_on_plateau"),
    ],
)
def test_another_scheduler_is_refused(there, back, problem):
    run, back = to_optax(make(there)), make(back)
    assert problem in small.refusal(
        lambda: to_torch(run.params, run.opt_state, back, tx=run.tx), *back
    )


def test_a_subclass_that_cuts_otherwise_is_refused():
    class Restarting(lr.ReduceLROnPlateau):
        def step(self, metrics):
            super().step(-metrics)

    assert "overrides step" in small.refusal(lambda: to_optax(make(Restarting)))


@pytest.mark.parametrize("warm_up", ["a scheduler", "by hand", "by hand, before a report"])
def test_a_rate_that_something_else_has_set_is_refused_unless_that_is_over(warm_up):
    objects = make(plateau)
    if warm_up == "a scheduler":
        lr.LinearLR(objects[1])
    else:
        objects[1].param_groups[0]["lr"] = 0.003
        stall(objects, int("report" in warm_up))
    assert "pass check_rates=False" in small.refusal(lambda: to_optax(objects), *objects)
    run = to_optax(objects, check_rates=False)
    assert small.drift(run, *objects[:2], None, range(3)) < 1e-12


@pytest.mark.parametrize("floor", [0.0, 0.006])
def test_a_frozen_group_gets_the_cuts_of_the_others(floor):
    objects, back = (make(partial(plateau, min_lr=floor), two_rates) for _ in range(2))
    for model, *_ in (objects, back):
        model.bias.requires_grad_(False)
    stall(objects, 3)
    run = to_optax(objects)
    move = partial(to_torch, run.params, run.opt_state, back, tx=run.tx)
    assert "pass a ReduceLROnPlateau" in small.refusal(partial(move, scheduler=None), *back)
    if floor:
        assert "pass check_rates=False" in small.refusal(move, *back)
    move(check_rates=not floor)
    assert rates(back) == ([0.006, 0.03] if floor else rates(objects))
