"""transformers' Qwen3 mixture of experts, and a port in plain functions that runs every expert."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch

EXPERTS, CHOSEN, WIDTH, HEAD, LAYERS = 4, 2, 16, 8, 2
SCALINGS = {
    "llama3": dict(factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0),
    "yarn": dict(factor=4.0),
}


def original(implementation, scaling):
    import transformers  # Slow to import.

    rope = dict(rope_type=scaling or "default", rope_theta=1e4, **SCALINGS.get(scaling, {}))
    if scaling:
        rope["original_max_position_embeddings"] = 64
    config = transformers.Qwen3MoeConfig(
        vocab_size=24,
        hidden_size=WIDTH,
        head_dim=HEAD,
        num_attention_heads=2,
        num_key_value_heads=2,
        num_hidden_layers=LAYERS,
        num_experts=EXPERTS,
        num_experts_per_tok=CHOSEN,
        moe_intermediate_size=12,
        max_position_embeddings=256,
        rope_parameters=rope,
        norm_topk_prob=True,
        output_router_logits=True,
        use_cache=False,
        experts_implementation=implementation,
    )
    return transformers.Qwen3MoeForCausalLM(config)


def norm(x, weight):
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weight


def rotate(x, faults):
    half = HEAD // 4 if "partial" in faults else HEAD // 2
    angles = jnp.outer(jnp.arange(x.shape[1]), 1e4 ** -(jnp.arange(half) / half))[:, None]
    (a, b, rest), cos, sin = jnp.split(x, [half, 2 * half], -1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin, rest], -1)


def attend(w, x, mask, faults):
    q, k, v = ((x @ w(f"{n}_proj.weight").T).reshape(*mask.shape, -1, HEAD) for n in "qkv")
    q, k = rotate(norm(q, w("q_norm.weight")), faults), rotate(norm(k, w("k_norm.weight")), faults)
    seen = mask[:, None, None] & jnp.tri(mask.shape[1], dtype=bool)
    scores = jnp.where(seen, jnp.einsum("bqhd,bkhd->bhqk", q, k) / HEAD**0.5, -jnp.inf)
    mixed = jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v)
    return mixed.reshape(x.shape) @ w("o_proj.weight").T


def mix(w, x, faults):
    """Return the experts' output, each token's choices, and its probabilities."""
    logits = x @ w("gate.weight").T
    probabilities = jax.nn.softmax(logits)
    scores = jax.nn.sigmoid(logits) if "sigmoid" in faults else probabilities
    weights, chosen = jax.lax.top_k(scores, 3 if "top 3" in faults else CHOSEN)
    weights = weights if "unnormalised" in faults else weights / weights.sum(-1, keepdims=True)
    weights = jax.lax.stop_gradient(weights) if "stop" in faults else weights
    gate, up = jnp.split(jnp.einsum("btd,efd->btef", x, w("experts.gate_up_proj")), 2, -1)
    gate, up = (up, gate) if "swapped" in faults else (gate, up)
    hidden = (jax.nn.relu if "relu" in faults else jax.nn.silu)(gate) * up
    outputs = jnp.einsum("btef,edf->bted", hidden, w("experts.down_proj"))
    shares = (jax.nn.one_hot(chosen, EXPERTS) * weights[..., None]).sum(-2)
    y = (outputs * shares[..., None]).sum(-2)
    return y, jax.nn.one_hot(jax.lax.top_k(logits, CHOSEN)[1], EXPERTS).sum(-2), probabilities


def port(*faults, seed=0, implementation="eager", scaling=None):
    def jax_loss(p, batch):
        def within(prefix):
            return lambda name: p[prefix + name]

        x, mask = p["model.embed_tokens.weight"][batch["input_ids"]], batch["attention_mask"] > 0
        counted = (jnp.ones_like(mask) if "padding" in faults else mask)[..., None]
        loads = []
        for layer in (f"model.layers.{i}." for i in range(LAYERS)):
            y = norm(x, p[f"{layer}input_layernorm.weight"])
            x = x + attend(within(f"{layer}self_attn."), y, mask, faults)
            y = norm(x, p[f"{layer}post_attention_layernorm.weight"])
            y, *load = mix(within(f"{layer}mlp."), y, faults)
            x = x + y
            loads.append(jnp.stack([(z * counted).sum((0, 1)) / counted.sum() for z in load]))
        logits = (norm(x, p["model.norm.weight"]) @ p["lm_head.weight"].T)[:, :-1]
        terms = optax.softmax_cross_entropy_with_integer_labels(logits, batch["input_ids"][:, 1:])
        chosen, probabilities = jnp.stack(loads).mean(0)
        balance = EXPERTS * (chosen * probabilities).sum()
        balance = balance / 2 if "halved" in faults else balance
        return (terms * mask[:, 1:]).sum() / mask[:, 1:].sum() + 1e-3 * balance

    torch.manual_seed(seed)
    net = original(implementation, scaling)
    ids, mask = np.random.default_rng(seed).integers(0, 24, (3, 10)), np.ones((3, 10), int)
    mask[0, 7:] = 0
    return dict(
        torch_model=net,
        jax_model={name: np.zeros(p.shape, "float32") for name, p in net.named_parameters()},
        batches=[dict(input_ids=ids, attention_mask=mask, labels=np.where(mask, ids, -100))],
        torch_loss=lambda net, batch: net(**batch).loss,
        jax_loss=jax_loss,
        layouts={name: tuple(range(p.ndim)) for name, p in net.named_parameters()},
    )
