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
from optax_ext._runs import Arrangement, Shape
from optax_ext._torchao import is_quantized_by_torchao

from .._arrays import as_numpy
from .._links import Link
from .._optax_fields import SCALES
from ._adapter import Adapter, Entries, Group, Options, Slot
from ._torch_optim import ADAM, MOMENTS, trained_dtypes

_SCALE = ".scale"
_SIGNED = "exp_avg"
_FIELDS = ADAM | {key + _SCALE: field + SCALES for key, field in MOMENTS.items()}
_INSTEAD = (
    "of the optimizers with low-bit state, torchao's AdamW8bit and Adam8bit can be moved. To go on "
    "without this one's state, pass optimizer=None and train with state_dtype='8bit'"
)
# What to say of a class that has no adapter, by the package that it comes from.
REMEDIES = dict.fromkeys(("bitsandbytes", "torchao"), _INSTEAD)


class _Adam(Adapter):
    """It always computes in float32. State that is not quantised has its parameter's dtype."""

    flat_slots = tuple(key + _SCALE for key in MOMENTS)
    step_error = 5e-4  # Of bias corrections in float32, for a β₂ of up to 0.9999.
    weight_error = torch.finfo(torch.float32).eps

    def options(self, group: Group) -> Options:
        has_codes = self.optimizer.block_size == BLOCK
        return super().options(group) | ({"like_torchao": True} if has_codes else {})

    def problems(self) -> Iterable[str]:
        optimizer, dtypes = self.optimizer, trained_dtypes(*self.optimizer.param_groups)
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

    def rounds_at_random(self) -> bool:
        dtypes = trained_dtypes(*self.optimizer.param_groups)
        return bool(self.optimizer.bf16_stochastic_round) and torch.bfloat16 in dtypes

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

    def state_problems(self, link: Link) -> Iterable[str]:
        """torchao does not check that a loaded state is of the kind that it would make."""
        for key, value in super().entries(link.tensor).items():
            if key in MOMENTS and _is_8_bit(value) != self.quantizes(link):
                found = "8-bit" if _is_8_bit(value) else "not 8-bit"
                yield (
                    f"{key} of {link.name} is {found}, unlike the state that this optimizer makes; "
                    "load a state_dict into the class that saved it"
                )
            elif _is_8_bit(value) and value.block_size != BLOCK:
                yield f"{key} of {link.name} has blocks of {value.block_size}, not of {BLOCK}"
            elif _is_8_bit(value) and not _has_our_table(value, key):
                yield f"{key} of {link.name} has a qmap other than that of state_dtype='8bit'"

    def entries(self, param: Tensor) -> Entries:
        entries = super().entries(param)
        for key in [key for key, value in entries.items() if _is_8_bit(value)]:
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
        scales = link.as_is(path).resized(scales_shape(leaf))
        codes = [Slot(key, torch.uint8, field, link) for key, field in MOMENTS.items()]
        return codes + [Slot(key, torch.float32, _FIELDS[key], scales) for key in self.flat_slots]


def _is_8_bit(value: Any) -> bool:
    return type(value).__name__ == "OptimState8bit"


def _zeros(key: str, shape: Shape, device: Any, dtype: torch.dtype = torch.float32) -> Any:
    from torchao.optim.subclass_8bit import OptimState8bit

    # `to` sets only the dtype that the tensor reports. Older torchao's `zeros` takes no dtype.
    return OptimState8bit.zeros(shape, key == _SIGNED, BLOCK, device).to(dtype)


def _has_our_table(slot: Any, key: str) -> bool:
    """Ours is computed and torchao's is looked up, so they may be a few roundings apart."""
    theirs, ours = as_numpy(slot.qmap), _table(key == _SIGNED)
    return theirs.shape == ours.shape and np.allclose(theirs, ours, rtol=1e-6, atol=0)


@functools.cache
def _table(signed: bool) -> np.ndarray:
    return np.asarray(jax.jit(decode, static_argnums=1)(np.arange(256, dtype=np.uint8), signed))


ADAPTERS: dict[str, Adapter] = {
    "torchao.optim.Adam8bit": _Adam(torch_optim.adam, _FIELDS),
    "torchao.optim.AdamW8bit": _Adam(torch_optim.adamw, _FIELDS),
    "torchao.optim._AdamW": _Adam(torch_optim.adamw, _FIELDS),
}
