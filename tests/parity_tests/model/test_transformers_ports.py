"""Ports that other people wrote: transformers 4's Flax models. `make test-ports` runs these."""

import warnings

import jax
import numpy as np
import pytest
import torch
import transformers

from parity_tests import assert_models_match, compare_models

pytestmark = pytest.mark.skipif(
    not transformers.__version__.startswith("4."), reason="only transformers 4 has Flax models"
)

SIZES = dict(hidden_size=16, num_hidden_layers=2, num_attention_heads=2, intermediate_size=24)
TEXT = dict(SIZES, vocab_size=30, max_position_embeddings=16)
CONFIGS = {
    "BertModel": TEXT,
    "GPT2Model": dict(n_embd=16, n_layer=2, n_head=2, vocab_size=30, n_positions=16),
    "ViTModel": dict(SIZES, image_size=8, patch_size=4),
    "LlamaModel": dict(TEXT, num_key_value_heads=1),
}


def port(name, seed=0, lowest_id=1, train=False, **changes):
    torch.manual_seed(seed)
    with warnings.catch_warnings(action="ignore"):
        ours, theirs = getattr(transformers, name), getattr(transformers, f"Flax{name}")
        config = ours.config_class(**CONFIGS[name] | changes)
        torch_model, flax_model = ours(config).train(train), theirs(config, _do_init=False)
    rng = np.random.default_rng(seed)
    if name == "ViTModel":
        inputs = {"pixel_values": rng.normal(size=(2, 3, 8, 8)).astype("float32")}
    else:
        inputs = {"input_ids": rng.integers(1, 30, (2, 5)), "attention_mask": np.ones((2, 5), int)}
        inputs["input_ids"][0, 0], inputs["attention_mask"][1, -1] = lowest_id, 0

    def error(outputs, batch):
        return ((outputs.last_hidden_state - batch["targets"]) ** 2).mean()

    options = dict(train=True, dropout_rng=jax.random.key(0)) if train else {}
    return dict(
        torch_model=torch_model,
        jax_model=flax_model.params_shape_tree,
        batches=[{"inputs": inputs, "targets": rng.normal(size=(2, 5, 16))}],
        torch_loss=lambda model, batch: error(model(**batch["inputs"]), batch),
        jax_loss=lambda p, batch: error(flax_model(**batch["inputs"], params=p, **options), batch),
    )


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", CONFIGS)
def test_a_right_port_passes(name, seed):
    assert assert_models_match(**port(name, seed)).max_error < 1e-6


@pytest.mark.parametrize(
    ("name", "rates"),
    [("BertModel", {"attention_probs_dropout_prob": 0}), ("GPT2Model", {"attn_pdrop": 0})],
)
def test_dropout_is_in_the_same_places(name, rates):
    arguments = port(name, train=True, **rates)  # Flax's attention function draws its own masks.
    assert_models_match(**arguments)
    arguments["torch_model"].eval()
    assert {finding.kind for finding in compare_models(**arguments).findings} == {"Dropout"}


def test_the_llama_ignores_rope_theta():
    (finding,) = compare_models(**port("LlamaModel", rope_theta=5e5)).findings
    assert (finding.stage, finding.module) == ("forward", "rotary_emb")
    assert "base 10000 in place of 500000" in finding.cause
    assert "modeling_llama.py" in finding.torch_source
    assert "modeling_flax_llama.py" in finding.jax_source


def test_the_bert_trains_its_padding_row():
    (finding,) = compare_models(**port("BertModel", lowest_id=0)).findings
    assert (finding.stage, finding.module) == ("backward", "embeddings.word_embeddings")
    assert "padding_idx" in finding.cause
