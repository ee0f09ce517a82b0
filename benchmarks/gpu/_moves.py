"""Runs that are moved from tensors on the device to Optax, and back."""

import warnings
from collections.abc import Collection
from typing import Any

import jax
import optax
import torch
from torch import Tensor, nn

from benchmarks.gpu._jobs import Job, Record
from benchmarks.optimizer_table import TABLE, in_train_mode
from benchmarks.timing import installed, kernels
from optax_ext import interop

STEPS = 12  # In each stretch: before the move, in Optax, and back in PyTorch.
WIDTHS = (24, 40, 17)


def _gradient(p: Any, step: Any) -> Any:
    """Entry by entry, so that it is the same in either framework's layout."""
    return p * p * p + (step % 3 - 0.7) * p + 0.1


class _TorchRun:
    """Two linear layers on the device, with an optimizer of the table and a cosine schedule."""

    def __init__(self, name: str, dtype: str, kernel: str | None, device: str, seed: int) -> None:
        row = TABLE[name]
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed)
            layers = {
                key: nn.Linear(WIDTHS[i], WIDTHS[i + 1], bias=not row.matrices_only)
                for i, key in enumerate(("hidden", "out"))
            }
        self.model = nn.ModuleDict(layers).to(device, getattr(torch, dtype))
        options = {"lr": 0.01, **row.move.options, **({kernel: True} if kernel else {})}
        self.optimizer = in_train_mode(row.torch_class(self.model.parameters(), **options))
        self.scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, 5 * STEPS)
        self.like = {
            key: {"kernel": jax.ShapeDtypeStruct(layer.weight.shape[::-1], "float32")}
            | ({} if row.matrices_only else {"bias": jax.ShapeDtypeStruct(layer.bias.shape, "f")})
            for key, layer in layers.items()
        }

    def train(self, stretch: int) -> None:
        for step in range(stretch * STEPS, (stretch + 1) * STEPS):
            for p in self.model.parameters():
                p.grad = _gradient(p.detach(), step)
            if hasattr(self.optimizer, "update_hessian") and not stretch:
                self.optimizer.update_hessian()
            self.optimizer.step()
            self.scheduler.step()

    def to_optax(self) -> interop.Run:
        timing: dict[str, Any] = dict(scheduler=self.scheduler, steps_per_epoch=1)
        return interop.to_optax(self.model, self.optimizer, like=self.like, **timing)

    def load(self, tx: Any, params: Any, state: Any) -> None:
        timing: dict[str, Any] = dict(scheduler=self.scheduler, steps_per_epoch=1)
        interop.to_torch(params, state, self.model, self.optimizer, tx=tx, **timing)

    def weights(self) -> list[Tensor]:
        return [p.detach().clone() for p in self.model.parameters()]

    def tensors(self) -> dict[str, Tensor]:
        """The weights, and every tensor of their state."""
        return {
            f"{name} {key}": value
            for name, p in self.model.named_parameters()
            for key, value in {"itself": p, **self.optimizer.state[p]}.items()
            if torch.is_tensor(value) and key != "RMS"  # transformers sets it before each use.
        }


def _train_optax(run: interop.Run) -> tuple[Any, Any]:
    @jax.jit
    def advance(params: Any, state: Any, step: int) -> Any:
        grads = jax.tree.map(lambda p: _gradient(p, step).astype(p.dtype), params)
        updates, state = run.tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    both = run.params, run.opt_state
    for step in range(STEPS, 2 * STEPS):
        both = advance(*both, step)
    return both


def move(name: str, dtype: str, kernel: str | None, device: str) -> Record:
    """There and back must keep every bit and every device, with each trial on and no warning.

    Then the run goes on in Optax, comes back, and goes on in PyTorch. Its error is against a run
    that never moved, and is judged in float64, where rounding leaves a bound to judge by.
    """
    stayed, moved = (_TorchRun(name, dtype, kernel, device, seed) for seed in (0, 1))
    stayed.train(0)
    start = stayed.weights()
    with jax.enable_x64(dtype == "float64"), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", UserWarning)
        run = stayed.to_optax()
        moved.load(run.tx, run.params, run.opt_state)
        torch.testing.assert_close(moved.tensors(), stayed.tensors(), rtol=0, atol=0)
        params, state = _train_optax(run)
        moved.load(run.tx, params, state)
    stayed.train(1)
    for each in (stayed, moved):
        each.train(2)

    ends = zip(moved.weights(), stayed.weights(), start, strict=True)
    error = torch.stack([(a - b).double().norm() / (b - c).double().norm() for a, b, c in ends])
    arrays = jax.tree.leaves((run.params, run.opt_state, params, state))
    platforms = {d.platform for array in arrays for d in array.devices()}
    bound = TABLE[name].tolerance if dtype == "float64" else torch.inf
    if not (error < bound).all():
        raise AssertionError(f"The leaves' errors are {error.tolist()}, against {bound}")
    if platforms != {"cpu" if device == "cpu" else "gpu"}:
        raise AssertionError(f"JAX's arrays are on {platforms}")
    computed_on = {"torch": str(start[0].device), "jax": str(arrays[0].device)}
    record = {"ok": not caught, "computed_on": computed_on, "max_error": error.max().item()}
    return record | {"error": f"It warned: {caught[0].message}"} if caught else record


def _runs(name: str, device: str) -> list[tuple[str, str | None]]:
    """Each dtype with PyTorch's default kernels, and float32 with the others that it offers."""
    return [
        *((dtype, None) for dtype in ("float64", "float32", "bfloat16")),
        *(("float32", kernel) for kernel in sorted(kernels(name, device) - {"foreach"})),
    ]


def jobs(names: Collection[str] | None, device: str) -> list[Job]:
    """The moves of every optimizer in the table."""
    return [
        Job("moves", move, dict(name=name, dtype=dtype, kernel=kernel, device=device))
        for name in installed(names)
        for dtype, kernel in _runs(name, device)
    ]
