"""Each side starts a batch in the state that the batch before left it in."""

import jax.numpy as jnp
import pytest
import torch
from flax import nnx
from torch import nn

from parity_tests import assert_models_match, compare_models

from .ports.small import block, mlp


def in_a_buffer(m, x):
    m.centre.lerp_(x.mean(0), 0.5)
    return m.centre


def in_a_new_buffer(m, x):
    m.centre = (m.centre + x.mean(0)) / 2
    return m.centre


def in_a_new_attribute(m, x):
    m.last = (getattr(m, "last", 0) + x.mean(0)) / 2
    return m.last


def centred(update, in_jax):
    arguments = block(lambda m, x: m.b(m.a(x - update(m, x))), in_jax)
    arguments["torch_model"].register_buffer("centre", torch.zeros(3))
    arguments["jax_model"].centre = nnx.Variable(jnp.zeros(3))
    return arguments


@pytest.mark.parametrize("update", [in_a_buffer, in_a_new_buffer, in_a_new_attribute])
def test_a_port_that_forgets_its_state_fails_on_the_second_batch(update):
    def keeps(m, x):
        m.centre[...] = (m.centre[...] + x.mean(0)) / 2
        return m.b(m.a(x - m.centre[...]))

    arguments = centred(update, keeps)
    assert assert_models_match(**arguments).max_error < 1e-6
    assert not arguments["torch_model"].centre.any()
    assert not arguments["jax_model"].centre[...].any()
    report = compare_models(**centred(update, lambda m, x: m.b(m.a(x - x.mean(0) / 2))))
    assert (report.ok, report.trial) == (False, "perturbed weights, batch 2")


def test_linen_returns_its_collections():
    class Counting(nn.Linear):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return self.calls * super().forward(x)

    def jax_loss(variables, x):
        p, calls = variables["params"], variables["counts"]["calls"] + 1
        return jnp.sin(calls * (x @ p["kernel"] + p["bias"])).sum(), {"counts": {"calls": calls}}

    params = {"kernel": jnp.ones((3, 2)), "bias": jnp.ones(2)}
    arguments = mlp(
        torch_model=Counting(3, 2),
        jax_model={"params": params, "counts": {"calls": jnp.int32(0)}},
        torch_loss=lambda net, x: net(x).sin().sum(),
    )
    assert_models_match(**arguments | {"jax_loss": jax_loss})
    assert not compare_models(**arguments | {"jax_loss": lambda *x: jax_loss(*x)[0]})
