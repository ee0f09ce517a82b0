"""A sparse mixture of experts with limited capacity, a shared expert and two auxiliary losses.

PyTorch gathers however many tokens an expert has. JAX fills buffers of a fixed size.
"""

import math

import jax
import jax.numpy as jnp
import torch
import torch.nn.functional as F
from flax import nnx
from torch import Tensor, nn

from ._parts import (
    VOCAB,
    WIDTH,
    Batch,
    Port,
    SwiGLU,
    TorchSwiGLU,
    linear,
    next_token_loss,
    torch_next_token_loss,
)

EXPERTS, TOP_K, CAPACITY_FACTOR, ROUTE_SCALE = 4, 2, 0.8, 2.5


class Buffer(nnx.Variable):
    """A tensor that is not trained."""


class TorchRouter(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gate = nn.Linear(WIDTH, EXPERTS, bias=False)
        self.register_buffer("selection_bias", torch.tensor([0.04, -0.03, 0.0, 0.02]))

    def forward(self, x: Tensor, mask: Tensor) -> tuple[Tensor, ...]:
        logits = self.gate(x)
        probs = logits.softmax(-1)
        chosen = (probs + self.selection_bias).topk(TOP_K).indices
        weights = probs.gather(-1, chosen)
        weights = weights / weights.sum(-1, keepdim=True) * ROUTE_SCALE
        load = F.one_hot(chosen[mask], EXPERTS).to(x.dtype).mean((0, 1))
        balance = EXPERTS * (load * probs[mask].mean(0)).sum()
        return weights, chosen, balance, logits


class Router(Port):
    def __init__(self, fault: str | None, rngs: nnx.Rngs) -> None:
        super().__init__(fault)
        self.gate = linear(WIDTH, EXPERTS, rngs)
        self.selection_bias = Buffer(jnp.zeros(EXPERTS))

    def __call__(self, x: jax.Array, mask: jax.Array) -> tuple[jax.Array, ...]:
        logits = self.gate(x)
        if self.has("router_sigmoid"):
            probs = jax.nn.sigmoid(logits)
        else:
            probs = jax.nn.softmax(logits, axis=0 if self.has("router_softmax_axis") else -1)
        biased = probs + self.selection_bias[...]
        if self.has("topk_ascending"):
            chosen = jnp.argsort(biased)[:, :TOP_K]
        else:
            chosen = jax.lax.top_k(biased, TOP_K)[1]
        weights = jnp.take_along_axis(biased if self.has("bias_in_weights") else probs, chosen, -1)
        total = weights.sum(-1, keepdims=True)
        if self.has("renorm_detached"):
            total = jax.lax.stop_gradient(total)
        if not self.has("topk_not_renormalised"):
            weights = weights / total
        if not self.has("route_scale_missing"):
            weights = weights * ROUTE_SCALE

        counted = chosen[:, :1] if self.has("balance_top1") else chosen
        real = (jnp.ones_like(mask) if self.has("balance_padding") else mask)[:, None]
        load = (jax.nn.one_hot(counted, EXPERTS, dtype=x.dtype).mean(1) * real).sum(0) / real.sum()
        importance = (probs * real).sum(0) / real.sum()
        if self.has("balance_detached"):
            importance = jax.lax.stop_gradient(importance)
        return weights, chosen, EXPERTS * (load * importance).sum(), logits


class TorchMixture(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.router = TorchRouter()
        self.experts = nn.ModuleList(TorchSwiGLU() for _ in range(EXPERTS))
        self.shared = TorchSwiGLU()
        self.shared_gate = nn.Linear(WIDTH, 1, bias=False)

    def forward(self, inputs: Tensor, mask: Tensor) -> tuple[Tensor, ...]:
        x, mask = inputs.flatten(0, 1), mask.flatten()
        weights, chosen, balance, logits = self.router(x, mask)
        capacity = math.ceil(CAPACITY_FACTOR * TOP_K * len(x) / EXPERTS)
        y = torch.zeros_like(x)
        for e, expert in enumerate(self.experts):
            rank, token = torch.where((e == chosen.T) & mask)
            rank, token = rank[:capacity], token[:capacity]
            y.index_add_(0, token, expert(x[token]) * weights[token, rank, None])
        y = y + torch.sigmoid(self.shared_gate(x)) * self.shared(x)
        return y.view_as(inputs), balance, logits


class Mixture(Port):
    def __init__(self, fault: str | None, rngs: nnx.Rngs) -> None:
        super().__init__(fault)
        self.router = Router(fault, rngs)
        self.experts = nnx.List([SwiGLU(fault, rngs) for _ in range(EXPERTS)])
        self.shared = SwiGLU(None, rngs)
        self.shared_gate = linear(WIDTH, 1, rngs)

    def __call__(self, inputs: jax.Array, mask: jax.Array) -> tuple[jax.Array, ...]:
        x, mask = inputs.reshape(-1, WIDTH), mask.reshape(-1)
        weights, chosen, balance, logits = self.router(x, mask)
        rounding = math.floor if self.has("capacity_floor") else math.ceil
        capacity = rounding(CAPACITY_FACTOR * TOP_K * len(x) / EXPERTS)
        y = jnp.zeros_like(x)
        for e, expert in enumerate(self.experts):
            wanted = chosen == e
            if not self.has("padding_routed"):
                wanted = wanted & mask[:, None]
            if self.has("capacity_order"):
                token, rank = jnp.nonzero(wanted, size=capacity)
            else:
                rank, token = jnp.nonzero(wanted.T, size=capacity)
            filled = jnp.arange(capacity) < wanted.sum()
            weight = weights[token, rank][:, None]
            if self.has("weight_on_input"):
                out = expert(x[token] * weight)
            else:
                out = expert(x[token]) * weight
            rows = y.at[jnp.where(filled, token, len(x))]
            scatter = rows.set if self.has("scatter_set") else rows.add
            y = scatter(out, mode="drop")
        gate = self.shared_gate(x)
        if not self.has("shared_ungated"):
            gate = jax.nn.sigmoid(gate)
        y = y + gate * self.shared(x)
        return y.reshape(inputs.shape), balance, logits


class TorchExpertBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(WIDTH, eps=1e-6)
        self.moe = TorchMixture()

    def forward(self, x: Tensor, mask: Tensor) -> tuple[Tensor, ...]:
        y, balance, logits = self.moe(self.norm(x), mask)
        return x + y, balance, logits


class ExpertBlock(nnx.Module):
    def __init__(self, fault: str | None, rngs: nnx.Rngs) -> None:
        self.norm = nnx.RMSNorm(WIDTH, rngs=rngs)
        self.moe = Mixture(fault, rngs)

    def __call__(self, x: jax.Array, mask: jax.Array) -> tuple[jax.Array, ...]:
        y, balance, logits = self.moe(self.norm(x), mask)
        return x + y, balance, logits


class TorchExperts(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCAB, WIDTH)
        self.blocks = nn.ModuleList(TorchExpertBlock() for _ in range(2))
        self.head = nn.Linear(WIDTH, VOCAB, bias=False)

    def forward(self, tokens: Tensor, mask: Tensor) -> tuple[Tensor, ...]:
        x, balances, routes = self.embed(tokens), [], []
        for block in self.blocks:
            x, balance, logits = block(x, mask)
            balances.append(balance)
            routes.append(logits)
        return self.head(x), torch.stack(balances), torch.stack(routes)


class Experts(Port):
    def __init__(self, fault: str | None, rngs: nnx.Rngs) -> None:
        super().__init__(fault)
        self.embed = nnx.Embed(VOCAB, WIDTH, rngs=rngs)
        self.blocks = nnx.List([ExpertBlock(fault, rngs) for _ in range(2)])
        self.head = linear(WIDTH, VOCAB, rngs)

    def __call__(self, tokens: jax.Array, mask: jax.Array) -> tuple[jax.Array, ...]:
        x, balances, routes = self.embed(tokens), [], []
        for block in self.blocks:
            x, balance, logits = block(x, mask)
            balances.append(balance)
            routes.append(logits)
        return self.head(x), jnp.stack(balances), jnp.stack(routes)


def torch_experts_loss(model: nn.Module, batch: Batch) -> Tensor:
    logits, balances, routes = model(batch["tokens"], batch["mask"])
    z_loss = routes.logsumexp(-1).square().mean()
    return torch_next_token_loss(logits, batch) + 0.01 * balances.mean() + 0.001 * z_loss


def experts_loss(model: Experts, batch: Batch) -> jax.Array:
    logits, balances, routes = model(batch["tokens"], batch["mask"])
    z = jax.nn.logsumexp(routes, -1)
    z_loss = z.mean() if model.has("z_loss_unsquared") else jnp.square(z).mean()
    balance = balances.sum() if model.has("balance_summed") else balances.mean()
    return next_token_loss(model, logits, batch) + 0.01 * balance + 0.001 * z_loss
