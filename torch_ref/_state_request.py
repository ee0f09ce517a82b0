"""The step with which ``torch.distributed.checkpoint`` asks a new optimizer for its state.

Before it saves or loads an optimizer that has no state, it calls ``step(closure=None)`` with every
rate and gradient at zero. An ordinary step would count, and with some options move the weights.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch.optim import Optimizer

from torch_ref._distributed import gathered

Step = TypeVar("Step", bound=Callable[..., Any])


def answers_state_request(step: Step) -> Step:
    """Make ``step`` answer that call with the optimizer's ``_make_state`` and nothing else."""

    @functools.wraps(step)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        # A loop's own `step()` counts even at a rate and gradient of zero, as it does in Optax.
        if "closure" in kwargs and kwargs["closure"] is None and _is_blank(self):
            with torch.no_grad():
                return self._make_state()
        return step(self, *args, **kwargs)

    return cast(Step, wrapper)


def _is_blank(optimizer: Optimizer) -> bool:
    groups = optimizer.param_groups
    if optimizer.state or torch.compiler.is_compiling() or any(g.get("lr") for g in groups):
        return False
    grads = (p.grad for group in groups for p in group["params"] if p.requires_grad)
    return all(grad is not None and gathered(grad.abs().sum()) == 0 for grad in grads)
