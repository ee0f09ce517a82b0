"""One network in PyTorch and in NNX, and the loops that train it, each on its own gradients."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from flax import nnx
from torch import nn

import optax_ext
import torch_ref
from optax_ext._layout import InLayoutState

WORDS, WIDTH, HEADS, HIDDEN = 7, 4, 2, 6
# Without a penalty the gradient of the keys' bias is rounding noise, whose sign Lion would follow.
PENALTY = 0.01


class TorchNet(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.conv = nn.Conv1d(WIDTH, WIDTH, 4, bias=False)  # Three axes of one size.
        self.attention = nn.MultiheadAttention(WIDTH, HEADS, batch_first=True)
        self.norm = nn.LayerNorm(WIDTH)
        self.square = nn.Linear(WIDTH, WIDTH, bias=False)
        self.mlp = nn.Sequential(
            nn.Linear(WIDTH, HIDDEN, bias=False), nn.Tanh(), nn.Linear(HIDDEN, WIDTH, bias=False)
        )
        self.head = nn.Linear(WIDTH, WORDS, bias=False)
        self.head.weight = self.embed.weight
        self.mlp[2].requires_grad_(False)
        self.double()
        generator = torch.Generator().manual_seed(seed)
        for param in self.parameters():
            nn.init.normal_(param, std=0.5, generator=generator)
        nn.init.zeros_(self.norm.bias)

    def forward(self, tokens):
        x = torch.tanh(self.conv(self.embed(tokens).mT).mT)
        x = x + self.attention(x, x, x, need_weights=False)[0]
        x = torch.tanh(self.square(self.norm(x)))
        return self.head(x + self.mlp(x))


def _attend(query, key, value, **_):  # Flax's own takes the softmax in float32.
    scores = jnp.einsum("bqhd,bkhd->bhqk", query, key) / np.sqrt(WIDTH // HEADS)
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), value)


class FlaxNet(nnx.Module):
    def __init__(self, rngs):
        bare = dict(use_bias=False, rngs=rngs)
        self.embed = nnx.Embed(WORDS, WIDTH, dtype=jnp.float64, rngs=rngs)
        self.conv = nnx.Conv(WIDTH, WIDTH, 4, padding="VALID", **bare)
        self.attention = nnx.MultiHeadAttention(
            HEADS, WIDTH, decode=False, attention_fn=_attend, rngs=rngs
        )
        self.norm = nnx.LayerNorm(WIDTH, epsilon=1e-5, rngs=rngs)
        self.square = nnx.Linear(WIDTH, WIDTH, **bare)
        self.mlp = nnx.Sequential(
            nnx.Linear(WIDTH, HIDDEN, **bare), jnp.tanh, nnx.Linear(HIDDEN, WIDTH, **bare)
        )

    def __call__(self, tokens):
        x = jnp.tanh(self.conv(self.embed(tokens)))
        x = x + self.attention(x)
        x = jnp.tanh(self.square(self.norm(x)))
        return self.embed.attend(x + self.mlp(x))


@functools.cache
def abstract():
    """The graph and the parameters' shapes."""
    return nnx.split(nnx.eval_shape(lambda: FlaxNet(nnx.Rngs(0))))


def two_groups(model, *, matrices_only=False, **second):
    """In the reverse of the model's order, so that `state_dict`'s numbers are not the model's."""
    params = [p for p in reversed(list(model.parameters())) if p.ndim == 2 or not matrices_only]
    special = {model.embed.weight, model.norm.weight, model.norm.bias}
    return [
        {"params": [p for p in params if p not in special]},
        {"params": [p for p in params if p in special], **second},
    ]


@functools.cache
def batch(step):
    tokens = np.random.default_rng(step).integers(WORDS, size=(6, 7))
    return tokens, (tokens[:, :4] + tokens[:, 3:]) % WORDS


def train_torch(model, optimizer, scheduler, steps):
    trained = [p for p in model.parameters() if p.requires_grad]
    for step in steps:
        tokens, labels = map(torch.as_tensor, batch(step))

        def closure(tokens=tokens, labels=labels):
            nn.functional.cross_entropy(model(tokens).mT, labels).backward()
            for p in trained:  # The penalty's gradient.
                p.grad.add_(p.detach(), alpha=2 * PENALTY)

        model.zero_grad()
        closure()
        if hasattr(optimizer, "update_hessian") and step % 4 == 0:
            optimizer.update_hessian()
        optimizer.step(*([closure] if isinstance(optimizer, torch_ref.SAM) else []))
        scheduler.step()


def flax_loss(model, tokens, labels):
    loss = optax.softmax_cross_entropy_with_integer_labels(model(tokens), labels).mean()
    return loss + PENALTY * sum(jnp.sum(p**2) for p in jax.tree.leaves(nnx.state(model)))


@jax.jit
def gradient(params, tokens, labels):
    return jax.grad(lambda p: flax_loss(nnx.merge(abstract()[0], p), tokens, labels))(params)


_apply = jax.jit(optax.apply_updates)


def train_flax(tx, params, state, steps, *, sam=False, hessian=False):
    update = jax.jit(tx.update)
    if sam:
        update = jax.jit(
            lambda g, s, p, data: tx.update(g, s, p, grad_fn=lambda q: gradient(q, *data))
        )
    refresh = jax.jit(lambda s, g: optax_ext.update_hessian(s, jax.tree.map(jnp.square, g)))
    for step in steps:
        grads = gradient(params, *batch(step))
        if hessian and step % 4 == 0:
            state = refresh(state, grads)
        updates, state = update(grads, state, params, *([batch(step)] if sam else []))
        params = _apply(params, updates)
    return params, state


def weights(model, dtype=None):
    return {
        name: p.detach().to(dtype or p.dtype).numpy().copy() for name, p in model.named_parameters()
    }


def as_weights(params):
    """Flax's parameters in PyTorch's layout, written out here so as not to depend on interop."""
    p = jax.tree.map(np.asarray, nnx.to_pure_dict(params))
    roles = [p["attention"][role] for role in ("query", "key", "value")]
    return {
        "embed.weight": p["embed"]["embedding"],
        "conv.weight": p["conv"]["kernel"].T,
        "attention.in_proj_weight": np.vstack([r["kernel"].reshape(WIDTH, -1).T for r in roles]),
        "attention.in_proj_bias": np.hstack([r["bias"].ravel() for r in roles]),
        "attention.out_proj.weight": p["attention"]["out"]["kernel"].reshape(-1, WIDTH).T,
        "attention.out_proj.bias": p["attention"]["out"]["bias"],
        "norm.weight": p["norm"]["scale"],
        "norm.bias": p["norm"]["bias"],
        "square.weight": p["square"]["kernel"].T,
        "mlp.0.weight": p["mlp"]["layers"][0]["kernel"].T,
        "mlp.2.weight": p["mlp"]["layers"][2]["kernel"].T,
    }


def error(found, wanted, start):
    """The worst leaf's error as a share of the distance that it travelled."""
    shares = []
    for name, end in wanted.items():
        gap, distance = np.linalg.norm(found[name] - end), np.linalg.norm(end - start[name])
        shares.append(0.0 if gap == 0 else gap / distance if distance else np.inf)
    return np.max(shares)


def uses_layout(state):
    nodes = jax.tree.leaves(state, is_leaf=lambda x: isinstance(x, InLayoutState))
    return any(isinstance(node, InLayoutState) for node in nodes)


def snapshot(model, optimizer, scheduler=None):
    """All that a checkpoint would hold, flat, with each tensor as its dtype, shape and bytes."""
    states = [x.state_dict() for x in (model, optimizer, scheduler) if x is not None]
    flat = {}

    def visit(path, x):
        if isinstance(x, dict | list):
            for key, value in x.items() if isinstance(x, dict) else enumerate(x):
                if key != "RMS":  # Transformers' Adafactor measures it anew before each use.
                    visit((*path, key), value)
        elif hasattr(x, "qmap"):  # torchao's 8-bit state.
            visit(path, [x.dtype, x.signed, x.codes, x.scale, x.qmap])
        elif isinstance(x, torch.Tensor):
            exact = x.float() if x.dtype == torch.bfloat16 else x
            flat[path] = x.dtype, x.shape, exact.numpy(force=True).tobytes()
        else:
            flat[path] = x

    visit((), states)
    return flat
