"""Real gradients: from a private copy of a PyTorch model, one batch at a time."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from parity_tests._torch_objects import forked_rng, seed_torch

from ._problem import Arrays, Gradients


def _numpy(tensor: torch.Tensor) -> Any:
    return tensor.detach().to_dense().cpu().double().numpy()


class ModelProblem:
    """The trainable parameters of a model, and the gradients of its loss."""

    def __init__(
        self, model: Any, loss: Callable[[Any, Any], Any], dtype: str, device: torch.device
    ) -> None:
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
        self.loss, self.dtype, self.device = loss, getattr(torch, dtype), device
        for name, p in model.named_parameters():
            if p.requires_grad and p.is_complex():
                raise TypeError(f"parameter {name!r} is complex; only real ones can be compared")
        self.model = copy.deepcopy(model).to(device, self.dtype)
        self.params = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        if not self.params:
            raise ValueError("model has no parameter that requires a gradient")
        self.start = {name: _numpy(p).copy() for name, p in self.params.items()}

    def _prepared(self, batch: Any) -> Any:
        """Return `batch` with its tensors on the device and its floats in the run's dtype."""
        if torch.is_tensor(batch):
            dtype = self.dtype if batch.is_floating_point() else batch.dtype
            return batch.to(self.device, dtype, copy=True)
        if isinstance(batch, Mapping):
            prepared: Any = copy.copy(batch) if hasattr(batch, "__setitem__") else {}
            prepared.update({key: self._prepared(value) for key, value in batch.items()})
            return prepared
        if isinstance(batch, tuple | list):
            return getattr(batch, "_make", type(batch))(map(self._prepared, batch))
        return batch

    def _gradients(self, batch: Any, seed: int, params: Arrays, step: int) -> Arrays:
        with torch.no_grad():
            for name, p in self.params.items():
                p.copy_(torch.from_numpy(params[name]))
        with torch.enable_grad(), forked_rng(self.device):
            seed_torch(seed + step, self.device)  # A second pass draws the same dropout mask.
            loss = self.loss(self.model, self._prepared(batch))
            if not torch.is_tensor(loss) or loss.numel() != 1 or not loss.requires_grad:
                raise ValueError("loss(model, batch) must return a scalar tensor with a gradient")
            grads = torch.autograd.grad(loss, list(self.params.values()), materialize_grads=True)
        return dict(zip(self.params, map(_numpy, grads), strict=True))

    def stream(
        self, batches: Iterable[Any], steps: int, seed: int, *, repeat: bool
    ) -> Iterator[Gradients]:
        """Yield a gradient function per batch. With `repeat`, go round until `steps` are done."""
        done = 0
        while done < steps:
            before = done
            for batch in itertools.islice(batches, steps - done):
                done += 1
                yield functools.partial(self._gradients, batch, seed)
            if done == before:
                raise ValueError(f"batches ran out after {done} of {steps} steps")
            if not repeat:
                return
