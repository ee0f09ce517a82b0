"""A private copy of the PyTorch model in float64, and its loss."""

import copy
import math
import typing
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.backends import cudnn

from parity_tests._float64 import InFloat64
from parity_tests._torch_objects import forked_rng, seed_torch

from ._batches import is_numeric, map_batch
from ._operations import Value
from ._recorder import Recorder
from ._torch_state import TorchState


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
        if p._post_accumulate_grad_hooks:  # Such a hook often steps the user's own optimizer.
            raise ValueError(
                f"the PyTorch parameter {name} has a hook that runs after its gradient is stored. "
                "Remove it for this check, or change the gradient with register_hook"
            )
        device = p.device if p.device.type == "cuda" else "cpu"  # Others may lack float64.
        memo[id(p)] = nn.Parameter(p.detach().to(device, torch.float64, copy=True), p.requires_grad)
    for module in model.modules():
        for x in (*module.buffers(recurse=False), *vars(module).values()):
            if isinstance(x, Tensor) and id(x) not in memo:
                x64 = x.detach().to(x.device if x.is_cuda else "cpu", copy=True)
                memo[id(x)] = x64.double() if x.is_floating_point() else x64
    with torch.no_grad():  # TorchScript ignores the memo, and would link its copies to the user's.
        result = copy.deepcopy(model, memo).double()
    for p, given in zip(result.parameters(), model.parameters(), strict=True):
        p.requires_grad_(given.requires_grad)
    return result


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}


class TorchSide:
    """The copy, whose weights can be set to the user's or to others near them."""

    def __init__(self, model: nn.Module, loss: Callable[[Any, Any], Any]) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"torch_model must be a torch.nn.Module, got {type(model).__name__}")
        self.original, self.model, self._loss = model, _float64_copy(model), loss
        self.device = next(self.model.parameters(), torch.zeros(())).device
        self.drop_path = set()  # The rates of stochastic depth, which is switched off.
        for module in self.model.modules():
            if type(module).__name__.endswith(("DropPath", "StochasticDepth")) and module.training:
                self.drop_path.add(getattr(module.eval(), "drop_prob", getattr(module, "p", None)))
        self.state = TorchState(self.model)
        self._given = dict(self.state.start)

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
            if noise and p in shared and p.numel():
                is_matrix = p.squeeze().ndim > 1
                fan_in = p.numel() / next(size for size in p.shape if size > 1) if is_matrix else 16
                draw = torch.rand(p.shape, generator=generator, dtype=torch.float32, device="cpu")
                p.add_(draw.sub_(0.5).to(p.device), alpha=2 * noise / math.sqrt(fan_in))
                p.mul_(weights.matrix_scale if is_matrix else weights.vector_scale)
        for module, users in zip(self.model.modules(), self.original.modules(), strict=True):
            # Training never moves the row for padding, and a port may rely on that.
            if isinstance(module, nn.Embedding) and (row := module.padding_idx) is not None:
                module.weight[row] = typing.cast(nn.Embedding, users).weight[row]
        for x, start in self._given.items():
            if noise and x in shared:
                draw = torch.rand(x.shape, generator=generator, device="cpu").to(x.device)
                start = start * (1 + noise * draw) + 0.2 * noise * draw
            self.state.start[x] = start

    def loss(self, recorder: Recorder, batch: Any, seed: int = 0) -> Tensor:
        """Run the user's loss on the recorder's model, which is this one or a copy of it."""

        def tensor(leaf: Any) -> Any:
            if not is_numeric(leaf):
                return leaf
            x = torch.tensor(leaf.copy(), device=self.device)
            recorder.values[x] = Value(None, leaf.shape, uses_params=False, is_weight=False)
            return x

        batch = map_batch(tensor, batch)
        users, own = _tensors(self.original), _tensors(recorder.model)
        recorder.copy_of = {users[name]: own[name] for name in users.keys() & own.keys()}
        seed_torch(seed, self.device)
        with recorder.recording():
            loss = self._loss(recorder.model, batch)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = f"shape {tuple(loss.shape)}" if torch.is_tensor(loss) else type(loss).__name__
            raise ValueError(f"torch_loss must return a scalar tensor, got {found}")
        value = recorder.value_of(loss)
        if not loss.requires_grad or not (value and value.uses_params):
            raise ValueError(
                "torch_loss does not depend on the model that it is given: use its first argument, "
                "and do not detach the result"
            )
        return loss

    def gradients(self, model: nn.Module, loss: Tensor) -> dict[Tensor, Tensor]:
        """Return the gradient of each parameter that the loss uses, after the user's hooks."""
        pairs = zip(model.parameters(), self.original.parameters(), strict=True)
        hooks = {p: given._backward_hooks or {} for p, given in pairs if p.requires_grad}
        # Given edges and not tensors, `grad` keeps the context on in hooks and custom backwards.
        start, ends = get_gradient_edge(loss.sum()), list(map(get_gradient_edge, hooks))
        with InFloat64(torch.float32):
            gradients = torch.autograd.grad([start], ends, allow_unused=True)
            found = {p: x for p, x in zip(hooks, gradients, strict=True) if x is not None}
            for p in found:
                for hook in hooks[p].values():
                    found[p] = found[p].clone()  # The hook may write to it.
                    found[p] = found[p] if (new := hook(found[p])) is None else new
        return {p: gradient.detach().to_dense() for p, gradient in found.items()}

    def plain_gradients(self, model: nn.Module, batch: Any, round_to: int = 0) -> dict[Tensor, Any]:
        """Likewise, from a run with no edits and no fingerprints."""
        return self.gradients(model, self.loss(Recorder(model, {}, None, round_to=round_to), batch))

    def plain_loss(self, model: nn.Module, batch: Any) -> Tensor:
        """Return a scalar that has those gradients."""
        gradients = self.plain_gradients(model, batch)
        return torch.stack([(p * x).sum() for p, x in gradients.items()]).sum()
