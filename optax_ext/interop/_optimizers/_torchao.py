"""The Adam and AdamW of torchao, whose state may be in 8 bits.

torchao keeps a quantised slot as one tensor of a class of its own. Here it is two slots, such as
`exp_avg` for the codes and `exp_avg.scale` for the scales, so that both are copied as they are.
"""

import functools
import math
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor

from optax_ext import torch_optim
from optax_ext._core import BLOCK, EIGHT_BIT, SMALL, decode, scales_shape
from optax_ext._mapping import Arrangement, Shape
from optax_ext._runs._arrangement import unchanged
from optax_ext._torchao import is_quantized_by_torchao

from .._arrays import as_numpy
from .._links import Link
from .._optax_fields import SCALES
from ._adapter import Adapter, Entries, Group, Options, Slot
from ._torch_optim import MOMENTS

_SCALE = ".scale"
_SIGNED = "exp_avg"
_FIELDS = MOMENTS | {key + _SCALE: field + SCALES for key, field in MOMENTS.items()}
_INSTEAD = (
    "of the optimizers with low-bit state, torchao's AdamW8bit and Adam8bit can be moved. To go on "
    "without this one's state, pass optimizer=None and train with state_dtype='8bit'"
)
# What to say of a class that has no adapter, by the package that it comes from.
REMEDIES = dict.fromkeys(("bitsandbytes", "torchao"), _INSTEAD)


class _Adam(Adapter):
    """Its arithmetic is float32 whatever the dtypes are, and its plain state is as they are."""

    rounding = 5e-4  # Of bias corrections in float32, for a β₂ of up to 0.9999.
    weight_rounding = torch.finfo(torch.float32).eps

    def options(self, group: Group) -> Options:
        has_codes = self.optimizer.block_size == BLOCK
        return super().options(group) | ({"like_torchao": True} if has_codes else {})

    def faults(self) -> Iterable[str]:
        optimizer, dtypes = self.optimizer, self._dtypes()
        if optimizer.block_size not in (BLOCK, math.inf):
            yield (
                f"block_size must be {BLOCK}, as it is for state_dtype='8bit', got "
                f"{optimizer.block_size!r}"
            )
        elif optimizer.block_size == BLOCK:
            if any(group["amsgrad"] for group in optimizer.param_groups):
                yield "torchao cannot take a step with amsgrad on 8-bit state; turn amsgrad off"
            if not all(_has_our_table(_zeros(key, (BLOCK,), "cpu"), key) for key in MOMENTS):
                yield "this release of torchao gives its codes other values than state_dtype='8bit'"
        if torch.float64 in dtypes:
            yield (
                "torchao rounds float64 parameters to float32 at every step, and Optax would not; "
                "call model.float()"
            )
        if self.rounds_at_random() and torch.float16 in dtypes:
            yield "stochastic_rounding refuses float16 parameters; make them bfloat16 or float32"

    def _dtypes(self) -> set[torch.dtype]:
        params = (x for group in self.optimizer.param_groups for x in group["params"])
        return {x.dtype for x in params if x.requires_grad}

    def rounds_at_random(self) -> bool:
        return bool(self.optimizer.bf16_stochastic_round) and torch.bfloat16 in self._dtypes()

    def quantizes(self, link: Arrangement) -> bool:
        return self.optimizer.block_size == BLOCK and is_quantized_by_torchao(link.size)

    def state_dtype(self, link: Link) -> str | None:
        """A small float32 tensor has the same state either way, so it needs no group of its own."""
        usual = super().state_dtype(link)
        is_alike = self.optimizer.block_size == BLOCK and link.size < SMALL and usual is None
        return EIGHT_BIT if is_alike or self.quantizes(link) else usual

    def is_per_tensor(self, options: Options) -> bool:
        return options.get("state_dtype") == EIGHT_BIT

    def needs_layout(self, link: Link, options: Options) -> bool:
        return self.quantizes(link) and not link.keeps_order

    def state_faults(self, link: Link) -> Iterable[str]:
        """torchao goes on with whatever state it has been given."""
        for key, value in super().entries(link.tensor).items():
            if key in MOMENTS and _is_coded(value) != self.quantizes(link):
                found = "8-bit" if _is_coded(value) else "not 8-bit"
                yield (
                    f"{key} of {link.name} is {found}, unlike the state that this optimizer makes; "
                    "load a state_dict into the class that saved it"
                )
            elif _is_coded(value) and value.block_size != BLOCK:
                yield f"{key} of {link.name} has blocks of {value.block_size}, not of {BLOCK}"
            elif _is_coded(value) and not _has_our_table(value, key):
                yield f"{key} of {link.name} has a qmap other than that of state_dtype='8bit'"

    def entries(self, param: Tensor) -> Entries:
        entries = super().entries(param)
        for key in [key for key, value in entries.items() if _is_coded(value)]:
            entries |= {key: entries[key].codes, key + _SCALE: entries[key].scale}
        return entries

    def store(self, param: Tensor, entries: Entries) -> None:
        entries = dict(entries)
        for key in [key for key in MOMENTS if key + _SCALE in entries]:
            slot = _zeros(key, param.shape, param.device, param.dtype)
            slot.codes.copy_(entries[key])
            slot.scale.copy_(entries.pop(key + _SCALE))
            entries[key] = slot
        super().store(param, entries)

    def slots(self, link: Link, group: Group) -> list[Slot]:
        if not self.quantizes(link):
            return [slot for slot in super().slots(link, group) if _SCALE not in slot.key]
        path, leaf = next(iter(link.leaves.items()))
        shape = scales_shape(leaf)
        scales = Arrangement(link.names, shape, unchanged(len(shape)), {path: shape})
        return [
            Slot(key, torch.uint8, field, link)
            if key in MOMENTS
            else Slot(key, torch.float32, field, scales)
            for key, field in _FIELDS.items()
        ]

    def unpacked(self, key: str, value: Tensor, shape: Shape) -> Tensor:
        is_scales = _SCALE in key and value.numel() == math.prod(shape)
        return value.reshape(shape) if is_scales else value

    def packed(self, key: str, value: Tensor) -> Tensor:
        return value.ravel() if _SCALE in key else value


def _is_coded(value: Any) -> bool:
    return type(value).__name__ == "OptimState8bit"


def _zeros(key: str, shape: Shape, device: Any, dtype: torch.dtype = torch.float32) -> Any:
    from torchao.optim.subclass_8bit import OptimState8bit

    # The dtype is only what it appears to be. Older torchao has no such argument, and ignores it.
    return OptimState8bit.zeros(shape, key == _SIGNED, BLOCK, device).to(dtype)


def _has_our_table(slot: Any, key: str) -> bool:
    """Ours is computed and torchao's is looked up, so they may be a few roundings apart."""
    theirs, ours = as_numpy(slot.qmap), _table(key == _SIGNED)
    return theirs.shape == ours.shape and np.allclose(theirs, ours, rtol=1e-6, atol=0)


@functools.cache
def _table(signed: bool) -> np.ndarray:
    return np.asarray(jax.jit(decode, static_argnums=1)(np.arange(256, dtype=np.uint8), signed))


_WITH_MAXIMUM = _FIELDS | {"max_exp_avg_sq": "nu_max"}

ADAPTERS: dict[str, Adapter] = {
    "torchao.optim.Adam8bit": _Adam(torch_optim.adam, _WITH_MAXIMUM),
    "torchao.optim.AdamW8bit": _Adam(torch_optim.adamw, _WITH_MAXIMUM),
    "torchao.optim._AdamW": _Adam(torch_optim.adamw, _WITH_MAXIMUM),
}
