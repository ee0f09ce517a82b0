"""Putting a PyTorch scheduler at a position. Most are recursive, so they are stepped there."""

import copy
import warnings
from typing import Any

from torch import Tensor
from torch.optim import lr_scheduler

from optax_ext.interop._problems import Problems


def check_seekable(scheduler: Any, problems: Problems) -> None:
    if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau | lr_scheduler.ChainedScheduler):
        problems.append(
            f"a {type(scheduler).__name__} has no position to set; pass an Optax schedule instead"
        )


def seek(scheduler: Any, position: int, problems: Problems) -> None:
    """If the scheduler cannot get there, it and its groups are left as they were."""
    groups = scheduler.optimizer.param_groups
    options = [copy.deepcopy({k: v for k, v in g.items() if k != "params"}) for g in groups]
    saved = [(stage, dict(vars(stage))) for stage in _stages(scheduler)]
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r".*`lr_scheduler\.step\(\)`")
            if scheduler.last_epoch > position:
                _rewind(scheduler)
            for _ in range(position - scheduler.last_epoch):
                scheduler.step()
    except Exception as error:  # A scheduler may run the user's code.
        problems.append(f"the scheduler cannot go to {position}: {error}")
        for group, old in zip(groups, options, strict=True):
            group.update(old)
        for stage, attributes in saved:
            vars(stage).update(attributes)


def set_rate(group: dict[str, Any], rate: Any) -> None:
    if isinstance(group["lr"], Tensor):
        group["lr"].fill_(rate)
    else:
        group["lr"] = rate


def _stages(scheduler: Any) -> list[Any]:
    """The scheduler, then those in it."""
    inner = getattr(scheduler, "_schedulers", ())
    return [scheduler, *(stage for each in inner for stage in _stages(each))]


def _rewind(scheduler: Any) -> None:
    """Put it back as its constructor left it."""
    for group in scheduler.optimizer.param_groups:
        set_rate(group, group["initial_lr"])
    for stage in _stages(scheduler):
        stage.last_epoch, stage._step_count = -1, 1
        if isinstance(stage, lr_scheduler.CosineAnnealingWarmRestarts):
            stage.T_cur, stage.T_i = 0, stage.T_0
    first = scheduler
    while isinstance(first, lr_scheduler.SequentialLR):
        first.last_epoch = 0
        del first._step_count
        first = first._schedulers[first._milestones.count(0)]
    first._initial_step()
    scheduler._last_lr = first.get_last_lr()
