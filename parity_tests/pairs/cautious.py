"""The cautious pieces of `optax_ext` against those of `torch_ref`, after Adam's and Lion's
directions."""

from collections.abc import Callable
from functools import partial
from typing import Any

import optax
import torch
from torch import Tensor

import optax_ext
import torch_ref
from parity_tests._optimizer import Pair

from ._common import Params, case

_RATE, _DECAY = 3e-3, 0.1


def _adam(g: Tensor, state: dict[str, Any]) -> Tensor:
    n, m = state.get("n", 0) + 1, 0.9 * state.get("m", 0) + 0.1 * g
    state.update(n=n, m=m, v=0.999 * state.get("v", 0) + 0.001 * g * g)
    return m / (1 - 0.9**n) / ((state["v"] / (1 - 0.999**n)).sqrt() + 1e-8)


def _lion(g: Tensor, state: dict[str, Any]) -> Tensor:
    m = state.get("m", 0)
    state["m"] = 0.99 * m + 0.01 * g
    return torch.sign(0.9 * m + 0.1 * g)


class _InTorch(torch.optim.Optimizer):
    def __init__(self, direction: Callable[..., Tensor], params: Params) -> None:
        super().__init__(params.values(), {"lr": _RATE})
        self.direction = direction

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for theta in group["params"]:
            u = torch_ref.caution_(self.direction(theta.grad, self.state[theta]), theta.grad)
            theta -= group["lr"] * torch_ref.cautious_decay_(u, theta, _DECAY)


def _in_optax(direction: Callable[[], Any]) -> optax.GradientTransformation:
    return optax.chain(
        optax_ext.cautious(direction()),
        optax_ext.add_cautious_weight_decay(_DECAY),
        optax.scale_by_learning_rate(_RATE),
    )


def _pair(in_torch: Callable[..., Tensor], in_optax: Callable[[], Any]) -> Pair:
    sides = partial(_InTorch, in_torch), partial(_in_optax, in_optax)
    return Pair(*sides, cases=[case("cautious updates and decay")], settings={"named": True})


PAIRS = {
    "cautious.adamw": _pair(_adam, optax.scale_by_adam),
    "cautious.lion": _pair(_lion, optax_ext.scale_by_lion),
}
