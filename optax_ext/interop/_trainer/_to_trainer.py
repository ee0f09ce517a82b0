"""From Optax to a checkpoint that a Hugging Face Trainer resumes from."""

import dataclasses
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from optax_ext._core import PyTree, Stack
from optax_ext._mapping import Ignore, Layouts, Rename

from .._arguments import step_count, unwrapped
from .._problems import refuse
from .._to_torch import to_torch
from ._live import is_trainer, planned_steps, prepared_copy
from ._training import counts_steps


def to_trainer(
    params: PyTree,
    opt_state: PyTree,
    trainer: Any,
    folder: str | os.PathLike[str],
    *,
    tx: Any,
    step: int | None = None,
    like: Callable[[Any], PyTree] | None = None,
    rename: Rename = None,
    layouts: Layouts = None,
    stack: Stack | None = None,
    ignore: Ignore = None,
    buffers: PyTree = None,
    check_hooks: bool = True,
    check_rates: bool = True,
    trial: bool = True,
) -> None:
    """Write an Optax run as a checkpoint, for `trainer.train(resume_from_checkpoint=folder)`.

    The Trainer goes on from the run's step, with the batches that it would have reached by then.
    The checkpoint has no random state, so dropout draws other numbers.

    Args:
        params: As for `to_torch`.
        opt_state: As for `to_torch`.
        trainer: A `Trainer` with the run's arguments, new or used. Its model receives the weights.
            The checkpoint keeps the log and the best checkpoint of its `state`, up to that step.
        folder: Where to write. It must not exist, and it appears only once it is whole.
        tx: As for `to_torch`.
        step: The steps taken so far. By default it is the schedule's position, so it is needed
            only with a scheduler that follows a metric.
        like: As for `to_torch`.
        rename: As for `to_torch`.
        layouts: As for `to_torch`.
        stack: As for `to_torch`.
        ignore: As for `to_torch`.
        buffers: As for `to_torch`.
        check_hooks: As for `to_torch`.
        check_rates: As for `to_torch`.
        trial: As for `to_torch`.

    Raises:
        FileExistsError: If the folder exists.
        ValueError: With the reasons why the run cannot be carried exactly.
    """
    if not is_trainer(trainer):
        raise TypeError(f"trainer must be a Trainer, got a {type(trainer).__name__}")
    folder, step = Path(folder), step_count("step", step, 0)
    if folder.exists():
        raise FileExistsError(f"{folder} exists already; name a new folder for the checkpoint")
    is_sharded = trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled
    if is_sharded or trainer.is_fsdp_xla_enabled or trainer.args.world_size > 1:
        refuse("write the checkpoint from a Trainer in one process, without DeepSpeed or FSDP")
    total_steps = planned_steps(trainer)
    if trainer.lr_scheduler is None:
        trainer = prepared_copy(trainer, total_steps)
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    optimizer, scheduler = unwrapped([trainer.optimizer, trainer.lr_scheduler])
    if step is None and not counts_steps(scheduler):
        refuse(f"{type(scheduler).__name__} does not count the Trainer's steps; pass step")

    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        to_torch(
            params,
            opt_state,
            model,
            optimizer,
            scheduler=scheduler,
            like=like,
            rename=rename,
            layouts=layouts,
            stack=stack,
            ignore=ignore,
            buffers=buffers,
            steps_per_epoch=1,
            total_steps=total_steps,
            tx=tx,
            check_hooks=check_hooks,
            check_rates=check_rates,
            trial=trial,
        )
        draft = Path(scratch, "checkpoint")
        draft.mkdir()
        _save_weights(model, draft)
        torch.save(trainer.args, draft / "training_args.bin")
        torch.save(optimizer.state_dict(), draft / "optimizer.pt")
        torch.save(scheduler.state_dict(), draft / "scheduler.pt")
        state = _state_at(trainer, scheduler.last_epoch if step is None else step, total_steps)
        state.save_to_json(draft / "trainer_state.json")
        draft.rename(folder)


def _save_weights(model: Any, folder: Path) -> None:
    """As `Trainer.save_model` does, but that would also push them to the hub if the run does."""
    from transformers import PreTrainedModel

    if isinstance(model, PreTrainedModel) or hasattr(model, "peft_config"):
        # In the original format, experts have names that a resuming Trainer skips.
        model.save_pretrained(folder, save_original_format=False)
    else:
        torch.save(model.state_dict(), folder / "pytorch_model.bin")


def _state_at(trainer: Any, step: int, total_steps: int) -> Any:
    state = dataclasses.replace(trainer.state, global_step=step, max_steps=total_steps)
    state.train_batch_size = state.train_batch_size or trainer.args.train_batch_size
    state.compute_steps(trainer.args, total_steps)
    state.log_history = [entry for entry in state.log_history if entry["step"] <= step]
    if (state.best_global_step or 0) > step:
        state.best_metric = state.best_global_step = state.best_model_checkpoint = None
    return state
