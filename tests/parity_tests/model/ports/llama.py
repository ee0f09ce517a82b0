"""A Llama that is written out, float32 casts and all, and its port to Equinox."""

import equinox as eqx
import jax
import jax.numpy as jnp
import torch
from torch import nn
from torch.nn import functional

from .transformer import LENGTH, VOCABULARY, arguments

WIDTH, HEADS, SHARED, SIZE = 16, 4, 2, 8


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x):
        wide = x.float()
        return self.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, True) + 1e-5)).type_as(x)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q = nn.Linear(WIDTH, HEADS * SIZE, bias=False)
        self.k, self.v = (nn.Linear(WIDTH, SHARED * SIZE, bias=False) for _ in range(2))
        self.o = nn.Linear(HEADS * SIZE, WIDTH, bias=False)

    def forward(self, x, cos, sin):
        q, k, v = (f(x).unflatten(-1, (-1, SIZE)).transpose(1, 2) for f in (self.q, self.k, self.v))
        q, k = (y * cos + torch.cat([-y[..., 4:], y[..., :4]], -1) * sin for y in (q, k))
        k, v = (y.repeat_interleave(HEADS // SHARED, dim=1) for y in (k, v))
        scores = q @ k.mT / SIZE**0.5
        scores = scores + torch.full((LENGTH, LENGTH), -torch.inf, device=x.device).triu(1)
        mixed = scores.softmax(-1, dtype=torch.float32).to(x.dtype) @ v
        return self.o(mixed.transpose(1, 2).flatten(2))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.attn, self.norm2 = Norm(), Attention(), Norm()
        self.gate, self.up = (nn.Linear(WIDTH, 24, bias=False) for _ in range(2))
        self.down = nn.Linear(24, WIDTH, bias=False)

    def forward(self, x, cos, sin):
        x = x + self.attn(self.norm1(x), cos, sin)
        y = self.norm2(x)
        return x + self.down(functional.silu(self.gate(y)) * self.up(y))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.layers, self.norm = nn.ModuleList([Layer(), Layer()]), Norm()
        self.register_buffer("frequencies", 1e4 ** -(torch.arange(0, SIZE, 2) / SIZE))
        for p in self.parameters():
            if p.ndim > 1:
                nn.init.normal_(p, std=0.02)

    def forward(self, ids):
        angles = torch.outer(torch.arange(LENGTH, device=ids.device).float(), self.frequencies)
        x, angles = self.embed(ids), torch.cat([angles, angles], -1)
        cos, sin = angles.cos(), angles.sin()
        for layer in self.layers:
            x = layer(x, cos, sin)
        return self.norm(x) @ self.embed.weight.T


def rotate(x, faults):
    base = 5e5 if "base" in faults else 1e4
    angles = jnp.outer(jnp.arange(LENGTH), base ** -(jnp.arange(0, SIZE, 2) / SIZE))[:, None]
    a, b = (x[..., ::2], x[..., 1::2]) if "pairs" in faults else jnp.split(x, 2, -1)
    turned = [a * jnp.cos(angles) - b * jnp.sin(angles), b * jnp.cos(angles) + a * jnp.sin(angles)]
    return jnp.stack(turned, -1 if "pairs" in faults else -2).reshape(x.shape)


def norm(faults):
    return eqx.nn.RMSNorm(WIDTH, 1e-6 if "eps" in faults else 1e-5, use_bias=False)


class EquinoxLayer(eqx.Module):
    norm1: eqx.nn.RMSNorm
    attn: dict
    norm2: eqx.nn.RMSNorm
    gate: eqx.nn.Linear
    up: eqx.nn.Linear
    down: eqx.nn.Linear
    faults: tuple = eqx.field(static=True)

    def __init__(self, faults, key):
        def linear(*sizes):
            return eqx.nn.Linear(*sizes, use_bias=False, key=key)

        self.faults, self.norm1, self.norm2 = faults, norm(faults), norm(faults)
        self.attn = {"q": linear(WIDTH, HEADS * SIZE), "o": linear(HEADS * SIZE, WIDTH)}
        self.attn |= {name: linear(WIDTH, SHARED * SIZE) for name in "kv"}
        self.gate, self.up, self.down = linear(WIDTH, 24), linear(WIDTH, 24), linear(24, WIDTH)

    def __call__(self, x):
        y, faults = jax.vmap(self.norm1)(x), self.faults
        q, k, v = (jax.vmap(self.attn[name])(y).reshape(LENGTH, -1, SIZE) for name in "qkv")
        q, k = rotate(q, faults), rotate(k, faults)
        if "tile" in faults:
            k, v = jnp.tile(k, (1, 2, 1)), jnp.tile(v, (1, 2, 1))
        scale, is_causal = 1.0 if "scale" in faults else None, "mask" not in faults
        mixed = jax.nn.dot_product_attention(q, k, v, scale=scale, is_causal=is_causal)
        x = x + jax.vmap(self.attn["o"])(mixed.reshape(LENGTH, -1))
        y = jax.vmap(self.norm2)(x)
        return x + jax.vmap(lambda y: self.down(jax.nn.silu(self.gate(y)) * self.up(y)))(y)


class EquinoxNet(eqx.Module):
    embed: eqx.nn.Embedding
    layers: list
    norm: eqx.nn.RMSNorm

    def __init__(self, faults, key):
        self.embed, self.norm = eqx.nn.Embedding(VOCABULARY, WIDTH, key=key), norm(faults)
        self.layers = [EquinoxLayer(faults, key), EquinoxLayer(faults, key)]

    def __call__(self, ids):
        x = jax.vmap(self.embed)(ids)
        for layer in self.layers:
            x = layer(x)
        return jax.vmap(self.norm)(x) @ self.embed.weight.T


def equinox_port(*faults, seed=0):
    model = eqx.filter_eval_shape(EquinoxNet, faults, jax.random.key(seed))
    return arguments(Net, model, lambda model, ids: jax.vmap(model)(ids), faults, seed)
