"""Every use of another library's private attributes. A new release of one may change these."""

import copy
import inspect
import sys
from operator import attrgetter
from typing import Any

from torch import nn
from torch.optim import Optimizer, lr_scheduler

sam_origins = attrgetter("_origins")  # None except between SAM's two half steps.
lion_initial_rate = attrgetter("_init_lr")  # Of lion-pytorch's class.
soap_format = attrgetter("_data_format")  # Of nikhilvyas/SOAP's class.
lightning_trainer = attrgetter("_trainer")  # None where the module's public property would raise.
lightning_strategy = attrgetter("_strategy")  # Of a `LightningOptimizer`.
fabric_callbacks = attrgetter("_callbacks")  # Of Fabric's optimizer.
milestones = attrgetter("_milestones")  # Of a `SequentialLR`.
one_cycle_shape = attrgetter("_schedule_phases", "_anneal_func_type")


def timm_coefficients(name: str) -> Any:
    """The coefficients that timm's Muon has under a name."""
    return sys.modules["timm.optim.muon"]._COEFFICIENTS[name]


def timm_takes_for_muon(param: Any) -> bool:
    """timm's choice between Muon and AdamW, by shape."""
    return bool(sys.modules["timm.optim.muon"]._is_suitable_for_muon(param))


def _is_clipping(hook: Any) -> bool:
    return getattr(getattr(hook, "func", None), "__module__", "") == "torch_ref._config._clipping"


def clipping_limits(optimizer: Any) -> list[float]:
    """The norm to which an optimizer from `torch_ref.get_optimizer` clips, if it does."""
    hooks = optimizer._optimizer_step_pre_hooks.values()
    return [hook.keywords["max_norm"] for hook in hooks if _is_clipping(hook)]


def has_hooks(obj: Any) -> bool:
    """Whether an optimizer has hooks on its step, or a module or a tensor on its gradient."""
    if isinstance(obj, Optimizer):
        shared: Any = inspect.getmodule(Optimizer)
        before = [x for x in obj._optimizer_step_pre_hooks.values() if not _is_clipping(x)]
        own = before, obj._optimizer_step_post_hooks
        return any((*own, shared._global_optimizer_pre_hooks, shared._global_optimizer_post_hooks))
    if isinstance(obj, nn.Module):
        return bool(obj._backward_hooks or obj._backward_pre_hooks)
    return bool(obj._backward_hooks or obj._post_accumulate_grad_hooks)


def was_stepped(optimizer: Any) -> bool:
    """A scheduler notes this on its optimizer. A checkpoint does not hold it."""
    return getattr(optimizer, "_opt_called", False)


def without_hooks(optimizer: Any) -> dict[str, Any]:
    """Its attributes, without its hooks and the wrapper that a scheduler puts over `step`."""
    return {k: v for k, v in vars(optimizer).items() if k != "step" and not k.endswith("_hooks")}


def checkpoint_renames(model: Any) -> dict[str, str]:
    """The patterns by which transformers 4 turns a checkpoint's names into a model's."""
    return getattr(model, "_checkpoint_conversion_mapping", {})


def stages(scheduler: Any) -> list[Any]:
    """The schedulers directly inside one, if any."""
    return list(getattr(scheduler, "_schedulers", ()))


def last_rates(scheduler: Any) -> list[Any] | None:
    """None for a subclass whose `step` does not note them."""
    return getattr(scheduler, "_last_lr", None)


def note_rates(scheduler: Any) -> None:
    scheduler._last_lr = [copy.deepcopy(group["lr"]) for group in scheduler.optimizer.param_groups]


def ran_an_empty_stage(scheduler: Any) -> bool:
    """Whether a SequentialLR began with a stage that ends at step 0, as older PyTorch's does."""
    if not isinstance(scheduler, lr_scheduler.SequentialLR) or 0 not in milestones(scheduler):
        return False
    first = next(stage for stage in with_stages(scheduler) if not stages(stage))
    return first.last_epoch >= 0


def own_scale_fn(scheduler: Any) -> Any:
    """The function that a CyclicLR was given, if it was."""
    return getattr(scheduler, "_scale_fn_custom", None)


def with_stages(scheduler: Any) -> list[Any]:
    """The scheduler, then all those in it."""
    return [scheduler, *(inner for stage in stages(scheduler) for inner in with_stages(stage))]


def restart(scheduler: Any) -> None:
    """Put a scheduler back as its constructor left it. Its groups must be at their initial rate."""
    from_first = list(filter(ran_an_empty_stage, with_stages(scheduler)))
    for stage in with_stages(scheduler):
        if isinstance(stage, lr_scheduler.SequentialLR):
            stage.last_epoch = 0
        elif not isinstance(stage, lr_scheduler.ChainedScheduler):
            stage.last_epoch, stage._step_count = -1, 1
        if isinstance(stage, lr_scheduler.CosineAnnealingWarmRestarts):
            stage.T_cur, stage.T_i, stage._step_count = 0, stage.T_0, 0
    _begin(scheduler, from_first)


def _begin(scheduler: Any, from_first: list[Any]) -> None:
    if isinstance(scheduler, lr_scheduler.SequentialLR):
        skipped = 0 if scheduler in from_first else milestones(scheduler).count(0)
        stages(scheduler)[skipped]._initial_step()  # That puts an inner SequentialLR a step ahead.
    elif not stages(scheduler):
        return scheduler._initial_step()
    else:
        for stage in stages(scheduler):
            _begin(stage, from_first)
    note_rates(scheduler)


def with_tensors(model: Any, tensors: dict[int, Any]) -> Any:
    """A copy of a tree of modules, with other tensors in place of those that have these `id`s.

    All else is shared. `copy.deepcopy` would copy whatever a module or its hooks refer to.
    """
    copies = {id(module): object.__new__(type(module)) for module in model.modules()}
    replacements = tensors | copies
    for module in model.modules():
        own = vars(copies[id(module)])
        own.update(vars(module))
        for key in ("_parameters", "_buffers", "_modules"):
            own[key] = {name: replacements.get(id(x), x) for name, x in own[key].items()}
    return copies[id(model)]
