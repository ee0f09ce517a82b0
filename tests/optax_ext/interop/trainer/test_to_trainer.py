"""Writing a checkpoint that the Trainer resumes from."""

import pytest
import torch

from optax_ext import interop

from .trainers import DATA, Recorder, arguments, llama, trained, transformers

pytestmark = pytest.mark.slow


class Plain(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(23, 23)

    def forward(self, input_ids, labels):
        return {"loss": torch.nn.functional.cross_entropy(self.table(input_ids).mT, labels.flip(1))}


def adapted():
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(llama(), peft.LoraConfig(r=2, target_modules=["q_proj"]))


def write(run, trainer, folder, **options):
    options = dict(tx=run.tx, trial=False) | options
    interop.to_trainer(run.params, run.opt_state, trainer, folder, **options)


@pytest.mark.parametrize("make", [Plain, adapted])
def test_a_used_trainer_goes_back_to_the_runs_step(make, tmp_path):
    best = dict(eval_strategy="steps", eval_steps=4, metric_for_best_model="loss")
    args = arguments(tmp_path, **best, label_names=["labels"])
    trainer = trained(make(), args, eval_dataset=DATA)
    assert trainer.state.best_global_step == 8
    run = interop.from_trainer(
        tmp_path / "checkpoint-4", trainer.model, check_base=False, trial=False
    )
    write(run, trainer, tmp_path / "back")
    state = transformers.TrainerState.load_from_json(tmp_path / "back/trainer_state.json")
    assert (state.global_step, state.save_steps, state.best_model_checkpoint) == (4, 4, None)
    assert {entry["step"] for entry in state.log_history} == {1, 2, 3, 4}

    losses, trainer.losses = trainer.losses, {}
    trainer.train(resume_from_checkpoint=str(tmp_path / "back"))
    assert trainer.losses == pytest.approx({k: losses[k] for k in range(4, 8)}, rel=1e-6)


def test_a_schedule_that_follows_a_metric_needs_the_step(tmp_path):
    plateau = dict(lr_scheduler_type="reduce_lr_on_plateau", eval_strategy="steps", eval_steps=2)
    args = arguments(tmp_path, **plateau, warmup_steps=0, metric_for_best_model="loss")
    stayed = trained(Plain(), args, eval_dataset=DATA)
    run = interop.from_trainer(tmp_path / "checkpoint-4", Plain(), trial=False)
    trainer = Recorder(Plain(), args, eval_dataset=DATA)
    with pytest.raises(ValueError, match="does not count the Trainer's steps; pass step"):
        write(run, trainer, tmp_path / "back")
    write(run, trainer, tmp_path / "back", step=run.step)
    trainer.train(resume_from_checkpoint=str(tmp_path / "back"))
    assert trainer.losses == pytest.approx({k: stayed.losses[k] for k in range(4, 8)}, rel=1e-6)


def test_a_refusal_changes_nothing(tmp_path):
    run = interop.from_trainer(Recorder(Plain(), arguments(tmp_path)), trial=False)
    trainer = Recorder(Plain(), arguments(tmp_path, adam_beta2=0.9))
    before = trainer.model.table.weight.clone()
    with pytest.raises(TypeError, match="trainer must be a Trainer, got a Plain"):
        write(run, trainer.model, tmp_path / "back")
    with pytest.raises(FileExistsError, match="name a new folder"):
        write(run, trainer, tmp_path)
    with pytest.raises(ValueError, match="tx and the optimizer differ"):
        write(run, trainer, tmp_path / "back", trial=True)
    trainer.is_deepspeed_enabled = True
    with pytest.raises(ValueError, match="in one process, without DeepSpeed"):
        write(run, trainer, tmp_path / "back")
    assert torch.equal(trainer.model.table.weight, before)
    assert (trainer.optimizer, [*tmp_path.iterdir()]) == (None, [])
