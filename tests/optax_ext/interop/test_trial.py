"""The trial finds what no check foresaw, costs little, and leaves everything alone."""

import random
from functools import partial

import jax
import numpy as np
import optax
import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler as lr

import optax_ext
import torch_ref
from optax_ext import interop, torch_optim
from optax_ext._mapping import Arrangement
from optax_ext.interop import Layout, _writing
from optax_ext.interop._optimizers import Adapter, _torch_optim
from optax_ext.interop._trial._stepping import Stepper
from tests.optax_ext.interop import small
from tests.optax_ext.interop.moves import channels_last, mixed_adafactor, native, trained
from tests.optax_ext.interop.network import snapshot

pytestmark = pytest.mark.usefixtures("x64")


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("option", ["maximize", "decoupled_weight_decay"])
def test_an_option_that_an_adapter_lost_is_found(monkeypatch, option, dtype):
    objects = trained(partial(optim.Adam, weight_decay=0.5, **{option: True}), dtype=dtype)
    options = Adapter.options
    monkeypatch.setattr(Adapter, "options", lambda *args: options(*args) | {option: False})
    assert "in a trial" in small.refusal(lambda: interop.to_optax(*objects), *objects)
    assert interop.to_optax(*objects, trial=False).step == 4


def test_pytorchs_shared_eps_would_be_found_without_its_own_check(monkeypatch):
    monkeypatch.setattr(_torch_optim._Adafactor, "problems", lambda self: ())
    objects = mixed_adafactor()
    assert "the steps of 1.weight" in small.refusal(lambda: interop.to_optax(*objects), *objects)


def test_state_written_with_the_wrong_strides_would_be_found(monkeypatch):
    objects = channels_last(optim.AdamW, 0)
    small.train(*objects, None, range(2))
    run = interop.to_optax(*objects)
    monkeypatch.setattr(_writing, "_placed", lambda param, slot: slot)
    text = small.refusal(
        lambda: interop.to_torch(run.params, run.opt_state, *objects, tx=run.tx), *objects
    )
    assert "the steps of weight differ" in text


adamw, sam_sgd = partial(optax.adamw, 1e-3), partial(torch_ref.SAM, base_optimizer=optim.SGD)
DIFFERENT = {
    **{
        name: (getattr(optax, name)(1e-3), optim.Adam)
        for name in ("adamax", "lamb", "yogi", "nadam", "radam")
    },
    "the rate": (optax.adam(1.001e-3), optim.Adam),
    "a schedule": (optax.adam(optax.cosine_decay_schedule(1e-3, 100)), optim.Adam),
    "b2": (optax.adam(1e-3, b2=0.99), optim.Adam),
    "eps": (optax.adam(1e-3, eps=1e-6), optim.Adam),
    "the default decay": (adamw(), optim.AdamW),
    "a mask": (adamw(weight_decay=0.01, mask=optax_ext.decay_mask), optim.AdamW),
    "coupled decay": (torch_optim.adam(weight_decay=0.01), optim.AdamW),
    "Lion's b1": (optax_ext.lion(b1=0.95), torch_ref.Lion),
    "Prodigy's d_coef": (optax_ext.prodigy(d_coef=2.0), torch_ref.Prodigy),
    "XAdam's clip": (optax_ext.xadam(0.1, max_grad_norm=-1), partial(torch_ref.XAdam, lr=0.1)),
    "SAM's rho": (optax_ext.sam(torch_optim.sgd(), rho=0.5), sam_sgd),
}
EQUAL = {
    "stock, clipped": (
        optax.chain(optax.clip_by_global_norm(0.1), adamw(weight_decay=0.01)),
        optim.AdamW,
    ),
    "stock adamax": (optax.adamax(2e-3), optim.Adamax),
    "injected": (
        optax.inject_hyperparams(optax.adam, hyperparam_dtype="float32")(1e-3),
        optim.Adam,
    ),
    "bfloat16 momentum": (
        optax_ext.adafactor_bv(0.1),
        partial(torch_ref.AdafactorBigVision, lr=0.1),
    ),
    "SAM": (optax_ext.sam(torch_optim.sgd()), sam_sgd),
    "XAdam with no limit": (
        optax_ext.xadam(0.1, max_grad_norm=-1),
        partial(torch_ref.XAdam, lr=0.1, max_grad_norm=float("inf")),
    ),
    "SAM in the loop": (torch_optim.sgd(), sam_sgd),
}


def back_with(tx, make):
    """A run of two steps in Optax, and the call that moves it."""
    params = native(optax.identity(), steps=0)[1]
    state, objects = tx.init(params), trained(make, steps=0)
    update = jax.jit(partial(optax.with_extra_args_support(tx).update, grad_fn=lambda point: point))
    for _ in range(2):
        state = update(params, state, params)[1]
    return lambda: interop.to_torch(params, state, *objects, tx=tx), objects


@pytest.mark.parametrize("name", DIFFERENT)
def test_a_transformation_that_differs_is_refused(name):
    move, objects = back_with(*DIFFERENT[name])
    assert "tx and the optimizer differ" in small.refusal(move, *objects)


@pytest.mark.parametrize("name", EQUAL)
def test_a_transformation_that_is_equal_is_moved(name):
    move, (model, _) = back_with(*EQUAL[name])
    move()
    assert model.bias.tolist() == small.linear(seed=5).bias.tolist()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_narrow_run_is_compared_as_closely(dtype):
    objects = trained(optim.AdamW, steps=0, dtype=dtype)
    run = interop.to_optax(*objects)
    move = partial(interop.to_torch, run.params, run.opt_state, *objects, tx=run.tx)
    move()
    objects[1].param_groups[1]["lr"] *= 1.001
    assert "the steps of bias differ" in small.refusal(move, *objects)


def test_the_rate_is_compared_where_the_run_stands():
    run, params, state = native(optax.adam(optax.cosine_decay_schedule(1e-3, 50)), steps=45)
    for length in (51, 50):
        model, optimizer = objects = trained(optim.Adam, steps=0)
        scheduler = lr.LambdaLR(
            optimizer, lambda t, n=length: (1 + np.cos(np.pi * min(t / n, 1))) / 2
        )
        move = partial(interop.to_torch, params, state, *objects, scheduler=scheduler, tx=run.tx)
        if length == 51:
            assert "differ" in small.refusal(move, *objects, scheduler)
    move()
    assert model.bias.tolist() == params["bias"].tolist()


@pytest.mark.parametrize(
    ("schedule", "scheduler", "by"),
    [
        (
            optax.exponential_decay(1e-3, 300, 0.1, staircase=True),
            partial(lr.StepLR, step_size=30),
            30,
        ),
        (optax.piecewise_constant_schedule(1e-3, {30_000: 0.1}), lambda optimizer: None, 32772),
        (
            optax.cosine_decay_schedule(1e-3, 100_000),
            partial(lr.CosineAnnealingLR, T_max=50_000),
            2052,
        ),
        (optax.piecewise_constant_schedule(1e-3, {10**6: 0.1}), lambda optimizer: None, 2**20 + 4),
        (
            optax.piecewise_constant_schedule(1e-3, {700: 0.1}),
            partial(lr.MultiStepLR, milestones=[710]),
            709,
        ),
        (optax.cosine_decay_schedule(1e-3, 300), partial(lr.CosineAnnealingLR, T_max=300), None),
    ],
    ids=["by epoch", "left behind", "too short", "far off", "a little late", "equal to its end"],
)
def test_a_schedule_that_differs_later_is_refused_unless_the_run_ends_first(
    schedule, scheduler, by
):
    (run, params, state), (model, optimizer) = native(optax.adam(schedule)), trained(optim.Adam, 0)
    options = dict(scheduler=scheduler(optimizer), tx=run.tx)
    move = partial(interop.to_torch, params, state, model, optimizer, **options)
    if by:
        assert f"no longer by step {by}." in small.refusal(move, model, optimizer)
    move(total_steps=by and 25)
    assert optimizer.state[model.bias]["step"] == 4


def test_a_state_of_another_transformation_is_refused():
    (_, params, state), objects = native(optax.adam(1e-3), steps=0), trained(optim.Adam)
    move = partial(interop.to_torch, params, state, *objects, tx=optax.sgd(1e-3, 0.9))
    assert "opt_state is not tx's" in small.refusal(move, *objects)


def test_the_tx_of_a_move_is_tried_on_every_leaf_only_if_the_optimizer_is_another(
    monkeypatch, tmp_path
):
    def objects(decayed):
        model = nn.Sequential(*(nn.Linear(2, 2, bias=False) for _ in range(4)))
        groups = [[x.weight for i, x in enumerate(model) if (i in decayed) == y] for y in (0, 1)]
        optimizer = optim.AdamW([{"params": groups[0], "weight_decay": 0}, {"params": groups[1]}])
        return model, optimizer, lr.StepLR(optimizer, 3)

    small.train(*(old := objects({2, 3})), range(2))
    interop.to_optax(*old[:2], scheduler=old[2], max_grad_norm=1, trial=False).save(tmp_path)
    run, sizes, init = optax_ext.load_run(tmp_path), [], Stepper.__init__
    monkeypatch.setattr(
        Stepper, "__init__", lambda *x, **y: sizes.append(len(x[1].links)) or init(*x, **y)
    )

    def move(model, optimizer, scheduler):
        interop.to_torch(
            run.params, run.opt_state, model, optimizer, scheduler=scheduler, tx=run.tx
        )

    move(*objects({2, 3}))
    assert sizes == [2]
    # The last weight is the first of neither group, and its stand-in draws only small values.
    other = objects({2})
    assert "tx and the optimizer differ" in small.refusal(lambda: move(*other), *other)
    assert sizes == [2, 2, 4]


def test_a_trial_that_cannot_run_is_a_refusal(monkeypatch):
    objects = trained(optim.Adam)
    monkeypatch.setattr(Stepper, "differences", lambda *_: 1 / 0)
    assert "could not run (ZeroDivisionError" in small.refusal(lambda: interop.to_optax(*objects))
    run = interop.to_optax(*objects, trial=False)
    move = partial(interop.to_torch, run.params, run.opt_state, *objects, tx=run.tx)
    assert "pass trial=False" in small.refusal(move, *objects)
    move(trial=False)


def test_the_trial_talks_to_no_other_process(monkeypatch):
    objects = trained(partial(torch_ref.XAdam, lr=0.1, rank=0), second={"rank": 0})
    monkeypatch.setattr("torch_ref._xadam.world_size", lambda: 2)
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: 0)
    calls = []
    monkeypatch.setattr(torch.distributed, "broadcast", lambda *args, **_: calls.append(args))
    interop.to_optax(*objects)
    assert not calls
    objects[1].step()
    assert calls


@pytest.mark.slow
def test_large_leaves_have_small_stand_ins_and_nothing_is_disturbed(monkeypatch):
    with torch.random.fork_rng():
        model = nn.ModuleList(nn.MultiheadAttention(192, 3, bias=False) for _ in range(2))
    optimizer = optim.Adafactor(model.parameters(), torch.tensor(0.01))
    objects = model, optimizer, lr.StepLR(optimizer, 1)
    small.train(*objects, range(2))
    role = {"kernel": (192, 3, 64)}
    like = [small.shapes(query=role, key=role, value=role, out={"kernel": (3, 64, 192)})] * 2

    sizes, init = [], Stepper.__init__

    def spy(self, plan, *args, **kwargs):
        sizes.append([link.tensor.numel() for link in plan.links])
        init(self, plan, *args, **kwargs)

    def everything():
        grads = [p.grad.tolist() for p in model.parameters()]
        generators = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist()
        return snapshot(*objects), grads, generators, random.getstate(), jax.config.jax_enable_x64

    monkeypatch.setattr(Stepper, "__init__", spy)
    with jax.enable_x64(False):
        before = everything()
        run = interop.to_optax(model, optimizer, scheduler=objects[2], like=like)
        assert everything() == before
        for tx in (run.tx, optax.GradientTransformationExtraArgs(*run.tx)):
            interop.to_torch(run.params, run.opt_state, *objects[:2], scheduler=objects[2], tx=tx)
        assert everything() == before
    # Only a `tx` that does not say what it is needs all four leaves.
    assert [len(each) for each in sizes] == [2, 2, 2, 4]
    assert max(map(max, sizes)) < 3000


@pytest.mark.parametrize(
    ("shape", "layout", "leaves", "wanted"),
    [
        ((3072, 768), Layout((1, 0)), [(768, 3072)], [(17, 18)]),
        ((512, 512, 3, 3), Layout((2, 3, 1, 0)), [(3, 3, 512, 512)], [(3, 3, 17, 17)]),
        (
            (1280, 768),
            Layout((1, 0)),
            [(768, 12, 64), *[(768, 4, 64)] * 2],
            [(18, 12, 17), *[(18, 4, 17)] * 2],
        ),
        ((100, 8192), Layout((2, 3, 1, 0), unflatten=(100, 512, 4, 4)), [(8192, 100)], [(288, 17)]),
    ],
)
def test_a_shrunk_link_arranges_its_entries_as_the_whole_one_does(shape, layout, leaves, wanted):
    link = Arrangement(("w",), shape, layout, dict(zip("qkv", leaves, strict=False)))
    shrunk = link.shrunk()
    assert list(shrunk.leaves.values()) == wanted
    values = np.arange(shrunk.size).reshape(shrunk.shape)
    np.testing.assert_array_equal(shrunk.join(list(shrunk.split(values))), values)
