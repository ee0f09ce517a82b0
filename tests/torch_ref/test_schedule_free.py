"""The schedule-free classes against the package that they replace, in both modes."""

import copy
import inspect

import pytest
import schedulefree
import torch

import torch_ref
from tests.torch_ref.problem import (
    assert_equal,
    assert_same_path,
    make_params,
    params_of,
    train,
)

NAMES = ["AdamWScheduleFree", "SGDScheduleFree"]
OPTIONS = dict(lr=0.05, weight_decay=0.1, warmup_steps=7, r=0.5, weight_lr_power=1.5)
both_classes = pytest.mark.parametrize("name", NAMES)


def make(package, name, params=None, **options):
    params = params or make_params()
    groups = [{"params": params[:2]}, {"params": params[2:], "lr": 0.02, "weight_decay": 0.0}]
    return getattr(package, name)(groups, **options)


def evaluated_after(optimizer, steps):
    """The weights of both modes."""
    optimizer.train()
    trained = train(optimizer, steps)
    optimizer.eval()
    return [*trained, *(p.detach().clone() for p in params_of(optimizer))]


@both_classes
@pytest.mark.parametrize("options", [{}, OPTIONS | {"foreach": False}], ids=["defaults", "others"])
def test_both_modes_have_the_source_s_weights(name, options):
    theirs, ours = (make(package, name, **options) for package in (schedulefree, torch_ref))
    for steps in range(2), range(2, 10), range(10, 40):
        ends = (evaluated_after(optimizer, steps) for optimizer in (ours, theirs))
        assert_same_path(*ends, make_params() * 2, 1e-12)


@both_classes
@pytest.mark.parametrize("mode", ["train", "eval"])
@pytest.mark.parametrize("packages", [(schedulefree, torch_ref), (torch_ref, schedulefree)])
def test_each_continues_from_the_other_s_checkpoint(name, mode, packages):
    first = make(packages[0], name, **OPTIONS)
    middle = evaluated_after(first, range(5))
    getattr(first, mode)()
    second = make(packages[1], name, copy.deepcopy(params_of(first)))
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    assert_same_path(*(evaluated_after(x, range(5, 12)) for x in (second, first)), middle, 1e-12)


@both_classes
def test_the_arguments_and_keys_are_the_source_s_and_the_rounding(name):
    def describe(package):
        evaluated_after(optimizer := make(package, name), [0])
        saved, arguments = optimizer.state_dict(), inspect.signature(type(optimizer)).parameters
        keys = saved["state"][0].keys(), saved["param_groups"][0].keys()
        return [(x.name, x.default) for x in arguments.values()], *keys

    arguments, state, group = describe(schedulefree)
    wanted = [*arguments, ("rounding", "compensated")], state, {*group, "rounding"}
    assert describe(torch_ref) == wanted


def test_a_step_in_eval_mode_is_refused_before_anything_changes():
    optimizer = torch_ref.AdamWScheduleFree(make_params())
    with pytest.raises(RuntimeError, match=r"Call optimizer.train\(\)"):
        train(optimizer, [0])
    assert (optimizer.state, optimizer.param_groups[0]["k"]) == ({}, 0)


def test_a_group_added_in_train_mode_steps_and_switches_as_a_new_optimizer_does():
    params = make_params()
    grown, new = (torch_ref.SGDScheduleFree(x, **OPTIONS) for x in (params[:2], make_params()[2:]))
    grown.train()
    train(grown, range(3))
    grown.add_param_group({"params": params[2:]})
    train(grown, range(3, 8))
    grown.eval()
    assert_equal(params[2:], evaluated_after(new, range(3, 8))[2:])


def test_it_starts_from_weights_that_are_loaded_after_its_state_is_made():
    optimizer = torch_ref.SGDScheduleFree(params := make_params(), lr=0.0)
    for param in params:
        param.data += 1
        param.grad = torch.zeros_like(param)
    optimizer.step(closure=None)  # As torch.distributed.checkpoint asks for the state.
    assert optimizer.state
    optimizer.param_groups[0]["lr"] = 0.1
    for param in params:
        param.data -= 1
    wanted = evaluated_after(torch_ref.SGDScheduleFree(make_params(), lr=0.1), range(3))
    assert_equal(evaluated_after(optimizer, range(3)), wanted)


@both_classes
@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_weights_are_those_of_float32_rounded_in_both_modes(name, foreach, dtype):
    def run(dtype):
        optimizer = make(torch_ref, name, make_params(dtype), lr=1e-3, foreach=foreach)
        for steps in range(10), range(10, 20):
            optimizer.train()
            yield train(optimizer, steps, lambda p, t: torch.full_like(p, t % 3 - 0.5))
            optimizer.eval()
            yield [p.detach().clone() for p in params_of(optimizer)]

    assert_equal([*run(dtype)], [[p.to(dtype) for p in x] for x in run(torch.float32)])
