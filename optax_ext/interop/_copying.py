"""Copies of an optimizer and its scheduler that can be stepped without touching the originals."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from . import _internals
from ._detaching import detached


def copy_optimizer(optimizer: Any, params: Sequence[list[Tensor]]) -> Any:
    """The same class and options over other parameters, with no hooks and no state for them.

    `copy.deepcopy` would copy every parameter, and lose the attributes that a subclass adds.
    """
    attributes = _internals.without_hooks(optimizer)
    if "rank" in attributes:  # XAdam would broadcast its steps to processes that expect none.
        attributes["rank"] = -1
    if "bf16_stochastic_round" in attributes:  # torchao would draw from the global generator.
        attributes["bf16_stochastic_round"] = False
    if "base_optimizer" in attributes:
        attributes["base_optimizer"] = copy_optimizer(optimizer.base_optimizer, params)
    else:
        groups = zip(optimizer.param_groups, params, strict=True)
        attributes |= dict(
            param_groups=[_copy_group(group, tensors) for group, tensors in groups],
            defaults=optimizer.defaults | {"differentiable": False},
            state=defaultdict(dict),
        )
    new = object.__new__(type(optimizer))
    Optimizer.__setstate__(new, attributes)
    return new


def _copy_group(group: dict[str, Any], params: list[Tensor]) -> dict[str, Any]:
    def own(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(own, value))
        return value.detach().clone() if isinstance(value, Tensor) else value

    # These change no value, and PyTorch refuses them on a CPU or for a leaf tensor.
    off = {key: False for key in ("capturable", "differentiable") if key in group}
    return {key: own(value) for key, value in group.items()} | off | {"params": params}


def copy_scheduler(scheduler: Any, optimizer: Optimizer) -> Any:
    """The scheduler as it stands, for a copy of its optimizer, with its own copy of its state."""
    groups = scheduler.optimizer.param_groups
    stand_ins = [(scheduler.optimizer, optimizer), (groups, optimizer.param_groups)]
    return detached(scheduler, [*stand_ins, *zip(groups, optimizer.param_groups, strict=False)])
