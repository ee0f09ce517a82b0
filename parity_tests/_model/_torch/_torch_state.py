"""What a PyTorch model keeps from one batch to the next: its buffers and plain attributes."""

from typing import Any

import torch
from torch import Tensor, nn

from parity_tests._float64 import is_dense

# The new values, each by the number of the dict that holds it and by its name there.
Changes = dict[tuple[int, str], Any]


def _holders(module: nn.Module) -> list[dict[Any, Any]]:
    if isinstance(module, torch.jit.ScriptModule):  # Only its tensors' values can be put back.
        return [dict(module.named_buffers(recurse=False))]
    # `named_buffers` leaves out those that are None. Hooks count too, since transformers adds some
    # in its first run, and would add them again in each if only its flag for that were put back.
    return [vars(module), module._buffers, module._forward_hooks, module._forward_pre_hooks]


def _is_array(x: Any) -> bool:
    return isinstance(x, Tensor) and not isinstance(x, nn.Parameter) and is_dense(x)


class TorchState:
    """The state of a model as it is now, to which it can be put back.

    Attributes:
        start: The values that `reset` gives to each tensor.
    """

    def __init__(self, model: nn.Module) -> None:
        self._holders = [each for module in model.modules() for each in _holders(module)]
        self._saved = list(map(dict, self._holders))
        tensors = (x for holder in self._holders for x in holder.values() if _is_array(x))
        self.start = {x: x.detach().clone() for x in tensors}

    def changes(self) -> Changes:
        """Return what differs from the start."""
        found: Changes = {}
        for number, (holder, saved) in enumerate(zip(self._holders, self._saved, strict=True)):
            for name, x in holder.items():
                is_same = name in saved and x is saved[name]
                if _is_array(x) and not (is_same and x.equal(self.start[x])):
                    found[number, name] = x.detach().clone()
                elif not is_same:
                    found[number, name] = x
        return found

    @torch.no_grad()
    def reset(self, changes: Changes) -> None:
        """Go back to the start and make these changes, in the same tensors where they fit."""
        for holder, saved in zip(self._holders, self._saved, strict=True):
            holder.clear()
            holder.update(saved)
        for x, values in self.start.items():
            x.copy_(values)
        for (number, name), new in changes.items():
            old: Any = self._holders[number].get(name)
            if _is_array(new):
                new = old.copy_(new) if _is_array(old) and old.shape == new.shape else new.clone()
            self._holders[number][name] = new
