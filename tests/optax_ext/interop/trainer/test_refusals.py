"""What `from_trainer` cannot move exactly is refused, and a folder's code is never run."""

import itertools
import json
import os
import pickle
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.utils import serialization

from optax_ext import interop
from optax_ext.interop._problems import Problems
from optax_ext.interop._trainer._files import read_state_dict

from .trainers import DATA, Recorder, arguments, assert_same, callback, llama, trained, transformers

pytestmark = pytest.mark.slow
PICKLES = ["training_args.bin", "optimizer.pt", "scheduler.pt"]
FILES = [*PICKLES, "trainer_state.json", "model.safetensors", "config.json"]


@pytest.fixture(scope="module")
def trainer(tmp_path_factory):
    return trained(llama(), arguments(tmp_path_factory.mktemp("run")))


@pytest.fixture
def folder(trainer, tmp_path):
    return shutil.copytree(Path(trainer.args.output_dir, "checkpoint-4"), tmp_path / "checkpoint-4")


def refused(text, *args):
    with pytest.raises(ValueError, match=re.escape(text)):
        interop.from_trainer(*args)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes), encoding="utf-8")


def edit_arguments(folder, **changes):
    args = torch.load(folder / "training_args.bin", weights_only=False)
    vars(args).update(changes)
    torch.save(args, folder / "training_args.bin")


def test_every_missing_file_is_named_at_once(folder):
    for name in FILES[:-1]:
        (folder / name).unlink()
    for name in FILES[:-1]:
        refused(f"{folder / name} is missing", folder)


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("share", [0, 0.5, 0.99])
def test_a_truncated_file_is_named(folder, name, share):
    os.truncate(folder / name, int(share * (folder / name).stat().st_size))
    refused(f"{folder / name} cannot be read, and may be truncated", folder)


@pytest.mark.parametrize("name", PICKLES)
def test_a_flipped_bit_is_named(folder, name):
    data = bytearray((folder / name).read_bytes())
    data[len(data) // 2 if name == "training_args.bin" else data.index(b"lr")] ^= 1
    (folder / name).write_bytes(data)
    refused(f"{folder / name} is damaged: its record", folder)


def test_a_flipped_bit_that_leaves_a_weight_infinite(folder):
    path = folder / "model.safetensors"
    data, gains = bytearray(path.read_bytes()), load_file(path)["model.norm.weight"].numpy()
    data[data.index(gains.tobytes()) + 4 * int(gains.argmax()) + 3] ^= 0x40
    path.write_bytes(data)
    refused("model.norm.weight has values that are not finite", folder)


def test_no_flipped_bit_of_a_pickle_gives_other_values(tmp_path):
    path, saved = tmp_path / "optimizer.pt", {"mean": torch.arange(4.0), "rate": 0.5}
    torch.save(saved, path)
    whole = path.read_bytes()
    for index, byte in enumerate(whole):
        path.write_bytes(whole[:index] + bytes([byte ^ 1 << index % 8]) + whole[index + 1 :])
        if (found := read_state_dict(path, Problems())) is not None:
            torch.testing.assert_close(found, saved, rtol=0, atol=0)


def test_a_pickle_that_was_saved_without_checksums(folder):
    run, saved = interop.from_trainer(folder), torch.load(folder / "optimizer.pt")
    with serialization.config.patch({"save.compute_crc32": False}):
        torch.save(saved, folder / "optimizer.pt")
    assert_same(interop.from_trainer(folder), run)


def test_shards_beside_the_weights_of_an_earlier_save(trainer, folder):
    trainer.model.save_pretrained(folder, max_shard_size=9000)
    refused("and the shards beside it are from two saves", folder)


def test_a_missing_shard_is_named(trainer, folder):
    (folder / "model.safetensors").unlink()
    trainer.model.save_pretrained(folder, max_shard_size=9000)
    (shard,) = folder.glob("model-00002-*")
    shard.unlink()
    refused(f"{shard} is missing", folder)


@pytest.mark.parametrize("name", PICKLES)
def test_a_file_of_another_kind_is_named(folder, name):
    torch.save([1], folder / name)
    refused(f"{folder / name} is not what a Trainer writes", folder)


class Creates:
    """Unpickling it makes an empty file, or an empty folder."""

    def __init__(self, function, path):
        self.function, self.path = function, path

    def __reduce__(self):
        return self.function, (self.path,)


def touch(path):
    Path(path).touch()


@pytest.mark.parametrize("name", PICKLES)
@pytest.mark.parametrize("function", [touch, os.mkdir])
def test_a_pickle_is_not_run(folder, name, function):
    mark, allowed = folder / "mark", torch.serialization.get_safe_globals()
    torch.save(Creates(function, str(mark)), folder / name)
    refused(str(folder / name), folder)
    assert not mark.exists()
    assert set(torch.serialization.get_safe_globals()) == set(allowed)
    torch.load(folder / name, weights_only=False)
    assert mark.exists()


def test_code_among_real_arguments_is_passed_over(folder):
    run = interop.from_trainer(folder)
    edit_arguments(folder, run_name=Creates(touch, str(folder / "mark")))
    assert_same(interop.from_trainer(folder), run)
    (folder / "training_args.bin").write_bytes(pickle.dumps(Creates(touch, str(folder / "mark"))))
    refused("training_args.bin cannot be read", folder)
    assert not (folder / "mark").exists()


def test_code_that_a_config_names_is_not_run(folder):
    run = interop.from_trainer(folder)
    edit_config(folder, _attn_implementation_internal="unknown", attn_implementation="unknown")
    assert_same(interop.from_trainer(folder), run)
    (folder / "own.py").write_text(f"open({str(folder / 'mark')!r}, 'w').close()", encoding="utf-8")
    edit_config(folder, auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"})
    refused("has auto_map, which is not followed here; pass model", folder)
    assert_same(interop.from_trainer(folder, llama()), run)
    assert not (folder / "mark").exists()


@pytest.mark.parametrize("names", [["pipeline"], ["Own"], [], ["LlamaModel", "BertModel"], 3])
def test_a_config_must_name_one_model(folder, names):
    edit_config(folder, architectures=names)
    refused("names none of transformers' own models; pass model", folder)


def test_a_config_that_gives_no_model(folder):
    edit_config(folder, hidden_size="wide")
    refused("config.json does not give a LlamaForCausalLM", folder)


def test_another_release_of_transformers(folder):
    run = interop.from_trainer(folder)
    edit_config(folder, transformers_version="4.46.1")
    edit_arguments(folder, warmup_steps=0, warmup_ratio=0.25, adafactor=False)  # Its spelling.
    refused("transformers 4.46.1 wrote the checkpoint", folder)
    assert_same(interop.from_trainer(folder, check_version=False), run)
    (folder / "config.json").unlink()
    refused("transformers 4 wrote the checkpoint", folder, llama())


@pytest.mark.parametrize(
    ("options", "text"),
    [
        (dict(num_hidden_layers=1), "the checkpoint has model.layers.1."),
        (dict(num_hidden_layers=3), "the model has model.layers.2."),
        (dict(vocab_size=24), "lm_head.weight is (23, 16) in the checkpoint, but (24, 16)"),
        (dict(tie_word_embeddings=True), "is tied in the model, but not in the checkpoint"),
    ],
)
def test_another_model(folder, options, text):
    refused(text, folder, llama(**options))


def test_a_hook_on_a_gradient_of_the_given_model(folder):
    model = llama()
    model.lm_head.weight.register_hook(lambda grad: 2 * grad)
    refused("a backward hook on lm_head.weight", folder, model)
    assert interop.from_trainer(folder, model, check_hooks=False).step == 4


def usual_groups(model):
    params = list(model.parameters())
    return [
        {"params": [x for x in params if x.ndim > 1], "weight_decay": 0.1},
        {"params": [x for x in params if x.ndim == 1], "weight_decay": 0.0},
    ]


def adamw(model):
    return torch.optim.AdamW(usual_groups(model), 1e-2, fused=True)


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda model: torch.optim.AdamW(model.parameters()), "the number of groups is 1, not 2"),
        (
            lambda model: torch.optim.Adam(usual_groups(model), 1e-2, fused=True),
            "group 0 has decoupled_weight_decay=False, not True",
        ),
        (
            lambda model: torch.optim.RAdam(usual_groups(model), 1e-2, decoupled_weight_decay=True),
            "group 0 lacks amsgrad",
        ),
        (
            lambda model: torch.optim.AdamW(usual_groups(model), 2e-2, fused=True),
            "group 0 has initial_lr=0.02, not 0.01",
        ),
    ],
)
def test_a_folder_of_another_optimizer_and_the_remedy(make, text, tmp_path):
    model, args, folder = llama(), arguments(tmp_path), tmp_path / "checkpoint-8"
    live = trained(model, args, optimizers=(make(model), None))
    refused(text, folder)

    model = transformers.LlamaForCausalLM.from_pretrained(folder)
    optimizer = make(model)
    scheduler = transformers.get_cosine_schedule_with_warmup(optimizer, 2, 8)
    optimizer.load_state_dict(torch.load(folder / "optimizer.pt"))
    scheduler.load_state_dict(torch.load(folder / "scheduler.pt"))
    again = transformers.Trainer(model, args, optimizers=(optimizer, scheduler))
    assert_same(interop.from_trainer(again), interop.from_trainer(live))


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda x: torch.optim.lr_scheduler.StepLR(x, 3), "they differ in gamma"),
        (lambda x: torch.optim.lr_scheduler.LambdaLR(x, lambda step: 1), "differ in lr_lambdas"),
        (lambda x: transformers.get_cosine_schedule_with_warmup(x, 2, 9), "its rate at step 5 is"),
        # It crosses the cosine at the checkpoint.
        (lambda x: transformers.get_linear_schedule_with_warmup(x, 2, 8), "it logged a rate of"),
    ],
)
def test_a_folder_of_another_scheduler(make, text, tmp_path):
    optimizer = adamw(model := llama())
    trained(model, arguments(tmp_path, save_steps=5), optimizers=(optimizer, make(optimizer)))
    refused(text, tmp_path / "checkpoint-5")


@pytest.mark.parametrize("optim", ["adamw_torch", "adafactor"])
def test_every_mixture_of_the_files_that_record_a_step(optim, tmp_path):
    """The rate is constant, so it tells nothing."""
    trained(llama(), arguments(tmp_path, optim=optim, lr_scheduler_type="constant"))
    names = ["optimizer.pt", "scheduler.pt", "trainer_state.json"]
    for own, *steps in itertools.product([4, 8], repeat=4):
        folder = tmp_path / f"mixed/checkpoint-{own}"
        shutil.copytree(tmp_path / folder.name, folder, dirs_exist_ok=True)
        for name, step in zip(names, steps, strict=True):
            shutil.copy(tmp_path / f"checkpoint-{step}" / name, folder)
        if set(steps) != {own}:
            refused("has files from different checkpoints", folder)


def test_the_arguments_of_another_run(folder):
    edit_arguments(folder, max_steps=9)
    refused("is at step 4 of 8, but training_args.bin has max_steps=9", folder)


def test_an_8_bit_optimizer(folder):
    edit_arguments(folder, optim=transformers.training_args.OptimizerNames.PAGED_ADAMW_8BIT)
    refused("optim='paged_adamw_8bit' has no Optax equivalent", folder)


@pytest.mark.parametrize(
    ("name", "library"), [("global_step4", "DeepSpeed"), ("optimizer.bin", "FSDP")]
)
def test_an_optimizer_that_is_divided_among_processes(trainer, folder, name, library, monkeypatch):
    (folder / "optimizer.pt").rename(folder / name)
    refused(f"the run is under {library}", folder)
    monkeypatch.setattr(trainer, f"is_{library.lower()}_enabled", True)
    refused(f"the run is under {library}", trainer)


def test_save_only_model(tmp_path):
    trained(llama(), arguments(tmp_path, save_only_model=True))
    refused("written with save_only_model", tmp_path / "checkpoint-4")


def test_what_is_no_checkpoint(trainer, tmp_path):
    refused(f"such as {trainer.args.output_dir}/checkpoint-8", trainer.args.output_dir)
    refused("a Trainer is moved with its own", trainer, llama())
    with pytest.raises(FileNotFoundError, match="there is no folder"):
        interop.from_trainer(tmp_path / "absent")
    with pytest.raises(TypeError, match=r"source must be a Trainer or .*, got a LlamaForCausalLM"):
        interop.from_trainer(trainer.model)
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got a str"):
        interop.from_trainer(tmp_path, "llama")


@pytest.mark.parametrize("event", ["on_substep_end", "on_pre_optimizer_step", "on_optimizer_step"])
def test_the_middle_of_a_step(event, tmp_path):
    trainer = Recorder(llama(), arguments(tmp_path))
    trainer.add_callback(callback(event, lambda step: interop.from_trainer(trainer)))
    with pytest.raises(ValueError, match="middle of a step; call this from on_step_end"):
        trainer.train()


def test_the_best_weights_do_not_go_with_the_last_state(tmp_path):
    best = dict(load_best_model_at_end=True, metric_for_best_model="epoch", greater_is_better=False)
    trainer = Recorder(
        llama(),
        arguments(tmp_path, eval_strategy="steps", eval_steps=4, **best),
        eval_dataset=DATA[:2],
        compute_metrics=lambda _: {"epoch": trainer.state.epoch},
    )
    text = f"pass the folder {tmp_path / 'checkpoint-4'}"
    trainer.add_callback(callback("on_train_end", lambda step: refused(text, trainer)))
    trainer.train()
    refused(text, trainer)


def test_clipping_that_counts_gradients_outside_the_optimizer(tmp_path):
    model = llama()
    optimizer = torch.optim.AdamW(model.model.parameters())
    trainer = Recorder(model, arguments(tmp_path), optimizers=(optimizer, None))
    refused("does not train lm_head.weight, but the Trainer's clipping counts", trainer)
    model.lm_head.requires_grad_(False)
    assert interop.from_trainer(trainer).step == 0
