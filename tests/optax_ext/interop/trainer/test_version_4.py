"""Folders and arguments that transformers 4 really made. `make test-ports` runs this under it.

The project's own release then reads the same folders, in a process without that `PYTHONPATH`.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from optax_ext import huggingface, interop

from .trainers import SIZES, arguments, assert_same, digest, error, llama, trained, transformers

pytestmark = pytest.mark.skipif(
    not transformers.__version__.startswith("4."), reason="run by make test-ports"
)
SGD = dict(optim="sgd", optim_args="momentum=0.9", warmup_steps=0, warmup_ratio=0.3)


def model_of(name, **options):
    config = getattr(transformers, f"{name}Config")(**SIZES, **options)
    return getattr(transformers, f"{name}ForCausalLM")(config)


def llava():
    sizes = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2)
    vision = transformers.CLIPVisionConfig(**sizes, image_size=4, patch_size=4)
    config = transformers.LlavaConfig(vision, llama().config, image_token_index=99)
    return transformers.LlavaForConditionalGeneration(config)


RUNS = {
    "llama": (llama, {}),
    "sgd": (llama, SGD),
    "pickled": (lambda: llama(tie_word_embeddings=True), dict(save_safetensors=False)),
    "llava": (llava, {}),
    "mixtral": (lambda: model_of("Mixtral", num_local_experts=2), {}),
    "roberta": (lambda: model_of("Roberta", is_decoder=True), {}),
}


@pytest.fixture(scope="module")
def trainers(tmp_path_factory):
    return {
        name: trained(make(), arguments(tmp_path_factory.mktemp(name), report_to=[], **options))
        for name, (make, options) in RUNS.items()
    }


def folder_of(trainer, step):
    return f"{trainer.args.output_dir}/checkpoint-{step}"


@pytest.mark.parametrize("name", RUNS)
def test_the_release_that_wrote_a_folder_moves_it(trainers, name):
    trainer = trainers[name]
    assert_same(interop.from_trainer(folder_of(trainer, 8)), interop.from_trainer(trainer))


def test_a_later_release_moves_it_or_names_the_release(trainers):
    command = [sys.executable, "-m", f"{__package__}.processes", "attempt"]
    output = subprocess.check_output(
        [*command, *(folder_of(x, 4) for x in trainers.values())],
        timeout=900,
        cwd=Path(__file__).parents[4],
        env=os.environ | {"PYTHONPATH": ""},
    )
    for name, (checked, unchecked) in zip(RUNS, json.loads(output.splitlines()[-1]), strict=True):
        assert "Call from_trainer with that release installed" in checked
        assert "frozen" not in checked
        if name in ("mixtral", "roberta"):  # The experts are joined, and the embeddings reordered.
            assert unchecked == checked
            assert "check_version" not in checked
        else:
            assert "check_version=False" in checked
            assert unchecked == digest(interop.from_trainer(folder_of(trainers[name], 4)))


@pytest.mark.parametrize("form", [lambda args: args, lambda args: args.to_dict()])
def test_get_optimizer_ignores_the_optim_args_that_this_release_ignores(trainers, form):
    trainer = trainers["sgd"]
    assert trainer.optimizer.param_groups[0]["momentum"] == 0
    tx, params = huggingface.get_optimizer(form(trainer.args)), interop.to_optax(llama()).params
    assert (
        error(SimpleNamespace(params=params, tx=tx, opt_state=tx.init(params)), trainer, 0) < 1e-3
    )
