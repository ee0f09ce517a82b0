"""A two-layer language model with LayerNorm and a fused QKV, in NNX (also scanned) and Linen."""

import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from flax import nnx
from torch import nn
from torch.nn import functional

VOCABULARY, LENGTH, WIDTH, HEADS = 13, 7, 16, 2


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = (y.unflatten(-1, (HEADS, -1)).transpose(1, 2) for y in self.qkv(x).chunk(3, -1))
        mixed = functional.scaled_dot_product_attention(q, k, v, dropout_p=0.1, is_causal=True)
        return self.out(mixed.transpose(1, 2).reshape(x.shape))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.ln1, self.attn, self.ln2 = nn.LayerNorm(WIDTH), Attention(), nn.LayerNorm(WIDTH)
        self.up, self.act, self.down = nn.Linear(WIDTH, 24), nn.GELU(), nn.Linear(24, WIDTH)

    def forward(self, x):
        x = x + self.attn(self.ln1(x))
        return x + self.down(self.act(self.up(self.ln2(x))))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH + 1, WIDTH)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY)

    def forward(self, ids):
        x = self.tokens(ids) + self.places(torch.arange(ids.shape[1], device=ids.device))
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def token_batches(seed):
    ids = np.random.default_rng(seed).integers(1, VOCABULARY, (3, LENGTH))
    ids[0, -2:] = 0
    return [{"ids": ids}]


def torch_loss(net, batch):
    logits, labels = net(batch["ids"])[:, :-1], batch["ids"][:, 1:]
    return functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), ignore_index=0)


def arguments(net, model, logits, faults, seed, **naming):
    def jax_loss(model, batch):
        labels = batch["ids"][:, :-1] if "unshifted" in faults else batch["ids"][:, 1:]
        out = logits(model, batch["ids"])[:, :-1]
        terms = optax.softmax_cross_entropy_with_integer_labels(out, labels)
        terms = terms if "unmasked" in faults else terms * (labels != 0)
        return (
            terms.mean() if {"mean", "unmasked"} & {*faults} else terms.sum() / (labels != 0).sum()
        )

    torch.manual_seed(seed)
    losses = dict(torch_loss=torch_loss, jax_loss=jax_loss)
    return dict(torch_model=net(), jax_model=model, batches=token_batches(seed), **losses, **naming)


def eps(faults, name):
    return 1e-6 if {"eps", f"{name} eps"} & {*faults} else 1e-5


def gelu(x, faults):
    x = jax.nn.gelu(x, approximate="gelu" in faults)
    return x + 0.01 * x**3 if "strange" in faults else x


class NnxAttention(nnx.Module):
    """It keeps three projections, and scales the queries before their product."""

    def __init__(self, faults, rngs):
        self.faults = faults
        self.q, self.k, self.v, self.out = (nnx.Linear(WIDTH, WIDTH, rngs=rngs) for _ in range(4))
        self.drop = nnx.Dropout(0.1)

    def __call__(self, x):
        heads = 4 if "heads" in self.faults else HEADS
        q, k, v = (f(x).reshape(*x.shape[:2], heads, -1) for f in (self.q, self.k, self.v))
        q = q if "scale" in self.faults else q / jnp.sqrt(q.shape[-1])
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k)
        if "mask" not in self.faults:
            scores = jnp.where(jnp.tri(x.shape[1], dtype=bool), scores, -1e9)
        v = jax.lax.stop_gradient(v) if "stop" in self.faults else v
        order = "bhqd" if "merge" in self.faults else "bqhd"
        mixed = jnp.einsum(f"bhqk,bkhd->{order}", self.drop(jax.nn.softmax(scores)), v)
        return self.out(mixed.reshape(x.shape))


class NnxBlock(nnx.Module):
    def __init__(self, faults, rngs):
        self.faults, self.attn = faults, NnxAttention(faults, rngs)
        self.ln1 = nnx.LayerNorm(WIDTH, epsilon=eps(faults, "ln1"), rngs=rngs)
        self.ln2 = nnx.LayerNorm(WIDTH, epsilon=eps(faults, "ln2"), rngs=rngs)
        self.up, self.down = nnx.Linear(WIDTH, 24, rngs=rngs), nnx.Linear(24, WIDTH, rngs=rngs)

    def __call__(self, x):
        x = x + self.attn(self.ln1(x))
        y = self.down(gelu(self.up(self.ln2(x)), self.faults))
        return y if "residual" in self.faults else x + y


class NnxNet(nnx.Module):
    def __init__(self, faults, scan, rngs):
        self.faults = faults
        self.tokens = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs)
        self.places = nnx.Embed(LENGTH + 1, WIDTH, rngs=rngs)
        keys = jax.random.split(rngs.params())
        if scan:
            self.blocks = nnx.vmap(lambda key: NnxBlock(faults, nnx.Rngs(key)))(keys)
        else:
            second = (*faults, "gelu") if "second gelu" in faults else faults
            self.blocks = nnx.List([NnxBlock(faults, rngs), NnxBlock(second, rngs)])
        self.norm = nnx.LayerNorm(WIDTH, epsilon=eps(faults, "norm"), rngs=rngs)
        self.head = nnx.Linear(WIDTH, VOCABULARY, rngs=rngs)

    def __call__(self, ids):
        x = self.tokens(ids) * (WIDTH**0.5 if "embedding scale" in self.faults else 1)
        x = x + self.places(jnp.arange(ids.shape[1]) + ("positions" in self.faults))
        step = nnx.remat(lambda x, block: block(x))
        if isinstance(self.blocks, nnx.List):
            for block in self.blocks:
                x = block(x)
        else:
            x = nnx.scan(step, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, self.blocks)
        return self.head(self.norm(x))


def nnx_port(*faults, seed=0, scan=False):
    model = nnx.eval_shape(lambda: NnxNet(faults, scan, nnx.Rngs(seed)))
    naming = dict(rename={"qkv": ("q", "k", "v")}, stack={"blocks": 0} if scan else None)
    return arguments(Net, model, lambda model, ids: model(ids), faults, seed, **naming)


def scanned_port(*faults, seed=0):
    return nnx_port(*faults, seed=seed, scan=True)


class LinenBlock(linen.Module):
    """It uses Flax's own attention, and fixes its dtype as many Linen models do."""

    faults: tuple

    @linen.compact
    def __call__(self, x):
        mask = None if "mask" in self.faults else linen.make_causal_mask(x[..., 0])
        attention = linen.MultiHeadAttention(
            HEADS, dropout_rate=0.1, deterministic=False, dtype=jnp.float32, name="attn"
        )
        x = x + attention(linen.LayerNorm(eps(self.faults, "ln1"), name="ln1")(x), mask=mask)
        y = linen.LayerNorm(eps(self.faults, "ln2"), name="ln2")(x)
        y = gelu(linen.Dense(24, dtype=jnp.float32, name="up")(y), self.faults)
        return x + linen.Dense(WIDTH, name="down")(y)


class LinenNet(linen.Module):
    faults: tuple

    @linen.compact
    def __call__(self, ids):
        x = linen.Embed(VOCABULARY, WIDTH, name="tokens")(ids)
        x = x + linen.Embed(LENGTH + 1, WIDTH, name="places")(jnp.arange(LENGTH))
        for i in range(2):
            x = linen.remat(LinenBlock)(self.faults, name=f"blocks_{i}")(x)
        x = linen.LayerNorm(eps(self.faults, "norm"), name="norm")(x)
        return linen.Dense(VOCABULARY, name="head")(x)


def linen_port(*faults, seed=0):
    net = LinenNet(faults)
    variables = jax.eval_shape(net.init, jax.random.key(seed), token_batches(seed)[0]["ids"])
    rename = {"qkv": ("query", "key", "value")}
    return arguments(Net, variables, net.apply, faults, seed, rename=rename)
