"""The objects of a run, from its `checkpoint-N` folder."""

from collections.abc import Iterable
from numbers import Real
from pathlib import Path
from types import NoneType
from typing import Any

import transformers
from torch import nn

from .._problems import Problems
from ._files import Inert, read_arguments, read_json, read_state_dict
from ._rebuilding import check_optimizer, rebuild_optimizer, rebuild_scheduler
from ._training import SHARDED, Training
from ._weights import load_weights, model_from_config, read_weights

_ARGUMENTS: dict[str, Any] = {
    **dict.fromkeys(("learning_rate", "adam_beta1", "adam_beta2", "adam_epsilon"), Real),
    **dict.fromkeys(("weight_decay", "warmup_steps"), Real),
    **dict.fromkeys(("optim", "lr_scheduler_type"), Inert | str),
    **dict.fromkeys(("fp16", "bf16"), bool),
    "max_grad_norm": (Real, NoneType),
    "gradient_accumulation_steps": int,
}
_SHARDED_FILES = {
    "DeepSpeed": ("global_step*", "zero_to_fp32.py"),
    "FSDP": ("pytorch_model_fsdp*", "optimizer.bin", "optimizer_0", "rank*-optimizer.pt"),
}


def read_folder(
    folder: Path, model: nn.Module | None, check_version: bool, problems: Problems
) -> Training:
    """Each stage needs the one before it, so this refuses at the first that has problems."""
    if not folder.is_dir():
        raise FileNotFoundError(f"there is no folder {folder}")
    problems.extend(_other_kinds(folder))
    problems.refuse()

    args = read_arguments(folder / "training_args.bin", problems, **_ARGUMENTS)
    if getattr(args, "save_only_model", False) and not (folder / "optimizer.pt").exists():
        problems.append(
            f"{folder} was written with save_only_model, so it has no optimizer. To move the "
            "weights alone, load the model and call to_optax(model)"
        )
        problems.refuse()
    if args is not None:
        check_optimizer(args, problems)
        problems.refuse()
    state = read_json(folder / "trainer_state.json", problems, global_step=int, max_steps=int)
    saved = read_state_dict(folder / "optimizer.pt", problems, state=dict, param_groups=list)
    saved_scheduler = read_state_dict(folder / "scheduler.pt", problems)
    weights = read_weights(folder, model, problems)
    if check_version:
        _check_version(folder / "config.json", problems)
    problems.refuse()

    model = model_from_config(folder, problems) if model is None else model
    model, stored = load_weights(model, weights, problems)
    problems.refuse()
    optimizer = rebuild_optimizer(model, stored, args, saved, problems)
    scheduler = rebuild_scheduler(optimizer, args, state, saved, saved_scheduler, problems)
    processes = getattr(getattr(args, "distributed_state", None), "num_processes", 1)
    batch_size = state.get("train_batch_size") or args.per_device_train_batch_size
    return Training(model, optimizer, scheduler, args, state["max_steps"], batch_size, processes)


def _other_kinds(folder: Path) -> Iterable[str]:
    """What the folder is, if it is not a checkpoint of a whole optimizer."""
    if (folder / "optimizer.pt").exists():
        return
    for library, patterns in _SHARDED_FILES.items():
        if any(any(folder.glob(pattern)) for pattern in patterns):
            yield SHARDED.format(library)
    if inner := sorted(folder.glob("checkpoint-[0-9]*"), key=lambda x: (len(x.name), x.name)):
        yield f"{folder} is a run's output_dir; pass one of its checkpoints, such as {inner[-1]}"


def _check_version(path: Path, problems: Problems) -> None:
    """Only the folder of one of transformers' models records it."""
    config = read_json(path, problems) if path.exists() else None
    written, own = (config or {}).get("transformers_version"), transformers.__version__
    if written and str(written).split(".")[:2] != own.split(".")[:2]:
        problems.append(
            f"transformers {written} wrote the checkpoint, and this is {own}. optimizer.pt knows "
            "parameters only by their order, which a release may change. Install that release, or "
            "pass check_version=False if the model's parameters are in the same order in both"
        )
