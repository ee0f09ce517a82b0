"""What a move cannot see it takes from an object that knows, or asks for. The answer must work."""

from functools import partial

import jax
import jax.numpy as jnp
import lion_pytorch
import numpy as np
import optax
import prodigyopt
import pytest
import torch
from flax import nnx
from torch import nn, optim
from torch.optim import lr_scheduler as lr
from torch.optim.optimizer import register_optimizer_step_post_hook

import optax_ext
import torch_ref
from optax_ext import interop, torch_optim
from optax_ext._runs import Call
from optax_ext.interop._schedulers import _closed_forms
from tests.optax_ext.interop import small
from tests.optax_ext.interop.moves import decay, make, native, to_optax, to_torch, trained
from tests.optax_ext.interop.network import error, snapshot, weights

pytestmark = pytest.mark.usefixtures("x64")
heavy_ball, halving = partial(optim.SGD, momentum=0.9), partial(lr.StepLR, step_size=1, gamma=0.5)


@pytest.mark.parametrize("trial", [True, False])
def test_a_state_needs_its_tx(trial):
    (_, params, state), objects = native(torch_optim.adamw()), trained(optim.AdamW)
    text = small.refusal(lambda: interop.to_torch(params, state, *objects, trial=trial), *objects)
    assert "pass tx" in text


def test_a_schedule_is_not_left_behind():
    run, params, state = native(torch_optim.adam(torch_optim.cosine_annealing_lr(0.01, 9)))
    objects = make(lambda optimizer: None)
    assert "scheduler" in small.refusal(
        lambda: to_torch(params, state, objects, tx=run.tx, trial=True)
    )
    objects = make(partial(lr.CosineAnnealingLR, T_max=9))
    to_torch(params, state, objects, tx=run.tx, steps_per_epoch=None, trial=True)
    assert objects[2].last_epoch == 4


@pytest.mark.parametrize("trial", [True, False])
def test_the_way_back_does_not_take_epochs_for_steps(trial):
    objects, back = make(halving), make(halving, seed=1)
    small.train(*objects, range(25), every=10)
    run = to_optax(objects, steps_per_epoch=10)
    move = partial(to_torch, run.params, run.opt_state, back, tx=run.tx, trial=trial)
    assert "steps_per_epoch" in small.refusal(partial(move, steps_per_epoch=None), *back)
    move(steps_per_epoch=10, trial=False)
    assert snapshot(*back) == snapshot(*objects)


@pytest.mark.parametrize("optimizer", [optim.Adam, optim.SGD])
@pytest.mark.parametrize("scheduler", [halving, partial(lr.OneCycleLR, max_lr=0.1, total_steps=9)])
def test_before_the_first_step_the_cadence_is_asked_for(scheduler, optimizer):
    objects = make(scheduler, optimizer)
    for step in (None, 0):
        text = small.refusal(partial(to_optax, objects, steps_per_epoch=None, step=step), *objects)
        assert "pass steps_per_epoch" in text
    assert small.drift(to_optax(objects, steps_per_epoch=4), *objects, range(10), every=4) < 1e-12


@pytest.mark.parametrize("steps", [2, 6])
@pytest.mark.parametrize("optimizer", [optim.SGD, heavy_ball, torch_ref.Lion])
def test_without_a_count_the_place_in_the_epoch_is_asked_for(optimizer, steps):
    objects = make(halving, optimizer)
    small.train(*objects, range(steps), every=4)
    assert "pass steps_per_epoch" in small.refusal(partial(to_optax, objects, steps_per_epoch=None))
    assert "pass step," in small.refusal(partial(to_optax, objects, steps_per_epoch=4), *objects)
    run = to_optax(objects, steps_per_epoch=4, step=steps)
    assert small.drift(run, *objects, range(steps, 13), every=4) < 1e-12


def test_another_optimizers_count_gives_the_place_in_the_epoch():
    model = small.linear()
    sgd, adam = heavy_ball([model.weight], 0.1), optim.Adam([model.bias])
    scheduler = halving(sgd)
    both = type("Both", (), {"step": lambda _: (sgd.step(), adam.step())})()
    small.train(model, both, scheduler, range(6), every=4)
    run = interop.to_optax(model, [sgd, adam], scheduler=[scheduler], steps_per_epoch=4)
    assert small.drift(run, model, both, scheduler, range(6, 13), every=4) < 1e-12


def test_plain_sgd_under_a_schedule_of_the_loop_is_asked_for_its_step():
    objects, schedule = make(lambda _: None, optim.SGD), torch_optim.step_lr(0.01, 5)
    small.train(*objects, range(3))
    assert "pass the schedule's step" in small.refusal(
        lambda: to_optax(objects, scheduler=schedule)
    )
    assert to_optax(objects, scheduler=schedule, step=3).step == 3


@pytest.mark.parametrize("second", [{}, {"lr": 0.02}])
@pytest.mark.parametrize("factor", [0.1, 3.0])
def test_a_rate_that_no_given_scheduler_has_set_is_not_taken_for_a_constant(factor, second):
    objects = trained(optim.Adam, second=second)
    for group in objects[1].param_groups:
        group["lr"] *= factor
    assert "pass check_rates=False" in small.refusal(lambda: interop.to_optax(*objects), *objects)
    run = interop.to_optax(*objects, check_rates=False, trial=False)
    assert small.drift(run, *objects, None, range(4, 8)) < 1e-12


def test_an_optax_schedule_must_give_the_rate_that_the_loop_has_set():
    model, optimizer, _ = objects = make(lambda _: None)
    schedule = optax.linear_schedule(0.01, 0.0, 10)
    for step in range(4):
        optimizer.param_groups[0]["lr"] = 0.01 - step / 1000
        small.train(*objects, [step])
    interop.to_optax(model, optimizer, scheduler=schedule)
    move = partial(interop.to_optax, model, optimizer, scheduler=lambda step: 2 * schedule(step))
    assert "the schedule gives 0.012 at 4" in small.refusal(move)
    assert move(check_rates=False).step == 4


HOOKS = {
    "before": lambda model, optimizer, hook: optimizer.register_step_pre_hook(hook),
    "after": lambda model, optimizer, hook: optimizer.register_step_post_hook(hook),
    "global": lambda model, optimizer, hook: register_optimizer_step_post_hook(hook),
    "gradient": lambda model, optimizer, hook: model.bias.register_hook(hook),
    "accumulated": lambda model, _, hook: model.bias.register_post_accumulate_grad_hook(hook),
    "module": lambda model, optimizer, hook: model.register_full_backward_hook(hook),
}


@pytest.mark.parametrize("name", HOOKS)
def test_a_hook_is_refused_in_both_directions_unless_it_is_vouched_for(name):
    objects, calls = trained(optim.Adam), []
    with HOOKS[name](*objects, lambda *_: calls.append(None)):
        assert "pass check_hooks=False" in small.refusal(lambda: interop.to_optax(*objects))
        interop.to_optax(objects[0])  # With no optimizer there is no step to change.
        run = interop.to_optax(*objects, check_hooks=False)
        move = partial(interop.to_torch, run.params, run.opt_state, *objects, tx=run.tx)
        assert "hook on" in small.refusal(move, *objects)
        move(check_hooks=False, trial=False)
    assert not calls or name == "global"
    interop.to_optax(*objects, trial=False)


@pytest.mark.parametrize(
    ("views", "shares"),
    [
        (lambda x: (x[:3], x[2:]), True),
        (lambda x: (x, x[3:, 1:2]), True),
        (lambda x: (x[:, 1], x[2]), True),
        (lambda x: (x[0, :1].expand(3), x[1]), True),
        (lambda x: (x[:2], x[2:]), False),
        (lambda x: (x[:, :2], x[:, 2:]), False),
    ],
)
def test_parameters_that_share_memory_are_refused(views, shares):
    model = nn.ParameterList(views(torch.arange(16.0, dtype=torch.float64).reshape(4, 4) / 16))
    objects = model, optim.Adam(model.parameters())
    if shares:
        assert "share memory" in small.refusal(lambda: interop.to_optax(*objects))
    else:
        assert (
            small.drift(interop.to_optax(*objects, trial=False), *objects, None, range(3)) < 1e-12
        )


@pytest.mark.parametrize(
    "optimizer",
    [
        partial(heavy_ball, weight_decay=0.1),
        partial(optim.SGD, weight_decay=0.1),
        partial(optim.AdamW, weight_decay=0.1),
        partial(optim.Adagrad, weight_decay=0.1, lr_decay=0.1),
        partial(torch_ref.Lion, weight_decay=0.1),
        partial(torch_ref.Prodigy, weight_decay=0.1, d0=0.1),
        partial(optim.Adafactor, weight_decay=0.1),
    ],
    ids=lambda optimizer: optimizer.func.__name__,
)
@pytest.mark.parametrize("stacked", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_parameter_is_left_alone_until_it_gets_a_gradient(optimizer, stacked):
    def build(seed):
        layers = nn.ModuleList(small.linear(seed=seed + n) for n in range(2))
        made = optimizer(layers.parameters(), lr=0.05)
        return nn.ModuleDict({"layers": layers}), made, decay(made)

    (model, *others), back = build(0), build(2)
    small.train(model.layers[0], *others, range(4))
    mapping = {"stack": {"layers": 0}} if stacked else {}
    like = small.shapes(layers=dict(kernel=(2, 3, 3), bias=(2, 3))) if stacked else None
    run, start = to_optax((model, *others), like=like, trial=True, **mapping), weights(model)
    assert "as in PyTorch: layers.1.weight, layers.1.bias" in str(run)

    def gradient(path, p, step):
        is_used = step >= 7  # Till then, only the first layer has a gradient.
        grad = small.gradient(p, step)
        if stacked:
            return grad.at[1].multiply(is_used)
        return grad * (is_used | ("layers.0" in path[0].key))

    @jax.jit
    def advance(params, state, step):
        grads = jax.tree.map_with_path(partial(gradient, step=step), params)
        updates, state = run.tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    both = run.params, run.opt_state
    for steps, part in ((range(4, 7), model.layers[0]), (range(7, 10), model)):
        small.train(part, *others, steps)
        for step in steps:
            both = advance(*both, step)
        to_torch(
            *both, back, tx=run.tx, total_steps=20, trial=stacked and part is not model, **mapping
        )
        assert error(weights(back[0]), weights(model), start) < 1e-9
    for objects in ((model, *others), back):
        small.train(*objects, range(10, 12))
    assert error(weights(back[0]), weights(model), start) < 1e-9


def test_running_statistics_go_where_like_has_them_or_are_asked_for():
    model, other = (nn.BatchNorm1d(4, dtype=torch.float64) for _ in range(2))
    x = 5 + 3 * torch.randn(16, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    model(x)
    net = nnx.BatchNorm(4, use_running_average=True, rngs=nnx.Rngs(0))
    move = partial(interop.to_optax, model, like=nnx.state(net, nnx.Param))
    assert "as buffers" in small.refusal(move)
    assert move(buffers={}).buffers == {}

    run = interop.to_optax(model, optim.AdamW(model.parameters()), like=net)
    np.testing.assert_allclose(run.params(x.numpy()), model.eval()(x).detach(), rtol=1e-12)
    interop.to_torch(small.go_on(run, range(2))[0], None, other)
    assert torch.equal(other.running_var, model.running_var)


def nested(optimizer):
    stages = [lr.LinearLR(optimizer, 0.1, total_iters=5), lr.CosineAnnealingLR(optimizer, 5, 1e-3)]
    inner = lr.SequentialLR(optimizer, stages, [5])
    return lr.SequentialLR(optimizer, [inner, lr.ConstantLR(optimizer, 0.1, 100)], [10])


def restarted_late(optimizer):
    scheduler = lr.CosineAnnealingWarmRestarts(optimizer, T_0=4)
    scheduler.T_i = 7
    return scheduler


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("scheduler", [nested, restarted_late])
def test_a_scheduler_that_parts_from_its_twin_is_sampled_or_refused(scheduler):
    objects = make(scheduler)
    assert "pass total_steps" in small.refusal(lambda: to_optax(objects), *objects)
    if scheduler is nested:
        run, back = to_optax(objects, total_steps=15), make(nested)
        assert small.drift(run, *objects, range(15)) < 1e-12
        to_torch(*small.go_on(run, range(7)), back, tx=run.tx, total_steps=15)
        small.train(*back, range(7, 15))
        torch.testing.assert_close(back[0].weight, objects[0].weight, rtol=1e-12, atol=0)


def test_every_closed_form_is_checked_as_far_as_its_last_turn(monkeypatch):
    wrong = _closed_forms.GroupSchedule(Call(torch_optim.multi_step_lr, (0.01, [300, 5001])))
    forms = _closed_forms.CLOSED_FORMS
    monkeypatch.setitem(forms, "torch.optim.lr_scheduler.MultiStepLR", lambda *_: wrong)
    objects = make(partial(lr.MultiStepLR, milestones=[300, 5000]))
    assert "gives 0.0001 at 5000, and its twin 0.001" in small.refusal(lambda: to_optax(objects))


@pytest.mark.parametrize("name", ["step", "steps_per_epoch", "total_steps"])
@pytest.mark.parametrize("value", [2**31, 10**30])
def test_a_count_has_a_limit(name, value):
    with pytest.raises(ValueError, match=f"{name} must be at most 2147483647"):
        to_optax(make(), **{name: value})


def test_a_scheduler_is_neither_sampled_nor_replayed_without_end():
    objects = make(partial(lr.LambdaLR, lr_lambda=lambda step: 1 / (1 + step)))
    assert "at most 2,000,000" in small.refusal(lambda: to_optax(objects, total_steps=10**9))
    objects = make(partial(lr.CosineAnnealingLR, T_max=10**9))
    run = to_optax(objects, total_steps=100)
    state = run.opt_state._replace(count=jnp.int32(10**8))
    text = small.refusal(lambda: to_torch(run.params, state, objects, tx=run.tx), *objects)
    assert "at most 2,000,000" in text


class OwnMuon(optim.Optimizer):
    def __init__(self, params, lr, momentum):
        super().__init__(params, dict(lr=lr, momentum=momentum))

    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                buffer = self.state[p].setdefault("momentum_buffer", torch.zeros_like(p))
                buffer.lerp_(p.grad, 1 - group["momentum"])


def test_the_advice_for_a_class_of_ones_own_works():
    model = nn.Linear(4, 4, bias=False, dtype=torch.float64)
    old = OwnMuon(model.parameters(), 0.02, 0.9)
    small.train(model, old, None, range(3))
    advice = "new.state.update(old.state)"
    assert advice in small.refusal(lambda: interop.to_optax(model, old))

    loaded = optim.Muon(model.parameters(), 0.02, momentum=0.9)
    loaded.load_state_dict(old.state_dict())
    assert advice in small.refusal(lambda: interop.to_optax(model, loaded))

    new = optim.Muon(model.parameters(), 0.02, momentum=0.9)
    new.state.update(old.state)
    mu = interop.to_optax(model, new).opt_state.mu["weight"]
    np.testing.assert_array_equal(mu, old.state[model.weight]["momentum_buffer"])


def test_the_clipping_of_a_loop_is_followed_when_it_is_stated():
    model, optimizer = trained(heavy_ball)
    run = interop.to_optax(model, optimizer, max_grad_norm=0.1)
    optimizer.register_step_pre_hook(
        lambda *_: nn.utils.clip_grad_norm_(model.parameters(), 0.1) and None
    )
    assert small.drift(run, model, optimizer, None, range(4, 8)) < 1e-12


HALF = {
    "Lion": torch_ref.Lion,
    "Prodigy": partial(torch_ref.Prodigy, d0=1e-4),
    "XAdam": partial(torch_ref.XAdam, lr=1e-4, max_grad_norm=0.1),
}


@pytest.mark.parametrize(
    ("name", "rounding"), [*((name, "stochastic") for name in HALF), ("Lion", "nearest")]
)
def test_half_precision_weights_are_rounded_alike_or_refused(name, rounding):
    def build(rounding, steps):
        options = dict(inputs=16, outputs=16, dtype=torch.bfloat16, steps=steps)
        second = {"lr": 2e-4} if name == "XAdam" else None  # Its groups then share one norm.
        return trained(partial(HALF[name], rounding=rounding), second=second, **options)

    objects, back = build(rounding, 3), build(rounding, 0)
    run = interop.to_optax(*objects, trial=False)
    interop.to_torch(run.params, run.opt_state, *back, tx=run.tx)
    assert snapshot(*back)[0, "weight"] == snapshot(*objects)[0, "weight"]

    params, state, update = run.params, run.opt_state, jax.jit(run.tx.update)
    for _ in range(5):
        updates, state = update(params, state, params)
        params = optax.apply_updates(params, updates)
        for model, optimizer in (objects, back):
            for p in model.parameters():
                p.grad = p.detach().clone()
            optimizer.step()
    assert snapshot(back[0], None) == snapshot(objects[0], None)
    if rounding == "stochastic":  # Both sides draw the same noise, which needs the same count.
        differing = np.asarray(params["weight"], float) != weights(back[0], float)["weight"]
        assert differing.mean() < 0.02

    other = build({"nearest": "stochastic", "stochastic": "nearest"}[rounding], 0)
    text = small.refusal(lambda: interop.to_torch(params, state, *other, tx=run.tx), *other)
    assert "Give both the same rounding" in text


def test_rounding_does_not_matter_for_wider_weights():
    run, params, state = native(optax_ext.lion(rounding="nearest"))
    interop.to_torch(params, state, *(objects := trained(torch_ref.Lion)), tx=run.tx)
    assert objects[0].bias.tolist() == params["bias"].tolist()


@pytest.mark.parametrize("source", [lion_pytorch.Lion, prodigyopt.Prodigy])
def test_a_sources_class_rounds_to_the_nearest(source):
    assert "rounding='nearest'" in str(interop.to_optax(*trained(source), trial=False))
