"""The other optimizers of `torch_ref`, and lion-pytorch's Lion."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from optax_ext._adafactor_bv import AdafactorState, adafactor_bv, factored_axes
from optax_ext._adamw_scale import AdamWScaleState, adamw_scale
from optax_ext._lion import LionState, lion
from optax_ext._schedules import xadam_schedule
from optax_ext._sophia import SophiaGState, SophiaState, sophia, sophia_g
from optax_ext._xadam import XAdamState, xadam
from optax_ext.interop._call import Call
from optax_ext.interop._kind import Entries, Group, Kind, Options, entries_of, nearest, plain
from optax_ext.interop._links import Link, Shape
from optax_ext.interop._torch_kinds import ADAM, Uncounted


class _LionPytorch(Uncounted):
    def options(self, optimizer: Any, group: Group) -> Options:
        options = super().options(optimizer, group)
        if optimizer.decoupled_wd:
            options["weight_decay"] /= optimizer._init_lr
        return options


class _Sophia(Kind):
    def read(self, optimizer: Optimizer, group: Group, links: Sequence[Link], count: int) -> dict:
        rho, b1 = plain(group["rho"]), plain(group["betas"][0])
        if self.factory is sophia_g:
            threshold = rho * plain(group["bs"])
        else:
            threshold = (rho or 1.0) * (1 - b1**count)
        # Before the first step, only `update_hessian` makes state.
        early = not count and any(entries_of(optimizer, link.tensor) for link in links)
        return {
            "threshold": threshold if count else 1.0,
            "refreshed_at": 0 if early else -1,
            "skipped": group["skipped_estimates"],
        }

    def has_begun(self, state: Any) -> bool:
        return int(state.count) > 0 or int(state.refreshed_at) >= 0

    def write(self, optimizer: Optimizer, group: Group, states: Sequence[Any]) -> None:
        group["skipped_estimates"] = max(int(state.skipped) for state in states)


class _AdamWScale(Kind):
    apart = True  # Each group has its own norm.

    def read(self, optimizer: Optimizer, group: Group, links: Sequence[Link], count: int) -> dict:
        if group["compound"] or not (count and group["scale_lr"]):
            return {"factor": plain(group.get("lr_factor", 1.0))}
        # PyTorch does not keep the last step's factor. Until the next step, that one's stands in.
        norms = (torch.linalg.vector_norm(link.tensor.detach()).item() for link in links)
        return {"factor": 1 / max(1.0, math.hypot(*norms))}

    def write(self, optimizer: Optimizer, group: Group, states: Sequence[Any]) -> None:
        old = group.pop("lr_factor", None)
        if group["compound"] and group["scale_lr"] and self.has_begun(states[0]):
            group["lr_factor"] = nearest(states[0].factor, old)


class _XAdam(Kind):
    """Optax's count is PyTorch's `global_step`. A parameter's own count enters only RAdam."""

    def options(self, optimizer: Optimizer, group: Group) -> Options:
        options = super().options(optimizer, group)
        if group["t_total"] > 0:
            shape = dict(warmup=max(plain(group["warmup"]), 0.0), ends=plain(group["lr_ends"]))
            options["schedule"] = Call(
                xadam_schedule, (group["schedule"], 1.0, group["t_total"]), shape
            )
        return options

    def build(self, learning_rate: Any, options: Options) -> Any:
        if "schedule" not in options:
            return super().build(learning_rate, options)
        factor = options["schedule"].build()

        def rate(count: Any) -> Any:
            return (learning_rate(count) if callable(learning_rate) else learning_rate) * factor(
                count
            )

        return super().build(rate, {k: v for k, v in options.items() if k != "schedule"})

    def faults(self, optimizer: Any) -> Iterable[str]:
        now = self.steps(optimizer, {})
        for index, group in enumerate(optimizer.param_groups):
            if optimizer.rank >= 0 and group["rank"] not in (-1, optimizer.rank):
                yield f"group {index} has its state on rank {group['rank']}, not in this process"
            trained = (p for p in group["params"] if p.requires_grad)
            counts = {entries_of(optimizer, p).get("step", 0) for p in trained}
            if group["with_radam"] and counts - {now}:
                yield (
                    f"group {index} uses RAdam at step counts {sorted(counts)}, but XAdam's "
                    f"global_step is {now}, and Optax has one count for both"
                )

    def steps(self, optimizer: Any, entries: Entries) -> int:
        return int(optimizer.state.get("global_step", 0))

    def scalar_entries(self, state: Any, param: Tensor, group: Group) -> Entries:
        return {"step": int(state.count)}

    def write(self, optimizer: Any, group: Group, states: Sequence[Any]) -> None:
        optimizer.state.pop("global_step", None)
        if count := max(int(state.count) for state in states):
            optimizer.state["global_step"] = count
        for param in group["params"]:
            if (copy := getattr(param, "out_data", None)) is not None:
                copy.copy_(param)


class _AdafactorBV(Kind):
    def needs_layout(self, link: Link, options: Options) -> bool:
        least = options["min_dim_size_to_factor"]
        there = factored_axes(link.shape, least)
        here = [factored_axes(shape, least) for shape in link.leaves.values()]
        if there is None and not any(here):
            by_leaf = options["caution"] or options["clipping_threshold"] is not None
            return by_leaf and len(here) > 1
        if not link.only_transposes or there is None or here[0] is None:
            return True
        if options["legacy"]:
            return not link.is_identity
        # R and C enter alike, so it is enough that the same two axes are chosen.
        return {link.layout.axes[axis] for axis in here[0]} != set(there)

    def slots(self, shape: Shape, options: Options) -> dict[str, Shape]:
        slots = {} if options["momentum"] is None else {"exp_avg": shape}
        if (axes := factored_axes(shape, options["min_dim_size_to_factor"])) is None:
            return slots | {"exp_avg_sq": shape}
        columns, rows = ((*shape[:axis], 1, *shape[axis + 1 :]) for axis in axes)
        return slots | {"exp_avg_sq_r": rows, "exp_avg_sq_c": columns}

    def slot_dtype(self, key: str, param: Tensor, group: Group) -> torch.dtype:
        return (
            group["momentum_dtype"] if key == "exp_avg" else super().slot_dtype(key, param, group)
        )

    def slot_link(self, key: str, link: Link, options: Options) -> tuple[str, Link]:
        if key not in ("exp_avg_sq_r", "exp_avg_sq_c"):
            return self.fields[key], link
        least = options["min_dim_size_to_factor"]
        there: Any = factored_axes(link.shape, least)
        here: Any = factored_axes(next(iter(link.leaves.values())), least)
        averaged = there[key == "exp_avg_sq_r"]
        # The rows of a square tensor are the columns of its transpose.
        field = "v_row" if link.layout.axes[here[1]] == averaged else "v_col"
        return field, link.resized(self.slots(link.shape, options)[key])

    def scalar(self, value: float, param: Tensor, group: Group) -> Tensor:
        return torch.tensor(value, dtype=torch.float64, device="cpu")


_LION = {"exp_avg": "mu"}
_SOPHIA = {"exp_avg": "mu", "hessian": "hessian"}
_ADAFACTOR = {"exp_avg": "mu", "exp_avg_sq": "v", "exp_avg_sq_r": "v_row", "exp_avg_sq_c": "v_col"}

KINDS: dict[str, Kind] = {
    "torch_ref.Lion": Uncounted(lion, (LionState,), _LION, wide=True, counts=False),
    "lion_pytorch.Lion": _LionPytorch(lion, (LionState,), _LION, counts=False),
    "torch_ref.Sophia": _Sophia(sophia, (SophiaState,), _SOPHIA, wide=True),
    "torch_ref.SophiaG": _Sophia(sophia_g, (SophiaGState,), _SOPHIA, wide=True, counts=False),
    "torch_ref.AdamWScale": _AdamWScale(adamw_scale, (AdamWScaleState,), ADAM, wide=True),
    "torch_ref.XAdam": _XAdam(xadam, (XAdamState,), {"next_m": "mu", "next_v": "nu"}, wide=True),
    "torch_ref.AdafactorBigVision": _AdafactorBV(
        adafactor_bv, (AdafactorState,), _ADAFACTOR, wide=True
    ),
}
