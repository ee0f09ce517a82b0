"""A JAX leaf that is named like one of PyTorch's buffers."""

import jax
import jax.numpy as jnp
import pytest
import torch
from flax import nnx

from parity_tests import assert_models_match, compare_models

from .ports.small import block, mlp

SHIFT = [0.5, -0.25, 2.0]
ABSTRACT = jax.ShapeDtypeStruct((3,), "float32")


def shifted(value, name="shift"):
    arguments = block(
        lambda m, x: m.b(m.a(x) + m.shift), lambda m, x: m.b(m.a(x) + getattr(m, name)[...])
    )
    arguments["torch_model"].register_buffer("shift", torch.tensor(SHIFT))
    setattr(arguments["jax_model"], name, nnx.Variable(value))
    return arguments


def test_an_abstract_variable_is_filled_from_the_buffer():
    report = assert_models_match(**shifted(ABSTRACT))
    assert "Abstract, so filled from PyTorch's buffers and not checked: shift." in report.notes


@pytest.mark.parametrize("dtype", ["float32", "int32"])
@pytest.mark.parametrize("is_linen", [False, True])
def test_an_abstract_leaf_of_a_tree_is_filled_too(dtype, is_linen):
    arguments = mlp(torch_loss=lambda net, x: net(x + net.shift).square().mean())
    arguments["torch_model"].register_buffer("shift", torch.arange(3).to(getattr(torch, dtype)))
    params, loss = arguments["jax_model"], arguments["jax_loss"]
    leaf = {"shift": jax.ShapeDtypeStruct((3,), dtype)}
    arguments["jax_model"] = {"params": params, "fixed": leaf} if is_linen else params | leaf
    arguments["jax_loss"] = lambda v, x: loss(v.get("params", v), x + v.get("fixed", v)["shift"])
    assert_models_match(**arguments)


def test_an_abstract_variable_without_a_buffer_is_refused():
    with pytest.raises(ValueError, match=r"no values in offset.*Give a concrete model"):
        compare_models(**shifted(ABSTRACT, "offset"))


def test_a_parameter_that_jax_holds_as_a_plain_variable_is_named():
    arguments = shifted(jnp.zeros(3))
    arguments["torch_model"].shift = torch.nn.Parameter(torch.zeros(3))
    with pytest.raises(ValueError, match="JAX has shift, but not as a parameter"):
        compare_models(**arguments)


def test_a_buffer_left_at_zero_is_not_taken_for_a_missing_term():
    (finding,) = compare_models(**shifted(jnp.zeros(3))).findings
    assert "JAX's value for the buffer shift" in finding.cause
    assert "is all zeros" in finding.cause
