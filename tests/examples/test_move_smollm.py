"""The example on a tiny Llama in a folder, so that nothing is downloaded."""

import re
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.slow


def test_the_moved_run_follows_and_the_weights_alone_do_not(run):
    transformers = pytest.importorskip("transformers")
    sizes = dict(hidden_size=16, intermediate_size=24, num_hidden_layers=2, num_attention_heads=2)
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=384, **sizes))
    model.save_pretrained("tiny")
    transformers.ByT5Tokenizer().save_pretrained("tiny")
    run("move_smollm", "--model", "tiny", "--stage", "pytorch")
    output = run("move_smollm", "--stage", "flax")
    moved, weights_only = map(float, re.findall(r"within (\S+) of", output))
    assert moved < 1e-5 < 1e-4 < weights_only
    assert Path("out/move_smollm/loss.png").stat().st_size


def test_another_kind_of_model_is_refused_before_training(refusal):
    pytest.importorskip("transformers").GPT2Config().save_pretrained("gpt")
    line = refusal("move_smollm", "--model", "gpt", "--stage", "pytorch")
    assert line.endswith("model_type must be 'llama', got 'gpt2'")
