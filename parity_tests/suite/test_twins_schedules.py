"""The twins of PyTorch's schedulers, at every step up to twice their length."""

import inspect
import math
import operator
from collections import Counter
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler

from optax_ext import torch_optim
from parity_tests.suite.older_versions import skips_an_empty_stage

pytestmark = pytest.mark.real_compiler

RATE = 0.3
CLASSES = {
    "step_lr": lr_scheduler.StepLR,
    "multi_step_lr": lr_scheduler.MultiStepLR,
    "constant_lr": lr_scheduler.ConstantLR,
    "linear_lr": lr_scheduler.LinearLR,
    "exponential_lr": lr_scheduler.ExponentialLR,
    "polynomial_lr": lr_scheduler.PolynomialLR,
    "cosine_annealing_lr": lr_scheduler.CosineAnnealingLR,
    "cosine_annealing_warm_restarts": lr_scheduler.CosineAnnealingWarmRestarts,
}
CYCLES = {
    "cyclic_lr": lr_scheduler.CyclicLR,
    "cyclic_momentum": lr_scheduler.CyclicLR,
    "one_cycle_lr": lr_scheduler.OneCycleLR,
    "one_cycle_momentum": lr_scheduler.OneCycleLR,
}
# (name, length, options). 49 and 103 are lengths T for which T·(1/T) is below 1.
CASES = [
    ("step_lr", 147, dict(step_size=49)),
    ("step_lr", 10, dict(step_size=1, gamma=1.1)),
    ("multi_step_lr", 90, dict(milestones=[90, 0, 49, 49], gamma=0.5)),
    ("multi_step_lr", 5, dict(milestones=Counter([2, 2, 5]))),
    ("multi_step_lr", 5, dict(milestones=[])),
    ("constant_lr", 5, {}),
    ("constant_lr", 49, dict(factor=0.01, total_iters=49)),
    ("linear_lr", 5, {}),
    ("linear_lr", 1000, dict(start_factor=1e-8, total_iters=1000)),
    ("linear_lr", 49, dict(start_factor=1.0, end_factor=0.0, total_iters=49)),
    ("exponential_lr", 10_000, dict(gamma=0.9999)),
    ("exponential_lr", 2, dict(gamma=0.0)),
    ("polynomial_lr", 5, {}),
    ("polynomial_lr", 103, dict(total_iters=103, power=0.1)),
    ("polynomial_lr", 3, dict(total_iters=3, power=0.0)),
    ("cosine_annealing_lr", 1, dict(T_max=1)),
    ("cosine_annealing_lr", 100, dict(T_max=49, eta_min=1e-3)),
    ("cosine_annealing_warm_restarts", 98, dict(T_0=49)),
    ("cosine_annealing_warm_restarts", 1023, dict(T_0=1, T_mult=2)),
    ("cosine_annealing_warm_restarts", 400, dict(T_0=10, T_mult=3, eta_min=1e-3)),
]


def pytorch_values(make_scheduler, steps):
    """The rate and the momentum in force at each of the first steps."""
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=RATE, momentum=0.5)
    scheduler, group = make_scheduler(optimizer), optimizer.param_groups[0]
    optimizer.step()
    values = [(group["lr"], group["momentum"])]
    while len(values) < steps:
        scheduler.step()
        values.append((group["lr"], group["momentum"]))
    return np.array(values).T


def assert_all_follow(schedules, curves):
    """To 1e-12 of the peak in float64, and to a few roundings of each value in float32."""
    counts = [np.arange(len(curve), dtype=np.int32) for curve in curves]
    for dtype, rtol in (("float64", 0), ("float32", 3e-6)):
        with jax.enable_x64(dtype == "float64"), jax.numpy_dtype_promotion("strict"):
            found = jax.jit(lambda t: [*map(operator.call, map(jax.vmap, schedules), t)])(counts)
        for values, curve in zip(found, curves, strict=True):
            assert values.dtype == dtype
            np.testing.assert_allclose(values, curve, rtol=rtol, atol=1e-12 * np.abs(curve).max())


@pytest.mark.parametrize("name", CLASSES)
def test_schedule(name):
    rows = [(2 * length + 1, options) for each, length, options in CASES if each == name]
    curves = [pytorch_values(partial(CLASSES[name], **options), n)[0] for n, options in rows]
    assert_all_follow([getattr(torch_optim, name)(RATE, **options) for _, options in rows], curves)


def test_a_long_cosine_follows_pytorchs_closed_form_where_its_recursion_drifts():
    """Just after T_max PyTorch divides by 1 + cos(π + π/T), which has lost half of its digits."""
    total, closed = 1105, []

    def make(optimizer):
        closed.append(lr_scheduler.CosineAnnealingLR(optimizer, total))
        return closed[0]

    rates, _ = pytorch_values(make, 2 * total + 1)
    for t in range(total + 1, len(rates)):
        closed[0].last_epoch = t
        rates[t] = closed[0]._get_closed_form_lr()[0]
    assert_all_follow([torch_optim.cosine_annealing_lr(RATE, total)], [rates])


@pytest.mark.parametrize(
    ("length", "shape"),
    [
        (4000, {}),
        (147, dict(step_size_up=20, step_size_down=29, mode="triangular2")),
        (49, dict(step_size_up=49, step_size_down=0)),
        (50, dict(step_size_up=2.5, step_size_down=4.25, mode="exp_range", gamma=0.98)),
        (50, dict(step_size_up=5, scale_fn=lambda cycle: 1 / cycle)),
        (50, dict(step_size_up=5, scale_fn=lambda t: 0.9**t, scale_mode="iterations")),
    ],
)
def test_cyclic(length, shape):
    rates, momenta = pytorch_values(
        lambda optimizer: lr_scheduler.CyclicLR(optimizer, 0.01, RATE, **shape), 2 * length + 1
    )
    ours = torch_optim.cyclic_lr(0.01, RATE, **shape), torch_optim.cyclic_momentum(**shape)
    assert_all_follow(ours, [rates, momenta])


@pytest.mark.parametrize(
    "shape",
    [
        dict(total_steps=1000),
        dict(total_steps=49, anneal_strategy="linear"),
        dict(total_steps=103, three_phase=True),
        dict(total_steps=100, pct_start=0.7, three_phase=True, anneal_strategy="linear"),
        dict(total_steps=10, pct_start=0.0),
        dict(total_steps=2),
    ],
    ids=str,
)
def test_one_cycle(shape):
    def make(optimizer):
        return lr_scheduler.OneCycleLR(optimizer, RATE, **shape)

    total = shape["total_steps"]
    with pytest.raises(ValueError, match="Tried to step"):
        pytorch_values(make, total + 2)
    rates, momenta = (np.r_[x, [x[total - 1]] * total] for x in pytorch_values(make, total + 1))
    ours = torch_optim.one_cycle_lr(RATE, **shape), torch_optim.one_cycle_momentum(**shape)
    assert_all_follow(ours, [rates, momenta])


def test_one_cycle_skips_a_phase_of_no_length():
    with pytest.raises(ZeroDivisionError):
        pytorch_values(lambda opt: lr_scheduler.OneCycleLR(opt, 1.0, 10, pct_start=0.1), 1)
    schedule = torch_optim.one_cycle_lr(1.0, 10, pct_start=0.1, final_div_factor=math.inf)
    assert_all_follow([schedule], [(1 + np.cos(np.pi * np.arange(10) / 9)) / 2])


@pytest.mark.parametrize("milestones", [[3, 10, 20, 29, 41, 50, 60], [0, 4, 4, 30, 31, 32, 49]])
def test_sequential(milestones):
    if milestones[0] == 0 and not skips_an_empty_stage():
        milestones = [1, *milestones[1:]]  # This PyTorch has no stage of no steps.
    parts = {
        "linear_lr": dict(start_factor=0.1),
        "cosine_annealing_lr": dict(T_max=9),
        "step_lr": dict(step_size=4),
        "constant_lr": {},
        "cosine_annealing_warm_restarts": dict(T_0=2, T_mult=2),
        "polynomial_lr": {},
        "multi_step_lr": dict(milestones=[0, 3]),
        "exponential_lr": dict(gamma=0.9),
    }

    def make(optimizer):
        schedulers = [CLASSES[name](optimizer, **options) for name, options in parts.items()]
        return lr_scheduler.SequentialLR(optimizer, schedulers, milestones)

    schedules = [getattr(torch_optim, name)(RATE, **options) for name, options in parts.items()]
    rates, _ = pytorch_values(make, 121)
    assert_all_follow([torch_optim.sequential_lr(schedules, milestones)], [rates])


@pytest.mark.parametrize("name", CLASSES | CYCLES)
def test_names_and_defaults_are_pytorchs(name):
    theirs = inspect.signature((CLASSES | CYCLES)[name]).parameters
    ours = dict(inspect.signature(getattr(torch_optim, name)).parameters)
    for key in ours.keys() - {"learning_rate", "total_steps"}:
        assert ours[key].default == theirs[key].default, key


def test_boundaries_are_exact_beyond_float32s_integers():
    edge = 2**24 + 1
    counts = jnp.array([edge - 1, edge])
    for schedule, wanted in [
        (torch_optim.step_lr(1.0, edge, gamma=0.0), [1, 0]),
        (torch_optim.multi_step_lr(1.0, [edge], gamma=0.0), [1, 0]),
        (torch_optim.constant_lr(1.0, factor=0.0, total_iters=edge), [0, 1]),
        (torch_optim.polynomial_lr(1.0, total_iters=edge), [1 / edge, 0]),
        (torch_optim.cosine_annealing_warm_restarts(1.0, edge), [(np.pi / 2 / edge) ** 2, 1]),
    ]:
        np.testing.assert_allclose(jax.jit(schedule)(counts), wanted, rtol=1e-6)
