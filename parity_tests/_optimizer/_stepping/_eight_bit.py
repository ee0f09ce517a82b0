"""What each side keeps in 8 bits, and keeping their codes together where rounding may part them.

A value on the boundary between two codes may get either. The two runs would then differ by a
whole code in that weight, later in the scale of its block, and in the end by as much as 8 bits do
from 32. So after each step such a tie is settled, and every step begins from equal codes.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
import torch

from optax_ext._paths import by_path
from optax_ext._quantization import SMALL, UnsignedQuantized, is_quantized
from optax_ext._repacking import unpacked

from .._judge import epsilon

_TIES = 1024  # At most one code in so many is taken for a tie.


class Coded(NamedTuple):
    """One quantised slot of one leaf."""

    codes: Any
    scales: Any


Slots = dict[tuple[str, bool], Coded]  # By the leaf's name, and whether the codes are signed.


def is_torchaos(optimizer: Any) -> bool:
    """Whether it is one of torchao's Adams, which compile their step and compute in float32."""
    return any(cls.__module__ == "torchao.optim.adam" for cls in type(optimizer).__mro__)


def float32_error(optimizers: list[Any]) -> float:
    """The share of a step that torchao's float32 may get wrong, most of it in 1 − βⁿ."""
    groups = [group for each in optimizers if is_torchaos(each) for group in each.param_groups]
    return max((epsilon("float32") * (16 + 1 / (1 - max(g["betas"]))) for g in groups), default=0.0)


def has_eight_bits(optimizers: list[Any], optax_state: Any) -> bool:
    """Whether either side would quantise a leaf that is large enough."""
    in_torch = any(is_torchaos(each) and np.isfinite(each.block_size) for each in optimizers)
    return in_torch or any(map(is_quantized, jax.tree.leaves(optax_state, is_quantized)))


def torch_slots(optimizers: list[Any], params: Mapping[str, torch.Tensor]) -> Slots:
    """torchao's 8-bit slots."""
    return {
        (name, slot.signed): Coded(slot.codes, slot.scale)
        for optimizer in filter(is_torchaos, optimizers)
        for name, param in params.items()
        for slot in optimizer.state.get(param, {}).values()
        if type(slot).__name__ == "OptimState8bit"
    }


def optax_slots(state: Any) -> Slots:
    """The first signed and the first unsigned 8-bit slot of each leaf."""
    slots: Slots = {}
    for node in filter(is_quantized, jax.tree.leaves(state, is_quantized)):
        codes, scales = (by_path(unpacked(tree)) for tree in node)
        signed = not isinstance(node, UnsignedQuantized)
        for name in (name for name, leaf in codes.items() if leaf.dtype == np.uint8):
            slots.setdefault((name, signed), Coded(codes[name], scales[name]))
    return slots


def settle_ties(theirs: Slots, ours: Slots) -> None:
    """Give PyTorch Optax's codes, in each slot where a very few differ and by only one."""
    for key in theirs.keys() & ours.keys():
        codes, wanted = theirs[key].codes, np.array(ours[key].codes)
        if codes.shape == wanted.shape:
            gaps = np.abs(codes.cpu().numpy().astype(int) - wanted)
            if gaps.max() == 1 and gaps.sum() <= gaps.size // _TIES:
                codes.copy_(torch.from_numpy(wanted))


def too_small_to_quantize(shapes: Mapping[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
    """The same leaves, with the large ones cut down until only the formulas are left to differ."""

    def cut(shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape if np.prod(shape) < SMALL else cut(tuple(-(-size // 3) for size in shape))

    return {name: cut(shape) for name, shape in shapes.items()}
