"""Mixtral in Flax NNX, with transformers' names and its layers stacked for `scan`.

Every expert runs on every token, and the router's weights pick among the results. That is exact,
but a large model needs a kernel such as `jax.lax.ragged_dot`.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

# mypy reads this folder as scripts, and not as a package.
from ._llama import Attention, check_config, linear, norm  # type: ignore[import-not-found]


class Experts(nnx.Module):
    def __init__(self, config: Any, rngs: nnx.Rngs) -> None:
        count, width, inner = config.num_local_experts, config.hidden_size, config.intermediate_size
        draw = nnx.initializers.normal(config.initializer_range)
        self.gate_up_proj = nnx.Param(draw(rngs.params(), (count, 2 * inner, width), jnp.float32))
        self.down_proj = nnx.Param(draw(rngs.params(), (count, width, inner), jnp.float32))

    def __call__(self, x: jax.Array, weights: jax.Array) -> jax.Array:
        gate, up = jnp.split(jnp.einsum("btd,efd->btef", x, self.gate_up_proj[...]), 2, axis=-1)
        return jnp.einsum("bte,btef,edf->btd", weights, nnx.silu(gate) * up, self.down_proj[...])


class Mixture(nnx.Module):
    def __init__(self, config: Any, rngs: nnx.Rngs) -> None:
        self.top_k = config.num_experts_per_tok
        self.gate = linear(config.hidden_size, config.num_local_experts, False, jnp.float32, rngs)
        self.experts = Experts(config, rngs)

    def __call__(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The output, and for each expert its share of the tokens and its mean probability."""
        probabilities = nnx.softmax(self.gate(x))
        _, indices = jax.lax.top_k(probabilities, self.top_k)
        chosen = nnx.one_hot(indices, probabilities.shape[-1], dtype=x.dtype).sum(axis=-2)
        weights = chosen * probabilities
        output = self.experts(x, weights / weights.sum(axis=-1, keepdims=True))
        return output, jnp.stack([chosen, probabilities]).mean(axis=(1, 2))


class Layer(nnx.Module):
    def __init__(self, config: Any, rngs: nnx.Rngs) -> None:
        self.input_layernorm = norm(config, jnp.float32, rngs)
        self.self_attn = Attention(config, jnp.float32, rngs)
        self.post_attention_layernorm = norm(config, jnp.float32, rngs)
        self.mlp = Mixture(config, rngs)

    def __call__(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        x = x + self.self_attn(self.input_layernorm(x))
        output, load = self.mlp(self.post_attention_layernorm(x))
        return x + output, load


class Mixtral(nnx.Module):
    """The port of `MixtralForCausalLM(config)`, for rows without padding."""

    def __init__(self, config: Any, rngs: nnx.Rngs) -> None:
        unused = dict(sliding_window=None, pad_token_id=None, router_jitter_noise=0)
        check_config(config, model_type="mixtral", tie_word_embeddings=False, **unused)
        keys = jax.random.split(rngs.params(), config.num_hidden_layers)
        self.model = nnx.Dict(
            embed_tokens=nnx.Embed(config.vocab_size, config.hidden_size, rngs=rngs),
            layers=nnx.vmap(lambda key: Layer(config, nnx.Rngs(key)))(keys),
            norm=norm(config, jnp.float32, rngs),
        )
        self.lm_head = linear(config.hidden_size, config.vocab_size, False, jnp.float32, rngs)
        self.router_weight = config.router_aux_loss_coef if config.output_router_logits else 0

    def loss(self, tokens: jax.Array) -> jax.Array:
        """The mean cross-entropy of each next token, plus the routers' load-balancing loss."""
        each_layer = nnx.scan(lambda x, layer: layer(x))
        x, loads = each_layer(self.model["embed_tokens"](tokens), self.model["layers"])
        logits = self.lm_head(self.model["norm"](x[:, :-1]))
        loss = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()
        shares, probabilities = loads.mean(axis=0)
        return loss + self.router_weight * len(shares) * (shares * probabilities).sum()
