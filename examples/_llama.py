"""Llama in Flax NNX, with transformers' names and its layers stacked for `scan`.

A float64 model is float64 throughout. transformers' is not: it keeps its norms and its rotary
angles in float32, so the two then agree to about 1e-7.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.typing import DTypeLike


def check_config(config: Any, **required: Any) -> None:
    """Refuse the settings that these modules do not follow."""
    settings = config.to_dict() | getattr(config, "rope_parameters", {})
    required |= dict(hidden_act="silu", rope_type="default", attention_dropout=0)
    for name, known in required.items():
        if (found := settings.get(name)) != known:
            raise ValueError(f"the model's {name} must be {known!r}, got {found!r}")


def linear(inputs: int, outputs: int, bias: bool, dtype: DTypeLike, rngs: nnx.Rngs) -> nnx.Linear:
    return nnx.Linear(inputs, outputs, use_bias=bias, param_dtype=dtype, rngs=rngs)


def norm(config: Any, dtype: DTypeLike, rngs: nnx.Rngs) -> nnx.RMSNorm:
    width, epsilon = config.hidden_size, config.rms_norm_eps
    return nnx.RMSNorm(width, epsilon=epsilon, param_dtype=dtype, rngs=rngs)


def rotate(x: jax.Array, theta: float) -> jax.Array:
    """Rotary positions for (batch, position, head, feature). Feature i pairs with i + half."""
    wide, half = jnp.promote_types(x.dtype, jnp.float32), x.shape[-1] // 2
    frequencies = 1 / theta ** (jnp.arange(half, dtype=wide) / half)
    angles = jnp.outer(jnp.arange(x.shape[1], dtype=wide), frequencies)[None, :, None]
    cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
    first, second = x[..., :half], x[..., half:]
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


class Attention(nnx.Module):
    def __init__(self, config: Any, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.head_dim = config.head_dim or config.hidden_size // config.num_attention_heads
        self.theta = config.rope_parameters["rope_theta"]
        self.repeats = config.num_attention_heads // config.num_key_value_heads
        shared = config.num_key_value_heads * self.head_dim
        bias = getattr(config, "attention_bias", False)
        project = functools.partial(linear, bias=bias, dtype=dtype, rngs=rngs)
        self.q_proj = project(config.hidden_size, self.repeats * shared)
        self.k_proj = project(config.hidden_size, shared)
        self.v_proj = project(config.hidden_size, shared)
        self.o_proj = project(self.repeats * shared, config.hidden_size)

    def __call__(self, x: jax.Array) -> jax.Array:
        batch, length, _ = x.shape
        query, key, value = (
            project(x).reshape(batch, length, -1, self.head_dim)
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        query, key = rotate(query, self.theta), rotate(key, self.theta)
        key, value = (jnp.repeat(each, self.repeats, axis=2) for each in (key, value))
        # Written out, because `jax.nn.dot_product_attention` takes its softmax in float32.
        scores = jnp.einsum("bqhd,bkhd->bhqk", query, key) * self.head_dim**-0.5
        scores = jnp.where(jnp.tri(length, dtype=bool)[None, None], scores, -jnp.inf)
        mixed = jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), value)
        return self.o_proj(mixed.reshape(batch, length, -1))


class MLP(nnx.Module):
    def __init__(self, config: Any, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        project = functools.partial(linear, bias=config.mlp_bias, dtype=dtype, rngs=rngs)
        self.gate_proj = project(config.hidden_size, config.intermediate_size)
        self.up_proj = project(config.hidden_size, config.intermediate_size)
        self.down_proj = project(config.intermediate_size, config.hidden_size)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.down_proj(nnx.silu(self.gate_proj(x)) * self.up_proj(x))


class Layer(nnx.Module):
    def __init__(self, config: Any, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.input_layernorm = norm(config, dtype, rngs)
        self.self_attn = Attention(config, dtype, rngs)
        self.post_attention_layernorm = norm(config, dtype, rngs)
        self.mlp = MLP(config, dtype, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x + self.self_attn(self.input_layernorm(x))
        return x + self.mlp(self.post_attention_layernorm(x))


class Decoder(nnx.Module):
    def __init__(self, config: Any, dtype: DTypeLike, scan: bool, rngs: nnx.Rngs) -> None:
        def layer(key: jax.Array) -> Layer:
            return Layer(config, dtype, nnx.Rngs(key))

        keys = jax.random.split(rngs.params(), config.num_hidden_layers)
        self.padding = config.pad_token_id
        self.embed_tokens = nnx.Embed(
            config.vocab_size, config.hidden_size, param_dtype=dtype, rngs=rngs
        )
        self.layers = nnx.vmap(layer)(keys) if scan else nnx.List(map(layer, keys))
        self.norm = norm(config, dtype, rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = self.embed_tokens(tokens)
        if self.padding is not None:  # PyTorch gives this row no gradient.
            x = jnp.where((tokens == self.padding)[..., None], jax.lax.stop_gradient(x), x)
        if isinstance(self.layers, nnx.List):
            for layer in self.layers:
                x = layer(x)
        else:
            each_layer = nnx.scan(in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
            x = each_layer(lambda x, layer: layer(x))(x, self.layers)
        return self.norm(x)


class Llama(nnx.Module):
    """The twin of `LlamaForCausalLM(config)`. Without `scan`, its layers are a list."""

    def __init__(
        self, config: Any, rngs: nnx.Rngs, *, dtype: DTypeLike = jnp.float32, scan: bool = True
    ) -> None:
        check_config(config, model_type="llama")
        self.model = Decoder(config, dtype, scan, rngs)
        self.tied = config.tie_word_embeddings
        if not self.tied:
            self.lm_head = linear(config.hidden_size, config.vocab_size, False, dtype, rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        """The logits for tokens of shape (batch, position)."""
        x = self.model(tokens)
        return self.model.embed_tokens.attend(x) if self.tied else self.lm_head(x)

    def loss(self, tokens: jax.Array) -> jax.Array:
        """The mean cross-entropy of each next token."""
        logits = self(tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()
