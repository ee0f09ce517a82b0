"""A copy of a planned optimizer over small stand-ins for its parameters."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from optax_ext._mapping import Shape

from .._copying import copy_optimizer
from .._links import Link
from .._plan import OptimizerPlan


def representatives(plan: OptimizerPlan) -> list[Link]:
    """The first trained parameter of each kind, so that a trial's cost does not grow with depth."""
    first: dict[Hashable, Link] = {}
    for index, links in enumerate(plan.members):
        for link in links:
            tensor, state = link.tensor, tuple(plan.adapter.entries(link.tensor))
            axes = tensor.dim_order(), tuple(np.argsort(link.shape)), link.layout.axes
            kind = index, tensor.dtype, axes, len(link.leaves), link.only_transposes, state
            first.setdefault((kind, plan.adapter.quantizes(link)), link)
    return list(first.values())


def log_uniform(rng: np.random.Generator, shape: Shape, low: float, high: float = 1) -> np.ndarray:
    return np.exp(rng.uniform(np.log(low), np.log(high), shape))


def miniature(
    plan: OptimizerPlan,
    links: Sequence[Link],
    *,
    shrink: bool = True,
    dtype: torch.dtype | None = None,
    with_state: bool = False,
) -> OptimizerPlan:
    """The plan for a copy of the optimizer that holds stand-ins for these parameters alone."""
    rng, small = np.random.default_rng(0), {}
    for link in links:
        options, is_8_bit = link.stand_ins() if shrink else [link], plan.adapter.quantizes(link)
        stand_in = next(x for x in options if plan.adapter.quantizes(x) == is_8_bit)
        # Small weights show a step that a narrow dtype would round away, and large ones the decay.
        least = 1e-3 if link.tensor.dtype == torch.float16 else 1e-5
        values = log_uniform(rng, stand_in.shape, least) * rng.choice([-1, 1], stand_in.shape)
        if dtype == torch.float64:  # A tensor of few entries may have drawn no large one.
            values = 0.9 * values / np.max(abs(values), initial=least)
        tensor = _like(link.tensor, values, dtype).requires_grad_(link.tensor.requires_grad)
        small[id(link.tensor)] = Link(
            link.names, stand_in.shape, stand_in.layout, stand_in.leaves, tensor=tensor
        )
    members = [[small[id(x.tensor)] for x in old if id(x.tensor) in small] for old in plan.members]
    optimizer = copy_optimizer(plan.optimizer, [[link.tensor for link in new] for new in members])
    adapter = replace(plan.adapter, optimizer=getattr(optimizer, "base_optimizer", optimizer))
    for group, old in zip(optimizer.param_groups, plan.members, strict=True):
        if "rounding" in group:  # Gradients seed the noise, and may differ in their last bit.
            group["rounding"] = "nearest"
        if "train_mode" in group:  # A schedule-free optimizer steps in no other.
            group["train_mode"] = True
        for real in (link.tensor for link in old if with_state and id(link.tensor) in small):
            link = small[id(real)]
            shapes = {slot.key: slot.link.shape for slot in adapter.slots(link.as_is(), group)}
            state: dict[str, Any] = {}
            for key, value in plan.adapter.entries(real).items():
                if key in shapes:
                    # So small that the trial's gradients decide a step, if the dtype can hold that.
                    most = 0.1 if real.dtype == torch.float16 else 1e-9
                    bounds = (most / 2, most) if value.is_floating_point() else (1, 256)  # Codes.
                    values = log_uniform(rng, shapes[key], *bounds)
                    state[key] = adapter.stored(key, _like(value, values))
                elif key in adapter.scalars:
                    state[key] = value.detach().clone() if isinstance(value, Tensor) else value
            adapter.store(link.tensor, state)
    scheduler, links = plan.scheduler.copied_to(optimizer), [*small.values()]
    return plan._replace(
        optimizer=optimizer, adapter=adapter, scheduler=scheduler, links=links, members=members
    )


def _like(real: Tensor, values: np.ndarray, dtype: torch.dtype | None = None) -> Tensor:
    """A tensor of these values, with the real one's device and order of axes in memory."""
    order = real.dim_order() if real.ndim == np.ndim(values) else range(np.ndim(values))
    new = torch.empty_permuted(
        np.shape(values), tuple(order), dtype=dtype or real.dtype, device=real.device
    )
    return new.copy_(torch.tensor(values, device="cpu"))
