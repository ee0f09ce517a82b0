"""The contenders in PyTorch: an optimizer's kernels, and its step under `torch.compile`."""

import jax
import numpy as np
import torch

from benchmarks._optimizers import MATCHES
from benchmarks.optimizer_table import TABLE, in_train_mode

from ._clock import Contender, Figures
from ._kernels import kernels

ON_GPU = torch.cuda.is_available()


def wait() -> None:
    """Return when the device has finished."""
    if ON_GPU:
        torch.cuda.synchronize()


def eager(optimizer: torch.optim.Optimizer) -> Contender:
    """`optimizer.step`, once it has made its state."""
    in_train_mode(optimizer).step()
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

    def __init__(self, params: list[jax.Array], grads: list[jax.Array]) -> None:
        def copy(x: jax.Array) -> torch.Tensor:
            return torch.from_numpy(np.array(x)).to("cuda" if ON_GPU else "cpu")

        same_device = jax.default_backend() == ("gpu" if ON_GPU else "cpu")
        self.params = [copy(p) for p in params]
        self.grads = [torch.from_dlpack(g) if same_device else copy(g) for g in grads]
        for param, grad in zip(self.params, self.grads, strict=True):
            param.grad = grad

    def contender(self, name: str, kind: str) -> Contender:
        """One optimizer's step as "loop", "foreach", "fused" or "torch.compile"."""
        if kind == "torch.compile":
            optimizer = MATCHES[name].reference(self.params)  # type: ignore[misc]
            return _compiled(optimizer, eager(optimizer).figures.state_bytes)
        row = TABLE[name]
        options = {kind: True} if kind != "loop" else {}
        if kind == "loop" and "foreach" in kernels(name, self.params[0].device.type):
            options = {"foreach": False}
        return eager(row.torch_class(self.params, lr=row.peer.rate, **row.peer.options, **options))
