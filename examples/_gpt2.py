"""GPT-2 in Flax NNX, without dropout. Its output layer is its embedding."""

import functools

import jax
import jax.numpy as jnp
import optax
from flax import nnx

LayerNorm = functools.partial(nnx.LayerNorm, epsilon=1e-5, use_fast_variance=False)  # PyTorch's.


class Block(nnx.Module):
    def __init__(self, width: int, heads: int, rngs: nnx.Rngs) -> None:
        self.ln_1 = LayerNorm(width, rngs=rngs)
        self.attn = nnx.MultiHeadAttention(heads, width, decode=False, rngs=rngs)
        self.ln_2 = LayerNorm(width, rngs=rngs)
        self.up = nnx.Linear(width, 4 * width, rngs=rngs)
        self.down = nnx.Linear(4 * width, width, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x + self.attn(self.ln_1(x), mask=nnx.make_causal_mask(x[..., 0]))
        return x + self.down(nnx.gelu(self.up(self.ln_2(x))))


class GPT2(nnx.Module):
    def __init__(
        self, vocabulary: int, context: int, width: int, heads: int, layers: int, rngs: nnx.Rngs
    ) -> None:
        self.wte = nnx.Embed(vocabulary, width, rngs=rngs)
        self.wpe = nnx.Embed(context, width, rngs=rngs)
        self.h = nnx.List([Block(width, heads, rngs) for _ in range(layers)])
        self.ln_f = LayerNorm(width, rngs=rngs)

    def loss(self, tokens: jax.Array) -> jax.Array:
        """The mean cross-entropy of each next token."""
        x = self.wte(tokens[:, :-1]) + self.wpe(jnp.arange(tokens.shape[1] - 1))
        for block in self.h:
            x = block(x)
        logits = self.wte.attend(self.ln_f(x))
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()
