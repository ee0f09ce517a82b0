"""Prodigy, from `torch_ref` and from prodigyopt: one d for all groups, and flat slices."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from optax_ext import prodigy
from optax_ext._mapping import Arrangement, Shape

from .._arrays import plain, unrounded
from .._links import Link
from ._adapter import Adapter, Entries, Group, Options
from ._torch_optim import MOMENTS

_ESTIMATE = ("d", "d_max", "d_numerator", "d_denom", "d_hat")
_SHARED = ("betas", "beta3", "decouple", "use_bias_correction", "d_coef", "growth_rate")


class _Prodigy(Adapter):
    count_is_position = one_estimate = True
    own_options = ("fsdp_in_use", *_ESTIMATE, "k", "idle_steps")
    flat_slots = ("s", "p0")
    from_first_group: tuple[str, ...] = (*_SHARED, "d0")

    def options(self, group: Group) -> Options:
        first = self.optimizer.param_groups[0]
        return super().options(group | {k: first[k] for k in self.from_first_group})

    def problems(self) -> Iterable[str]:
        if any(group["fsdp_in_use"] for group in self.optimizer.param_groups):
            yield "fsdp_in_use is set, so this process holds only a shard of the run"

    def is_frozen(self, group: Group) -> bool:
        def stopped(group: Group) -> bool:
            return group["lr"] == 0 == group.get("initial_lr", 0) == group.get("max_lr", 0)

        return stopped(group) and not all(map(stopped, self.optimizer.param_groups))

    def is_per_tensor(self, options: Options) -> bool:
        return options["slice_p"] > 1

    def needs_layout(self, link: Link, options: Options) -> bool:
        return options["slice_p"] > 1 and not link.keeps_order

    def steps(self, param: Tensor) -> int:
        first = self.optimizer.param_groups[0]
        return int(first["k"]) + int(first.get("idle_steps", 0))

    def slot_links(self, link: Link, options: Options) -> dict[str, Arrangement]:
        sliced: Arrangement = link
        if (stride := options["slice_p"]) > 1:
            size = -(-link.size // stride)
            sliced = link.as_is(next(iter(link.leaves))).resized((size,))
        first: dict[str, Arrangement] = {"exp_avg": link} if options["b1"] > 0 else {}
        return first | {"exp_avg_sq": link, "s": sliced, "p0": sliced}

    def loaded(self, key: str, value: Tensor, shape: Shape) -> Tensor:
        is_zero = key == "p0" and value.ndim == 0  # prodigyopt keeps zeros as one scalar.
        return value.expand(shape) if is_zero else super().loaded(key, value, shape)

    def read_scalars(self, group: Group, links: Sequence[Link], count: int) -> dict:
        first = self.optimizer.param_groups[0]
        scalars = {key: plain(first[key]) for key in (*_ESTIMATE, "k") if key in first}
        # `diagnostics` reports the rate of the last step, which PyTorch does not keep. The rate of
        # the coming step is stored instead. No update reads it.
        rate, n, (b1, b2) = scalars["d"] * plain(group["lr"]), first["k"] + 1, plain(first["betas"])
        if first["use_bias_correction"]:
            rate *= math.sqrt(1 - b2**n) / (1 - b1**n)
        return scalars | {"effective_rate": rate if count else 0.0}

    def scalar_entries(self, state: Any, param: Tensor, group: Group) -> Entries:
        return {"step": int(state.k)}

    def write_group(self, group: Group, states: Sequence[Any]) -> None:
        # The first estimate is exempt from `growth_rate`, and is known by d being exactly d0.
        for key in _ESTIMATE:
            if key in group or int(states[0].k):
                group[key] = unrounded(getattr(states[0], key), group.get(key), group["d0"])
        group["k"] = int(states[0].k)
        if "idle_steps" in group:  # Those that k does not count, such as at a rate of 0.
            group["idle_steps"] = int(states[0].count) - group["k"]


class _Prodigyopt(_Prodigy):
    from_first_group = _SHARED

    def problems(self) -> Iterable[str]:
        yield from super().problems()
        for index, group in enumerate(self.optimizer.param_groups):
            if self.is_frozen(group) and self._drifts(group):
                yield (
                    f"group {index} has lr=0, but prodigyopt still moves it by its weight decay or "
                    "momentum; load the state_dict into torch_ref.Prodigy, which freezes it"
                )

    def _drifts(self, group: Group) -> bool:
        options = self.options(group)
        momenta = (self.entries(p).get("exp_avg") for p in group["params"])
        decays = options["decouple"] and options["weight_decay"] != 0
        return decays or options["b1"] == 0 or any(m is not None and m.any() for m in momenta)

    def stored(self, key: str, value: Tensor) -> Tensor:
        is_zero = key == "p0" and not value.any()
        return value.new_zeros(()) if is_zero else super().stored(key, value)


_FIELDS = MOMENTS | {"s": "s", "p0": "p0"}

ADAPTERS: dict[str, Adapter] = {
    "torch_ref.Prodigy": _Prodigy(prodigy, _FIELDS, float32_state=True, uses_count=False),
    "prodigyopt.Prodigy": _Prodigyopt(prodigy, _FIELDS, uses_count=False),
}
