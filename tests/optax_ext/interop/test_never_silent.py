"""Moves that could go wrong unseen. Each is exact, or is refused with nothing written."""

import copy
import pickle
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler as lr

import optax_ext
import torch_ref
from optax_ext import interop, torch_optim
from optax_ext._epochs import with_epochs
from optax_ext.torch_optim._adam import AdamState
from parity_tests.suite.older_versions import skips_an_empty_stage
from tests.optax_ext.interop import small
from tests.optax_ext.interop.moves import (
    channels_last,
    make,
    mixed_adafactor,
    native,
    to_optax,
    to_torch,
    trained,
)
from tests.optax_ext.interop.network import snapshot

pytestmark = pytest.mark.usefixtures("x64")


@pytest.mark.parametrize(
    "optimizer", [optim.AdamW, partial(optim.SGD, momentum=0.9), optim.Adagrad]
)
def test_state_has_its_parameters_strides(optimizer):
    stayed, back = channels_last(optimizer, 0), channels_last(optimizer, 1)
    small.train(*stayed, None, range(5))
    run = interop.to_optax(*stayed, trial=False)
    interop.to_torch(run.params, run.opt_state, *back, tx=run.tx, trial=optimizer is optim.AdamW)
    slots = [x for x in back[1].state[back[0].weight].values() if x.ndim]
    assert {x.stride() for x in slots} == {back[0].weight.stride()}
    for objects in (stayed, back):
        small.train(*objects, None, range(5, 10))
    assert snapshot(*back) == snapshot(*stayed)


@pytest.mark.parametrize(
    "scheduler",
    [partial(lr.ExponentialLR, gamma=0.8), partial(lr.MultiplicativeLR, lr_lambda=lambda _: 0.8)],
)
@pytest.mark.parametrize("held", ["a checkpoint", "a rate set by hand"])
def test_the_rate_is_the_runs_whatever_the_objects_held(scheduler, held):
    objects, back = make(partial(lr.ExponentialLR, gamma=0.8)), make(scheduler, seed=1)
    small.train(*objects, range(6))
    run = to_optax(objects)
    if held == "a checkpoint":
        back[1].load_state_dict(objects[1].state_dict())
        back = *back[:2], scheduler(back[1])
    else:
        back[1].param_groups[0]["lr"] = 0.5
    to_torch(run.params, run.opt_state, back, tx=run.tx)
    assert back[1].param_groups[0]["lr"] == pytest.approx(0.01 * 0.8**6, rel=1e-14)


@pytest.mark.parametrize("options", [{"steps_per_epoch": None}, {}])
@pytest.mark.parametrize("times", [2, 4])
def test_a_scheduler_stepped_several_times_a_step_is_refused(times, options):
    objects = make()
    for step in range(5):
        small.train(*objects[:2], None, [step])
        for _ in range(times):
            objects[2].step()
    assert "counts disagree" in small.refusal(lambda: to_optax(objects, **options), *objects)
    assert to_optax(objects, step=5 * times).step == 5


@pytest.mark.parametrize("wrong", [1000, 11, 7])
def test_steps_per_epoch_must_fit_the_counts(wrong):
    objects = make()
    small.train(*objects, range(30), every=10)
    text = small.refusal(lambda: to_optax(objects, steps_per_epoch=wrong), *objects)
    assert "counts disagree: the scheduler is at 3 and the optimizer at step 30" in text


def test_a_pickle_that_kept_steps_per_epoch_on_its_class_gives_the_plain_state():
    state = to_optax(make()).opt_state

    class Released:
        def __reduce__(self):
            return with_epochs, (state, 10)

    stored = pickle.dumps(Released())
    assert b"optax_ext._epochs" in stored
    assert jax.tree.structure(pickle.loads(stored)) == jax.tree.structure(state)


@pytest.mark.parametrize(("steps", "options"), [(10, {}), (12, {"steps_per_epoch": 4})])
def test_fractional_epochs_are_refused_for_that_reason(steps, options):
    objects = make(partial(lr.CosineAnnealingWarmRestarts, T_0=5))
    for step in range(steps):
        small.train(*objects[:2], None, [step])
        objects[2].step((step + 1) / 4)
    text = small.refusal(lambda: to_optax(objects, **options), *objects)
    assert "fractional epochs" in text
    assert text.count("\n  - ") == 1


ADAM_FAMILY = {"adam": optim.Adam, "adamax": optim.Adamax, "radam": optim.RAdam}


@pytest.mark.parametrize(
    ("name", "target"), [(a, b) for a in [*ADAM_FAMILY, "nadam"] for b in ADAM_FAMILY if a != b]
)
def test_our_own_states_are_told_apart(name, target):
    run, params, state = native(getattr(torch_optim, name)(), steps=0)
    objects = trained(ADAM_FAMILY[target])
    text = small.refusal(lambda: interop.to_torch(params, state, *objects, tx=run.tx), *objects)
    assert ("in a trial" if name == "adam" else f"does not hold the state of {target}") in text


def test_an_adamax_state_in_adams_class_goes_back_with_tx():
    """Format 1 had one class for both, and a pickle keeps it."""
    (run, params, state), objects = native(torch_optim.adamax()), trained(optim.Adamax)
    move = partial(interop.to_torch, params, AdamState(*state), *objects)
    assert "pass tx" in small.refusal(move, *objects)
    move(tx=run.tx)
    assert objects[1].state[objects[0].bias]["exp_inf"].tolist() == state.nu["bias"].tolist()


def injected(**options):
    return optax.inject_hyperparams(optax.adam, hyperparam_dtype=jnp.float32)(**options)


@pytest.mark.parametrize(
    ("tx", "make_optimizer", "problem"),
    [
        (injected(learning_rate=0.5), optim.Adam, "in a trial"),
        (injected(learning_rate=1e-3, b2=0.99), optim.Adam, "in a trial"),
        (
            optax.chain(
                optax.scale_by_adam(), optax.inject_hyperparams(optax.scale_by_learning_rate)(0.5)
            ),
            optim.Adam,
            "in a trial",
        ),
        (optax_ext.sophia_g(b2=0.9), torch_ref.SophiaG, "holds b2=0.9, but the optimizer has 0.99"),
    ],
)
def test_options_that_the_state_holds_must_be_pytorchs(tx, make_optimizer, problem):
    (run, params, state), objects = native(tx, steps=1), trained(make_optimizer)
    assert problem in small.refusal(
        lambda: interop.to_torch(params, state, *objects, tx=run.tx), *objects
    )


def test_an_injected_schedule_and_a_masked_decay_that_agree_are_moved():
    tx = optax.inject_hyperparams(optax.adamw, "mask")(
        torch_optim.exponential_lr(0.01, 0.9), weight_decay=0.01, mask=optax_ext.decay_mask
    )
    run, params, state = native(tx)
    model, optimizer = trained(partial(optim.AdamW, lr=0.01), 0, second={"weight_decay": 0.0})
    interop.to_torch(
        params, state, model, optimizer, scheduler=lr.ExponentialLR(optimizer, 0.9), tx=run.tx
    )
    assert optimizer.param_groups[1]["lr"] == pytest.approx(0.01 * 0.9**4)


@pytest.mark.parametrize("second", [{}, {"weight_decay": 0.0}, {"decoupled_weight_decay": True}])
def test_adamw_with_coupled_decay_is_exact(second):
    objects = trained(partial(optim.AdamW, weight_decay=0.5), 0)
    for group, own in zip(objects[1].param_groups, ({}, second), strict=True):
        group |= {"decoupled_weight_decay": False} | own
    run = interop.to_optax(*objects, trial=not second)
    assert "adam(0.001, weight_decay=0.5)" in str(run)
    assert small.drift(run, *objects, None, range(8)) < 1e-12


def narrow_muon():
    model = nn.Linear(8, 8, bias=False, dtype=torch.bfloat16)
    return model, optim.Muon(model.parameters(), nesterov=False)


@pytest.mark.parametrize("trial", [True, False])
@pytest.mark.parametrize(
    ("made", "problem"), [(mixed_adafactor, "mixes dtypes"), (narrow_muon, "in place")]
)
def test_what_pytorch_does_differently_in_bfloat16_is_refused(made, problem, trial):
    objects = made()
    assert problem in small.refusal(lambda: interop.to_optax(*objects, trial=trial), *objects)


def test_adafactor_over_mixed_dtypes_is_moved_once_its_eps_is_set():
    assert "eps1=1e-05" in str(interop.to_optax(*mixed_adafactor(eps=(1e-5, 1e-3))))


@pytest.mark.parametrize("how", ["inference mode", "expanded"])
def test_a_tensor_that_cannot_be_written_is_refused_first(how):
    run, (model, _) = interop.to_optax(*trained(optim.SGD), trial=False), trained(optim.SGD, seed=1)
    with torch.inference_mode(how == "inference mode"):
        zeros = torch.zeros(1, dtype=torch.float64).expand(3)
        model.bias = nn.Parameter(zeros if how == "expanded" else zeros.clone())
    objects = model, optim.SGD(model.parameters())
    text = small.refusal(
        lambda: interop.to_torch(run.params, run.opt_state, *objects, tx=run.tx), *objects
    )
    assert "bias" in text
    assert how in text


def test_instance_norms_statistics_are_carried_or_refused():
    def made():
        model = nn.InstanceNorm1d(3, affine=True, track_running_stats=True)
        return model, optim.SGD(model.parameters())

    objects, back, like = made(), made(), small.shapes(scale=(3,), bias=(3,))
    objects[0](torch.arange(12.0).reshape(1, 3, 4))
    text = small.refusal(lambda: interop.to_optax(*objects, like=like))
    assert "running_mean, running_var would not be moved" in text
    for options in ({}, dict(like=like, buffers=small.shapes(mean=(3,), var=(3,)))):
        run = interop.to_optax(*objects, **options, trial=False)
        back[0].reset_running_stats()
        interop.to_torch(
            run.params, run.opt_state, *back, buffers=run.buffers, tx=run.tx, trial=False
        )
        assert snapshot(*back) == snapshot(*objects)
    move = partial(interop.to_torch, run.params, run.opt_state, *back, tx=run.tx)
    assert "would not be moved" in small.refusal(move, *back)
    back[0].reset_running_stats()
    move(buffers={}, trial=False)
    assert not back[0].running_mean.any()


def test_a_spectral_norms_vectors_are_carried():
    model = nn.utils.parametrizations.spectral_norm(small.linear())
    assert len(interop.to_optax(model, optim.SGD(model.parameters())).buffers) == 2


def compiled(model):
    return torch.compile(model, backend="eager")


def compiled_inside(model):
    model[0] = compiled(model[0])
    return model


@pytest.mark.parametrize("like", [None, [small.like()]], ids=["by name", "like Flax"])
@pytest.mark.parametrize(
    "wrap", [compiled, compiled_inside, nn.DataParallel, lambda m: compiled(nn.DataParallel(m))]
)
def test_wrapped_models_are_unwrapped_in_both_directions(wrap, like):
    def made(wrap, seed):
        plain = nn.Sequential(small.linear(seed=seed))
        return plain[0], wrap(plain), optim.Adafactor(plain.parameters())

    for there, here in [(wrap, copy.copy), (copy.copy, wrap)]:
        (layer, *objects), (other, *back) = made(there, 0), made(here, 1)
        small.train(*objects, None, range(3))
        run = interop.to_optax(*objects, like=like, trial=False)
        interop.to_torch(run.params, run.opt_state, *back, trial=False, tx=run.tx)
        assert snapshot(other, back[1]) == snapshot(layer, objects[1])


def no_warm_up(kind):
    def made(optimizer):
        stages = [kind(optimizer, total_iters=0), lr.CosineAnnealingLR(optimizer, 20)]
        return lr.SequentialLR(optimizer, stages, [0])

    return made


@pytest.mark.parametrize("kind", [lr.LinearLR, lr.ConstantLR])
def test_a_warm_up_of_no_steps_moves_as_the_installed_pytorch_runs_it(kind):
    objects, back, options = make(no_warm_up(kind)), make(no_warm_up(kind)), {}
    small.train(*objects, range(3))
    if not skips_an_empty_stage():
        with pytest.raises(ValueError, match=r"milestone of 0 but began.*pass total_steps"):
            to_optax(objects)
        options = {"total_steps": 10}
    run = to_optax(objects, **options)
    to_torch(run.params, run.opt_state, back, **options, tx=run.tx)
    assert back[2].get_last_lr() == pytest.approx(objects[2].get_last_lr(), rel=1e-12)
    assert small.drift(run, *objects, range(3, 10)) < 1e-12


@pytest.mark.parametrize(
    "scheduler",
    [
        partial(lr.MultiStepLR, milestones=[4.0, 6.5, np.float64(7)]),
        partial(lr.CosineAnnealingLR, T_max=50.0),
        partial(lr.StepLR, step_size=3.0),
        *(partial(kind, total_iters=0) for kind in (lr.LinearLR, lr.ConstantLR, lr.PolynomialLR)),
    ],
)
def test_numbers_of_steps_are_taken_as_pytorch_takes_them(scheduler):
    objects = make(scheduler)
    small.train(*objects, range(3))
    assert small.drift(to_optax(objects), *objects, range(3, 10)) < 1e-12
