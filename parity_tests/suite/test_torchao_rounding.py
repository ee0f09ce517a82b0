"""Random bits cannot agree across frameworks, so the distributions of the weights are compared."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch

import optax_ext
from optax_ext import torch_optim

torchao_adam = pytest.importorskip("torchao.optim.adam")

# Each row holds many copies of one weight. Some cross a power of two, where the spacing changes.
START = np.repeat(np.float32([[1.5], [1.0], [-1.0], [-0.49609375], [0.125], [20.0]]), 8192, axis=1)
RATE, DECAY = 1e-3, 0.1


def theirs(steps):
    p = torch.nn.Parameter(torch.tensor(START, dtype=torch.bfloat16))
    p.grad = torch.ones_like(p)
    # torchao rounds its averages to the nearest bfloat16. With these betas that loses nothing.
    optimizer = torchao_adam._AdamW(
        [p], lr=RATE, betas=(0.0, 0.0), weight_decay=DECAY, bf16_stochastic_round=True
    )
    with torch.random.fork_rng(devices=[]), torch.compiler.set_stance("force_eager"):
        torch.manual_seed(0)
        for _ in range(steps):
            optimizer.step()
    return p.detach().float().numpy()


@jax.jit
def ours(steps, rate):
    adamw = torch_optim.adamw(rate, b1=0.0, b2=0.0, weight_decay=DECAY)
    tx, params = optax_ext.stochastic_rounding(adamw, jax.random.key(0)), jnp.bfloat16(START)

    def step(_, carry):
        params, state = carry
        updates, state = tx.update(jnp.ones_like(params), state, params)
        return optax.apply_updates(params, updates), state

    return jax.lax.fori_loop(0, steps, step, (params, tx.init(params)))[0].astype(jnp.float32)


def largest_gap(a, b):
    """Kolmogorov and Smirnov's distance between two samples."""
    return max(abs(np.mean(a <= x) - np.mean(b <= x)) for x in np.union1d(a, b))


@pytest.mark.parametrize("steps", [1, 50])
def test_the_weights_are_distributed_as_under_torchaos_adamw(steps):
    wanted = theirs(steps)
    bound = 1.95 * np.sqrt(2 / START.shape[1])  # Chance passes it once in 1,000 times at most.
    assert max(map(largest_gap, np.asarray(ours(steps, RATE)), wanted)) < bound
    assert max(map(largest_gap, np.asarray(ours(steps, 1.05 * RATE)), wanted)) > bound
