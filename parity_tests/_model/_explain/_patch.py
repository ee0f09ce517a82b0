"""Activation patching: an edit that overwrites a PyTorch result with one of JAX's activations."""

import dataclasses
from typing import Any

import numpy as np
import torch

from .._runs import Edits, ModelTrial
from .._torch import tensors_in
from ._relations import arrangements


@dataclasses.dataclass(eq=False)
class Patch:
    """A trial's JAX activation in the shape of a PyTorch one. It is the nth of `arrangements`."""

    trial: ModelTrial
    jax_position: int
    nth: int
    array: np.ndarray
    _others: dict[ModelTrial, "Patch"] = dataclasses.field(default_factory=dict)

    def __call__(self, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Overwrite the operation's first result, and keep its gradient."""
        result = call(*args, **kwargs)
        first = tensors_in(result)[0]
        new = first.detach().clone()
        new[tuple(map(slice, self.array.shape))] = torch.from_numpy(self.array.copy()).to(first)
        new = first + (new - first).detach()
        return new if result is first else type(result)((new, *result[1:]))

    def on(self, trial: ModelTrial) -> "Patch":
        """Return the patch with the numbers that the same JAX operation gives in another trial."""
        if trial is not self.trial and trial not in self._others:
            site = self.trial.jax_run.activations[self.jax_position].site
            ours, theirs = (
                [i for i, value in enumerate(each.jax_run.activations) if value.site == site]
                for each in (self.trial, trial)
            )
            if len(ours) == len(theirs):  # Otherwise it stays as it is, and proves nothing.
                position = theirs[ours.index(self.jax_position)]
                array = arrangements(trial.jax_arrays({position})[position], self.array.shape)
                self._others[trial] = Patch(trial, position, self.nth, array[self.nth])
        return self._others.get(trial, self)


def edits_for(trial: ModelTrial, edits: Edits) -> Edits:
    """Return the edits with this trial's numbers in their patches."""
    return {
        key: tuple(edit.on(trial) if isinstance(edit, Patch) else edit for edit in each)
        for key, each in edits.items()
    }
