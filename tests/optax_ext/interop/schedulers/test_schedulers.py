"""The schedule goes on from where it stands, or the move is refused."""

from functools import partial

import jax
import optax
import pytest
from torch.optim import lr_scheduler as lr

import torch_ref
from tests.optax_ext.interop import setups, small
from tests.optax_ext.interop.moves import decay, make, to_optax, to_torch
from tests.optax_ext.interop.network import snapshot

pytestmark = pytest.mark.usefixtures("x64")


def test_before_the_first_step_it_converts_the_recipe():
    objects = make(partial(lr.OneCycleLR, max_lr=0.1, total_steps=23, three_phase=True))
    run = to_optax(objects, trial=True)
    fresh = jax.tree.map(lambda a, b: bool((a == b).all()), run.opt_state, run.tx.init(run.params))
    assert jax.tree.all(fresh)
    before = snapshot(*objects)
    to_torch(run.params, run.opt_state, objects, tx=run.tx, trial=True)
    assert snapshot(*objects) == before
    assert small.drift(run, *objects, range(23)) < 1e-12


@pytest.mark.parametrize(("skipped", "early"), [(3, 0), (0, 2)])
def test_a_scheduler_ahead_of_the_optimizer_or_behind_it(skipped, early):
    """A GradScaler skips steps of the optimizer alone. A scheduler may also be made late."""
    model, optimizer, scheduler = objects = make()
    small.train(model, optimizer, None, range(early))
    small.train(*objects, range(8))
    for _ in range(skipped):
        scheduler.step()
    run, back = to_optax(objects, steps_per_epoch=None, trial=True), make(seed=1)
    to_torch(run.params, run.opt_state, back, tx=run.tx, trial=bool(skipped))
    assert snapshot(*back) == snapshot(*objects)
    assert small.drift(run, *objects, range(8, 16)) < 1e-12


def test_a_scheduler_that_steps_once_per_epoch_must_be_declared():
    objects = make()
    small.train(*objects, range(10), every=4)
    text = small.refusal(lambda: to_optax(objects, steps_per_epoch=None), *objects)
    assert "pass steps_per_epoch" in text
    run, back = to_optax(objects, steps_per_epoch=4), make(seed=1)
    to_torch(run.params, run.opt_state, back, steps_per_epoch=4, tx=run.tx, trial=True)
    assert snapshot(*back) == snapshot(*objects)
    assert small.drift(run, *objects, range(10, 21), every=4) < 1e-12


@pytest.mark.parametrize("step", [None, 8])
def test_a_scheduler_that_is_due_at_the_end_of_an_epoch_must_be_stepped(step):
    model, optimizer, scheduler = objects = make()
    small.train(*objects, range(7), every=4)
    small.train(model, optimizer, None, range(7, 8))
    text = small.refusal(lambda: to_optax(objects, steps_per_epoch=4, step=step), *objects)
    assert "call scheduler.step() first" in text
    scheduler.step()
    run = to_optax(objects, steps_per_epoch=4, step=step)
    assert small.drift(run, *objects, range(8, 17), every=4) < 1e-12


def test_step_places_an_optimizer_without_a_count_inside_its_epoch():
    objects = make(optimizer=torch_ref.Lion)
    small.train(*objects, range(10), every=4)
    assert "step=3 means 0" in small.refusal(lambda: to_optax(objects, steps_per_epoch=4, step=3))
    run = to_optax(objects, steps_per_epoch=4, step=10)
    assert small.drift(run, *objects, range(10, 21), every=4) < 1e-12


def test_an_optax_schedule_stands_in_for_an_unknown_scheduler():
    linear = partial(lr.LambdaLR, lr_lambda=lambda t: 1 - t / 40)
    objects, schedule = make(linear), optax.linear_schedule(0.01, 0.0, 40)
    small.train(*objects, range(8))
    assert "LambdaLR has no Optax equivalent; pass total_steps" in small.refusal(
        lambda: to_optax(objects)
    )
    wrong = optax.linear_schedule(0.01, 0.0, 50)
    assert "the schedule gives 0.0084 at 8" in small.refusal(
        lambda: to_optax(objects, scheduler=wrong)
    )

    run = to_optax(objects, scheduler=schedule)
    for stand_in in ({"total_steps": 40}, {"scheduler": schedule}):
        back = make(linear)
        to_torch(run.params, run.opt_state, back, **stand_in, tx=run.tx)
        assert back[1].param_groups[0]["lr"] == pytest.approx(0.008, rel=1e-14)
    assert small.drift(run, *objects, range(8, 16)) < 1e-12


def test_optax_schedules_for_two_rates_and_no_step_count():
    model = small.linear()
    optimizer = torch_ref.Lion([{"params": [model.weight]}, {"params": [model.bias], "lr": 0.01}])
    objects = model, optimizer, decay(optimizer)
    small.train(*objects, range(5))
    schedules = [optax.exponential_decay(rate, 1, 0.9) for rate in (1e-4, 0.01)]
    for given, problem in [
        (schedules[0], "pass a schedule for each"),
        (schedules[:1], "must hold 2 schedules"),
        (schedules, "does not count its steps"),
    ]:
        assert problem in small.refusal(partial(to_optax, objects, scheduler=given))
    assert (
        small.drift(to_optax(objects, scheduler=schedules, step=5), *objects, range(5, 9)) < 1e-12
    )


def test_an_optax_schedule_cannot_stand_in_for_cycled_momentum():
    objects = make(partial(lr.CyclicLR, base_lr=0.01, max_lr=0.1))
    text = small.refusal(lambda: to_optax(objects, scheduler=optax.constant_schedule(0.01)))
    assert "momentum is cycled" in text


class Halved(lr.StepLR):
    def get_lr(self):
        return [rate / 2 for rate in super().get_lr()]


@pytest.mark.parametrize(
    ("scheduler", "problem"),
    [
        (lambda o: decay(o) and None, "a scheduler has set this optimizer's rate"),
        (lambda o: make()[2], "another optimizer"),
        (lambda o: lr.ConstantLR(o) and decay(o), "second scheduler"),
        (lambda o: lr.ChainedScheduler([decay(o)]), "ChainedScheduler has no Optax equivalent"),
        (partial(Halved, step_size=2), "Halved overrides get_lr"),
        (partial(lr.CyclicLR, base_lr=0.1, max_lr=1, scale_fn=abs), "scale_fn"),
        (
            lambda o: lr.SequentialLR(o, [decay(o), lr.CyclicLR(o, 0.01, 1)], [3]),
            "cycles the momentum",
        ),
    ],
)
def test_refused_schedulers(scheduler, problem):
    objects = make(scheduler)
    assert problem in small.refusal(lambda: to_optax(objects), *objects[:2])


@pytest.mark.parametrize(
    "scheduler",
    [
        setups.warm_cosine,
        partial(lr.CosineAnnealingWarmRestarts, T_0=2, T_mult=2),
        partial(lr.OneCycleLR, max_lr=0.1, total_steps=30),
        partial(lr.LinearLR, total_iters=9),
    ],
)
def test_to_torch_winds_a_scheduler_back(scheduler):
    objects = make(scheduler)
    small.train(*objects, range(3))
    run, before = to_optax(objects), snapshot(*objects)
    small.train(*objects, range(3, 12))
    to_torch(run.params, run.opt_state, objects, tx=run.tx)
    after = snapshot(*objects)
    differing = {key[-1] for key in before | after if before.get(key) != after.get(key)}
    assert differing <= {0}  # The last rate of a stage that has not begun.

    again = make(scheduler)
    small.train(*again, range(15))
    small.train(*objects, range(3, 15))
    assert snapshot(*objects[:2]) == snapshot(*again[:2])


def test_to_torch_past_the_end_of_a_scheduler_changes_nothing():
    objects, short = make(), make(partial(lr.OneCycleLR, max_lr=0.1, total_steps=5), seed=1)
    small.train(*objects, range(8))
    run = to_optax(objects)
    text = small.refusal(lambda: to_torch(run.params, run.opt_state, short, tx=run.tx), *short)
    assert "the scheduler cannot go to 8" in text
