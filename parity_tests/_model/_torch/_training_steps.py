"""Training the copy of the PyTorch model for a few steps."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from parity_tests._float64 import Lifting
from parity_tests._torch_objects import optimizers_and_schedulers, step_scheduler

from .._runs import FLOAT32_BITS, GIVEN, norm
from ._loop import Loop
from ._torch_side import TorchSide


def unused_params(side: TorchSide, batches: list[Any]) -> set[str]:
    """Return the parameters that some batch gives no gradient."""
    side.load(GIVEN)
    trained = {x.name: p for x in side.params if (p := side.named[x.name]).requires_grad}
    found = set[str]()
    for batch in batches:
        used = side.plain_gradients(side.model, batch)
        found |= {name for name, p in trained.items() if p not in used}
    return found


def _steps(
    side: TorchSide, loop: Loop, batches: list[Any], lifting: Lifting | None, round_to: int
) -> Iterator[dict[str, np.ndarray]]:
    side.load(GIVEN)
    side.loaded = None  # Training changes the weights, so they must be loaded again.
    params = {name: p for name, p in side.model.named_parameters() if p.requires_grad}
    lifted = lifting.in_torch if lifting else contextlib.nullcontext
    with lifted():
        optimizers, schedulers = optimizers_and_schedulers(loop(params))
    for step, batch in enumerate(batches, 1):
        gradients = side.plain_gradients(side.model, batch, round_to)
        for p in params.values():
            p.grad = gradients[p].clone() if p in gradients else None
        with lifted():
            loop.before_batch_step(step - 1, optimizers[0])
            for optimizer in optimizers:
                optimizer.step()
        for scheduler in schedulers:
            step_scheduler(scheduler, step, {})
        yield {link.name: side.sketch(link.name, side.linked(link)) for link in side.params}


def train(
    side: TorchSide, loop: Loop, batches: list[Any], lifting: Lifting | None
) -> tuple[list[dict[str, np.ndarray]], list[dict[str, float]]]:
    """Return a sketch of each weight after each step, and its rounding error."""
    exact, rounded = (list(_steps(side, loop, batches, lifting, x)) for x in (0, FLOAT32_BITS))
    pairs = zip(exact, rounded, strict=True)
    return exact, [{name: norm(x - other[name]) for name, x in one.items()} for one, other in pairs]
