"""Two-layer networks with ports, into which a test puts the part that it is about."""

import jax.numpy as jnp
import numpy as np
import torch
from flax import nnx
from torch import nn

ODD_NAME = "<b>$\\frac$\x1b"


def mlp(activation=jnp.tanh, *middle, **changes):
    """A two-layer network and its port. `middle` goes between PyTorch's layers."""
    torch.manual_seed(0)
    net = nn.Sequential()
    for name, module in (
        ("a", nn.Linear(3, 4)),
        (ODD_NAME, nn.Tanh()),
        *middle,
        ("b", nn.Linear(4, 2)),
    ):
        net.add_module(name, module)
    sizes = {"a": (3, 4), "b": (4, 2)}
    params = {k: {"kernel": np.ones(s, "f"), "bias": np.zeros(s[1], "f")} for k, s in sizes.items()}

    def jax_loss(p, x):
        hidden = activation(x @ p["a"]["kernel"] + p["a"]["bias"])
        return jnp.square(hidden @ p["b"]["kernel"] + p["b"]["bias"]).mean()

    rng = np.random.default_rng(0)
    batches = [scale * rng.normal(size=(5, 3)) for scale in (1, 3)]
    losses = dict(torch_loss=lambda net, x: net(x).square().mean(), jax_loss=jax_loss)
    return dict(torch_model=net, jax_model=params, batches=batches, **losses) | changes


class Does(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


class Block(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.a, self.b, self.run = nn.Linear(3, 3), nn.Linear(3, 3), forward

    def forward(self, x):
        return self.run(self, x)


def block(in_torch, in_jax, **changes):
    """Two dense layers, and how each side uses them."""
    torch.manual_seed(0)
    rngs = nnx.Rngs(0)
    net = nnx.Dict(a=nnx.Linear(3, 3, rngs=rngs), b=nnx.Linear(3, 3, rngs=rngs))
    return (
        mlp(
            torch_model=Block(in_torch),
            jax_model=net,
            jax_loss=lambda m, x: jnp.square(in_jax(m, x)).mean(),
        )
        | changes
    )
