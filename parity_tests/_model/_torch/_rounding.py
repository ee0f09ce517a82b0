"""Putting float32's rounding errors into a float64 run, to measure what they change."""

import numpy as np
import torch
from torch import Tensor


def rounded(x: Tensor, bits: int) -> Tensor:
    """Round the significand to `bits` bits. The result has the gradient of `x`."""
    integer, stored = (torch.int64, 52) if x.dtype == torch.float64 else (torch.int32, 23)
    half = 2 ** (stored - bits)
    result = ((x.detach().contiguous().view(integer) + half) & -2 * half).view(x.dtype)
    return x + (result - x.detach()).nan_to_num(0, 0, 0)


def with_angle_error(table: Tensor, bits: int) -> Tensor:
    """Add noise to what looks like a table of sines and cosines, with one row per position.

    A port may compute the table from float32 angles, whose error grows with the position.
    """
    shape = table.squeeze().shape
    if len(shape) < 2 or not table.numel() or table.abs().max() > 1 or not table.frac().any():
        return table
    rows = np.arange(shape[0]).reshape(-1, *[1] * (len(shape) - 1))
    noise = 2.0 ** -(bits + 3) * rows * np.random.default_rng(bits).uniform(-1, 1, shape)
    return table + torch.from_numpy(noise).to(table).view_as(table) * (table.frac() != 0)


def round_in_place(result: Tensor, inputs: list[Tensor], bits: int, *, is_activation: bool) -> None:
    """Round a result, unless it shares memory with an input, which might be a weight or a batch."""
    address = result.untyped_storage().data_ptr()
    # An activation that is changed in place is its own input, and is safe to round.
    others = [
        x for x in inputs if x.layout == torch.strided and not (is_activation and x is result)
    ]
    is_shared = any(x.untyped_storage().data_ptr() == address for x in others)
    if inputs and not is_shared and 0 not in result.stride():
        result.data.copy_(rounded(result.data, bits))
