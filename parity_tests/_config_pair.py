"""The pair that the two config factories build from one config."""

from collections.abc import Mapping
from typing import Any

import jax
import torch

import optax_ext
import torch_ref
from parity_tests._pair import Case, Pair
from parity_tests._problem import LEAVES

_HESSIAN_EVERY = 5
# Matrices that only their names exempt from decay.
_LEAVES = {**LEAVES, "LayerNorm_scale": (2, 3), "position_bias": (3, 2)}


@jax.jit
def _square_into_hessian(grads: Any, state: Any) -> Any:
    return optax_ext.update_hessian(state, jax.tree.map(lambda g: g * g, grads))


def _torch_hessian(step: int, optimizer: Any) -> None:
    if step % _HESSIAN_EVERY == 0:
        optimizer.update_hessian()


def _optax_hessian(step: int, grads: Any, state: Any, params: Any) -> tuple[Any, Any]:
    return grads, _square_into_hessian(grads, state) if step % _HESSIAN_EVERY == 0 else state


def config_pair(config: Mapping[str, Any]) -> Pair:
    """Return the pair for `config`, with Hessian updates or a closure if it needs them."""

    def make_torch(params: dict[str, torch.nn.Parameter]) -> tuple[Any, Any]:
        optimizer = torch_ref.get_optimizer(torch.nn.ParameterDict(params), config)
        return optimizer, torch_ref.get_scheduler(optimizer, config)

    tx = optax_ext.get_optimizer(config)
    optimizer, _ = make_torch({"weight": torch.nn.Parameter(torch.zeros(2, 2))})
    settings: dict[str, Any] = {"leaves": _LEAVES, "named": True}
    if isinstance(optimizer, torch_ref.SAM):
        settings["closure"] = True
    if hasattr(optimizer, "update_hessian"):
        settings |= {"torch_hook": _torch_hessian, "optax_hook": _optax_hessian}
    return Pair(make_torch, tx, cases=[Case(type(optimizer).__name__)], settings=settings)
