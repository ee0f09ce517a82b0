"""The checker's copy of a PyTorch model does what the user's does, whatever that uses."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax import lax
from torch import nn
from torch.utils.checkpoint import checkpoint

from parity_tests import assert_models_match, compare_models

from .ports.small import Does, mlp

slow = pytest.mark.slow


def under_autocast(x):
    with torch.autocast("cpu", dtype=torch.bfloat16):
        return x @ torch.eye(4)


def through_a_view(x):
    out = torch.zeros(5, 4)
    out[:].copy_(x)
    return out


def through_float32(x):
    ones, array = torch.FloatTensor(5, 4), np.zeros(4, "float32")
    shared = torch.from_numpy(array)
    ones[:] = 1
    y = x + shared
    array += 1
    return (y * ones * shared).type(torch.FloatTensor)


class InFloat32(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.float().clone())
    backward = staticmethod(lambda _, gradient: gradient.float() @ torch.eye(4).float())


def with_a_backward_hook():
    module = nn.Identity()
    module.register_full_backward_hook(lambda _, gradients, __: (gradients[0].half(),))
    return module


IDENTITIES = {
    "float32": lambda: Does(lambda x: x.float().mul_(2).div(2) + torch.zeros(4, dtype=torch.float)),
    "half": lambda: Does(lambda x: x.half().to(torch.bfloat16).type_as(x)),
    "autocast": lambda: Does(under_autocast),
    "writes to float32": lambda: Does(through_float32),
    "writes to a view": lambda: Does(through_a_view),
    "checkpoint": lambda: Does(lambda x: checkpoint(torch.Tensor.float, x, use_reentrant=False)),
    "reentrant": lambda: Does(lambda x: checkpoint(lambda y: y.float() * 1, x, use_reentrant=True)),
    "idle randomness": lambda: Does(lambda x: x if torch.rand([]) < 2 else 0 * x),
    "vmap": lambda: Does(torch.vmap(lambda x: x * 1)),
    "grad": lambda: Does(torch.func.grad(lambda x: x.square().sum() / 2)),
    "script": lambda: torch.jit.trace(Does(lambda x: x * 1), torch.ones(5, 4)),
    "custom backward": lambda: Does(InFloat32.apply),
    "backward hook": with_a_backward_hook,
}


@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
@pytest.mark.parametrize("name", IDENTITIES)
def test_a_right_port_passes(name):
    report = assert_models_match(**mlp(jnp.tanh, ("c", IDENTITIES[name]()), steps=1))
    assert report.max_error < 1e-14
    is_noted = any(note.startswith("Half precision") for note in report.notes)
    assert is_noted == (name in ("half", "autocast"))


@pytest.mark.parametrize("name", ["vmap", "writes to a view"])
def test_a_fault_is_placed_before_what_is_not_recorded(name):
    (finding,) = compare_models(**mlp(jax.nn.relu, ("c", IDENTITIES[name]()), steps=1)).findings
    assert finding.operation == "tanh"


def verdicts(arguments, change):
    """Whether the plain port passes, and whether it does with its parameters changed."""
    plain = arguments["jax_loss"]
    losses = plain, lambda p, x: plain(p | {"a": p["a"] | change(p["a"])}, x)
    return [compare_models(**arguments | {"jax_loss": loss}).ok for loss in losses]


def test_a_hook_on_a_gradient_counts():
    arguments = mlp(steps=1)
    arguments["torch_model"].a.bias.register_hook(lambda g: g @ torch.zeros(4, 4).float())
    assert verdicts(arguments, lambda a: {"bias": lax.stop_gradient(a["bias"])}) == [False, True]
    arguments["torch_model"].b.bias.register_post_accumulate_grad_hook(print)
    with pytest.raises(ValueError, match=r"b\.bias has a hook"):
        compare_models(**arguments)


def test_a_hook_that_holds_the_model_sees_the_weights_that_are_tried():
    arguments = mlp(steps=1)
    layer = arguments["torch_model"].a
    layer.register_forward_hook(lambda _, __, y: y + layer.bias)
    assert verdicts(arguments, lambda a: {"bias": 2 * a["bias"]}) == [False, True]
    assert layer.bias.grad is None


def test_a_reentrant_checkpoint_gives_no_gradient_if_its_input_needs_none():
    def torch_loss(net, x):
        return net[1:](checkpoint(net.a, x, use_reentrant=True)).square().mean()

    assert verdicts(mlp(torch_loss=torch_loss, steps=1), lax.stop_gradient) == [False, True]


def test_a_frozen_weight_is_perturbed_too():
    arguments = mlp(steps=1)
    arguments["torch_model"].a.bias.requires_grad_(False).zero_()
    assert verdicts(arguments, lambda a: {"bias": 0.0}) == [True, False]


@slow
def test_the_default_experts_of_transformers():
    from transformers.models.qwen3_moe import modeling_qwen3_moe as qwen

    config = qwen.Qwen3MoeConfig(
        hidden_size=8, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=4,
        experts_implementation="grouped_mm",
    )  # fmt: skip
    net = qwen.Qwen3MoeSparseMoeBlock(config)
    for p in net.parameters():
        torch.nn.init.normal_(p, std=0.5)

    def jax_loss(p, x, top=2):
        shares, chosen = jax.lax.top_k(jax.nn.softmax(x @ p["gate.weight"].T), top)
        both = jnp.einsum("btd,btkhd->btkh", x, p["experts.gate_up_proj"][chosen])
        gate, up = jnp.split(both, 2, -1)
        hidden, down = jax.nn.silu(gate) * up, p["experts.down_proj"][chosen]
        return jnp.sin(jnp.einsum("btkh,btkdh,btk->btd", hidden, down, shares)).sum()

    arguments = dict(
        torch_model=net,
        jax_model={name: p.numpy(force=True) for name, p in net.named_parameters()},
        batches=[np.random.default_rng(0).normal(size=(2, 3, 8))],
        torch_loss=lambda net, x: net(x).sin().sum(),
        layouts={name: tuple(range(p.ndim)) for name, p in net.named_parameters()},
    )
    assert assert_models_match(**arguments, jax_loss=jax_loss).max_error < 1e-13
    assert not compare_models(**arguments, jax_loss=lambda p, x: jax_loss(p, x, top=1))


@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
def test_a_traced_layer_has_weights_of_its_own():
    arguments = mlp(steps=1, rename={"a.weight": "a.kernel"}, layouts={"a.weight": (1, 0)})
    net = arguments["torch_model"]
    net.a = torch.jit.trace(net.a, torch.ones(5, 3))
    assert verdicts(arguments, lambda a: {"bias": -a["bias"]}) == [True, False]


def test_weights_in_half_precision_are_noted():
    arguments = mlp(steps=1)
    arguments["torch_model"].bfloat16()
    assert "weights in torch.bfloat16" in " ".join(assert_models_match(**arguments).notes)
