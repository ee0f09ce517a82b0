"""A scheduler with no closed form is sampled, and is left as it was."""

import itertools
import math
import random
import time
import types
from functools import partial

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler as lr

import optax_ext
import torch_ref
from benchmarks.timm_files import from_timm
from tests.optax_ext.interop import small
from tests.optax_ext.interop.moves import decay, make, to_optax, to_torch, two_rates
from tests.optax_ext.interop.network import snapshot

pytestmark = pytest.mark.usefixtures("x64")


def by(function, kind=lr.LambdaLR):
    return partial(kind, lr_lambda=function)


def wave(step):
    return 1 + math.sin(step / 5) / 2


def counting_closure(optimizer):
    calls = 0

    def factor(_):
        nonlocal calls
        calls += 1
        return wave(calls)

    return lr.LambdaLR(optimizer, factor)


class Counter:
    calls = 0

    def __init__(self):
        self.seen = []

    def __call__(self, step):
        self.calls += 1
        self.seen.append(step)
        return wave(self.calls + len(self.seen))


class Cycles(lr.LRScheduler):
    """Like many in the wild, it has its own `step`, and state that a restart would not put back."""

    def __init__(self, optimizer):
        self.left, self.length = 4, 4
        super().__init__(optimizer)

    def step(self):
        self.last_epoch += 1
        self.left -= 1
        if not self.left:
            self.left = self.length = self.length + 3
        for group, rate in zip(self.optimizer.param_groups, self.base_lrs, strict=True):
            group["lr"] = rate * self.left / self.length


class WarmUp(lr.LRScheduler):
    """It hands over to a scheduler that it holds."""

    def __init__(self, optimizer):
        self.after = lr.CosineAnnealingLR(optimizer, 50)
        super().__init__(optimizer)

    def get_lr(self):
        if self.last_epoch < 5:
            return [rate * (self.last_epoch + 1) / 5 for rate in self.base_lrs]
        self.after.step()
        return self.after.get_last_lr()


class Slowing(lr.StepLR):
    def get_lr(self):
        return [0.99 * rate for rate in super().get_lr()]


def warm(optimizer):
    return lr.LinearLR(optimizer, 0.1, total_iters=9)


REPLAYED = {
    "lambda": by([wave, lambda _: 0.5]),
    "multiplicative": by(lambda step: 1 - 1 / (step + 9), lr.MultiplicativeLR),
    "chained": lambda o: lr.ChainedScheduler([warm(o), decay(o)]),
    "sequential": lambda o: lr.SequentialLR(o, [warm(o), by(wave)(o), decay(o)], [9, 40]),
    "nested": lambda o: lr.ChainedScheduler(
        [lr.SequentialLR(o, [warm(o), decay(o)], [9]), lr.StepLR(o, 25)]
    ),
    "subclass": partial(Slowing, step_size=20),
    "cycled momentum": partial(
        lr.CyclicLR, base_lr=1e-3, max_lr=0.1, step_size_up=7, scale_fn=wave
    ),
}
WITH_STATE = {
    "closure": counting_closure,
    "callable": lambda o: lr.LambdaLR(o, [Counter(), Counter().__call__]),
    "own step": Cycles,
    "held scheduler": WarmUp,
}


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("name", REPLAYED | WITH_STATE)
def test_a_sampled_run_goes_on_and_comes_back(name):
    objects, back, stayed = (make((REPLAYED | WITH_STATE)[name], two_rates) for _ in range(3))
    small.train(*objects, range(30))
    assert "pass total_steps" in small.refusal(lambda: to_optax(objects))
    run = to_optax(objects, total_steps=60, trial=name in ("lambda", "closure"))
    assert ("first=30" in str(run)) == (name in WITH_STATE)
    to_torch(run.params, run.opt_state, back, tx=run.tx)
    assert small.drift(run, *objects, range(30, 60)) < 1e-12

    small.train(*back, range(30, 60))
    small.train(*stayed, range(60))
    assert snapshot(*objects[:2]) == snapshot(*back[:2]) == snapshot(*stayed[:2])


@pytest.mark.slow
@pytest.mark.parametrize("name", REPLAYED)
def test_to_torch_winds_it_back(name):
    objects = make(REPLAYED[name], two_rates)
    small.train(*objects, range(5))
    run, before = to_optax(objects, total_steps=20), snapshot(*objects[:2])
    small.train(*objects, range(5, 12))
    to_torch(run.params, run.opt_state, objects, tx=run.tx)
    assert snapshot(*objects[:2]) == before
    assert small.drift(run, *objects, range(5, 20)) < 1e-12


@pytest.mark.parametrize("name", ["closure", "own step"])
def test_state_of_its_own_is_not_wound_back(name):
    objects = make(WITH_STATE[name])
    run = to_optax(objects, total_steps=20)
    small.train(*objects, range(5))
    text = small.refusal(lambda: to_torch(run.params, run.opt_state, objects, tx=run.tx), *objects)
    assert "cannot be wound back; pass a new one" in text


def test_a_chain_whose_start_cannot_be_made_again_is_refused_both_ways():
    def chain(optimizer):  # LambdaLR's constructor undoes the first step of the warm-up.
        return lr.ChainedScheduler([warm(optimizer), by(wave)(optimizer)][::-1])

    run, objects = to_optax(make()), make(chain)
    for move in (
        partial(to_optax, objects, total_steps=9),
        partial(to_torch, run.params, run.opt_state, objects, tx=run.tx),
    ):
        assert "replayed from its start" in small.refusal(move, *objects)


def test_the_past_is_in_the_table_too():
    objects, fresh = make(by(wave)), make(by(wave))
    small.train(*objects, range(10))
    run, start = to_optax(objects, total_steps=20), to_optax(fresh, total_steps=1).params
    again = types.SimpleNamespace(tx=run.tx, params=start, opt_state=run.tx.init(start))
    assert small.drift(again, *fresh, range(20)) < 1e-12


def test_the_last_rate_is_held_past_the_end_and_the_run_says_so():
    objects, held = make(by(wave)), make(by(lambda step: wave(min(step, 11))))
    small.train(*objects, range(10))
    small.train(*held, range(10))
    run = to_optax(objects, total_steps=12)
    assert str(run).endswith(
        "adam(sampled(<12 values, from 0.01 to 0.0140425>)), step 10, schedule at 10, stepped "
        "after every optimizer step, and held at its last rate from step 12 on"
    )
    to_torch(run.params, run.opt_state, objects, tx=run.tx, total_steps=12, trial=True)
    assert small.drift(run, *held, range(10, 20)) < 1e-12
    assert "already at step 10" in small.refusal(lambda: to_optax(objects, total_steps=9))
    assert "<11 values" in str(to_optax(objects, total_steps=10))


def test_by_epochs_and_through_a_saved_run(tmp_path):
    objects = make(by(wave))
    small.train(*objects, range(10), every=4)
    to_optax(objects, total_steps=22, steps_per_epoch=4).save(tmp_path / "run")
    run = optax_ext.load_run(tmp_path / "run")
    assert "<6 values" in str(run)
    assert small.drift(run, *objects, range(10, 22), every=4) < 1e-12


CALLS = 0


def counting_global(step):
    global CALLS
    CALLS += 1
    return 1 / (1 + step)


def test_a_function_changes_neither_its_globals_nor_its_trainer():
    class Trainer(torch.nn.Module):
        def factor(self, step):
            self.log.rates.append(counting_global(step))
            return self.log.rates[-1]

    trainer = Trainer()
    trainer.log = types.SimpleNamespace(rates=[1.0] * 20_000)
    for function in (counting_global, trainer.factor, partial(lambda f, t: f(t), counting_global)):
        objects = make(by(function))
        before = CALLS, [*trainer.log.rates]
        to_optax(objects, total_steps=9)
        assert before == (CALLS, trainer.log.rates)


def late(draw):
    return by(lambda step: 1.0 if step < 15 else float(draw()))


class Decaying(lr.StepLR):
    def get_lr(self):
        self.optimizer.param_groups[0]["weight_decay"] += 0.01
        return super().get_lr()


@pytest.mark.parametrize(
    ("scheduler", "reason"),
    [
        (late(lambda: random.random()), "it draws random numbers"),
        (late(lambda: np.random.rand()), "it draws random numbers"),
        (late(lambda: torch.rand(())), "it draws random numbers"),
        (late(np.random.default_rng(0).random), "it draws random numbers"),
        (late(partial(next, itertools.count())), "it reads from an iterator"),
        (late(time.perf_counter_ns), "two copies of it give different rates"),
        (late(lambda: -1), "its rate at 15 is negative or not finite"),
        (by(lambda step: [1.0][step]), "IndexError"),
        (partial(Decaying, step_size=3), "it changes weight_decay"),
    ],
)
def test_what_cannot_be_foretold_is_refused(scheduler, reason):
    def draws():
        return random.getstate(), np.random.get_state()[1:3], torch.get_rng_state().numpy()

    objects, before = make(scheduler), draws()
    text = small.refusal(lambda: to_optax(objects, total_steps=20), *objects)
    assert f"cannot be sampled ({reason}" in text
    np.testing.assert_equal(draws(), before)


@pytest.mark.parametrize(
    ("kind", "factor", "reason"),
    [
        (lr.LambdaLR, lambda loop, _: 0.9**loop.epoch, "ignores the step"),
        (lr.LambdaLR, lambda loop, step: 0.9 ** (loop.epoch + step), None),
        (lr.MultiplicativeLR, lambda loop, _: 0.9**loop.epoch, "replayed from its start"),
    ],
)
def test_a_function_that_reads_the_loop(kind, factor, reason):
    """One that also uses its step shows only if the variable has changed since its last call."""
    loop = types.SimpleNamespace(epoch=0)
    objects = make(by(partial(factor, loop), kind))
    for loop.epoch in range(3):
        small.train(*objects, range(2))
    loop.epoch += reason is None
    text = small.refusal(lambda: to_optax(objects, total_steps=20), *objects)
    assert (reason or "replayed from its start") in text


def test_a_default_argument_is_a_constant_only_if_it_is_a_number():
    assert "from 0.005 to 0.005" in str(to_optax(make(by(lambda _, x=0.5: x)), total_steps=9))
    loop = {"factor": 0.5}
    objects = make(by(lambda _, loop=loop: loop["factor"]))
    assert "ignores the step" in small.refusal(lambda: to_optax(objects, total_steps=9))


@pytest.mark.parametrize("scheduler", [by(wave), counting_closure])
def test_a_rate_that_was_set_by_hand_is_refused(scheduler):
    objects = make(scheduler)
    small.train(*objects, range(3))
    objects[1].param_groups[0]["lr"] /= 2
    assert "cannot be sampled" in small.refusal(lambda: to_optax(objects, total_steps=9), *objects)


@pytest.mark.slow
def test_a_million_steps(tmp_path):
    objects = make(by(wave), two_rates)
    run = to_optax(objects, total_steps=10**6)
    assert len(str(run)) < 1000
    run.save(tmp_path / "run")
    assert small.drift(optax_ext.load_run(tmp_path / "run"), *objects, range(9)) < 1e-12


TIMM = {
    "cosine_lr.CosineLRScheduler": dict(t_initial=8, cycle_mul=2.0, cycle_limit=9, noise_range_t=4),
    "step_lr.StepLRScheduler": dict(decay_t=4, decay_rate=0.7),
    "multistep_lr.MultiStepLRScheduler": dict(decay_t=[5, 9, 40], decay_rate=0.5),
    "poly_lr.PolyLRScheduler": dict(t_initial=50, lr_min=1e-4),
    "tanh_lr.TanhLRScheduler": dict(t_initial=50),
}


def make_timm(name="cosine_lr.CosineLRScheduler", optimizer=two_rates, **options):
    module, kind = name.split(".")
    kind = from_timm(f"scheduler.{module}", kind)

    def scheduler(optimizer):
        optimizer.param_groups[-1]["lr_scale"] = 0.5
        return kind(optimizer, warmup_t=3, warmup_lr_init=1e-3, **TIMM.get(name, {}) | options)

    return make(scheduler, optimizer)


def as_timm_steps(objects, done, lag=0):
    """The objects with a scheduler that makes both of the calls of timm's loop, 4 to an epoch."""
    counts = itertools.count(done + 1)

    def step():
        objects[2].step_update((count := next(counts)) - lag)
        if count % 4 == 0:
            objects[2].step(count // 4 - lag)

    return *objects[:2], types.SimpleNamespace(step=step)


@pytest.mark.parametrize(
    ("name", "t_in_epochs"),
    [*zip(TIMM, itertools.cycle([True, False])), ("cosine_lr.CosineLRScheduler", False)],
)
def test_timms_schedulers(name, t_in_epochs):
    objects, back = (make_timm(name, t_in_epochs=t_in_epochs) for _ in range(2))
    small.train(*as_timm_steps(objects, 0), range(30))
    before, trial = snapshot(*objects), "cosine" in name
    run = to_optax(objects, total_steps=60, steps_per_epoch=4, trial=trial)
    to_torch(
        run.params, run.opt_state, back, tx=run.tx, total_steps=60, steps_per_epoch=4, trial=trial
    )
    assert snapshot(*back) == snapshot(*objects) == before
    assert small.drift(run, *as_timm_steps(objects, 30), range(30, 60)) < 1e-12


@pytest.mark.parametrize(("t_in_epochs", "lag"), [(True, 4), (False, 1)])
def test_a_loop_that_tells_timm_the_epoch_that_has_ended(t_in_epochs, lag):
    objects, timing = make_timm(t_in_epochs=t_in_epochs), dict(total_steps=30, steps_per_epoch=4)
    small.train(*as_timm_steps(objects, 0, lag=1), range(10))
    assert f"a step that is {lag} less" in small.refusal(lambda: to_optax(objects, **timing))
    run = to_optax(objects, **timing, step=10 - lag)
    assert small.drift(run, *as_timm_steps(objects, 10, lag=1), range(10, 30)) < 1e-12


@pytest.mark.filterwarnings("ignore:PlateauLRScheduler is deprecated")
def test_what_timm_does_not_know_is_asked_for():
    objects = make_timm(optimizer=torch_ref.Lion)
    small.train(*as_timm_steps(objects, 0), range(2))
    assert "pass steps_per_epoch" in small.refusal(
        lambda: to_optax(objects, total_steps=9, steps_per_epoch=None)
    )
    text = small.refusal(lambda: to_optax(objects, steps_per_epoch=4))
    assert "pass total_steps" in text
    assert "pass the schedule's step" in text
    plateau = make_timm("plateau_lr.PlateauLRScheduler")
    assert "follows a metric" in small.refusal(lambda: to_optax(plateau, total_steps=9))
