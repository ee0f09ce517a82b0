"""Step times on the device: ours, stock Optax's and PyTorch's, and their share of the bandwidth."""

import functools
import math
from collections.abc import Collection
from typing import Any

import torch

from benchmarks._optimizers import MATCHES
from benchmarks.gpu._jobs import Job, Record
from benchmarks.optimizer_table import TABLE
from benchmarks.timing import (
    ADD_TRAFFIC,
    MODELS,
    QUICK,
    Contender,
    Figures,
    Shape,
    Sides,
    installed,
    kernels,
    measure,
    time_optimizer,
    wait,
)

ROUNDS = 5
BURST = 8  # Steps to a sample. As in training, the host starts one while the device runs the last.


def _names(model: str, chosen: Collection[str] | None) -> list[str]:
    """Many leaves are slow to compile, so there AdamW stands for the twins."""
    names = installed(chosen)
    if model == "many" and not chosen:
        names = [name for name in names if name == "torch_optim.adamw" or not TABLE[name].is_twin]
    return sorted(names, key=lambda name: TABLE[name].matrices_only)


@functools.cache
def _bandwidth(device: str, quick: bool) -> float:
    """Bytes a second of an in-place add, over two vectors that are far larger than any cache."""
    x, y = torch.rand(2, 2 ** (10 if quick else 28), device=device)
    add = Contender(lambda: x.add_(y), Figures(), wait)
    return ADD_TRAFFIC * len(x) / measure({"add": add}, ROUNDS, BURST)["add"].seconds


@functools.lru_cache(maxsize=1)
def _compiled(shapes: tuple[Shape, ...], names: tuple[str, ...]) -> tuple[Sides, Any]:
    """One model, and these optimizers' programs for it."""
    sides, matches = Sides(list(shapes)), [MATCHES[name] for name in names]
    return sides, sides.jax.compile_together(tx for x in matches for tx in (x.ours, x.stock))


def _in_torch(name: str, device: str) -> list[str]:
    """The kernels that the class has on this device, and its loop unless torch.optim has others."""
    found = sorted(kernels(name, device) - {"capturable"})
    return found if found and TABLE[name].is_twin else [*sorted({*found} - {"fused"}), "loop"]


def time_steps(
    name: str, model: str, together: tuple[str, ...], quick: bool, device: str
) -> Record:
    """Time one optimizer's contenders. The optimizers in `together` are compiled at once."""
    match, shapes = MATCHES[name], (QUICK if quick else MODELS)[model].shapes
    shapes = [shape for shape in shapes if len(shape) == 2 or not match.matrices_only]
    sides, programs = _compiled(tuple(shapes), together)
    in_torch = _in_torch(name, device)
    figures = time_optimizer(name, sides, in_torch, ROUNDS, burst=BURST, programs=programs)
    parameters, bandwidth = sum(map(math.prod, shapes)), _bandwidth(device, quick)
    floor = match.traffic and match.traffic * parameters / bandwidth
    return {
        "ok": True,
        "computed_on": {
            "torch": str(sides.torch.params[0].device),
            "jax": str(sides.jax.params[0].device),
        },
        "parameters": parameters,
        "bandwidth": bandwidth,
        "contenders": {
            key: vars(x) | {"seconds": x.seconds, "share": floor and floor / x.seconds}
            for key, x in figures.items()
        },
    }


def jobs(names: Collection[str] | None, models: list[str], quick: bool, device: str) -> list[Job]:
    """One for each optimizer and model, in the order that builds each model once."""
    found = []
    for model in models:
        chosen = _names(model, names)
        for name in chosen:
            together = [n for n in chosen if TABLE[n].matrices_only == TABLE[name].matrices_only]
            arguments = dict(name=name, model=model, together=tuple(together), quick=quick)
            found.append(Job("steps", time_steps, arguments | {"device": device}))
    return found
