"""A PEFT adapter's folder holds nothing of its base, so what comes from the model is checked."""

import json
import shutil

import huggingface_hub
import numpy as np
import peft
import pytest
import torch

from optax_ext import interop

from .trainers import Recorder, arguments, assert_same, llama, trained, transformers

pytestmark = pytest.mark.slow
LOAD = transformers.AutoModelForCausalLM.from_pretrained


def lora(base, **options):
    return peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["q_proj"], **options))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    llama(tie_word_embeddings=True).save_pretrained(root / "base")
    llama(tie_word_embeddings=True, initializer_range=0.1).save_pretrained(root / "other")
    return root


@pytest.fixture(scope="module")
def live(root):
    args = arguments(root, max_steps=4)
    return interop.from_trainer(trained(lora(LOAD(root / "base")), args))


def test_the_base_is_known_by_its_values(root, live):
    folder = root / "checkpoint-4"
    for model in (
        lora(LOAD(root / "base")),
        lora(llama(tie_word_embeddings=True)),
        peft.PeftModel.from_pretrained(LOAD(root / "base"), folder, is_trainable=True),
    ):
        assert_same(interop.from_trainer(folder, model), live)


def test_a_converter_may_take_only_the_adapters(root, live):
    def convert(model):
        return {k: x.detach().numpy().T for k, x in model.named_parameters() if x.requires_grad}

    model = lora(LOAD(root / "base"))
    run = interop.from_trainer(root / "checkpoint-4", model, like=convert, trial=False)
    assert len(run.params) == 4
    for name, leaf in run.params.items():
        np.testing.assert_array_equal(leaf.T, live.params[name])


def test_a_base_in_the_hubs_cache(root, live, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    folder = shutil.copytree(root / "checkpoint-4", tmp_path / "checkpoint-4")
    path, named = folder / "adapter_config.json", {"base_model_name_or_path": "own/base"}
    path.write_text(json.dumps(json.loads(path.read_bytes()) | named), encoding="utf-8")
    model, cached = lora(LOAD(root / "base")), tmp_path / "models--own--base"
    with pytest.raises(ValueError, match="own/base cannot be read here"):
        interop.from_trainer(folder, model)
    shutil.copytree(root / "base", cached / "snapshots" / ("0" * 40))
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text("0" * 40, encoding="utf-8")
    assert_same(interop.from_trainer(folder, model), live)


def changed(root):
    model = LOAD(root / "base")
    model.model.layers[1].self_attn.q_proj.weight.data[0, 0] += 1e-3
    return model


def never_loaded(root):
    """It has the base's name."""
    return transformers.LlamaForCausalLM(transformers.AutoConfig.from_pretrained(root / "base"))


@pytest.mark.parametrize("make", [lambda root: LOAD(root / "other"), changed, never_loaded])
def test_another_base_is_refused_unless_the_adapter_moves_alone(root, live, make):
    model = lora(make(root))
    with pytest.raises(ValueError, match=r"base is .*base, which lacks the model's values of"):
        interop.from_trainer(root / "checkpoint-4", model)
    run = interop.from_trainer(root / "checkpoint-4", model, ignore=lambda x: "lora_" not in x)
    assert len(run.params) == 4
    for name, x in run.params.items():
        np.testing.assert_array_equal(x, live.params[name])


@pytest.mark.parametrize("how", ["adapter", "itself", "bfloat16", "experts"])
def test_a_base_that_is_changed_as_it_is_loaded(how, tmp_path):
    def make():
        base = LOAD(tmp_path / "base", dtype="bfloat16" if how == "bfloat16" else "float32")
        if how == "itself":
            base.add_adapter(peft.LoraConfig(r=2, target_modules=["q_proj"]))
            return base
        return lora(base, modules_to_save=["lm_head"] if how == "adapter" else None)

    config = llama().config.to_diff_dict() | dict(model_type="mixtral", num_local_experts=2)
    experts = transformers.MixtralForCausalLM(transformers.MixtralConfig(**config))
    (experts if how == "experts" else llama()).save_pretrained(tmp_path / "base")
    trainer = trained(make(), arguments(tmp_path, max_steps=1))
    run = interop.from_trainer(tmp_path / "checkpoint-1", make(), trial=False)
    assert_same(run, interop.from_trainer(trainer, trial=False))


@pytest.mark.parametrize("is_named", [False, True])
def test_a_base_that_cannot_be_checked_is_asked_about(is_named, tmp_path):
    llama().save_pretrained(tmp_path / "base")
    base = LOAD(tmp_path / "base") if is_named else llama()
    trainer = trained(lora(base), arguments(tmp_path, max_steps=1))
    (tmp_path / "base").rename(tmp_path / "elsewhere")
    cause = "cannot be read here" if is_named else "names no base model"
    with pytest.raises(ValueError, match=f"{cause}.* pass check_base=False"):
        interop.from_trainer(tmp_path / "checkpoint-1", lora(llama()))
    run = interop.from_trainer(tmp_path / "checkpoint-1", lora(llama()), check_base=False)
    assert_same(run, interop.from_trainer(trainer))


@pytest.mark.parametrize(
    ("layer", "check_base", "cause"),
    [
        (lambda: torch.nn.BatchNorm1d(4), False, "training changes .*running_mean"),
        (lambda: torch.nn.utils.spectral_norm(torch.nn.Linear(4, 4)), True, "save .*weight_u"),
    ],
)
def test_buffers_that_training_changes_under_an_adapter(layer, check_base, cause, tmp_path):
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.q_proj, self.after = torch.nn.Linear(9, 4), layer()

        def forward(self, input_ids, labels):
            return {"loss": self.after(self.q_proj(input_ids.float())).sin().mean()}

    trainer = Recorder(lora(Net()), arguments(tmp_path, max_steps=1))
    trainer.train()
    folder = tmp_path / "checkpoint-1"
    with pytest.raises(ValueError, match=cause):
        interop.from_trainer(folder, lora(Net()), check_base=check_base)
    run = interop.from_trainer(folder, lora(Net()), check_base=False, buffers={})
    assert_same(run, interop.from_trainer(trainer, buffers={}))
