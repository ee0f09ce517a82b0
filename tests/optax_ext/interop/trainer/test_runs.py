"""Each kind of Trainer's run moves exactly, from its folder and from memory."""

import copy
import dataclasses
import json
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
from flax import nnx

from optax_ext import interop

from .trainers import (
    DATA,
    RECIPE,
    SIZES,
    Recorder,
    arguments,
    assert_same,
    callback,
    error,
    llama,
    trained,
    transformers,
)

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("x64")]
NINE = np.ones(9)


def check(model, args, given=None):
    """Train. The runs from before it, from a callback and from the folder must all follow."""
    trainer, runs = Recorder(model.double(), args), {}
    runs[0] = interop.from_trainer(trainer)
    assert trainer.optimizer is trainer.lr_scheduler is None

    def move(step):
        if step == 4:
            runs[4] = interop.from_trainer(trainer)

    trainer.add_callback(callback("on_step_end", move))
    trainer.train()
    folder = Path(args.output_dir, "checkpoint-4")
    assert_same(interop.from_trainer(folder, given, check_base=False), runs[4])
    for start, run in runs.items():
        assert run.step == start
        assert error(run, trainer, start) < 1e-9
    return trainer, folder


@pytest.mark.parametrize(
    "options",
    [
        {},
        dict(optim="adamw_torch", lr_scheduler_type="linear", adam_beta2=0.95, max_grad_norm=0),
        dict(optim="adafactor", lr_scheduler_type="constant"),
        dict(optim="sgd", optim_args="momentum=0.9", max_steps=-1, num_train_epochs=1.3),
        dict(optim="rmsprop", lr_scheduler_type="polynomial", lr_scheduler_kwargs={"power": 2}),
        dict(optim="adagrad", warmup_steps=0.7),
    ],
    ids=lambda options: options.get("optim", "default"),
)
def test_the_trainers_optimizers_and_schedules(options, tmp_path):
    trainer, _ = check(llama(), arguments(tmp_path, **options))
    last = tmp_path / f"checkpoint-{trainer.state.global_step}"
    assert_same(interop.from_trainer(trainer), interop.from_trainer(last))


@pytest.mark.parametrize("kind", [np.float64, np.float32])
def test_numpy_numbers_among_the_arguments(kind, tmp_path):
    options = dict(learning_rate=kind(0.01), weight_decay=kind(0.1), max_grad_norm=kind(0.5))
    options |= dict(warmup_steps=np.int64(2))
    options |= dict(lr_scheduler_kwargs={"num_cycles": kind(0.25)}, bf16=np.False_)
    args = arguments(tmp_path, **options, logging_steps=100)
    args.class_weights = np.ones(3)
    trainer = trained(llama().double(), args)
    run = interop.from_trainer(tmp_path / "checkpoint-4")
    assert error(run, trainer, 4) < (1e-9 if kind is np.float64 else 1e-6)
    assert_same(interop.from_trainer(tmp_path / "checkpoint-8"), interop.from_trainer(trainer))
    run.save(tmp_path / "run")


def test_a_plateau_is_moved_with_its_cuts(tmp_path):
    plateau = dict(patience=0, threshold=0.9, factor=0.5)
    options = dict(lr_scheduler_type="reduce_lr_on_plateau", lr_scheduler_kwargs=plateau)
    args = arguments(tmp_path, **options, eval_strategy="steps", eval_steps=3)
    trainer = trained(llama(), args, eval_dataset=DATA[:2])
    assert trainer.optimizer.param_groups[0]["lr"] == 2.5e-3
    assert_same(interop.from_trainer(tmp_path / "checkpoint-8"), interop.from_trainer(trainer))
    shutil.copy(tmp_path / "checkpoint-8/scheduler.pt", tmp_path / "checkpoint-4")
    with pytest.raises(ValueError, match=r"seen 3 evaluations, not 1 and optimizer\.pt has other"):
        interop.from_trainer(tmp_path / "checkpoint-4")


def test_adafactor_keeps_its_float32_state_beside_bfloat16_weights(tmp_path):
    trainer = trained(llama().bfloat16(), arguments(tmp_path, optim="adafactor"))
    assert_same(interop.from_trainer(tmp_path / "checkpoint-8"), interop.from_trainer(trainer))


def test_shards_and_tied_weights_under_a_model_that_is_left_alone(tmp_path):
    trainer, folder = check(llama(tie_word_embeddings=True), arguments(tmp_path))
    run = interop.from_trainer(trainer)
    folder = tmp_path / "checkpoint-8"
    (folder / "model.safetensors").unlink()
    trainer.model.save_pretrained(folder, max_shard_size=9000)
    assert len(list(folder.glob("model-*.safetensors"))) > 2
    with torch.device("meta"):
        meta = llama(tie_word_embeddings=True)
    real = llama(tie_word_embeddings=True)
    before, random = copy.deepcopy(real.state_dict()), torch.get_rng_state()
    for model in (meta, real, None):
        assert_same(interop.from_trainer(folder, model), run)
    assert all(x.is_meta for x in meta.parameters())
    torch.testing.assert_close(real.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random)


@pytest.mark.parametrize(
    ("name", "options", "saved"),
    [
        ("GPTNeoX", {}, "embed_out.weight"),
        ("Mixtral", dict(num_local_experts=11, experts_implementation="eager"), "experts.10.w1"),
    ],
)
def test_weights_that_are_saved_under_other_names(name, options, saved, tmp_path):
    config = getattr(transformers, f"{name}Config")(**SIZES, **options)
    model = getattr(transformers, f"{name}ForCausalLM")(config)
    _, folder = check(model, arguments(tmp_path))
    assert saved.encode() in (folder / "model.safetensors").read_bytes()
    assert not any(saved in name for name in model.state_dict())


class Plain(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.bn = torch.nn.Embedding(23, 4), torch.nn.BatchNorm1d(9)

    def forward(self, input_ids, labels):
        return {"loss": self.bn(self.embed(input_ids)).sin().mean()}


def test_a_plain_module_with_running_statistics(tmp_path):
    _, folder = check(Plain(), arguments(tmp_path), Plain())
    assert np.all(interop.from_trainer(folder, Plain()).buffers["bn.running_mean"] != 0)
    with pytest.raises(ValueError, match="names none of transformers' own models; pass model"):
        interop.from_trainer(folder)


def test_names_layouts_and_a_layer_that_is_never_used(tmp_path):
    model = Plain()
    model.unused = torch.nn.Linear(2, 2)
    trained(model, arguments(tmp_path))
    options = dict(
        like={"table": {"embedding": np.ones((4, 23))}, "bn": dict(scale=NINE, bias=NINE)},
        buffers={"bn": dict(mean=NINE, var=NINE)},
        rename={"embed": "table"},
        layouts={"embed": (1, 0)},
        ignore=["unused"],
    )
    run = interop.from_trainer(tmp_path / "checkpoint-8", model, **options)
    np.testing.assert_array_equal(run.params["table"]["embedding"], model.embed.weight.detach().T)
    np.testing.assert_array_equal(run.buffers["bn"]["var"], model.bn.running_var)


def test_frozen_parameters_are_taken_from_the_model(tmp_path):
    def frozen(name):
        model = llama()
        model.get_submodule(name).requires_grad_(False)
        return model

    name = "model.embed_tokens"
    _, folder = check(frozen(name), arguments(tmp_path), frozen(name))
    with pytest.raises(ValueError, match=r"has 15 parameters, but the model has 16 .* are frozen"):
        interop.from_trainer(folder)
    with pytest.raises(ValueError, match=r"state of another shape for model\.embed_tokens"):
        interop.from_trainer(folder, frozen("lm_head"))


def lora(adapter_name="default", **options):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], **options)
    return peft.get_peft_model(llama().double(), config, adapter_name)


@pytest.mark.parametrize("options", [{}, dict(adapter_name="mine", modules_to_save=["lm_head"])])
def test_a_peft_adapter(options, tmp_path):
    _, folder = check(lora(**options), arguments(tmp_path), lora(**options))
    for model in (None, llama()):
        with pytest.raises(ValueError, match="PEFT adapter without its base model"):
            interop.from_trainer(folder, model)
    with pytest.raises(ValueError, match="the model has lora_alpha=3, but the run had"):
        interop.from_trainer(folder, lora(**options, lora_alpha=3))


@pytest.mark.parametrize("config", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
def test_a_learnt_prompt(config, tmp_path):
    def model():
        return peft.get_peft_model(
            llama(), config(task_type="CAUSAL_LM", num_virtual_tokens=2)
        ).double()

    trainer = trained(model(), arguments(tmp_path))
    assert_same(
        interop.from_trainer(tmp_path / "checkpoint-8", model(), check_base=False),
        interop.from_trainer(trainer),
    )


def test_an_adapter_that_was_added_to_the_model_itself(tmp_path):
    def model():
        config, base = lora().peft_config["default"], llama()
        base.add_adapter(config)
        return base.double()

    check(model(), arguments(tmp_path), model())


def test_an_adapter_alone_needs_no_values_of_the_base_model(tmp_path):
    trainer = trained(lora(), arguments(tmp_path))

    def pair(outputs):
        return nnx.state(nnx.vmap(lambda _: nnx.LoRA(16, 2, outputs, rngs=nnx.Rngs(0)))(np.ones(2)))

    like = {"model": {"layers": {"self_attn": {"q_proj": pair(16), "v_proj": pair(8)}}}}
    options = dict(like=like, stack={"layers": 0})
    run = interop.from_trainer(tmp_path / "checkpoint-8", lora().to("meta"), **options)
    assert_same(run, interop.from_trainer(trainer, **options))
    theirs = trainer.model.model.model.layers[1].self_attn.v_proj.lora_B.default.weight
    ours = run.params["model"]["layers"]["self_attn"]["v_proj"]["lora_b"][1]
    np.testing.assert_array_equal(ours, theirs.detach().T)


@pytest.mark.parametrize("has_scheduler", [False, True])
def test_a_live_trainer_may_have_objects_of_its_own(has_scheduler, tmp_path):
    model = llama().double()
    optimizer = torch.optim.NAdam(model.parameters(), lr=0.02)
    scheduler = None
    if has_scheduler:
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
    trainer = Recorder(model, arguments(tmp_path), optimizers=(optimizer, scheduler))
    before = optimizer.state_dict()
    run = interop.from_trainer(trainer)
    assert optimizer.state_dict() == before
    trainer.train()
    assert error(run, trainer, 0) < 1e-6  # NAdam keeps a product of its momenta in float32.


@pytest.mark.parametrize("optim", ["adamw_torch", "adamw_torch_fused"])
@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")
def test_steps_that_a_loss_scale_skipped(optim, tmp_path):
    """The scheduler waits for a plain optimizer that skips a step, but not for a fused one."""
    trainer = Recorder(llama(), arguments(tmp_path, optim=optim, max_grad_norm=0))
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu")  # `fp16` makes one only on a GPU.
    hook = trainer.model.lm_head.weight.register_hook(
        lambda grad: grad * torch.inf if trainer.state.global_step in (0, 1, 3) else grad
    )
    trainer.train()
    hook.remove()
    run = interop.from_trainer(tmp_path / "checkpoint-4")
    assert run.step == 1
    assert f"schedule at {4 if 'fused' in optim else 1}" in repr(run)
    assert error(run, trainer, 4) < 1e-4
    assert_same(interop.from_trainer(tmp_path / "checkpoint-8"), interop.from_trainer(trainer))
    for name in ("optimizer.pt", "scheduler.pt"):  # They lag by more than the scale explains.
        shutil.copy(tmp_path / "checkpoint-4" / name, tmp_path / "checkpoint-8")
    with pytest.raises(ValueError, match=r"at step 8 of 8, but optimizer\.pt is at step 1"):
        interop.from_trainer(tmp_path / "checkpoint-8")


@dataclasses.dataclass
class OwnArguments(transformers.TrainingArguments):
    """As TRL's are."""

    where: Path = Path("data")


def test_arguments_of_a_subclass(tmp_path):
    check(llama(), OwnArguments(str(tmp_path), **RECIPE))


def test_a_run_of_two_processes(tmp_path):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command += ["-m", f"{__package__}.processes", "train", str(tmp_path / "two")]
    subprocess.run(command, check=True, timeout=900, cwd=Path(__file__).parents[4])
    run = interop.from_trainer(tmp_path / "two/checkpoint-4")
    assert "batch size was 2 in each of 2 processes" in repr(run)
    one = trained(llama().double(), arguments(tmp_path, per_device_train_batch_size=4))
    assert error(run, one, 4) < 1e-5  # transformers takes the loss in float32.


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="reads /proc, and trims the heap")
def test_memory_is_the_result_and_about_one_leaf(tmp_path):
    """The leaves are large, since the trial and compiling take about 50 MB at any size."""
    sizes = dict(hidden_size=1024, intermediate_size=32768, num_hidden_layers=1)
    trained(llama(**sizes), arguments(tmp_path, max_steps=1))
    command = [sys.executable, "-m", f"{__package__}.processes", "measure"]
    output = subprocess.check_output(
        [*command, tmp_path / "checkpoint-1"], timeout=900, cwd=Path(__file__).parents[4]
    )
    peak, result, leaf = json.loads(output.splitlines()[-1])
    print(f"The peak is the result and {(peak - result) / leaf:.1f} leaves")
    assert result > 9 * leaf
    assert result - leaf < peak < result + 2 * leaf
