"""The schedulers that transformers makes are recognised, and checked against their twins."""

from functools import partial, wraps

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler as lr
from transformers import optimization as hf

import torch_ref
from tests.optax_ext.interop import small
from tests.optax_ext.interop.moves import make, to_optax, to_torch, two_rates
from tests.optax_ext.interop.network import snapshot

pytestmark = pytest.mark.usefixtures("x64")

LENGTHS = dict(num_warmup_steps=7, num_training_steps=50)
linear = partial(hf.get_linear_schedule_with_warmup, **LENGTHS)
with_floor = partial(hf.get_cosine_with_min_lr_schedule_with_warmup_lr_rate, **LENGTHS)
SCHEDULERS = {
    "constant": hf.get_constant_schedule,
    "constant_with_warmup": partial(hf.get_constant_schedule_with_warmup, num_warmup_steps=40),
    "linear": partial(linear, num_warmup_steps=0.15 * 50, num_training_steps=np.int64(50)),
    "cosine": partial(hf.get_cosine_schedule_with_warmup, **LENGTHS, num_cycles=1.25),
    "cosine_with_restarts": partial(
        hf.get_cosine_with_hard_restarts_schedule_with_warmup, **LENGTHS, num_cycles=3
    ),
    "polynomial": partial(
        hf.get_polynomial_decay_schedule_with_warmup, **LENGTHS, lr_end=1e-3, power=2.0
    ),
    "inverse_sqrt": partial(hf.get_inverse_sqrt_schedule, num_warmup_steps=7, timescale=11),
    "cosine_with_min_lr": partial(
        hf.get_cosine_with_min_lr_schedule_with_warmup, **LENGTHS, min_lr=1e-3
    ),
    "cosine_warmup_with_min_lr": partial(with_floor, min_lr_rate=0.2, warmup_lr_rate=0.1),
    "warmup_stable_decay": partial(
        hf.get_wsd_schedule, **LENGTHS, num_decay_steps=15, decay_type="1-sqrt", min_lr_ratio=0.1
    ),
}


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_moved_schedule_goes_on_past_its_end_and_comes_back(name):
    objects, back = (make(SCHEDULERS[name], two_rates, seed) for seed in range(2))
    small.train(*objects, range(30))
    run = to_optax(objects)
    assert f"get_scheduler('{name}', 0.03" in str(run)
    to_torch(run.params, run.opt_state, back, tx=run.tx)
    assert snapshot(*back) == snapshot(*objects)
    assert small.drift(run, *objects, range(30, 60)) < 1e-12


def test_every_schedule_of_the_step_is_tested():
    by_metric = {"reduce_lr_on_plateau", "greedy"}
    assert {kind.value for kind in hf.TYPE_TO_SCHEDULER_FUNCTION} - by_metric == set(SCHEDULERS)


@pytest.mark.parametrize(
    ("scheduler", "optimizer"),
    [
        (linear, torch_ref.Lion),
        (SCHEDULERS["polynomial"], partial(two_rates, second=0.0)),
        (partial(with_floor, min_lr=1e-3), torch.optim.Adam),
        (lambda o: lr.SequentialLR(o, [lr.ConstantLR(o), linear(o)], [8]), torch.optim.Adam),
    ],
)
def test_under_the_trial(scheduler, optimizer):
    objects = make(scheduler, optimizer)
    small.train(*objects, range(5))
    assert small.drift(to_optax(objects, trial=True), *objects, range(5, 20)) < 1e-12


@pytest.mark.parametrize(
    ("change", "keywords", "problem"),
    [
        (lambda step, value: 0.1 if step > 50 else value, {}, "gives 0.001 at step 51"),
        (lambda step, value: value * (step != 7), {}, "gives 0 at step 7"),
        (lambda step, value: value, {"floor": 0.0}, "no option 'floor'"),
    ],
)
def test_a_release_that_changes_a_schedule_is_refused(change, keywords, problem):
    real = linear(make()[1]).lr_lambdas[0].func

    @wraps(real)
    def changed(step, floor=None, **lengths):
        return change(step, real(step, **lengths))

    objects = make(partial(lr.LambdaLR, lr_lambda=partial(changed, **LENGTHS, **keywords)))
    text = small.refusal(lambda: to_optax(objects), *objects)
    assert "transformers' linear schedule does not fit its twin" in text
    assert problem in text
