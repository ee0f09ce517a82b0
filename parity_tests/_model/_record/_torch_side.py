"""A private copy of the PyTorch model in float64, and its loss."""

import copy
import math
import typing
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.backends import cudnn

from parity_tests._torch_objects import forked_rng, seed_torch

from ._batches import is_numeric, map_batch
from ._operations import Value
from ._recorder import Recorder


class WeightSet(NamedTuple):
    """How a trial's weights are made from the user's: add noise, and then scale."""

    name: str
    noise: float = 0.0
    vector_scale: float = 1.0
    matrix_scale: float = 1.0


GIVEN = WeightSet("the given weights")
PERTURBED = WeightSet("perturbed weights", 0.5)  # Zero biases and unit scales would hide faults.
SMALL = WeightSet("small weights", 0.5, 0.1, 0.1)  # These make an eps matter.
LARGE = WeightSet("large weights", 0.5, 6.0, 1.5)  # These and the next reach caps, as in ReLU6.
HUGE = WeightSet("huge weights", 0.5, 12.0, 8.0)


def _float64_copy(model: nn.Module) -> nn.Module:
    """Copy a model without first making a copy of its weights in their own dtype."""
    memo: dict[int, Any] = {}  # `deepcopy` takes these in place of the originals.
    for name, p in model.named_parameters():
        if nn.parameter.is_lazy(p) or p.is_meta or not p.is_floating_point():
            raise ValueError(f"the PyTorch parameter {name} holds no real floating-point values")
        device = p.device if p.device.type == "cuda" else "cpu"  # Others may lack float64.
        memo[id(p)] = nn.Parameter(p.detach().to(device, torch.float64, copy=True), p.requires_grad)
    for module in model.modules():
        for x in (*module.buffers(recurse=False), *vars(module).values()):
            if isinstance(x, Tensor) and id(x) not in memo:
                x64 = x.detach().to(x.device if x.is_cuda else "cpu", copy=True)
                memo[id(x)] = x64.double() if x.is_floating_point() else x64
    return copy.deepcopy(model, memo)


class TorchSide:
    """The copy, whose weights can be set to the user's or to others near them."""

    def __init__(self, model: nn.Module, loss: Callable[[Any, Any], Any]) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"torch_model must be a torch.nn.Module, got {type(model).__name__}")
        self.original, self.model, self._loss = model, _float64_copy(model), loss
        self.device = next(self.model.parameters(), torch.zeros(())).device
        self._buffers = [
            (module, name, x, x.clone())
            for module in self.model.modules()
            for name, x in module.named_buffers(recurse=False)
        ]
        self.drop_path = [
            module
            for module in self.model.modules()
            if type(module).__name__.endswith(("DropPath", "StochasticDepth")) and module.training
        ]
        for module in self.drop_path:
            module.eval()

    @contextmanager
    def settings(self) -> Iterator[None]:
        """Work in float64 with gradients on, and then put back what the user had."""
        no_autocast = torch.autocast(self.device.type, enabled=False)
        with forked_rng(self.device), torch.enable_grad(), no_autocast, ExitStack() as undo:
            undo.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(torch.float64)
            if self.device.type == "cuda":  # cuDNN's recurrent layers give no gradient in eval().
                undo.callback(setattr, cudnn, "enabled", cudnn.enabled)
                cudnn.enabled = False
            yield

    @torch.no_grad()
    def load(self, weights: WeightSet, shared: set[Tensor | None]) -> None:
        """Set the weights and buffers. Only those `shared` with JAX differ from the user's."""
        noise, generator = weights.noise, torch.Generator().manual_seed(0)
        for p, given in zip(self.model.parameters(), self.original.parameters(), strict=True):
            p.copy_(given)
            if noise and p.requires_grad and p in shared and p.numel():
                is_matrix = p.squeeze().ndim > 1
                fan_in = p.numel() / next(size for size in p.shape if size > 1) if is_matrix else 16
                draw = torch.rand(p.shape, generator=generator, dtype=torch.float32, device="cpu")
                p.add_(draw.sub_(0.5).to(p.device), alpha=2 * noise / math.sqrt(fan_in))
                p.mul_(weights.matrix_scale if is_matrix else weights.vector_scale)
        for module, users in zip(self.model.modules(), self.original.modules(), strict=True):
            # Training never moves the row for padding, and a port may rely on that.
            if isinstance(module, nn.Embedding) and (row := module.padding_idx) is not None:
                module.weight[row] = typing.cast(nn.Embedding, users).weight[row]
        self._start = []
        for _, _, x, start in self._buffers:
            if noise and x in shared:
                draw = torch.rand(x.shape, generator=generator, device="cpu").to(x.device)
                start = start * (1 + noise * draw) + 0.2 * noise * draw
            self._start.append(start)

    @torch.no_grad()
    def reset_buffers(self) -> None:
        """Undo what a run did to the buffers."""
        for (module, name, x, _), start in zip(self._buffers, self._start, strict=True):
            setattr(module, name, x.copy_(start))

    def changed_buffers(self) -> set[Tensor]:
        """Return the float buffers that the last run changed."""
        return {
            x
            for (module, name, x, _), start in zip(self._buffers, self._start, strict=True)
            if x.is_floating_point() and not torch.equal(getattr(module, name), start)
        }

    def loss(self, recorder: Recorder, batch: Any, seed: int = 0) -> Tensor:
        """Run the user's loss on the recorder's model, which is this one or a copy of it."""

        def tensor(leaf: Any) -> Any:
            if not is_numeric(leaf):
                return leaf
            x = torch.tensor(leaf.copy(), device=self.device)
            recorder.values[x] = Value(None, leaf.shape, uses_params=False, is_weight=False)
            return x

        batch = map_batch(tensor, batch)
        seed_torch(seed, self.device)
        with recorder.recording():
            loss = self._loss(recorder.model, batch)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = f"shape {tuple(loss.shape)}" if torch.is_tensor(loss) else type(loss).__name__
            raise ValueError(f"torch_loss must return a scalar tensor, got {found}")
        value = recorder.values.get(loss)
        if not loss.requires_grad or (value and not value.uses_params):
            raise ValueError(
                "torch_loss does not depend on the model that it is given: use its first argument, "
                "and do not detach the result"
            )
        return loss

    def plain_loss(self, model: nn.Module, batch: Any, round_to: int = 0) -> Tensor:
        """Likewise, with no edits and no fingerprints."""
        return self.loss(Recorder(model, {}, None, round_to=round_to), batch)
