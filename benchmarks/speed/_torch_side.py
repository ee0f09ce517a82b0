"""The contenders in PyTorch: fused AdamW, and `torch_ref`'s step under `torch.compile`."""

import jax
import numpy as np
import torch

from benchmarks._optimizers import MATCHES
from benchmarks.speed._timing import Contender, Figures
from tests.optimizer_table import BENCHMARK_RATE

ON_GPU = torch.cuda.is_available()


def wait() -> None:
    """Return when the device has finished."""
    if ON_GPU:
        torch.cuda.synchronize()


def eager(optimizer: torch.optim.Optimizer) -> Contender:
    """`optimizer.step`, once it has made its state."""
    optimizer.step()
    wait()
    states = [state for state in optimizer.state.values() if isinstance(state, dict)]
    size = sum(x.nbytes for state in states for x in state.values() if torch.is_tensor(x))
    return Contender(optimizer.step, Figures(size), wait)


def _compiled(optimizer: torch.optim.Optimizer, state_bytes: int) -> Contender:
    """`torch.compile(optimizer.step)`, as a user would write it."""
    torch.compiler.reset()
    contender = Contender(torch.compile(optimizer.step), Figures(state_bytes), wait)
    # A Python number that changes between steps is first taken for a constant, so compiling may
    # go on in the second step.
    contender.figures.compile_seconds = contender.time() + contender.time()
    return contender


class TorchSide:
    """One model. It reads JAX's gradients in place if both frameworks use the same device."""

    def __init__(self, params: list[jax.Array], grads: list[jax.Array], compiled: bool) -> None:
        def copy(x: jax.Array) -> torch.Tensor:
            return torch.from_numpy(np.array(x)).to("cuda" if ON_GPU else "cpu")

        same_device = jax.default_backend() == ("gpu" if ON_GPU else "cpu")
        self.compiled = compiled
        self.params = [copy(p) for p in params]
        self.grads = [torch.from_dlpack(g) if same_device else copy(g) for g in grads]
        for param, grad in zip(self.params, self.grads, strict=True):
            param.grad = grad

    def contenders(self, name: str) -> dict[str, Contender]:
        """Those that stand beside one of our optimizers."""
        found = {}
        if name == "torch_optim.adamw":
            fused = torch.optim.AdamW(self.params, BENCHMARK_RATE, fused=True)
            found["fused AdamW"] = eager(fused)
        if self.compiled and (reference := MATCHES[name].reference):
            optimizer = reference(self.params)
            found["torch.compile"] = _compiled(optimizer, eager(optimizer).figures.state_bytes)
        return found
