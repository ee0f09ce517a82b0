"""A language model with rotary positions, and a port that may be in bfloat16 and on a mesh."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from flax import nnx
from jax import P, lax
from torch import nn
from torch.nn import functional

HEAD = 8


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))

    def forward(self, x, cos, sin):
        q, k, v = (f(x).unflatten(-1, (-1, HEAD)).transpose(1, 2) for f in (self.q, self.k, self.v))
        q, k = (y * cos + torch.cat([-y[..., 4:], y[..., :4]], -1) * sin for y in (q, k))
        mixed = functional.scaled_dot_product_attention(q.to(v), k.to(v), v, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.ln1, self.attn, self.ln2 = nn.LayerNorm(width), Attention(width), nn.LayerNorm(width)
        self.up, self.act = nn.Linear(width, 4 * width), nn.GELU()
        self.down = nn.Linear(4 * width, width, bias=False)

    def forward(self, x, cos, sin):
        x = x + self.attn(self.ln1(x), cos, sin)
        return x + self.down(self.act(self.up(self.ln2(x))))


class Net(nn.Module):
    def __init__(self, width, depth, vocabulary):
        super().__init__()
        self.embed = nn.Embedding(vocabulary, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary)

    def forward(self, ids):
        angles = torch.outer(torch.arange(ids.shape[1]), 1e4 ** -(torch.arange(0, HEAD, 2) / HEAD))
        cos, sin, x = angles.cos().repeat(1, 2), angles.sin().repeat(1, 2), self.embed(ids)
        for block in self.blocks:
            x = block(x, cos, sin)
        return self.head(self.norm(x))


@dataclasses.dataclass(frozen=True)
class Options:
    faults: tuple
    dtype: Any
    width: int


def placed(x, *axes):
    """Shard an activation, if there is a mesh."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty:
        return x
    return (jax.sharding.reshard if mesh.explicit_axes else lax.with_sharding_constraint)(
        x, P(*axes)
    )


def rotate(x, faults):
    base = 5e5 if "base" in faults else 1e4
    angles = jnp.outer(jnp.arange(x.shape[1]), base ** -(jnp.arange(0, HEAD, 2) / HEAD))[:, None]
    angles = angles.astype(x.dtype) if "narrow angles" in faults else angles
    cos, sin = (jnp.tile(f(angles), 2).astype(x.dtype) for f in (jnp.cos, jnp.sin))
    return x * cos + jnp.concatenate([-x[..., 4:], x[..., :4]], -1) * sin


class NnxAttention(nnx.Module):
    def __init__(self, options, rngs):
        self.options, width = options, options.width
        layers = (nnx.Linear(width, width, dtype=options.dtype, rngs=rngs) for _ in range(4))
        self.q, self.k, self.v, self.out = layers

    def __call__(self, x):
        faults = self.options.faults
        q, k, v = (f(x).reshape(*x.shape[:2], -1, HEAD) for f in (self.q, self.k, self.v))
        scores = jnp.einsum("bqhd,bkhd->bhqk", rotate(q, faults), rotate(k, faults)) * HEAD**-0.5
        scores = jnp.where(jnp.tri(x.shape[1], dtype=bool), scores.astype("float32"), -1e9)
        v = lax.stop_gradient(v) if "stop" in faults else v
        mixed = jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores).astype(v.dtype), v)
        return self.out(placed(mixed.reshape(x.shape), "data"))


class NnxBlock(nnx.Module):
    def __init__(self, options, rngs):
        self.options, width, dtype = options, options.width, options.dtype
        self.ln1, self.ln2 = (nnx.LayerNorm(width, epsilon=1e-5, rngs=rngs) for _ in range(2))
        self.attn = NnxAttention(options, rngs)
        self.up = nnx.Linear(width, 4 * width, dtype=dtype, rngs=rngs)
        self.down = nnx.Linear(4 * width, width, use_bias=False, rngs=rngs)

    def __call__(self, x):
        faults, has_mesh = self.options.faults, not jax.sharding.get_abstract_mesh().empty

        def down(hidden, kernel):
            part = hidden @ kernel.astype(hidden.dtype)
            return lax.psum(part, "model") if has_mesh and "psum" not in faults else part

        if has_mesh:
            specs = dict(in_specs=(P("data", None, "model"), P("model")), out_specs=P("data"))
            down = jax.shard_map(down, **specs, check_vma="psum" not in faults)
        x = x + self.attn(self.ln1(x))
        hidden = jax.nn.gelu(self.up(self.ln2(x)), approximate="gelu" in faults)
        return x + down(hidden, self.down.kernel[...])


class NnxNet(nnx.Module):
    def __init__(self, options, depth, vocabulary):
        self.options, width, rngs = options, options.width, nnx.Rngs(0)
        narrow = options.dtype if "embed" in options.faults else None
        self.embed = nnx.Embed(vocabulary, width, dtype=narrow, rngs=rngs)
        self.blocks = nnx.List([NnxBlock(options, rngs) for _ in range(depth)])
        self.norm = nnx.LayerNorm(width, epsilon=1e-5, rngs=rngs)
        self.head = nnx.Linear(width, vocabulary, dtype=options.dtype, rngs=rngs)

    def __call__(self, ids):
        if jax.sharding.get_abstract_mesh().explicit_axes:
            x = self.embed.embedding[...].at[ids].get(out_sharding=P("data"))
        else:
            x = placed(self.embed(ids), "data")
        x = x.astype(self.options.dtype if "narrow residual" in self.options.faults else "float32")
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def on_mesh(model):
    """Shard the heads and the hidden layers over the axis "model". The model stays abstract."""

    def sharded(path, leaf):
        layer = path[-3].key
        spec = P(*[None] * (leaf.ndim - 1), "model") if layer in ("q", "k", "v", "up") else P()
        sharding = jax.NamedSharding(
            jax.sharding.get_mesh(), P("model") if layer == "down" else spec
        )
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

    graph, state = nnx.split(model)
    return nnx.merge(graph, jax.tree.map_with_path(sharded, state))


def torch_loss(net, ids):
    logits = net(ids[:, :-1]).float()
    return functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())


def under_autocast(net, ids):
    with torch.autocast("cpu", torch.bfloat16):
        return torch_loss(net, ids)


def jax_loss(model, ids):
    logits = model(ids[:, :-1]).astype("float32")
    return optax.softmax_cross_entropy(logits, jax.nn.one_hot(ids[:, 1:], logits.shape[-1])).mean()


def port(*faults, dtype="bfloat16", seed=0, width=32, depth=2, vocabulary=50, shape=(4, 17)):
    """PyTorch is under autocast if the port is in bfloat16. Tokens follow Zipf's law."""
    torch.manual_seed(seed)
    model = nnx.eval_shape(lambda: NnxNet(Options(faults, dtype, width), depth, vocabulary))
    shares = 1 / np.arange(1, vocabulary + 1)
    return dict(
        torch_model=Net(width, depth, vocabulary),
        jax_model=model if jax.sharding.get_mesh().empty else on_mesh(model),
        batches=[np.random.default_rng(seed).choice(vocabulary, shape, p=shares / shares.sum())],
        torch_loss=under_autocast if dtype == "bfloat16" else torch_loss,
        jax_loss=jax_loss,
    )
