"""The contenders in PyTorch: `torch_ref`, its step under `torch.compile`, and fused AdamW."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import numpy as np
import torch

import torch_ref
from benchmarks._optimizers import RATE
from benchmarks.speed._timing import Contender, Figures, timed
from benchmarks.speed._torch_steps import steps

REFERENCES: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "lion": partial(torch_ref.Lion, lr=RATE, weight_decay=0.01),
    "adafactor_bv": partial(torch_ref.AdafactorBigVision, lr=RATE),
    "prodigy": torch_ref.Prodigy,
    "prodigy_slice_11": partial(torch_ref.Prodigy, slice_p=11),
    "sophia": partial(torch_ref.Sophia, lr=RATE),
    "sophia_g": partial(torch_ref.SophiaG, lr=RATE),
    "xadam": partial(torch_ref.XAdam, lr=RATE),
    "adamw_scale": partial(torch_ref.AdamWScale, lr=RATE),
}
ON_GPU = torch.cuda.is_available()


def describe() -> dict[str, str]:
    """The version of PyTorch, and the device that it uses."""
    device = torch.cuda.get_device_name() if ON_GPU else f"cpu, {torch.get_num_threads()} threads"
    return {"torch": torch.__version__, "torch device": device}


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    # With fullgraph, whatever cannot be compiled is an error, and never runs eagerly instead.
    options: dict[str, Any] = dict(fullgraph=True, dynamic=True, recompile_limit=64)
    return torch.compile(function, **options)


def _finished(step: Callable[[], object]) -> Callable[[], None]:
    def run() -> None:
        step()
        if ON_GPU:
            torch.cuda.synchronize()

    return run


def _eager(optimizer: torch.optim.Optimizer) -> Contender:
    step = _finished(optimizer.step)
    step()
    states = [state for state in optimizer.state.values() if isinstance(state, dict)]
    size = sum(x.nbytes for state in states for x in state.values() if torch.is_tensor(x))
    return Contender(step, Figures(size))


class TorchSide:
    """One model. It reads JAX's gradients in place if both frameworks use the same device."""

    def __init__(self, params: list[jax.Array], grads: list[jax.Array], compiled: bool) -> None:
        def copy(x: jax.Array) -> torch.Tensor:
            return torch.from_numpy(np.array(x)).to("cuda" if ON_GPU else "cpu")

        self.same_device = jax.default_backend() == ("gpu" if ON_GPU else "cpu")
        self.compiled = compiled
        self.params = [copy(p) for p in params]
        self.grads = [torch.from_dlpack(g) if self.same_device else copy(g) for g in grads]
        for param, grad in zip(self.params, self.grads, strict=True):
            param.grad = grad

    def contenders(self, name: str) -> dict[str, Contender]:
        """Those that stand beside one of our optimizers."""
        torch.cuda.empty_cache()
        found = {}
        if self.same_device:
            add = _finished(lambda: torch._foreach_add_(self.params, self.grads))
            found["add in torch"] = Contender(add, Figures())
        if name == "torch_optim.adamw":
            found["fused AdamW"] = _eager(torch.optim.AdamW(self.params, RATE, fused=True))
        if name in REFERENCES:
            optimizer = REFERENCES[name](self.params)
            found["torch_ref"] = eager = _eager(optimizer)
            if self.compiled:
                step = _finished(partial(next, steps(name, optimizer, _compiled)))
                figures = Figures(eager.figures.state_bytes, compile_seconds=timed(step))
                strict = torch.compiler.set_stance("fail_on_recompile")(step)
                found["torch.compile"] = Contender(strict, figures)
        return found
