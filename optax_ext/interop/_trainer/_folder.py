"""The objects of a run, from its `checkpoint-N` folder."""

from collections.abc import Iterable
from numbers import Real
from pathlib import Path
from types import NoneType
from typing import Any

import transformers
from torch import nn
from transformers import PreTrainedModel

from _optax_ext_common.config import is_from_version_4

from .._problems import Problems, refuse
from . import _weights
from ._base import Base
from ._files import Stub, read_arguments, read_json, read_state_dict
from ._rebuilding import check_optimizer, rebuild_optimizer, rebuild_scheduler
from ._steps import check_steps
from ._training import SHARDED, TrainerRun

_ARGUMENTS: dict[str, Any] = {
    **dict.fromkeys(("learning_rate", "adam_beta1", "adam_beta2", "adam_epsilon"), Real),
    **dict.fromkeys(("weight_decay", "warmup_steps"), Real),
    **dict.fromkeys(("optim", "lr_scheduler_type"), Stub | str),
    **dict.fromkeys(("fp16", "bf16"), bool),
    "max_grad_norm": (Real, NoneType),
    "gradient_accumulation_steps": int,
}
_STATE = {"global_step": int, "max_steps": int, "log_history": list}
_SHARDED_FILES = {
    "DeepSpeed": ("global_step*", "zero_to_fp32.py"),
    "FSDP": ("pytorch_model_fsdp*", "optimizer.bin", "optimizer_0", "rank*-optimizer.pt"),
}


def read_folder(
    folder: Path, model: nn.Module | None, check_version: bool, problems: Problems
) -> TrainerRun:
    """Each stage needs the one before it, so this refuses at the first that has problems."""
    if not folder.is_dir():
        raise FileNotFoundError(f"there is no folder {folder}")
    refuse(*_other_kinds(folder))

    args = read_arguments(folder / "training_args.bin", problems, **_ARGUMENTS)
    if getattr(args, "save_only_model", False) and not (folder / "optimizer.pt").exists():
        refuse(
            f"{folder} was written with save_only_model, so it has no optimizer. To move the "
            "weights alone, load the model and call to_optax(model)"
        )
    if args is not None:
        check_optimizer(args)
    state = read_json(folder / "trainer_state.json", problems, **_STATE)
    saved = read_state_dict(folder / "optimizer.pt", problems, state=dict, param_groups=list)
    saved_scheduler = read_state_dict(folder / "scheduler.pt", problems)
    weights = _weights.read_model_or_adapter(folder, model, problems)
    config = read_json(path, problems) if (path := folder / "config.json").exists() else {}
    problems.refuse()
    release = _other_release(config, args, model)
    check_steps(folder, args, state, saved, saved_scheduler, problems)
    problems.refuse()

    is_given = model is not None
    model = _weights.model_from_config(folder, config) if model is None else model
    weights = _weights.renamed(weights, model)
    if not is_given:
        trained = sum(len(group["params"]) for group in saved["param_groups"])
        _weights.as_from_pretrained(model, weights.tensors, trained)
    model, stored = _weights.load_weights(model, weights, problems)
    if problems and release:
        problems.append(release)
    problems.refuse()
    optimizer = rebuild_optimizer(model, stored, args, saved, release)
    if check_version and release:
        problems.append(
            f"{release}. optimizer.pt knows parameters only by their order, so if that is the same "
            "in both releases, you may pass check_version=False instead"
        )
    scheduler = rebuild_scheduler(optimizer, args, state, saved, saved_scheduler, problems)
    processes = getattr(getattr(args, "distributed_state", None), "num_processes", 1)
    batch_size = state.get("train_batch_size") or args.per_device_train_batch_size
    base = None if weights.adapter is None else Base(model, stored, weights.adapter_config)
    objects = model, optimizer, scheduler
    return TrainerRun(*objects, args, state["max_steps"], batch_size, processes, base)


def _other_kinds(folder: Path) -> Iterable[str]:
    """What the folder is, if it is not a checkpoint of a whole optimizer."""
    if (folder / "optimizer.pt").exists():
        return
    for library, patterns in _SHARDED_FILES.items():
        if any(any(folder.glob(pattern)) for pattern in patterns):
            yield SHARDED.format(library)
    if inner := sorted(folder.glob("checkpoint-[0-9]*"), key=lambda x: (len(x.name), x.name)):
        yield f"{folder} is a run's output_dir; pass one of its checkpoints, such as {inner[-1]}"


def _other_release(config: dict[str, Any], args: Any, model: nn.Module | None) -> str | None:
    """What to say if another release wrote the folder, and the model is partly transformers' own.

    A PEFT adapter has no config.json, so only the fields of its arguments tell.
    """
    written = config.get("transformers_version", "4" if is_from_version_4(vars(args)) else None)
    own, parts = transformers.__version__, str(written).split(".")[:2]
    is_theirs = model is None or any(isinstance(x, PreTrainedModel) for x in model.modules())
    if not written or parts == own.split(".")[: len(parts)] or not is_theirs:
        return None
    return (
        f"transformers {written} wrote the checkpoint, and this is {own}, which may rename, join, "
        "reorder or regroup a model's parameters. Call from_trainer with that release installed"
    )
