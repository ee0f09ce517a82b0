"""The checker's copy of a PyTorch model does what the user's does, whatever that uses."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from parity_tests import assert_models_match, compare_models

slow = pytest.mark.slow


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
