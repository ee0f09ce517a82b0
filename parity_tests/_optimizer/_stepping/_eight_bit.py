"""Read each side's 8-bit state, and keep its codes equal where only rounding separates them.

A value on the boundary between two codes may get either. That is a tie. The sides would then differ
by a whole code in that weight, later in the scale of its block, and in the end by as much as 8 bits
differ from 32. So ties are settled after each step, and every step begins from equal codes.
"""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import torch

from optax_ext._core import SMALL, UnsignedQuantized, by_path, is_quantized
from optax_ext._packing import unpacked

_CODES_PER_TIE = 1024  # If more than one code in so many differs, it is no accident.

# By the leaf's name, and whether they are signed: Adam's first moment is, and its second is not.
Codes = dict[tuple[str, bool], Any]


def is_torchao(optimizer: Any) -> bool:
    """Whether it is one of torchao's Adams, which compile their step and compute in float32."""
    return any(cls.__module__ == "torchao.optim.adam" for cls in type(optimizer).__mro__)


def torchao_block_sizes(optimizers: list[Any]) -> set[int]:
    """Return the block sizes of those that quantise. torchao's others have an infinite one."""
    return {x.block_size for x in optimizers if is_torchao(x) and np.isfinite(x.block_size)}


def torch_codes(optimizers: list[Any], params: Mapping[str, torch.Tensor]) -> Codes:
    """Return the codes in torchao's state."""
    return {
        (name, moment.signed): moment.codes
        for optimizer in filter(is_torchao, optimizers)
        for name, param in params.items()
        for moment in optimizer.state.get(param, {}).values()
        if type(moment).__name__ == "OptimState8bit"
    }


def optax_codes(state: Any) -> Codes:
    """Return each leaf's first signed and first unsigned codes."""
    codes: Codes = {}
    for node in filter(is_quantized, jax.tree.leaves(state, is_quantized)):
        for name, leaf in by_path(unpacked(node.codes)).items():
            if leaf.dtype == np.uint8:
                codes.setdefault((name, not isinstance(node, UnsignedQuantized)), leaf)
    return codes


def settle_ties(in_torch: Codes, in_optax: Codes) -> None:
    """Give PyTorch the codes of Optax, in each array where a very few differ and by only one."""
    for key in in_torch.keys() & in_optax.keys():
        _, is_signed = key
        codes, wanted = in_torch[key].cpu().numpy().astype(int), np.array(in_optax[key])
        # Without like_torchao, Optax never rounds a second moment to zero. That is not a tie.
        only_torch_has_zeros = not is_signed and wanted.all() and not codes.all()
        if codes.shape == wanted.shape and not only_torch_has_zeros:
            apart = np.abs(codes - wanted)
            if apart.max() == 1 and apart.sum() <= apart.size // _CODES_PER_TIE:
                in_torch[key].copy_(torch.from_numpy(wanted))


def too_small_to_quantize(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the shape, with its axes divided by 3 as often as that takes."""
    while np.prod(shape) >= SMALL:
        shape = tuple(-(-size // 3) for size in shape)
    return shape
