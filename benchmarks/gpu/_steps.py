"""Step times on the device: ours, stock Optax's and PyTorch's, and their share of the bandwidth."""

import functools
import gc
import math
from collections.abc import Collection, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import torch

from benchmarks._optimizers import MATCHES
from benchmarks.gpu._jobs import Job, Record
from benchmarks.gpu._table import installed, kernels
from benchmarks.speed._jax_side import JaxSide
from benchmarks.speed._models import MODELS, QUICK, Shape
from benchmarks.speed._timing import ADD_TRAFFIC, Contender, Figures, interleave
from benchmarks.speed._torch_side import TorchSide, eager, wait
from tests.optimizer_table import TABLE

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
    interleave([add], ROUNDS, BURST)
    return ADD_TRAFFIC * len(x) / add.figures.seconds


@functools.lru_cache(maxsize=1)
def _sides(
    shapes: tuple[Shape, ...], names: tuple[str, ...]
) -> tuple[JaxSide, TorchSide, Any, Any]:
    """One model in both frameworks, these optimizers' programs, and its first weights."""
    jax_side = JaxSide(list(shapes))
    matches = [MATCHES[name] for name in names]
    programs = jax_side.compile_together(tx for x in matches for tx in (x.ours, x.stock))
    torch_side = TorchSide(jax_side.params, jax_side.grads, compiled=False)
    return jax_side, torch_side, programs, jax_side.params


def _turn_back(jax_side: JaxSide, torch_side: TorchSide, start: list[jax.Array]) -> None:
    """Put the first weights back. On a slope that never ends, Prodigy's d would overflow."""
    jax_side.params = jax.block_until_ready([jnp.copy(p) for p in start])
    for param, first in zip(torch_side.params, start, strict=True):
        param.copy_(torch.from_dlpack(first))
    wait()


def _in_torch(name: str, params: list[torch.Tensor]) -> Iterator[tuple[str, Contender]]:
    """The kernels that the class has on this device, and its loop unless it is torch.optim's."""
    row = TABLE[name]
    make = functools.partial(row.torch_class, params, lr=row.peer.rate, **row.peer.options)
    offered = kernels(name, params[0].device.type)
    if "foreach" not in offered:
        yield "loop", eager(make())
        return
    yield "foreach", eager(make(foreach=True))
    if not row.is_twin:
        yield "loop", eager(make(foreach=False))
    elif "fused" in offered:
        yield "fused", eager(make(fused=True))


def time_steps(
    name: str, model: str, together: tuple[str, ...], quick: bool, device: str
) -> Record:
    """Time one optimizer's contenders. The optimizers in `together` are compiled at once."""
    match, shapes = MATCHES[name], (QUICK if quick else MODELS)[model].shapes
    shapes = [shape for shape in shapes if len(shape) == 2 or not match.matrices_only]
    jax_side, torch_side, programs, start = _sides(tuple(shapes), together)
    gc.collect()
    _turn_back(jax_side, torch_side, start)
    txs = {"ours": match.ours, "stock": match.stock}
    contenders = {key: jax_side.contender(tx, programs[tx]) for key, tx in txs.items()}
    contenders |= dict(_in_torch(name, torch_side.params))
    for _ in range(ROUNDS):
        for contender in contenders.values():
            _turn_back(jax_side, torch_side, start)
            contender.figures.samples.append(contender.time(BURST))
    weights = [*map(torch.from_dlpack, jax_side.params), *torch_side.params]
    if not all(x.isfinite().all() for x in weights):  # Arithmetic on NaN takes other paths.
        raise FloatingPointError("The weights did not stay finite")

    parameters, bandwidth = sum(map(math.prod, shapes)), _bandwidth(device, quick)
    floor = match.traffic and match.traffic * parameters / bandwidth
    return {
        "ok": True,
        "computed_on": {
            "torch": str(torch_side.params[0].device),
            "jax": str(jax.tree.leaves(jax_side.params)[0].device),
        },
        "parameters": parameters,
        "bandwidth": bandwidth,
        "contenders": {
            key: vars(x.figures)
            | {"seconds": x.figures.seconds, "share": floor and floor / x.figures.seconds}
            for key, x in contenders.items()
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
