"""The objects of a Trainer that is in memory."""

import copy
import sys
from collections.abc import Iterable
from typing import Any

from torch import nn

from _optax_ext_common import some

from .._arguments import unwrapped
from .._copying import copy_optimizer
from .._problems import Problems, refuse
from ._training import SHARDED, TrainerRun


def is_trainer(obj: Any) -> bool:
    return isinstance(obj, getattr(sys.modules.get("transformers.trainer"), "Trainer", ()))


def read_trainer(trainer: Any, model: nn.Module | None, problems: Problems) -> TrainerRun:
    if model is not None and model is not unwrapped(trainer.model):
        raise ValueError("model is for a checkpoint folder; a Trainer is moved with its own")
    refuse(*_problems(trainer))
    total_steps = trainer.state.max_steps or planned_steps(trainer)
    if trainer.lr_scheduler is None:
        trainer = prepared_copy(trainer, total_steps)
    args = trainer.args
    if (args.max_grad_norm or 0) > 0:
        problems.extend(_clipped_but_not_trained(trainer.model, trainer.optimizer))
    batch_size = trainer.state.train_batch_size or args.train_batch_size
    objects = trainer.model, trainer.optimizer, trainer.lr_scheduler
    return TrainerRun(*objects, args, total_steps, batch_size, args.world_size)


def _problems(trainer: Any) -> Iterable[str]:
    if trainer.is_deepspeed_enabled:
        yield SHARDED.format("DeepSpeed")
    if trainer.is_fsdp_enabled or trainer.is_fsdp_xla_enabled:
        yield SHARDED.format("FSDP")
    if trainer.is_in_train and any(x.grad is not None for x in trainer.model.parameters()):
        yield "the Trainer is in the middle of a step; call this from on_step_end"
    state = trainer.state
    has_ended = not trainer.is_in_train or any("train_runtime" in x for x in state.log_history[-1:])
    if (
        has_ended
        and trainer.args.load_best_model_at_end
        and state.best_model_checkpoint is not None
        and state.best_global_step != state.global_step
    ):
        yield (
            f"load_best_model_at_end has put back the weights of step {state.best_global_step}, "
            f"but the optimizer is at step {state.global_step}; pass the folder "
            f"{state.best_model_checkpoint}"
        )


def planned_steps(trainer: Any) -> int:
    if trainer.args.max_steps > 0:
        return trainer.args.max_steps
    *_, steps = trainer.set_initial_training_values(trainer.args, trainer.get_train_dataloader())
    return steps


def prepared_copy(trainer: Any, total_steps: int) -> Any:
    """The Trainer with the optimizer and the scheduler that `train` would begin by making."""
    trainer = copy.copy(trainer)
    if (given := unwrapped(trainer.optimizer)) is not None:  # A new scheduler sets its rates.
        groups = copy_optimizer(given, [x["params"] for x in given.param_groups]).param_groups
        trainer.optimizer = object.__new__(type(given))
        vars(trainer.optimizer).update(vars(given), param_groups=groups)
    elif trainer.optimizer_cls_and_kwargs is not None:  # The Trainer takes entries out of these.
        factory, options = trainer.optimizer_cls_and_kwargs
        trainer.optimizer_cls_and_kwargs = factory, dict(options)
    trainer.create_optimizer()
    trainer.create_scheduler(num_training_steps=total_steps)
    return trainer


def _clipped_but_not_trained(model: nn.Module, optimizer: Any) -> Iterable[str]:
    trained = {id(x) for group in optimizer.param_groups for x in group["params"]}
    others = {k: x for k, x in model.named_parameters() if id(x) not in trained}
    if names := [name for name, x in others.items() if x.requires_grad]:
        yield (
            f"the optimizer does not train {some(names)}, but the Trainer's clipping counts their "
            "gradients. To go on without that, freeze them with requires_grad_(False)"
        )
