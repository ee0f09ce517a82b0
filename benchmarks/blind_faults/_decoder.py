"""A decoder with rotary positions, grouped sliding-window attention and a tied head."""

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

HEADS, KV_HEADS, HEAD_SIZE, WINDOW, ROPE_BASE = 4, 2, 4, 3, 500000.0


class TorchRope(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        freqs = ROPE_BASE ** (-torch.arange(0, HEAD_SIZE, 2, dtype=x.dtype) / HEAD_SIZE)
        angles = torch.outer(torch.arange(x.shape[2], dtype=x.dtype), freqs).repeat(1, 2)
        a, b = x.chunk(2, dim=-1)
        return x * angles.cos() + torch.cat([-b, a], dim=-1) * angles.sin()


class Rope(Port):
    def __call__(self, x: jax.Array) -> jax.Array:
        base = 10000.0 if self.has("rope_base") else ROPE_BASE
        freqs = base ** (-jnp.arange(0, HEAD_SIZE, 2, dtype=x.dtype) / HEAD_SIZE)
        angles = jnp.outer(jnp.arange(x.shape[2], dtype=x.dtype), freqs)
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        if self.has("rope_interleaved"):
            a, b = x[..., ::2], x[..., 1::2]
            return jnp.stack([a * cos - b * sin, b * cos + a * sin], -1).reshape(x.shape)
        a, b = jnp.split(x, 2, axis=-1)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


class TorchGroupedAttention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.q = nn.Linear(WIDTH, WIDTH, bias=False)
        self.k = nn.Linear(WIDTH, KV_HEADS * HEAD_SIZE, bias=False)
        self.v = nn.Linear(WIDTH, KV_HEADS * HEAD_SIZE, bias=False)
        self.o = nn.Linear(WIDTH, WIDTH, bias=False)
        self.rope = TorchRope()

    def forward(self, x: Tensor) -> Tensor:
        b, t, _ = x.shape
        q, k, v = (f(x).view(b, t, -1, HEAD_SIZE).transpose(1, 2) for f in (self.q, self.k, self.v))
        q, k = self.rope(q), self.rope(k)
        k, v = (a.repeat_interleave(HEADS // KV_HEADS, dim=1) for a in (k, v))
        mask = torch.ones(t, t, dtype=torch.bool).tril().triu(1 - WINDOW)
        y = F.scaled_dot_product_attention(q, k, v, attn_mask=mask)
        return self.o(y.transpose(1, 2).reshape(b, t, WIDTH))


class GroupedAttention(Port):
    def __init__(self, fault: str | None, rngs: nnx.Rngs) -> None:
        super().__init__(fault)
        self.q = linear(WIDTH, WIDTH, rngs)
        self.k = linear(WIDTH, KV_HEADS * HEAD_SIZE, rngs)
        self.v = linear(WIDTH, KV_HEADS * HEAD_SIZE, rngs)
        self.o = linear(WIDTH, WIDTH, rngs)
        self.rope = Rope(fault)

    def __call__(self, x: jax.Array) -> jax.Array:
        b, t, _ = x.shape
        q, k, v = (
            f(x).reshape(b, t, -1, HEAD_SIZE).swapaxes(1, 2) for f in (self.q, self.k, self.v)
        )
        q, k = self.rope(q), self.rope(k)
        if self.has("kv_tiled"):
            k, v = (jnp.tile(a, (1, HEADS // KV_HEADS, 1, 1)) for a in (k, v))
        else:
            k, v = (jnp.repeat(a, HEADS // KV_HEADS, axis=1) for a in (k, v))
        size = WIDTH if self.has("scale_by_width") else HEAD_SIZE
        scores = jnp.einsum("bhqd,bhkd->bhqk", q, k) / math.sqrt(size)
        distance = jnp.arange(t)[:, None] - jnp.arange(t)
        near = distance <= WINDOW if self.has("window_off_by_one") else distance < WINDOW
        y = jax.nn.softmax(jnp.where(near & (distance >= 0), scores, -1e30)) @ v
        if not self.has("heads_not_transposed"):
            y = y.swapaxes(1, 2)
        return self.o(y.reshape(b, t, WIDTH))


class TorchDecoderBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1 = nn.RMSNorm(WIDTH, eps=1e-5)
        self.attn = TorchGroupedAttention()
        self.norm2 = nn.RMSNorm(WIDTH, eps=1e-5)
        self.mlp = TorchSwiGLU()

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attn(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class DecoderBlock(Port):
    def __init__(self, fault: str | None, rngs: nnx.Rngs) -> None:
        super().__init__(fault)
        self.norm1 = nnx.RMSNorm(WIDTH, epsilon=1e-6 if self.has("rms_eps") else 1e-5, rngs=rngs)
        self.attn = GroupedAttention(fault, rngs)
        self.norm2 = nnx.RMSNorm(WIDTH, epsilon=1e-5, rngs=rngs)
        self.mlp = SwiGLU(fault, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x + self.attn(self.norm1(x))
        h = self.norm2(x)
        return (h if self.has("residual_normed") else x) + self.mlp(h)


class TorchDecoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCAB, WIDTH)
        self.blocks = nn.ModuleList(TorchDecoderBlock() for _ in range(2))
        self.norm = nn.RMSNorm(WIDTH, eps=1e-5)
        self.head = nn.Linear(WIDTH, VOCAB, bias=False)
        self.embed.weight = self.head.weight

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embed(tokens) * math.sqrt(WIDTH)
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


class Decoder(Port):
    def __init__(self, fault: str | None, rngs: nnx.Rngs) -> None:
        super().__init__(fault)
        self.embed = nnx.Embed(VOCAB, WIDTH, rngs=rngs)
        self.blocks = nnx.List([DecoderBlock(fault, rngs) for _ in range(2)])
        self.norm = nnx.RMSNorm(WIDTH, epsilon=1e-5, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = self.embed(tokens)
        if not self.has("embed_unscaled"):
            x = x * math.sqrt(WIDTH)
        for block in self.blocks:
            x = block(x)
        table = self.embed.embedding[...]
        if self.has("tied_head_detached"):
            table = jax.lax.stop_gradient(table)
        return self.norm(x) @ table.T


def torch_decoder_loss(model: nn.Module, batch: Batch) -> Tensor:
    return torch_next_token_loss(model(batch["tokens"]), batch)


def decoder_loss(model: Decoder, batch: Batch) -> jax.Array:
    return next_token_loss(model, model(batch["tokens"]), batch)
