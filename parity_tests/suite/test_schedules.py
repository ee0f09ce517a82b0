"""The schedules agree at every step, under jit, on their boundaries and past their ends."""

import jax
import numpy as np
import pytest
import torch

import optax_ext
import torch_ref
from torch_ref._schedules import XADAM_SCHEDULES

pytestmark = pytest.mark.real_compiler


def optax_rates(schedule, steps):
    return np.asarray(jax.jit(jax.vmap(schedule))(np.arange(steps, dtype=np.int32)))


def config_rates(config, steps):
    """Return the rates of PyTorch and of Optax."""
    optimizer = torch_ref.get_optimizer(torch.nn.Linear(1, 1), config)
    scheduler, rates = torch_ref.get_scheduler(optimizer, config), []
    for _ in range(steps):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    with jax.enable_x64(True):
        return rates, optax_rates(optax_ext.get_schedule(config), steps)


# In floating point, 30 × 0.1 is above 3 and 100 × 0.29 is below 29.
LENGTHS = [(30, 0.1), (100, 0.29), (49, 0.0), (7, 0.5), (12.5, 0.2), (100 / 3, 0.0)]


@pytest.mark.parametrize("name", XADAM_SCHEDULES)
def test_xadam_schedules(name, x64):
    ours = [optax_ext.xadam_schedule(name, 1.0, n, warmup=share, ends=0.2) for n, share in LENGTHS]
    found = optax_rates(lambda count: [schedule(count) for schedule in ours], 201)
    for (total, warmup), rates in zip(LENGTHS, found, strict=True):
        options = dict(schedule=name, t_total=total, warmup=warmup, lr_ends=0.2)
        optimizer = torch_ref.XAdam([torch.zeros(1)], lr=1.0, **options)
        expected = [optimizer.step() for _ in range(int(2 * total) + 1)]
        np.testing.assert_allclose(rates[: len(expected)], expected, 0, 1e-14, err_msg=str(options))


@pytest.mark.parametrize("warmup", [0, 7])
@pytest.mark.parametrize("name", ["cosine", "linear", "polynomial", "constant"])
def test_config_schedules(name, warmup):
    config = dict(optimizer="lion", learning_rate=1, lr_scheduler=name, warmup_steps=warmup)
    config |= dict(total_steps=49, lr_scheduler_kwargs={"eta_min": 0.01, "power": 0.5})
    np.testing.assert_allclose(*config_rates(config, 100), rtol=0, atol=1e-14)


@pytest.mark.parametrize("name", ["constant", "none", None])
def test_a_constant_schedule_warms_up(name):
    for rates in config_rates(dict(optimizer="prodigy", lr_scheduler=name, warmup_steps=2), 4):
        np.testing.assert_allclose(rates, [1e-8, 0.5 + 0.5e-8, 1, 1], rtol=1e-14)
