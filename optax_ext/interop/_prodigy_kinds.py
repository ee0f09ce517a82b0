"""Prodigy, from `torch_ref` and from prodigyopt: one d for all groups, and flat slices."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from optax_ext._prodigy import ProdigyState, prodigy
from optax_ext.interop._kind import Entries, Group, Kind, Options, entries_of, nearest, plain
from optax_ext.interop._links import Link, Shape
from optax_ext.interop._torch_kinds import MOMENTS

_ESTIMATE = ("d", "d_max", "d_numerator", "d_denom", "d_hat")
_SLICED = ("s", "p0")


class _Prodigy(Kind):
    free_count = together = True
    from_first_group: tuple[str, ...] = (
        *("betas", "beta3", "decouple", "use_bias_correction", "d_coef", "growth_rate", "d0"),
    )

    def options(self, optimizer: Optimizer, group: Group) -> Options:
        first = optimizer.param_groups[0]
        return super().options(optimizer, group | {k: first[k] for k in self.from_first_group})

    def faults(self, optimizer: Optimizer) -> Iterable[str]:
        if any(group["fsdp_in_use"] for group in optimizer.param_groups):
            yield "fsdp_in_use is set, so this process holds only a shard of the run"

    def holds_still(self, optimizer: Optimizer, group: Group) -> bool:
        def stopped(group: Group) -> bool:
            return group["lr"] == 0 == group.get("initial_lr", 0) == group.get("max_lr", 0)

        return stopped(group) and not all(map(stopped, optimizer.param_groups))

    def needs_layout(self, link: Link, options: Options) -> bool:
        return options["slice_p"] > 1 and not link.keeps_order

    def steps(self, optimizer: Optimizer, entries: Entries) -> int:
        return int(optimizer.param_groups[0]["k"])

    def slots(self, shape: Shape, options: Options) -> dict[str, Shape]:
        stride = options["slice_p"]
        sliced = shape if stride == 1 else (-(-math.prod(shape) // stride),)
        first = {"exp_avg": shape} if options["b1"] > 0 else {}
        return first | {"exp_avg_sq": shape, "s": sliced, "p0": sliced}

    def slot_link(self, key: str, link: Link, options: Options) -> tuple[str, Link]:
        if key in _SLICED and options["slice_p"] > 1:
            link = link.in_torch_layout(*link.leaves).resized(self.slots(link.shape, options)[key])
        return self.fields[key], link

    def unpacked(self, key: str, value: Tensor, shape: Shape) -> Tensor:
        if key == "p0" and value.ndim == 0:
            return value.expand(shape)
        fits = key in _SLICED and value.numel() == math.prod(shape)
        return value.reshape(shape) if fits else value

    def packed(self, key: str, value: Tensor) -> Tensor:
        return value.flatten() if key in _SLICED else value

    def read(self, optimizer: Optimizer, group: Group, links: Sequence[Link], count: int) -> dict:
        first = optimizer.param_groups[0]
        scalars = {key: plain(first[key]) for key in (*_ESTIMATE, "k") if key in first}
        # PyTorch does not keep the last step's rate. Until the next step, that one's stands in.
        rate, n, (b1, b2) = scalars["d"] * plain(group["lr"]), first["k"] + 1, plain(first["betas"])
        if first["use_bias_correction"]:
            rate *= math.sqrt(1 - b2**n) / (1 - b1**n)
        return scalars | {"effective_rate": rate if count else 0.0}

    def scalar_entries(self, state: Any, param: Tensor, group: Group) -> Entries:
        return {"step": int(state.k)}

    def write(self, optimizer: Optimizer, group: Group, states: Sequence[Any]) -> None:
        # The first estimate is exempt from `growth_rate`, and is known by d being exactly d0.
        for key in _ESTIMATE:
            if key in group or int(states[0].k):
                group[key] = nearest(getattr(states[0], key), group.get(key), group["d0"])
        group["k"] = int(states[0].k)


class _Prodigyopt(_Prodigy):
    from_first_group = tuple(key for key in _Prodigy.from_first_group if key != "d0")

    def faults(self, optimizer: Optimizer) -> Iterable[str]:
        yield from super().faults(optimizer)
        for index, group in enumerate(optimizer.param_groups):
            if self.holds_still(optimizer, group) and self._drifts(optimizer, group):
                yield (
                    f"group {index} has lr=0, but prodigyopt still moves it by its weight decay or "
                    "momentum; load the state_dict into torch_ref.Prodigy, which freezes it"
                )

    def _drifts(self, optimizer: Optimizer, group: Group) -> bool:
        options = self.options(optimizer, group)
        momenta = (entries_of(optimizer, p).get("exp_avg") for p in group["params"])
        decays = options["decouple"] and options["weight_decay"] != 0
        return decays or options["b1"] == 0 or any(m is not None and m.any() for m in momenta)

    def packed(self, key: str, value: Tensor) -> Tensor:
        return (
            value.new_zeros(()) if key == "p0" and not value.any() else super().packed(key, value)
        )


_FIELDS = MOMENTS | {key: key for key in _SLICED}

KINDS: dict[str, Kind] = {
    "torch_ref.Prodigy": _Prodigy(prodigy, (ProdigyState,), _FIELDS, wide=True, counts=False),
    "prodigyopt.Prodigy": _Prodigyopt(prodigy, (ProdigyState,), _FIELDS, counts=False),
}
