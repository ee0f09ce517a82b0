"""torch_ref's Muon, the classes of muon-optimizer, and timm's. Each has AdamW inside."""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor

from _optax_ext_common.layouts import ADAMW, spelled_out
from optax_ext._mapping import Arrangement, Shape, Stacks
from optax_ext._muon import muon, shorter_side

from .. import _internals
from .._arrays import plain
from .._links import Link
from ._adapter import Adapter, Entries, Group, Options
from ._torch_optim import MOMENTS


def _reshaped(letters: str, old: Shape, new: Shape) -> str:
    """The letters of the axes after a reshape. One that merges inputs with outputs gets a "?"."""
    if old == new:
        return letters
    before, after = ([*pairwise(accumulate(x, operator.mul, initial=1))] for x in (old, new))
    spans = list(zip(letters, before, strict=True))
    found = ({x for x, (a, b) in spans if max(a, low) < min(b, high)} for low, high in after)
    return "".join("?" if len(own) > 1 else min(own, default="b") for own in found)


def _leaf_layout(link: Arrangement, layout: str) -> str | None:
    """The layout of a tensor's leaf, if it has just one and that holds the same matrices."""
    (leaf, *others), shape = link.leaves.values(), link.layout.unflatten or link.shape
    letters, axes = _reshaped(layout, link.shape, shape), link.layout.axes
    if not others:
        own = _reshaped("".join(letters[k] for k in axes), tuple(shape[k] for k in axes), leaf)
        return own if {"i", "o"} <= {*own} and "?" not in own else None
    return None


def _statistic(link: Arrangement, layout: str) -> Arrangement:
    """The arrangement of NorMuon's means."""
    averaged, own = shorter_side(link.shape, layout), _leaf_layout(link, layout) or ""

    def reduced(shape: Shape, letters: str) -> Shape:
        return tuple(1 if x == averaged else n for n, x in zip(shape, letters, strict=True))

    split = link.layout.unflatten
    split = split and reduced(split, _reshaped(layout, link.shape, split))
    leaves = {path: reduced(shape, own) for path, shape in link.leaves.items()}
    shape = reduced(link.shape, layout)
    return Arrangement(link.names, shape, replace(link.layout, unflatten=split), leaves)


class _Muon(Adapter):
    """Among a group's options, `layouts` is one for all its tensors, in PyTorch's axes."""

    own_options: ClassVar[tuple[str, ...]] = ("layout",)
    step_error = 0.1

    def options(self, group: Group) -> Options:
        options = super().options(group)
        if group.get("use_muon", True):
            return options | {"layouts": group.get("layout")}
        return options | {"layouts": ADAMW, "adam_lr_scale": 1.0}

    def layout(self, link: Link, options: Options) -> str:
        """Unless told otherwise, four axes are a convolution's and any others hold a stack."""
        ndim = len(link.shape)
        usual = "oi..." if ndim == 4 else "b...oi"
        return spelled_out(options["layouts"] or usual, ndim, link.name)

    def needs_layout(self, link: Link, options: Options) -> bool:
        layout = self.layout(link, options)
        return layout != ADAMW and _leaf_layout(link, layout) is None

    def leaf_options(self, links: Sequence[Link], options: Options, stacks: Stacks) -> Options:
        layouts = {}
        for link in links:
            layout = self.layout(link, options)
            for path in map(stacks.whole, link.leaves):
                own = ADAMW if layout == ADAMW else _leaf_layout(link, layout) or ""
                if own != ADAMW and path in stacks:
                    own = f"{own[: stacks[path].axis]}b{own[stacks[path].axis :]}"
                layouts[path] = own
        return {"layouts": layouts}

    def slot_links(self, link: Link, options: Options) -> dict[str, Arrangement]:
        if (layout := self.layout(link, options)) == ADAMW:
            return dict.fromkeys(MOMENTS, link)
        if options.get("normuon_beta") is None:
            return {"momentum_buffer": link}
        return {"momentum_buffer": link, "second_momentum_buffer": _statistic(link, layout)}

    def scalar(self, value: float, param: Tensor, group: Group) -> Any:
        return torch.tensor(value, dtype=torch.float64, device="cpu")


class _Source(_Muon):
    """muon-optimizer counts the steps of AdamW's parameters alone."""

    def counts_steps(self) -> bool:
        return any("step" in entries for entries in self.optimizer.state.values())

    def steps(self, param: Tensor) -> int:
        if "momentum_buffer" not in self.entries(param):
            return super().steps(param)
        return max(int(entries.get("step", 1)) for entries in self.optimizer.state.values())

    def scalar(self, value: float, param: Tensor, group: Group) -> Any:
        return value

    def store(self, param: Tensor, entries: Entries) -> None:
        is_matrix = "momentum_buffer" in entries
        super().store(param, {k: x for k, x in entries.items() if not (is_matrix and k == "step")})


class _Distributed(_Source):
    def problems(self) -> Iterable[str]:
        if not dist.is_initialized() or dist.get_world_size() > 1:
            name = type(self.optimizer).__name__
            yield (
                f"each rank of {name} holds the momentum of its own matrices alone; gather the "
                f"ranks' states into a SingleDevice{name}, and pass that"
            )


class _Timm(_Source):
    """Unless its group says, a parameter's shape decides at its first step whether it is Muon's."""

    own_options = (
        *("algo", "conv_mode", "fallback_lr_scale", "normalize_spatial", "scale_eps", "verbose"),
    )
    scalars = ("step", "use_muon")
    scalar = Adapter.scalar

    def options(self, group: Group) -> Options:
        told = False if group.get("use_fallback") else group.get("use_muon")
        rule, rows = group["adjust_lr_fn"] or None, group["ns_coefficients"]
        if isinstance(rows, str) and rows not in ("original", "quintic"):
            rows = _internals.timm_coefficients(rows)
        return Adapter.options(self, group) | {
            "layouts": None if told is None else "oi..." if told else ADAMW,
            "adjust_lr_fn": "spectral_unclamped" if rule == "rms_to_rms" else rule,
            "ns_coefficients": plain(rows),
            "ns_eps": plain(group["eps"]),
            "clamp_norm": True,
            "adam_lr_scale": plain(group["fallback_lr_scale"]),
        }

    def layout(self, link: Link, options: Options) -> str:
        is_matrix = self._is_matrix(link.tensor, options)
        return spelled_out("oi..." if is_matrix else ADAMW, len(link.shape), link.name)

    def _is_matrix(self, param: Tensor, options: Options) -> bool:
        told = options["layouts"]
        usual = told != ADAMW if told else _internals.timm_takes_for_muon(param)
        return bool(self.entries(param).get("use_muon", usual))

    def problems(self) -> Iterable[str]:
        for index, group in enumerate(self.optimizer.param_groups):
            options, params = self.options(group), [x for x in group["params"] if x.requires_grad]
            matrices = [x for x in params if self._is_matrix(x, options)]
            has_convolutions = any(x.ndim > 2 for x in matrices)
            lacking = {
                "algo='adamuon'": matrices and group["algo"] != "muon",
                "scale_eps=True": matrices and group["scale_eps"],
                "conv_mode='batched'": has_convolutions and group["conv_mode"] == "batched",
                "NAdamW, which nesterov=True selects in place of AdamW": group["nesterov"]
                and len(matrices) < len(params),
            }
            for option in filter(lacking.get, lacking):
                yield f"group {index} of timm's Muon uses {option}, and optax_ext.muon lacks that"

    def store(self, param: Tensor, entries: Entries) -> None:
        chosen = {"use_muon": "momentum_buffer" in entries} if entries else {}
        super().store(param, entries | chosen)


_FIELDS = MOMENTS | {"momentum_buffer": "mu", "second_momentum_buffer": "nu"}

ADAPTERS: dict[str, Adapter] = {
    "torch_ref.Muon": _Muon(muon, _FIELDS, float32_state=True),
    "muon.SingleDeviceMuon": _Source(muon, _FIELDS, uses_count=False),
    "muon.SingleDeviceMuonWithAuxAdam": _Source(muon, _FIELDS),
    "muon.Muon": _Distributed(muon, _FIELDS, uses_count=False),
    "muon.MuonWithAuxAdam": _Distributed(muon, _FIELDS),
    "timm.optim.muon.Muon": _Timm(muon, _FIELDS),
}
