"""How the time of a move grows with the number of leaves: `python -m benchmarks.moving`."""

import tempfile
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from torch import nn, optim

import optax_ext
from benchmarks._markdown import table
from optax_ext import interop

WIDTH, PER_BLOCK = 16, 10  # A block is five `Linear`s.
KINDS = {
    "AdamW": (False, False),
    "AdamW, stacked": (True, False),
    "Muon and AdamW, stacked": (True, True),
}


def seconds(tensors: int, is_stacked: bool, has_muon: bool) -> list[float]:
    """The CPU time of `to_optax`, `to_torch`, `save` and `load_run`."""
    depth = tensors // PER_BLOCK
    blocks = (nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(5))) for _ in range(depth))
    model = nn.ModuleDict({"blocks": nn.ModuleList(blocks)})
    matrices, vectors = ([p for p in model.parameters() if p.ndim == n] for n in (2, 1))
    optimizers: list[optim.Optimizer] = [optim.AdamW(matrices + vectors)]
    if has_muon:
        optimizers = [optim.Muon(matrices), optim.AdamW(vectors)]
    for param in model.parameters():
        param.grad = param.detach()
    for optimizer in optimizers:
        optimizer.step()

    leading, stack = ((depth,), {"blocks": 0}) if is_stacked else ((), None)
    shapes = {"kernel": (*leading, WIDTH, WIDTH), "bias": (*leading, WIDTH)}
    block = [{name: jax.ShapeDtypeStruct(x, np.float32) for name, x in shapes.items()}] * 5
    like, times = {"blocks": block if is_stacked else [block] * depth}, []

    def timed(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        start = time.process_time()
        result = function(*args, **kwargs)
        times.append(time.process_time() - start)
        return result

    run = timed(interop.to_optax, model, optimizers, like=like, stack=stack)
    timed(interop.to_torch, run.params, run.opt_state, model, optimizers, stack=stack, tx=run.tx)
    with tempfile.TemporaryDirectory() as folder:
        timed(run.save, folder)
        timed(optax_ext.load_run, folder, like)
    return times


def main(few: int = 200, many: int = 2000) -> None:
    rows = []
    for name, kind in KINDS.items():
        seconds(PER_BLOCK, *kind)  # Loads all that is used.
        pairs = zip(seconds(few, *kind), seconds(many, *kind), strict=True)
        rows.append([name, *(f"{a:.1f} and {b:.1f}" for a, b in pairs)])
    print(f"CPU seconds, for {few} tensors and for {many}\n")
    print(table(["Run", "`to_optax`", "`to_torch`", "`save`", "`load_run`"], rows))


if __name__ == "__main__":
    main()
