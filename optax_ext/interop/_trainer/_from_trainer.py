"""From a Hugging Face Trainer to Optax."""

import dataclasses
import os
from pathlib import Path
from typing import Any

from torch import nn

from _optax_ext_common import require
from optax_ext._core import PyTree, Stack, flag
from optax_ext._mapping import Ignore, Layouts, Rename
from optax_ext._runs import Run

from .._arguments import unwrapped
from .._converted import targets
from .._links import map_model
from .._problems import Problems
from .._table import accumulation_remark
from .._to_optax import to_optax
from ._live import is_trainer, read_trainer
from ._training import counts_steps


def from_trainer(
    source: Any,
    model: nn.Module | None = None,
    *,
    like: PyTree = None,
    rename: Rename = None,
    layouts: Layouts = None,
    stack: Stack | None = None,
    ignore: Ignore = None,
    buffers: PyTree = None,
    check_version: bool = True,
    check_base: bool = True,
    check_hooks: bool = True,
    check_rates: bool = True,
    trial: bool = True,
) -> Run:
    """Copy a Hugging Face Trainer's run into Optax. The arguments are not changed.

    `run.tx` clips as the Trainer does, and takes one whole step at each call. Accumulate
    `run.accumulation_steps` batches for it in your loop.

    Args:
        source: A `Trainer`, before training, after it or between two steps, or the path of a
            `checkpoint-N` folder. No code in the folder is run.
        model: For a folder, the model as it was trained: the same modules, with the same
            parameters frozen. It may be on the meta device. Its values are read only for the
            frozen weights under a PEFT adapter. By default it is made from `config.json` as
            `from_pretrained` would make it, if that names one of transformers' own classes.
        like: As for `to_optax`.
        rename: As for `to_optax`.
        layouts: As for `to_optax`.
        stack: As for `to_optax`.
        ignore: As for `to_optax`.
        buffers: As for `to_optax`.
        check_version: Refuse a folder that another release of transformers wrote. The optimizer's
            state is saved in the order of the model's parameters, which a release may change.
        check_base: Refuse to move frozen weights from under a PEFT adapter, unless they equal those
            in the files of the base model that the folder names.
        check_hooks: As for `to_optax`.
        check_rates: As for `to_optax`.
        trial: As for `to_optax`.

    Raises:
        FileNotFoundError: If there is no such folder.
        ValueError: With the reasons why the run cannot be carried exactly.
    """
    problems, model = Problems(), unwrapped(model)
    check_version, check_base = flag("check_version", check_version), flag("check_base", check_base)
    if model is not None and not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got a {type(model).__name__}")
    if isinstance(source, str | os.PathLike):
        require("from_trainer", "transformers")
        from ._folder import read_folder

        training = read_folder(Path(source), model, check_version, problems)
    elif is_trainer(source):
        training = read_trainer(source, model, problems)
    else:
        found = type(source).__name__
        raise TypeError(f"source must be a Trainer or a checkpoint folder's path, got a {found}")
    naming: dict[str, Any] = dict(rename=rename, layouts=layouts, stack=stack, ignore=ignore)
    if training.base is not None:  # The move itself will report the problems of this mapping.
        params, statistics, trace = targets(training.model, like, buffers)
        mapping = map_model(training.model, params, statistics, Problems(), trace=trace, **naming)
        moved = (link.tensor for link in (*mapping.params, *mapping.buffers))
        problems.extend(training.base.problems(moved, check_base))
    problems.refuse()

    args, scheduler = training.args, unwrapped(training.scheduler)
    run = to_optax(
        training.model,
        unwrapped(training.optimizer),
        scheduler=scheduler,
        like=like,
        buffers=buffers,
        **naming,
        step=scheduler.last_epoch if counts_steps(scheduler) else None,
        steps_per_epoch=1,
        total_steps=int(training.total_steps),
        check_hooks=check_hooks,
        check_rates=check_rates,
        trial=trial,
        max_grad_norm=max(float(args.max_grad_norm or 0), 0),
    )
    batches = int(args.gradient_accumulation_steps)
    table = "\n".join([str(run), *accumulation_remark(batches), *training.remarks()])
    return dataclasses.replace(run, accumulation_steps=batches, _table=table)
