"""The 8-bit codes of Dettmers et al. 2022, arXiv:2110.02861, numbered as torchao numbers them.

The range from 1e-7 to 1 has seven decades. Each is cut into equal parts, twice as many as the one
below it, and a code stands for the middle of a part. Two more codes stand for 0 and 1. A signed
code spends one bit on its sign, so it has half as many parts, and there is no code for −1.

The values are computed, not looked up, since a TPU takes long to index by a whole array.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

_DECADES = 7
_ZERO = 127  # Among the signed codes.


def _decades(signed: bool) -> list[tuple[float, float, float]]:
    """For each decade, upwards: the rank of its first part, that part's middle, and its width.

    A rank counts the parts from zero, whatever the sign.
    """
    rows = []
    for k in range(_DECADES):
        parts, low = 2 ** (k + (not signed)), 10.0 ** (k - _DECADES)
        width = 9 * low / parts
        rows.append((float(parts - (not signed)), low + width / 2, width))
    return rows


def _last_reached(x: jax.Array, starts: list[float], values: Sequence[float]) -> jax.Array:
    """The value that goes with the last start that x has reached, or else the first."""
    found = jnp.full_like(x, values[0])
    for start, value in zip(starts[1:], values[1:], strict=True):
        found = jnp.where(x >= start, np.float32(value), found)
    return found


def decode(codes: jax.Array, signed: bool) -> jax.Array:
    """The float32 value of each code."""
    offset = codes.astype(jnp.float32) - (_ZERO if signed else 0)
    rank, decades = jnp.abs(offset), _decades(signed)
    firsts = [first for first, _, _ in decades]
    # In eighteenths of a part each value is a whole number, so every compiler rounds it alike.
    origins = [round(18 * (middle / width - first)) for first, middle, width in decades]
    unit = _last_reached(rank, firsts, [width / 18 for _, _, width in decades])
    size = (_last_reached(rank, firsts, origins) + 18 * rank) * unit
    return jnp.where(codes == 255, 1, jnp.sign(offset) * size)


def encode(x: jax.Array, signed: bool) -> jax.Array:
    """The nearest code to each float32 value in [−1, 1]."""
    size, decades = jnp.abs(x), _decades(signed)
    firsts = [first for first, _, _ in decades]
    # A decade begins halfway between its first value and the last value of the one below.
    lasts = [0.0, *(10.0 ** (k + 1 - _DECADES) - w / 2 for k, (_, _, w) in enumerate(decades))]
    starts = [(last + middle) / 2 for last, (_, middle, _) in zip(lasts, decades, strict=False)]
    origin = _last_reached(size, starts, [middle for _, middle, _ in decades])
    density = _last_reached(size, starts, [1 / width for _, _, width in decades])
    first = _last_reached(size, starts, firsts)
    within = jnp.clip(jnp.floor((size - origin) * density + 0.5), 0, first - int(signed))
    rank = jnp.where(size >= starts[0], first + within, 0)
    codes = _ZERO + jnp.where(x < 0, -rank, rank) if signed else rank
    return jnp.where(x >= (lasts[-1] + 1) / 2, 255, codes).astype(jnp.uint8)
