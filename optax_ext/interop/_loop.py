"""What the training loop does around `optimizer.step`, where Lightning or accelerate shows it."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch import nn

from _optax_ext_common import some

from . import _internals
from ._arguments import PACKAGES, Pair, is_a, listed, paired, step_count, unwrapped
from ._plan import OptimizerPlan
from ._problems import Problems

# Where the user's code can change a gradient, a step or a rate under Lightning.
_HOOKS = (
    *("backward", "on_after_backward", "on_before_optimizer_step", "on_after_optimizer_step"),
    *("configure_gradient_clipping", "clip_gradients", "optimizer_step", "lr_scheduler_step"),
    *("optimizer_zero_grad", "on_before_zero_grad"),
)
_CALLBACKS = (
    *("BaseFinetuning", "GradientAccumulationScheduler"),
    *("ModelPruning", "StochasticWeightAveraging"),
)
_MID_STEP = "{} has accumulated only some of a step's batches; move after the optimizer's step"


class Loop(NamedTuple):
    """The defaults are for a loop of the user's own, of which nothing is known."""

    trainer: Any = None  # Lightning's, if it steps these optimizers itself.
    steps: int | None = None  # The optimizer steps so far.
    accumulation_steps: int = 1
    hooks: Sequence[str] = ()
    problems: Sequence[str] = ()
    may_clip: bool = False  # Lightning runs the loop, but no Trainer says how it clips.
    is_manual: bool = False  # Its training_step clips, and steps the schedulers, as it likes.

    def pairs(self, optimizer: Any, scheduler: Any, steps_per_epoch: int | None) -> list[Pair]:
        """Each optimizer with its scheduler. The Trainer supplies what the arguments leave out."""
        steps_per_epoch, configs = step_count("steps_per_epoch", steps_per_epoch, 1), []
        if self.trainer:
            configs, batches = self.trainer.lr_scheduler_configs, self.trainer.num_training_batches
            if scheduler is None and configs:
                scheduler = configs
            is_own = any(x.scheduler in unwrapped(listed(scheduler)) for x in configs)
            if steps_per_epoch is None and is_own and 0 < batches < math.inf:
                steps_per_epoch = math.ceil(batches / self.accumulation_steps)
        if not self.is_manual:
            configs = [*configs, *_configs(scheduler)]
        return paired(optimizer, scheduler, steps_per_epoch, configs)

    def clipping(
        self, max_grad_norm: float | None, plans: Sequence[OptimizerPlan], problems: Problems
    ) -> tuple[float, bool]:
        """The limit, which is 0 for none, and whether it is on each entry and not on the norm."""
        limit, by_value = self._own_clipping(max_grad_norm, problems)
        configured = [x for each in _optimizers(plans) for x in _internals.clipping_limits(each)]
        if configured and not (by_value and limit) and len(plans) == 1 and not plans[0].sam:
            return min(*configured, limit or math.inf), False
        if configured and max_grad_norm != 0:
            problems.append(
                f"an optimizer's config clips to a norm of {configured[0]}, which is not moved "
                "with SAM, another optimizer or clipping by value; pass max_grad_norm=0 and clip "
                "in your loop"
            )
        return limit, by_value

    def _own_clipping(self, max_grad_norm: float | None, problems: Problems) -> tuple[float, bool]:
        if max_grad_norm is None and self.trainer:
            by_value = self.trainer.gradient_clip_algorithm == "value"
            return max(float(self.trainer.gradient_clip_val or 0), 0), by_value
        if max_grad_norm is None and self.may_clip:
            problems.append(
                "Lightning may clip the gradients, and no Trainer that steps this optimizer is "
                "attached to the model; pass max_grad_norm, which is 0 for no clipping"
            )
        return max_grad_norm or 0, False


def read_loop(model: nn.Module, optimizer: Any, scheduler: Any) -> Loop:
    """`optimizer` and `scheduler` are the arguments as they were given, in their wrappers."""
    given = listed(optimizer)
    for each in given:
        if is_a(each, "AcceleratedOptimizer"):
            state = each.gradient_state
            problems = [] if state.sync_gradients else [_MID_STEP.format("accelerate")]
            return Loop(accumulation_steps=state.num_steps, problems=problems)
        if is_a(each, "_FabricOptimizer"):
            return Loop(hooks=[*_overridden(_internals.fabric_callbacks(each))])

    wrappers = [_internals.lightning_strategy(x) for x in given if is_a(x, "LightningOptimizer")]
    owners: list[Any] = [getattr(x, "lightning_module", None) for x in wrappers]
    modules = [x for x in (*model.modules(), *owners) if is_a(x, "LightningModule")]
    modules = [x for x in modules if x.fabric is None]
    for trainer in filter(None, map(_internals.lightning_trainer, modules)):
        if any(x in trainer.optimizers for x in unwrapped(given)):
            return _of_trainer(trainer)
    is_lightnings = modules or wrappers or _configs(scheduler)
    return Loop(may_clip=bool(given and is_lightnings), hooks=[*_overridden(modules)])


def _configs(scheduler: Any) -> list[Any]:
    return [x for x in listed(scheduler) if is_a(x, "LRSchedulerConfig")]


def _of_trainer(trainer: Any) -> Loop:
    module, callbacks = trainer.lightning_module, trainer.callbacks
    hooks = [*_overridden([module, trainer.strategy, trainer.precision_plugin, *callbacks])]
    hooks += [type(x).__name__ for x in callbacks if any(is_a(x, name) for name in _CALLBACKS)]
    if not module.automatic_optimization:
        return Loop(may_clip=True, is_manual=True, hooks=hooks)
    batches, each = trainer.fit_loop.epoch_loop.batch_progress, trainer.accumulate_grad_batches
    done = batches.current.processed  # An epoch's last batch ends a step, however short that is.
    has_ended = done == trainer.num_training_batches or (
        batches.is_last_batch and done == batches.current.ready
    )
    problems = [_MID_STEP.format("Lightning")] if done % each and not has_ended else []
    return Loop(trainer, trainer.global_step, each, hooks, problems)


def _overridden(objects: Iterable[Any]) -> Iterable[str]:
    for each in objects:
        for name in _HOOKS:
            package = getattr(hook := getattr(each, name, None), "__module__", "").partition(".")[0]
            if hook is not None and package not in PACKAGES:
                yield f"{type(each).__name__}.{name}"


def _optimizers(plans: Sequence[OptimizerPlan]) -> set[Any]:
    """SAM counts with its base optimizer."""
    return {x for plan in plans for x in (plan.optimizer, plan.adapter.optimizer)}


def hook_problems(model: nn.Module, plans: Sequence[OptimizerPlan], loop: Loop) -> Iterable[str]:
    """A hook may run any code, so whether it changes a step cannot be found out."""
    hooked = filter(_internals.has_hooks, _optimizers(plans))
    hooks = [f"a step hook on {type(x).__name__}" for x in hooked]
    trained = ((name, x) for name, x in model.named_parameters() if x.requires_grad)
    for name, each in (*trained, *model.named_modules()):
        if _internals.has_hooks(each):
            hooks.append(f"a backward hook on {name or 'the model'}")
    if plans and (hooks := [*hooks, *loop.hooks]):
        yield (
            f"{some(hooks)} may change the steps, and cannot be moved. If no step is changed, or "
            "your JAX loop does the same, pass check_hooks=False"
        )
