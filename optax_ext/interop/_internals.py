"""Every use of another library's private attributes. A new release of one may change these."""

from typing import Any

from torch.optim import lr_scheduler


def sam_is_mid_step(sam: Any) -> bool:
    return sam._origins is not None


def has_step_hooks(optimizer: Any) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def without_hooks(optimizer: Any) -> dict[str, Any]:
    """Its attributes, but for its hooks and the wrapper that a scheduler puts over `step`."""
    return {k: v for k, v in vars(optimizer).items() if k != "step" and not k.endswith("_hooks")}


def lion_initial_rate(lion_pytorch: Any) -> float:
    return lion_pytorch._init_lr


def stages(scheduler: Any) -> list[Any]:
    """The schedulers directly inside one, if any."""
    return list(getattr(scheduler, "_schedulers", ()))


def set_stages(scheduler: Any, new: list[Any]) -> None:
    scheduler._schedulers = new


def milestones(sequential: Any) -> list[int]:
    return list(sequential._milestones)


def has_own_scale_fn(cyclic: Any) -> bool:
    return cyclic._scale_fn_custom is not None


def phases(one_cycle: Any) -> tuple[list[float], str]:
    """The step at which each phase ends, and the name of the curve that joins them."""
    return [phase["end_step"] for phase in one_cycle._schedule_phases], one_cycle._anneal_func_type


def with_stages(scheduler: Any) -> list[Any]:
    """The scheduler, then all those in it."""
    return [scheduler, *(inner for stage in stages(scheduler) for inner in with_stages(stage))]


def restart(scheduler: Any) -> None:
    """Put a scheduler back as its constructor left it. Its groups must be at their initial rate."""
    for stage in with_stages(scheduler):
        stage.last_epoch, stage._step_count = -1, 1
        if isinstance(stage, lr_scheduler.CosineAnnealingWarmRestarts):
            stage.T_cur, stage.T_i, stage._step_count = 0, stage.T_0, 0
    first = scheduler
    while isinstance(first, lr_scheduler.SequentialLR):
        first.last_epoch = 0
        del first._step_count
        first = first._schedulers[first._milestones.count(0)]
    first._initial_step()
    scheduler._last_lr = first.get_last_lr()
