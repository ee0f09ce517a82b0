"""PyTorch's usual training loop, which accumulates and then clips, in the form of an optimizer."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from parity_tests._torch_objects import optimizers_and_schedulers, step_scheduler


@dataclasses.dataclass(frozen=True)
class Loop:
    """Wraps `make_torch`. The fields after `torch_hook` are ways for a port to differ."""

    make_torch: Callable[[Any], Any]
    named: bool
    accumulate: int
    max_grad_norm: float | None
    torch_hook: Callable[[int, Any], Any] | None = None
    clips_each: bool = False  # Clip each batch's gradient, and not their mean.
    sums: bool = False  # Sum the batches' gradients.
    clip_eps: float = 1e-6  # What `clip_grad_norm_` adds to the norm.

    def __call__(self, params: Mapping[str, Any]) -> Any:
        made = self.make_torch(dict(params) if self.named else list(params.values()))
        optimizers, schedulers = optimizers_and_schedulers(made)
        groups = (group for each in optimizers for group in each.param_groups)
        if not {p for group in groups for p in group["params"]} <= set(params.values()):
            raise ValueError(
                "make_torch must use the parameters that it is given, which are a copy's, and not "
                "those of your model"
            )
        if self.accumulate > 1:
            return _Accumulator(self, list(params.values()), optimizers, schedulers)
        optimizers[0].register_step_pre_hook(
            lambda *_: self.clip([p.grad for p in params.values()])
        )
        return made

    def before_batch_step(self, step: int, optimizer: Any) -> None:
        """Call the user's hook, unless an accumulator does so when the optimizers really step."""
        if self.torch_hook and self.accumulate == 1:
            self.torch_hook(step, optimizer)

    def clip(self, gradients: Sequence[Any]) -> None:
        """Clip as `clip_grad_norm_` does."""
        if self.max_grad_norm is not None:
            gradients = [each for each in gradients if each is not None]
            total = torch.nn.utils.get_total_norm(gradients)
            for gradient in gradients:
                gradient.mul_((self.max_grad_norm / (total + self.clip_eps)).clamp(max=1))


class _Accumulator:
    """Stands for optimizers and schedulers that step once for several batches."""

    def __init__(self, loop: Loop, params: list[Any], optimizers: Any, schedulers: Any) -> None:
        self.loop, self.params = loop, params
        self.optimizers, self.schedulers = optimizers, schedulers
        self.param_groups = [group for each in optimizers for group in each.param_groups]
        self.state, self.defaults = optimizers[0].state, optimizers[0].defaults
        self.totals: dict[Any, Any] = {}  # Only of the parameters that have had a gradient.
        self.count = 0

    def step(self) -> None:
        loop, self.count = self.loop, self.count + 1
        if loop.clips_each:
            loop.clip([p.grad for p in self.params])
        for p in (p for p in self.params if p.grad is not None):
            self.totals[p] = self.totals.get(p, 0) + p.grad / (1 if loop.sums else loop.accumulate)
        if self.count % loop.accumulate:
            return
        for p in self.params:
            p.grad = self.totals.pop(p, None)
        if loop.torch_hook:
            loop.torch_hook(self.count // loop.accumulate - 1, self.optimizers[0])
        if not loop.clips_each:
            loop.clip([p.grad for p in self.params])
        for optimizer in self.optimizers:
            optimizer.step()
        for scheduler in self.schedulers:
            step_scheduler(scheduler, self.count // loop.accumulate, {})
