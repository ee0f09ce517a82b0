"""The other optimizers of `torch_ref`, and lion-pytorch's Lion."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from optax_ext import adafactor_bv, adamw_scale, lion, sophia, sophia_g, xadam, xadam_schedule
from optax_ext._adafactor_bv import factored_axes
from optax_ext._mapping import Arrangement
from optax_ext._runs import Call

from .. import _internals
from .._arrays import plain, unrounded
from .._links import Link
from ._adapter import Adapter, Entries, Group, Options, Slot
from ._torch_optim import ADAM, Uncounted


class _Lion(Uncounted):
    """It counts steps only where it rounds stochastically, since the count seeds the noise."""

    scalars = ("step",)

    def counts_steps(self) -> bool:
        return any("step" in entries for entries in self.optimizer.state.values())

    def steps(self, param: Tensor) -> int:
        return int(self.entries(param).get("step", super().steps(param)))

    def scalar_entries(self, state: Any, param: Tensor, group: Group) -> Entries:
        if param.element_size() > 2 or self.options(group)["rounding"] == "nearest":
            return {}
        return {"step": torch.tensor(int(state.count), dtype=torch.float64, device="cpu")}


class _LionPytorch(Uncounted):
    def options(self, group: Group) -> Options:
        options = super().options(group)
        if self.optimizer.decoupled_wd:
            options["weight_decay"] /= _internals.lion_initial_rate(self.optimizer)
        return options


class _Sophia(Adapter):
    own_options = ("skipped_estimates",)
    needs_whole_leaves = True

    def read_scalars(self, group: Group, links: Sequence[Link], count: int) -> dict:
        rho, b1 = plain(group["rho"]), plain(group["betas"][0])
        if self.factory is sophia_g:
            threshold = rho * plain(group["bs"])
        else:
            threshold = (rho or 1.0) * (1 - b1**count)
        # Before the first step, only `update_hessian` makes state.
        early = not count and any(self.entries(link.tensor) for link in links)
        return {
            "threshold": threshold if count else 1.0,
            "refreshed_at": 0 if early else -1,
            "skipped": group["skipped_estimates"],
        }

    def option_problems(self, state: Any, group: Group) -> Iterable[str]:
        """The trial cannot find this one, since b2 enters only `update_hessian`."""
        if not math.isclose(state.b2, own := plain(group["betas"][1]), rel_tol=1e-6):
            yield f"opt_state holds b2={state.b2:.6g}, but the optimizer has {own}"

    def has_begun(self, state: Any) -> bool:
        return int(state.count) > 0 or int(state.refreshed_at) >= 0

    def write_group(self, group: Group, states: Sequence[Any]) -> None:
        group["skipped_estimates"] = max(int(state.skipped) for state in states)


class _AdamWScale(Adapter):
    norm_per_group = True

    def read_scalars(self, group: Group, links: Sequence[Link], count: int) -> dict:
        if group["compound"] or not (count and group["scale_lr"]):
            return {"factor": plain(group.get("lr_factor", 1.0))}
        # `diagnostics` reports the factor of the last step, which PyTorch does not keep. The factor
        # of the coming step is stored instead. No update reads it.
        norms = (torch.linalg.vector_norm(link.tensor.detach()).item() for link in links)
        return {"factor": 1 / max(1.0, math.hypot(*norms))}

    def write_group(self, group: Group, states: Sequence[Any]) -> None:
        old, group["lr_factor"] = group.get("lr_factor"), 1.0
        if group["compound"] and group["scale_lr"] and self.has_begun(states[0]):
            group["lr_factor"] = unrounded(states[0].factor, old)


class _XAdam(Adapter):
    """Optax's count is PyTorch's `global_step`. A parameter's own count enters only RAdam."""

    own_options = ("schedule", "warmup", "t_total", "lr_ends", "rank", "global_step")

    def options(self, group: Group) -> Options:
        options = super().options(group)
        if group["t_total"] > 0:
            shape = dict(warmup=max(plain(group["warmup"]), 0.0), ends=plain(group["lr_ends"]))
            options["schedule"] = Call(
                xadam_schedule, (group["schedule"], 1.0, group["t_total"]), shape
            )
        return options

    def problems(self) -> Iterable[str]:
        now = self.optimizer.param_groups[0]["global_step"]
        for index, group in enumerate(self.optimizer.param_groups):
            if self.optimizer.rank >= 0 and group["rank"] not in (-1, self.optimizer.rank):
                yield f"group {index} has its state on rank {group['rank']}, not in this process"
            trained = (p for p in group["params"] if p.requires_grad)
            counts = {self.entries(p).get("step", 0) for p in trained}
            if group["with_radam"] and counts - {now}:
                yield (
                    f"group {index} uses RAdam at step counts {sorted(counts)}, but XAdam's "
                    f"global_step is {now}, and Optax has one count for both. Freeze the "
                    "parameters that get no gradient with requires_grad_(False)"
                )

    def steps(self, param: Tensor) -> int:
        return int(self.optimizer.param_groups[0]["global_step"])

    def scalar(self, value: float, param: Tensor, group: Group) -> Any:
        return value

    def write_group(self, group: Group, states: Sequence[Any]) -> None:
        group["global_step"] = max(int(state.count) for state in states)
        for param in group["params"]:
            if (copy := getattr(param, "out_data", None)) is not None:
                copy.copy_(param)


class _AdafactorBV(Adapter):
    per_tensor = True

    def needs_layout(self, link: Link, options: Options) -> bool:
        least = options["min_dim_size_to_factor"]
        theirs = factored_axes(link.shape, least)
        ours = [factored_axes(shape, least) for shape in link.leaves.values()]
        if theirs is None and not any(ours):
            by_leaf = options["caution"] or options["clipping_threshold"] is not None
            return by_leaf and len(ours) > 1
        if not link.only_transposes or theirs is None or ours[0] is None:
            return True
        if options["legacy"]:
            return not link.is_identity
        # Rows and columns enter the formula alike, so only the pair of factored axes must agree.
        return {link.layout.axes[axis] for axis in ours[0]} != set(theirs)

    def slot_links(self, link: Link, options: Options) -> dict[str, Arrangement]:
        shape = link.shape
        links: dict[str, Arrangement] = {} if options["momentum"] is None else {"exp_avg": link}
        if (axes := factored_axes(shape, options["min_dim_size_to_factor"])) is None:
            return links | {"exp_avg_sq": link}
        columns, rows = (link.resized((*shape[:axis], 1, *shape[axis + 1 :])) for axis in axes)
        return links | {"exp_avg_sq_r": rows, "exp_avg_sq_c": columns}

    def slots(self, link: Link, group: Group) -> list[Slot]:
        least, slots = group["min_dim_size_to_factor"], super().slots(link, group)
        theirs, ours = (factored_axes(x, least) for x in (link.shape, *link.leaves.values())[:2])
        if theirs and ours and link.layout.axes[ours[1]] != theirs[1]:
            # The rows of a square tensor are the columns of its transpose.
            slots[-2:] = slots[-2]._replace(field="v_col"), slots[-1]._replace(field="v_row")
        return [x._replace(dtype=group["momentum_dtype"]) if x.field == "mu" else x for x in slots]

    def scalar(self, value: float, param: Tensor, group: Group) -> Tensor:
        return torch.tensor(value, dtype=torch.float64, device="cpu")


_LION = {"exp_avg": "mu"}
_SOPHIA = {"exp_avg": "mu", "hessian": "hessian"}
_ADAFACTOR = {"exp_avg": "mu", "exp_avg_sq": "v", "exp_avg_sq_r": "v_row", "exp_avg_sq_c": "v_col"}

ADAPTERS: dict[str, Adapter] = {
    "torch_ref.Lion": _Lion(lion, _LION, float32_state=True, uses_count=False),
    "lion_pytorch.Lion": _LionPytorch(lion, _LION, uses_count=False),
    "torch_ref.Sophia": _Sophia(sophia, _SOPHIA, float32_state=True),
    "torch_ref.SophiaG": _Sophia(sophia_g, _SOPHIA, float32_state=True, uses_count=False),
    "torch_ref.AdamWScale": _AdamWScale(adamw_scale, ADAM, float32_state=True),
    "torch_ref.XAdam": _XAdam(xadam, {"next_m": "mu", "next_v": "nu"}, float32_state=True),
    "torch_ref.AdafactorBigVision": _AdafactorBV(adafactor_bv, _ADAFACTOR, float32_state=True),
}
