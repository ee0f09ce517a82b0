"""What the Hugging Face Trainer builds for some parameters, built by the Trainer's own methods."""

import functools
from collections.abc import Mapping
from typing import Any

import torch

from ._common import Params, is_installed

# Leaves of a PyTorch model, by name. `ln_1` is an nn.LayerNorm, and the others are plain modules.
LEAVES = {
    "h.0.mlp.weight": (6, 4),
    "h.0.mlp.bias": (6,),
    "h.0.ln_1.weight": (4,),
    "h.0.ln_1.bias": (4,),
    "h.0.input_layernorm.weight": (4,),
    "h.0.q_norm.weight": (3,),
    "h.0.gate": (5,),
    "norm.weight": (4,),
    "normalizer.weight": (2, 3, 2),
    "position_bias": (3, 2),
}


def missing_packages() -> str | None:
    """What to say, if the Trainer is not installed. Nothing is imported."""
    missing = [name for name in ("transformers", "accelerate") if not is_installed(name)]
    return f"{' and '.join(missing)}: pip install 'optax-ext[hub]'" if missing else None


def _model(params: Params) -> torch.nn.Module:
    model = torch.nn.Module()
    for name, param in params.items():
        *parents, leaf = name.split(".")
        module = model
        for part in parents:
            if not hasattr(module, part):
                is_norm = part == "ln_1"
                child = torch.nn.LayerNorm(1, bias=False) if is_norm else torch.nn.Module()
                module.add_module(part, child)
            module = module.get_submodule(part)
        module.register_parameter(leaf, param)
    return model


@functools.cache
def _trainer_class() -> Any:
    import transformers

    class Builder(transformers.Trainer):
        """A whole Trainer would also seed the process, move the model and make a folder."""

        def __init__(self, model: torch.nn.Module, args: Any) -> None:
            self.model, self.args = model, args
            self.optimizer = self.lr_scheduler = self.optimizer_cls_and_kwargs = None

    return Builder


def trainer_objects(
    params: Params, args: Mapping[str, Any], total_steps: Any = None
) -> tuple[Any, Any]:
    """The optimizer, which clips as the Trainer's loop does, and the scheduler."""
    import transformers

    arguments = transformers.TrainingArguments(**args, use_cpu=True, report_to="none")
    trainer = _trainer_class()(_model(params), arguments)
    trainer.create_optimizer_and_scheduler(total_steps or max(arguments.max_steps, 0))

    def clip(optimizer: Any, *_: Any) -> None:
        own = [param for group in optimizer.param_groups for param in group["params"]]
        torch.nn.utils.clip_grad_norm_(own, arguments.max_grad_norm)

    if arguments.max_grad_norm > 0:
        trainer.optimizer.register_step_pre_hook(clip)
    return trainer.optimizer, trainer.lr_scheduler
