"""A private copy of the PyTorch model in float64, and its loss."""

import copy
import functools
import typing
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.backends import cudnn
from torch.overrides import TorchFunctionMode

from parity_tests._float64 import WIDER, InFloat64
from parity_tests._torch_objects import forked_rng, seed_torch

from .._runs import (
    FLOAT32_BITS,
    WHOLE_RUN,
    EditedRunError,
    Edits,
    Reference,
    RoundingErrors,
    StopRun,
    TorchRun,
    TorchTrial,
    Value,
    WeightSet,
    free_memory,
    is_numeric,
    link_part,
    map_batch,
    relative_error,
    sketch,
)
from ._recorder import Recorder
from ._source import TorchSource, check_model
from ._torch_state import TorchState


def _copy(model: nn.Module, dtype: torch.dtype) -> nn.Module:
    """Copy a model without first making a copy of its weights in their own dtype."""
    memo: dict[int, Any] = {}  # `deepcopy` takes these in place of the originals.
    for p in model.parameters():
        device = p.device if p.device.type == "cuda" else "cpu"  # Others may lack float64.
        memo[id(p)] = nn.Parameter(p.detach().to(device, dtype, copy=True), p.requires_grad)
    for module in model.modules():
        for x in (*module.buffers(recurse=False), *vars(module).values()):
            if isinstance(x, Tensor) and id(x) not in memo:
                own = x.detach().to(x.device if x.is_cuda else "cpu", copy=True)
                memo[id(x)] = own.to(dtype) if x.is_floating_point() else own
    with torch.no_grad():  # TorchScript ignores the memo, and would link its copies to the user's.
        result = copy.deepcopy(model, memo).to(dtype)
    for p, given in zip(result.parameters(), model.parameters(), strict=True):
        p.requires_grad_(given.requires_grad)
    return result


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}


def tf32_uses(device: torch.device) -> list[str] | None:
    """On a GPU, return the operations that multiply float32 with fewer digits."""
    if device.type != "cuda":
        return None
    backends: Any = torch.backends
    kinds = {"matrix products": backends.cuda.matmul, "convolutions": backends.cudnn.conv}
    return [name for name, x in kinds.items() if x.fp32_precision == "tf32"]


def random_loss_error(place: str) -> ValueError:
    return ValueError(
        f"torch_loss depends on random numbers, from {place}, which JAX cannot draw alike. "
        "Switch that off, as with eval() on its module, or put the noise in the batch"
    )


class TorchSide(TorchSource, Reference):
    """The copy, whose weights can be set to the user's or to others near them."""

    def __init__(
        self, model: nn.Module, loss: Callable[[Any, Any], Any], dtype: torch.dtype = torch.float64
    ) -> None:
        check_model(model)
        super().__init__(model, loss, _copy(model, dtype))
        kind = self.torch_device.type  # The user's autocast, which `settings` switches off.
        self.autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        self.device, self.tf32 = str(self.torch_device), tf32_uses(self.torch_device)
        self.version, self.drop_path = str(torch.__version__), set()
        for module in self.model.modules():
            if type(module).__name__.endswith(("DropPath", "StochasticDepth")) and module.training:
                self.drop_path.add(getattr(module.eval(), "drop_prob", getattr(module, "p", None)))
        self.state = TorchState(self.model)
        self._given = dict(self.state.start)
        self.loaded: WeightSet | None = None

    @contextmanager
    def settings(self, dtype: torch.dtype = torch.float64) -> Iterator[None]:
        """Work in this dtype with gradients on, and then put back what the user had."""
        no_autocast = torch.autocast(self.torch_device.type, enabled=False)
        with forked_rng(self.torch_device), torch.enable_grad(), no_autocast, ExitStack() as undo:
            undo.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(dtype)
            if self.torch_device.type == "cuda":
                # cuDNN's recurrent layers give no gradient in eval().
                undo.callback(setattr, cudnn, "enabled", cudnn.enabled)
                cudnn.enabled = False
            yield

    def load(self, weights: WeightSet, state: Any = None) -> None:
        if weights != self.loaded:
            self._set(weights)
            self.loaded = weights
        self.state.reset(state or {})

    @torch.no_grad()
    def _set(self, weights: WeightSet) -> None:
        """Set the weights and buffers. Only those shared with JAX differ from the user's."""
        names = (x for link in (*self.params, *self.buffers) for x in (link.name, link.second_name))
        shared = {self.named[name] for name in names if name}
        noise, generator = weights.noise, torch.Generator().manual_seed(0)
        for p, given in zip(self.model.parameters(), self.original.parameters(), strict=True):
            p.copy_(given)
            if noise and p in shared and p.numel():
                draw = torch.rand(p.shape, generator=generator, dtype=torch.float32, device="cpu")
                most, scale = weights.factors(p.shape)
                p.add_(draw.sub_(0.5).to(p.device), alpha=2 * most).mul_(scale)
        for module, users in zip(self.model.modules(), self.original.modules(), strict=True):
            # Training never moves the row for padding, and a port may rely on that.
            if isinstance(module, nn.Embedding) and (row := module.padding_idx) is not None:
                module.weight[row] = typing.cast(nn.Embedding, users).weight[row]
        for x, start in self._given.items():
            if noise and x in shared:
                draw = torch.rand(x.shape, generator=generator, device="cpu").to(x.device)
                start = weights.statistic(start, draw)
            self.state.start[x] = start

    def loss(
        self, recorder: Recorder, batch: Any, seed: int = 0, dtype: torch.dtype = torch.float64
    ) -> Tensor:
        """Run the user's loss on the recorder's model, which is this one or a copy of it."""

        def tensor(leaf: Any) -> Any:
            if not is_numeric(leaf):
                return leaf
            x = torch.tensor(leaf.copy(), device=self.torch_device)
            x = x.to(dtype) if x.is_floating_point() else x
            recorder.values[x] = Value(None, leaf.shape, uses_params=False, is_weight=False)
            return x

        batch = map_batch(tensor, batch)
        users, own = _tensors(self.original), _tensors(recorder.model)
        recorder.copy_of = {users[name]: own[name] for name in users.keys() & own.keys()}
        seed_torch(seed, self.torch_device)
        with recorder.recording():
            loss = self.user_loss(recorder.model, batch)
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

    def gradients(
        self,
        model: nn.Module,
        loss: Tensor,
        keep: Callable[[Tensor, Tensor], Any] = lambda _, x: x,
        wider: Any = WIDER,
    ) -> dict[Tensor, Any]:
        """Return `keep(parameter, gradient)` for each that the loss uses, after the user's hooks.

        Each gradient is freed as soon as `keep` is done with it.
        """
        pairs = zip(model.parameters(), self.original.parameters(), strict=True)
        hooks = {p: given._backward_hooks or {} for p, given in pairs if p.requires_grad}
        # Made one by one between the gradients, these would keep malloc from reusing their memory.
        found, zeros = {}, {p: p.new_zeros(()).expand_as(p) for p in hooks}

        def take(p: Any, gradient: Tensor | None) -> Tensor | None:
            if gradient is None:
                return None
            x = gradient
            for hook in hooks[p].values():
                x = x.clone()  # The hook may write to it.
                x = x if (new := hook(x)) is None else new
            found[p] = keep(p, x.detach().to_dense())
            return zeros[p] if gradient.layout == torch.strided else None

        # Given edges and not tensors, `grad` keeps the context on in hooks and custom backwards.
        start, ends = get_gradient_edge(loss.sum()), list(map(get_gradient_edge, hooks))
        with ExitStack() as stack, InFloat64(torch.float32, wider):
            for p in hooks:
                stack.enter_context(p.register_hook(functools.partial(take, p)))
            torch.autograd.grad([start], ends, allow_unused=True)
        free_memory(sum(p.numel() for p in hooks))
        return found

    def sketch(self, name: str, values: np.ndarray) -> np.ndarray:
        """Return what is kept of a parameter's weights or gradient."""
        return sketch(values, self.sketch_length)

    def _keep_gradients(self, run: TorchRun, loss: Tensor) -> None:
        links = {self.named[link.name]: link for link in self.params}

        def sketched(p: Tensor, gradient: Tensor) -> Any:
            part = link_part(links[p], gradient) if p in links else gradient
            return self.sketch(links[p].name if p in links else "", part.numpy(force=True))

        found = self.gradients(self.model, loss, sketched)
        for p, link in links.items():
            if p.requires_grad:
                zeros = p.new_zeros(()).expand_as(p)
                run.gradients[link.name] = found[p] if p in found else sketched(p, zeros)
        others = ((name, p) for name, p in self.model.named_parameters() if p not in links)
        run.other_gradients = {name: found[p] for name, p in others if p in found}

    def run(
        self, trial: TorchTrial, edits: Edits, window: range | None, backward: bool, **options: int
    ) -> TorchRun:
        trial.load()
        seed, trim = options.pop("seed", 0), trial.torch_trim
        recorder = Recorder(
            self.model, edits, window, trim=trim, quantiles=self.quantiles, **options
        )
        run = TorchRun(edits, recorder.operations, recorder.dropouts)
        try:
            loss = self.loss(recorder, trial.batch, seed)
            if backward:
                self._keep_gradients(run, loss)
        except StopRun:
            return run
        except Exception as error:  # The user's code may raise anything on an edited result.
            if not edits:
                raise
            raise EditedRunError(f"{type(error).__name__}: {error}") from error
        run.loss, run.loss_value = loss.item(), recorder.values.get(loss)
        run.first_random, run.half_precision = recorder.first_random, recorder.half_precision
        if self.autocast:
            run.half_precision = f"autocast to {self.autocast}"
        run.state = self.state.changes()
        self.state.reset(run.state)  # The run may have replaced a link's tensor.
        for name in (link.name for link in self.buffers):
            run.statistics[name] = self.values(name).copy()
            run.averages[name] = recorder.averages.get(self.named[name], [])
        changed = {x for x, start in self.state.start.items() if not x.equal(start)}
        buffers = self.model.named_buffers()
        run.changed = [name for name, x in buffers if x in changed and x.is_floating_point()]
        return run

    def rounding_errors(self, trial: TorchTrial, run: TorchRun, bits: int) -> RoundingErrors:
        window = WHOLE_RUN if bits == FLOAT32_BITS else None
        rounded = trial.run_torch(run.edits, window, backward=bool(run.gradients), round_to=bits)
        return RoundingErrors.between(run, rounded)

    def refuse_random_loss(self, trial: TorchTrial) -> None:
        run, again = trial.torch_run, trial.run_torch({}, None, backward=False, seed=1).loss
        if run.is_finite and relative_error(run.loss, again) > 1e-12:
            raise random_loss_error(run.first_random or "TorchScript or Python")

    def use_order(self, batch: Any) -> list[str]:
        names, used = {id(x): name for name, x in self.model.named_parameters()}, list[str]()

        class Watch(TorchFunctionMode):
            def __torch_function__(self, call: Any, _: Any, args: Any = (), kw: Any = None) -> Any:
                result = call(*args, **kw or {})
                if any(isinstance(x, Tensor) for x in jax.tree.leaves(result)):  # Not `.shape`.
                    used.extend(names[id(x)] for x in jax.tree.leaves((args, kw)) if id(x) in names)
                return result

        with self.settings(), Watch():
            self.loss(Recorder(self.model, {}, None), batch)
        return list(dict.fromkeys(used))

    def plain_gradients(self, model: nn.Module, batch: Any, round_to: int = 0) -> dict[Tensor, Any]:
        """Likewise, from a run with no edits and no fingerprints."""
        return self.gradients(model, self.loss(Recorder(model, {}, None, round_to=round_to), batch))

    def plain_loss(self, model: nn.Module, batch: Any) -> Tensor:
        """Return a scalar that has those gradients."""
        gradients = self.plain_gradients(model, batch)
        return torch.stack([(p * x).sum() for p, x in gradients.items()]).sum()
