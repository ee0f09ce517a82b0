"""A ViT with relative biases and layer scale, whose class head teaches a head on the patches."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
import torch.nn.functional as F
from flax import nnx
from torch import Tensor, nn

from ._parts import (
    HIDDEN,
    WIDTH,
    Batch,
    Port,
)

TOKENS, CLASSES, VIT_HEADS = 7, 5, 2
CLASS_WEIGHTS = (0.5, 1.0, 2.0, 1.5, 0.25)


class TorchPatches(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.proj = nn.Conv2d(3, WIDTH, 2, stride=2)

    def forward(self, images: Tensor) -> Tensor:
        return self.proj(images).flatten(2).transpose(1, 2)


class Patches(Port):
    def __init__(self, fault: str | None, rngs: nnx.Rngs) -> None:
        super().__init__(fault)
        self.proj = nnx.Conv(3, WIDTH, (2, 2), strides=2, padding="VALID", rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        x = self.proj(images)
        if self.has("patch_order"):
            x = x.swapaxes(1, 2)
        return x.reshape(len(x), -1, WIDTH)


class TorchAttention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.relative = nn.Embedding(2 * TOKENS - 1, VIT_HEADS)
        self.proj = nn.Linear(WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        b, t, _ = x.shape
        q, k, v = self.qkv(x).view(b, t, 3, VIT_HEADS, -1).permute(2, 0, 3, 1, 4)
        offset = torch.arange(t)[:, None] - torch.arange(t)
        bias = self.relative(offset + t - 1).permute(2, 0, 1)
        weights = (q @ k.transpose(-1, -2) * q.shape[-1] ** -0.5 + bias).softmax(-1)
        return self.proj((weights @ v).transpose(1, 2).reshape(b, t, WIDTH))


class Attention(Port):
    def __init__(self, fault: str | None, rngs: nnx.Rngs) -> None:
        super().__init__(fault)
        self.qkv = nnx.Linear(WIDTH, 3 * WIDTH, rngs=rngs)
        self.relative = nnx.Embed(2 * TOKENS - 1, VIT_HEADS, rngs=rngs)
        self.proj = nnx.Linear(WIDTH, WIDTH, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        b, t, _ = x.shape
        if self.has("qkv_per_head"):
            q, k, v = jnp.split(self.qkv(x).reshape(b, t, VIT_HEADS, -1), 3, axis=-1)
        else:
            q, k, v = jnp.split(self.qkv(x).reshape(b, t, 3 * VIT_HEADS, -1), 3, axis=2)
        offset = jnp.arange(t)[:, None] - jnp.arange(t)
        if self.has("relative_sign"):
            offset = offset.T
        bias = self.relative(offset + t - 1).transpose(2, 0, 1)
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / math.sqrt(q.shape[-1]) + bias
        weights = jax.nn.softmax(scores, axis=-2 if self.has("softmax_over_queries") else -1)
        return self.proj(jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(b, t, WIDTH))


class TorchMlp(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.fc1 = nn.Linear(WIDTH, HIDDEN)
        self.fc2 = nn.Linear(HIDDEN, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(F.gelu(self.fc1(x)))


class Mlp(Port):
    def __init__(self, fault: str | None, rngs: nnx.Rngs) -> None:
        super().__init__(fault)
        self.fc1 = nnx.Linear(WIDTH, HIDDEN, rngs=rngs)
        self.fc2 = nnx.Linear(HIDDEN, WIDTH, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.fc2(jax.nn.gelu(self.fc1(x), approximate=self.has("gelu_tanh")))


class LayerNorm(Port):
    def __init__(self, fault: str | None) -> None:
        super().__init__(fault)
        self.scale = nnx.Param(jnp.ones(WIDTH))
        self.bias = nnx.Param(jnp.zeros(WIDTH))

    def __call__(self, x: jax.Array) -> jax.Array:
        var = x.var(-1, keepdims=True, ddof=int(self.has("norm_unbiased")))
        x = (x - x.mean(-1, keepdims=True)) / jnp.sqrt(var + 1e-5)
        return x * self.scale[...] + self.bias[...]


class TorchVitBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(WIDTH)
        self.attn = TorchAttention()
        self.norm2 = nn.LayerNorm(WIDTH)
        self.mlp = TorchMlp()
        self.gamma = nn.Parameter(torch.full((WIDTH,), 0.1))

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attn(self.norm1(x))
        return x + self.gamma * self.mlp(self.norm2(x))


class VitBlock(Port):
    def __init__(self, fault: str | None, rngs: nnx.Rngs) -> None:
        super().__init__(fault)
        self.norm1 = nnx.LayerNorm(WIDTH, epsilon=1e-5, rngs=rngs)
        self.attn = Attention(fault, rngs)
        self.norm2 = LayerNorm(fault)
        self.mlp = Mlp(fault, rngs)
        self.gamma = nnx.Param(jnp.full(WIDTH, 0.1))

    def __call__(self, x: jax.Array) -> jax.Array:
        x = self.norm1(x + self.attn(x)) if self.has("post_norm") else x + self.attn(self.norm1(x))
        y = self.mlp(self.norm2(x))
        return x + (y if self.has("layer_scale_missing") else self.gamma[...] * y)


class TorchVit(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.patches = TorchPatches()
        self.cls = nn.Parameter(0.2 * torch.randn(WIDTH))
        self.positions = nn.Embedding(TOKENS, WIDTH)
        self.block = TorchVitBlock()
        self.head = nn.Linear(WIDTH, CLASSES)
        self.student = nn.Linear(WIDTH, CLASSES)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        x = self.patches(images)
        x = torch.cat([self.cls.expand(len(x), 1, -1), x], dim=1)
        x = self.block(x + self.positions(torch.arange(TOKENS)))
        return self.head(x[:, 0]), self.student(x[:, 1:].mean(1))


class Vit(Port):
    def __init__(self, fault: str | None, rngs: nnx.Rngs) -> None:
        super().__init__(fault)
        self.patches = Patches(fault, rngs)
        self.cls = nnx.Param(jnp.zeros(WIDTH))
        self.positions = nnx.Embed(TOKENS, WIDTH, rngs=rngs)
        self.block = VitBlock(fault, rngs)
        self.head = nnx.Linear(WIDTH, CLASSES, rngs=rngs)
        self.student = nnx.Linear(WIDTH, CLASSES, rngs=rngs)

    def __call__(self, images: jax.Array) -> tuple[jax.Array, ...]:
        x = self.patches(images)
        cls = jnp.broadcast_to(self.cls[...], (len(x), 1, WIDTH))
        x = jnp.concatenate([x, cls] if self.has("cls_appended") else [cls, x], axis=1)
        x = self.block(x + self.positions(jnp.arange(TOKENS)))
        pooled = (x if self.has("pool_includes_cls") else x[:, 1:]).mean(1)
        return self.head(x[:, 0]), self.student(pooled)


def vit_batch(rng: np.random.Generator) -> Batch:
    return {"images": rng.normal(size=(3, 3, 4, 6)), "labels": np.array([2, 0, 3])}


def torch_vit_loss(model: nn.Module, batch: Batch) -> Tensor:
    logits, student = model(batch["images"])
    smoothed = F.cross_entropy(logits, batch["labels"], label_smoothing=0.1)
    weighted = F.cross_entropy(student, batch["labels"], weight=logits.new_tensor(CLASS_WEIGHTS))
    teacher = logits.detach().softmax(-1)
    distilled = F.kl_div(student.log_softmax(-1), teacher, reduction="batchmean")
    return smoothed + weighted + 0.5 * distilled


def vit_loss(model: Vit, batch: Batch) -> jax.Array:
    logits, student = model(batch["images"].transpose(0, 2, 3, 1))
    targets = jax.nn.one_hot(batch["labels"], CLASSES, dtype=logits.dtype)
    soft = targets if model.has("smoothing_missing") else optax.smooth_labels(targets, 0.1)
    scores = jax.nn.softmax(logits) if model.has("double_softmax") else logits
    smoothed = optax.softmax_cross_entropy(scores, soft).mean()
    weights = jnp.asarray(CLASS_WEIGHTS)[batch["labels"]]
    losses = weights * optax.softmax_cross_entropy(student, targets)
    weighted = losses.mean() if model.has("class_weight_mean") else losses.sum() / weights.sum()
    teacher = logits if model.has("teacher_not_detached") else jax.lax.stop_gradient(logits)
    distilled = optax.kl_divergence(jax.nn.log_softmax(student), jax.nn.softmax(teacher)).mean()
    return smoothed + weighted + 0.5 * distilled
