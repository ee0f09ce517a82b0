"""Schedule-free AdamW and SGD, from `torch_ref` and from schedulefree.

Optax's parameters are always those of train mode. PyTorch's objects keep their mode.
"""

from collections.abc import Hashable, Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from optax_ext import schedule_free_adamw, schedule_free_sgd
from optax_ext._mapping import Arrangement

from .._arrays import plain, unrounded
from .._copying import copy_optimizer
from .._links import Link
from ._adapter import Adapter, Entries, Group, Options


class _ScheduleFree(Adapter):
    own_options = ("k", "train_mode", "weight_sum", "lr_max", "scheduled_lr", "rounding")
    scalars = ()
    needs_whole_leaves = True  # Or `schedule_free_eval_params` could not find them.

    @cached_property
    def groups(self) -> dict[Tensor, Group]:
        return {param: group for group in self.optimizer.param_groups for param in group["params"]}

    @property
    def is_training(self) -> bool:
        return self.optimizer.param_groups[0]["train_mode"]

    def problems(self) -> Iterable[str]:
        for index, group in enumerate(self.optimizer.param_groups):
            if group["train_mode"] != self.is_training:  # As schedulefree leaves a new group.
                yield (
                    f"group {index} is not in the mode of group 0. If it was added later, set its "
                    f"train_mode to {self.is_training}"
                )
            if any(self.entries(x) and not x.requires_grad for x in group["params"]):
                yield (
                    f"group {index} has a parameter that was frozen after it had been trained, so "
                    "it has other values in eval mode. Call optimizer.eval(), and then delete "
                    "its entry in optimizer.state"
                )

    def steps(self, param: Tensor) -> int:
        return int(self.groups[param]["k"])

    def history(self, group: Group) -> Hashable:
        return plain((group["lr_max"], group["weight_sum"]))

    def slot_links(self, link: Link, options: Options) -> dict[str, Arrangement]:
        links: dict[str, Arrangement] = {"z": link}
        if "b2" in options:
            links["exp_avg_sq"] = link
        if link.tensor.element_size() == 2 and options["rounding"] == "compensated":
            links["residual"] = link
        return links

    def in_train_mode(self, param: Tensor) -> tuple[Tensor, Entries]:
        weights, entries = super().in_train_mode(param)
        if entries and not self.is_training:
            weights = param.detach().clone()
            entries = {key: x.clone() if key == "residual" else x for key, x in entries.items()}
            self._holding(weights, entries, self.groups[param], train_mode=False).train()
        return weights, entries

    def restore_mode(self, param: Tensor) -> None:
        if not self.is_training:
            self._holding(param, self.entries(param), self.groups[param], train_mode=True).eval()

    def _holding(self, weights: Tensor, entries: Entries, group: Group, train_mode: bool) -> Any:
        """A copy of the optimizer that has only these weights, so that it switches no others."""
        params = [[weights] if each is group else [] for each in self.optimizer.param_groups]
        copy = copy_optimizer(self.optimizer, params)
        copy.state[weights] = entries
        for each in copy.param_groups:
            each["train_mode"] = train_mode
        return copy

    def read_scalars(self, group: Group, links: Sequence[Link], count: int) -> dict:
        lr_max, weight_sum = plain((group["lr_max"], group["weight_sum"]))
        is_double = any(link.tensor.dtype == torch.float64 for link in links)
        return {
            "scheduled_lr": plain(group["scheduled_lr"]),
            "lr_max": max(lr_max, 0.0),  # z is already that of these weights.
            "weight_sum": weight_sum,
            "weight_sum_residual": 0.0 if is_double else weight_sum - float(np.float32(weight_sum)),
        }

    def has_begun(self, state: Any) -> bool:
        return int(state.count) > 0 and float(state.lr_max) >= 0

    def scalar_entries(self, state: Any, param: Tensor, group: Group) -> Entries:
        return {}

    def write_group(self, group: Group, states: Sequence[Any]) -> None:
        state, rates = states[0], (group["lr"], group.get("initial_lr"))
        group["k"] = int(state.count)
        group["weight_sum"] = float(state.weight_sum) + float(state.weight_sum_residual)
        group["scheduled_lr"] = unrounded(state.scheduled_lr, *rates)
        group["lr_max"] = unrounded(state.lr_max, *rates) if group["k"] else -1.0


class _Schedulefree(_ScheduleFree):
    def options(self, group: Group) -> Options:
        # A checkpoint of torch_ref's leaves its option in the group, where nothing reads it.
        return super().options(group) | {"rounding": "nearest"}


_FIELDS = {"z": "z", "exp_avg_sq": "nu", "residual": "residual"}
_TWINS: dict[str, Any] = {
    "AdamWScheduleFree": schedule_free_adamw,
    "SGDScheduleFree": schedule_free_sgd,
}

# PyTorch counts a group's steps even while it has no gradient, so no parameter waits for its first.
ADAPTERS: dict[str, Adapter] = {
    f"{package}.{name}": kind(twin, _FIELDS, float32_state=package == "torch_ref", uses_count=False)
    for package, kind in {"torch_ref": _ScheduleFree, "schedulefree": _Schedulefree}.items()
    for name, twin in _TWINS.items()
}
