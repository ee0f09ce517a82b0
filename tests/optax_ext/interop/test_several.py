"""Other numbers of optimizers than one, parameters that are left out, and wrapped objects."""

import accelerate
import jax
import lightning
import numpy as np
import optax
import peft
import pytest
import torch
from flax import nnx
from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.utilities.types import LRSchedulerConfig
from torch import nn, optim
from torch.optim import lr_scheduler

import torch_ref
from optax_ext import interop, torch_optim
from tests.optax_ext.interop import small
from tests.optax_ext.interop.network import error, snapshot, weights

pytestmark = pytest.mark.usefixtures("x64")


def halves(model, second=optim.AdamW):
    return [optim.Muon([model.weight]), second([model.bias])]


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_two_moves_cannot_be_chained(wrap):
    model = small.linear()
    first, second = (interop.to_optax(model, x, trial=False) for x in halves(model))
    arguments = first.params, (first.opt_state, second.opt_state), first.params
    with pytest.raises(ValueError, match=r"zeros for weight, .* to_optax\(model, \[muon, adamw"):
        wrap(optax.chain(first.tx, second.tx).update)(*arguments)

    def added(grads, states, params):
        return optax.tree.add(
            *(
                x.tx.update(grads, s, params)[0]
                for x, s in zip((first, second), states, strict=True)
            )
        )

    assert all(x.all() for x in wrap(added)(*arguments).values())


def test_optax_schedules_go_to_the_optimizers_by_position():
    model = small.linear()
    schedules = [None, lambda count: 0.5 + 0 * count]
    run = interop.to_optax(model, halves(model, optim.SGD), scheduler=schedules, step=0)
    updates, _ = run.tx.update(run.params, run.opt_state, run.params)
    np.testing.assert_allclose(updates["bias"], -0.5 * run.params["bias"])


@pytest.mark.slow
def test_a_state_made_by_hand_is_divided_among_the_optimizers():
    model = small.linear()
    optimizers = [optim.AdamW([model.weight], 0.1), optim.Adam([model.bias], 0.2)]
    inject = optax.inject_hyperparams
    parts = {"a": inject(torch_optim.adamw)(0.1), "b": inject(torch_optim.adam)(0.2)}
    tx = optax.partition(parts, {"weight": "a", "bias": "b"})
    params = interop.to_optax(model).params
    _, state = tx.update(params, tx.init(params), params)
    interop.to_torch(params, state, model, optimizers, tx=tx)
    np.testing.assert_allclose(optimizers[1].state[model.bias]["exp_avg"], 0.1 * params["bias"])

    optimizers[1].param_groups[0]["lr"] = 0.1
    back = lambda: interop.to_torch(params, state, model, optimizers, tx=tx)  # noqa: E731
    assert "the steps of bias differ" in small.refusal(back, model, optimizers[0])


def test_one_estimate_is_not_divided_between_two_prodigies():
    model = small.linear()
    run = interop.to_optax(model, torch_ref.Prodigy(model.parameters()), trial=False)
    two = [torch_ref.Prodigy([p]) for p in model.parameters()]
    text = small.refusal(lambda: interop.to_torch(run.params, run.opt_state, model, two, tx=run.tx))
    assert "opt_state has state for bias" in text


def sam(params):
    return torch_ref.SAM(params, optim.SGD)


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        (lambda m, a, b: ([a, optim.SGD(m.parameters())], None), "weight is in .* two optimizers"),
        (lambda m, a, b: ([a, sam([m.bias])], None), "SAM .* cannot be one of several"),
        (lambda m, a, b: ([a, b], lambda count: 0.1), "an entry for each of the 2 optimizers"),
        (lambda m, a, b: ([a], [lr_scheduler.StepLR(b, 1)]), "belongs to none of the optimizers"),
        (lambda m, a, b: (None, lr_scheduler.StepLR(b, 1)), "belongs to none of the optimizers"),
        (lambda m, a, b: (a, [lr_scheduler.StepLR(a, n) for n in (1, 2)]), "ChainedScheduler"),
    ],
)
def test_lists_that_do_not_fit_are_refused(arguments, problem):
    model = small.linear()
    optimizer, scheduler = arguments(model, *halves(model))
    with pytest.raises(ValueError, match=problem):
        interop.to_optax(model, optimizer, scheduler=scheduler)


def test_an_average_of_weights_moves_with_no_optimizer():
    average, other = (optim.swa_utils.AveragedModel(small.linear(seed=n)) for n in (0, 1))
    run = interop.to_optax(average, optimizer=None, like=small.like())
    assert (run.tx, run.opt_state, run.step) == (None, None, 0)
    assert "Only the weights were moved" in str(run)
    np.testing.assert_array_equal(run.params["kernel"], average.module.weight.detach().T)
    text = small.refusal(
        lambda: interop.to_torch(run.params, (), other, None, tx=run.tx), other, None
    )
    assert "no optimizer to receive opt_state" in text
    interop.to_torch(run.params, None, other, None)
    assert snapshot(other, None) == snapshot(average, None)


def with_pooler(make, seed=0):
    model = nn.ModuleDict({"body": small.linear(seed=seed), "pooler": small.linear(seed=seed)})
    return model, make(model.parameters())


@pytest.mark.parametrize(
    "ignore", ["pooler", ["pooler.weight", "pooler.bias"], lambda x: "oo" in x]
)
def test_what_is_ignored_is_left_alone_in_both_directions(ignore):
    (model, optimizer), back = with_pooler(optim.Adam), with_pooler(optim.Adam, 1)
    small.train(model, optimizer, None, range(3))
    like, pooler = {"body": small.like()}, weights(back[0].pooler)
    assert "name it in ignore" in small.refusal(
        lambda: interop.to_optax(model, optimizer, like=like)
    )
    run = interop.to_optax(model, optimizer, like=like, ignore=ignore, trial=False)
    assert "Left out: pooler.weight, pooler.bias." in str(run)
    start = weights(model.body)
    small.train(model, optimizer, None, range(3, 6))
    interop.to_torch(*small.go_on(run, range(3, 6)), *back, ignore=ignore, trial=False, tx=run.tx)
    assert error(weights(back[0].body), weights(model.body), start) < 1e-9
    np.testing.assert_equal(weights(back[0].pooler), pooler)
    assert len(back[1].state) == 2


def test_a_mistaken_ignore_is_refused():
    model, _ = with_pooler(optim.Adam)
    assert "ignore has 'pool'" in small.refusal(lambda: interop.to_optax(model, ignore=["pool"]))
    with pytest.raises(TypeError, match="ignore must be some names"):
        interop.to_optax(model, ignore=[model.pooler])


@pytest.mark.parametrize(
    "make", [torch_ref.Prodigy, torch_ref.AdamWScale, lambda p: torch_ref.XAdam(p, 0.1), sam]
)
def test_a_parameter_that_enters_a_sum_cannot_be_ignored(make):
    model, optimizer = with_pooler(make)
    move = lambda: interop.to_optax(model, optimizer, ignore="pooler", trial=False)  # noqa: E731
    assert "pooler.weight is left out, but" in small.refusal(move)
    model.pooler.requires_grad_(False)
    assert list(move().params) == ["body.weight", "body.bias"]


def test_a_parameter_that_fails_to_match_is_not_called_left_out():
    model, optimizer = with_pooler(torch_ref.Prodigy)
    like = {"body": small.like()}
    assert "left out" not in small.refusal(lambda: interop.to_optax(model, optimizer, like=like))


def lora_model(seed):
    base = nn.ModuleDict({"proj": small.linear(3, 4), "head": small.linear(4, 2)})
    config = peft.LoraConfig(r=2, lora_alpha=2, target_modules=["proj"], init_lora_weights=False)
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = peft.get_peft_model(base, config)
    return model, optim.AdamW([p for p in model.parameters() if p.requires_grad], 0.01)


@pytest.mark.parametrize("wrt", [nnx.LoRAParam, nnx.Param], ids=["adapters", "all"])
@pytest.mark.parametrize("is_wrapper", [False, True], ids=["LoRALinear", "LoRA"])
@pytest.mark.slow
def test_lora_goes_on_and_comes_back(wrt, is_wrapper):
    rngs, (model, optimizer), back = nnx.Rngs(0), lora_model(0), lora_model(1)
    proj = nnx.LoRALinear(3, 4, lora_rank=2, rngs=rngs)
    if is_wrapper:
        proj = nnx.LoRA(3, 2, 4, base_module=nnx.Linear(3, 4, rngs=rngs), rngs=rngs)
    net = nnx.Dict(proj=proj, head=nnx.Linear(4, 2, rngs=rngs))
    nnx.update(net, interop.to_optax(model, like=nnx.state(net)).params)
    small.train(model, optimizer, None, range(30))
    run = interop.to_optax(model, optimizer, like=nnx.state(net, wrt), trial=False)
    assert ("Left out: base_model.model.proj.base_layer.weight" in str(run)) == (
        wrt is nnx.LoRAParam
    )

    assert "PEFT multiplies its adapters' output by 1." in str(run)

    start, x = weights(model), np.ones(3)
    small.train(model, optimizer, None, range(30, 60))
    params, state = small.go_on(run, range(30, 60))
    nnx.update(net, params)
    np.testing.assert_allclose(net.proj(x), model.proj(torch.tensor(x)).detach(), rtol=1e-9)
    interop.to_torch(params, state, *back, trial=False, tx=run.tx)
    assert error(weights(back[0]), weights(model), start) < 1e-9


def test_a_like_with_some_of_the_frozen_parameters_must_have_them_all():
    model, optimizer = with_pooler(optim.Adam)
    model.pooler.requires_grad_(False)
    like = {"body": small.like(), "pooler": small.shapes(kernel=(3, 3))}
    assert "pooler.bias matches no leaf" in small.refusal(
        lambda: interop.to_optax(model, optimizer, like=like)
    )


def by_accelerate(model, optimizer, scheduler):
    return accelerate.Accelerator(cpu=True).prepare(model, optimizer, scheduler)


def by_fabric(model, optimizer, scheduler):
    return *lightning.Fabric(accelerator="cpu", precision="64-true").setup(
        model, optimizer
    ), scheduler


def by_lightning(model, optimizer, scheduler):
    return model, [LightningOptimizer(optimizer)], [LRSchedulerConfig(scheduler, interval="step")]


@pytest.mark.parametrize("wrap", [by_accelerate, by_fabric, by_lightning])
@pytest.mark.slow
def test_wrappers_are_seen_through(wrap):
    def make(seed):
        optimizer = optim.AdamW((model := small.linear(seed=seed)).parameters())
        return model, optimizer, lr_scheduler.ExponentialLR(optimizer, 0.9)

    stayed, back = make(0), make(1)
    small.train(*stayed, range(30))
    model, optimizer, scheduler = wrap(*stayed)
    options = dict(scheduler=scheduler, like=small.like(), max_grad_norm=0)
    run = interop.to_optax(model, optimizer, **options)
    model, optimizer, scheduler = wrap(*back)
    interop.to_torch(run.params, run.opt_state, model, optimizer, scheduler=scheduler, tx=run.tx)
    assert snapshot(*back) == snapshot(*stayed)
    assert small.drift(run, *stayed, range(30, 60)) < 1e-9


@pytest.mark.parametrize(
    ("interval", "frequency", "every"), [("epoch", 1, 4), ("epoch", 2, 8), ("step", 1, 1)]
)
@pytest.mark.slow
def test_lightnings_interval_and_frequency_are_followed(interval, frequency, every):
    def make():
        optimizer = optim.AdamW((model := small.linear()).parameters())
        return model, optimizer, lr_scheduler.ExponentialLR(optimizer, 0.8)

    def config(scheduler):
        return [LRSchedulerConfig(scheduler, interval=interval, frequency=frequency)]

    stayed, back = make(), make()
    options = dict(steps_per_epoch=4, trial=False)
    run = interop.to_optax(*stayed[:2], scheduler=config(stayed[2]), max_grad_norm=0, **options)
    assert small.drift(run, *stayed, range(20), every) < 1e-9
    interop.to_torch(
        *small.go_on(run, range(20)), *back[:2], scheduler=config(back[2]), tx=run.tx, **options
    )
    assert back[2].last_epoch == 20 // every


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({}, "by epochs; pass steps_per_epoch"),
        (dict(interval="step", frequency=3), "once in 3 batches"),
    ],
)
def test_a_cadence_that_lightnings_config_does_not_fix_is_asked_for(options, problem):
    optimizer = optim.AdamW((model := small.linear()).parameters())
    config = LRSchedulerConfig(lr_scheduler.ExponentialLR(optimizer, 0.8), **options)
    with pytest.raises(ValueError, match=problem):
        interop.to_optax(model, optimizer, scheduler=config)
