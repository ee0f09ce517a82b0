"""What the models share: the switch for a fault, a feed-forward layer and a loss."""

from typing import Any

import jax
import numpy as np
import optax
import torch.nn.functional as F
from flax import nnx
from torch import Tensor, nn

from ._labels import FAULTS

VOCAB, WIDTH, HIDDEN = 19, 16, 12
Batch = dict[str, Any]


class Port(nnx.Module):
    """A module that knows which fault is switched on."""

    def __init__(self, fault: str | None) -> None:
        self.fault = fault

    def has(self, name: str) -> bool:
        assert name in FAULTS, name
        return self.fault == name


def linear(inputs: int, outputs: int, rngs: nnx.Rngs) -> nnx.Linear:
    return nnx.Linear(inputs, outputs, use_bias=False, rngs=rngs)


class TorchSwiGLU(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gate = nn.Linear(WIDTH, HIDDEN, bias=False)
        self.up = nn.Linear(WIDTH, HIDDEN, bias=False)
        self.down = nn.Linear(HIDDEN, WIDTH, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


class SwiGLU(Port):
    def __init__(self, fault: str | None, rngs: nnx.Rngs) -> None:
        super().__init__(fault)
        self.gate = linear(WIDTH, HIDDEN, rngs)
        self.up = linear(WIDTH, HIDDEN, rngs)
        self.down = linear(HIDDEN, WIDTH, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        gate, up = self.gate(x), self.up(x)
        if self.has("expert_branches_swapped"):
            gate, up = up, gate
        act = jax.nn.gelu if self.has("expert_gelu") else jax.nn.silu
        return self.down(act(gate) * up)


def token_batch(rng: np.random.Generator) -> Batch:
    tokens = rng.integers(1, VOCAB, size=(3, 7))
    mask = np.arange(7) < np.array([[4], [7], [6]])
    return {"tokens": tokens * mask, "mask": mask}


def torch_next_token_loss(logits: Tensor, batch: Batch) -> Tensor:
    labels = batch["tokens"].masked_fill(~batch["mask"], -100)
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


def next_token_loss(model: Port, logits: jax.Array, batch: Batch) -> jax.Array:
    labels, mask = batch["tokens"][:, 1:], batch["mask"][:, 1:]
    if model.has("labels_unshifted"):
        labels, mask = batch["tokens"][:, :-1], batch["mask"][:, :-1]
    losses = optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], labels) * mask
    if model.has("mean_over_padding"):
        return losses.mean()
    if model.has("mean_of_means"):
        return (losses.sum(1) / mask.sum(1)).mean()
    return losses.sum() / mask.sum()
