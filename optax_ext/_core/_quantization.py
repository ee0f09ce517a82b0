"""State in 8 bits: a code for each entry, and a scale for each block. This is a stored format."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from ._blocks import block_max, fits, scales_shape, spread
from ._codes import decode, encode
from ._leaves import PyTree, placeholder, restore, state_like, tree_of, zeros_like
from ._options import float_dtype

EIGHT_BIT = "8bit"
SMALL = 4096  # A leaf of fewer entries is not quantised.
_TINY = np.finfo(np.float32).tiny


class Quantized(NamedTuple):
    """Stands in a state, under `state_dtype="8bit"`, where a tree like the parameters would.

    Attributes:
        codes: A tree like the parameters. A leaf of 4,096 entries or more has a uint8 code for
            each entry. A smaller one has its values, unrounded.
        scales: A tree with the largest magnitude in each block of 256 entries, in float32. A
            leaf that is not quantised has a scalar placeholder.
    """

    codes: PyTree
    scales: PyTree


class UnsignedQuantized(Quantized):
    """A `Quantized` whose values are never negative, so that its codes are twice as fine."""

    __slots__ = ()


def is_quantized(node: Any) -> bool:
    return isinstance(node, Quantized)


class Storage(NamedTuple):
    """What an option such as `state_dtype` asks for. It makes trees of zero state."""

    dtype: np.dtype | None  # Of the leaves that are not quantised. None is that of arithmetic.
    eight_bit: bool = False

    @classmethod
    def of(cls, value: DTypeLike | None, name: str = "state_dtype") -> "Storage":
        """The checked option."""
        if isinstance(value, str) and value == EIGHT_BIT:
            return cls(None, eight_bit=True)
        return cls(float_dtype(name, value, also=EIGHT_BIT))

    def signed(self, params: PyTree) -> PyTree:
        """Zero state for every parameter."""
        return self._zeros(Quantized, params, lambda _: True)

    def unsigned(
        self, params: PyTree, only: Callable[[jax.Array], bool] = lambda _: True
    ) -> PyTree:
        """Zero state that never turns negative. A leaf that `only` rejects gets a placeholder."""
        return self._zeros(UnsignedQuantized, params, only)

    def _zeros(self, kind: type[Quantized], params: PyTree, only: Callable[[Any], bool]) -> PyTree:
        def is_coded(p: jax.Array) -> bool:
            return self.eight_bit and p.size >= SMALL and only(p)

        def values(p: jax.Array) -> jax.Array:
            if is_coded(p):
                return zeros_like(p, jnp.uint8)  # Any code is zero at a scale of zero.
            return zeros_like(p, self.dtype) if only(p) else placeholder()

        def scales(p: jax.Array) -> jax.Array:
            if is_coded(p):  # Computed, so that they are sharded as a step will leave them.
                return zeros_like(block_max(p, scales_shape(p.shape)), jnp.float32)
            return placeholder()

        tree = state_like(values, params)
        return kind(tree, state_like(scales, params)) if self.eight_bit else tree


def _pairs(slot: Quantized) -> list[tuple[jax.Array, jax.Array]]:
    pairs = list(zip(jax.tree.leaves(slot.codes), jax.tree.leaves(slot.scales), strict=True))
    for codes, scales in pairs:
        if codes.dtype == jnp.uint8 and not fits(scales.shape, codes.shape):
            raise ValueError(
                f"8-bit codes of shape {codes.shape} need scales of shape "
                f"{scales_shape(codes.shape)}, got {scales.shape}. Under shard_map, make the "
                "state inside it, and shard each leaf's scales as its codes are."
            )
    return pairs


def dequantize(slot: PyTree) -> PyTree:
    """The values of a `Quantized`, in the tree of its codes. Any other tree is returned as is."""
    if not is_quantized(slot):
        return slot
    signed = not isinstance(slot, UnsignedQuantized)
    values = (_values(x, s, signed) if x.dtype == jnp.uint8 else x for x, s in _pairs(slot))
    return tree_of(values, slot.codes)


def quantize(values: PyTree, like: PyTree, like_torchao: bool = False) -> PyTree:
    """The leaves of `values`, stored as `like` is, whether that is a `Quantized` or a plain tree.

    torchao's scales are at least 1e-12, which would erase Prodigy's first moments. It also lets a
    second moment round to zero, and a step divides by that. `like_torchao` does the same.
    """
    if not is_quantized(like):
        return restore(values, like)
    signed = not isinstance(like, UnsignedQuantized)
    new = [
        _coded(x, scales.shape, signed, like_torchao) if codes.dtype == jnp.uint8 else (x, scales)
        for x, (codes, scales) in zip(jax.tree.leaves(values), _pairs(like), strict=True)
    ]
    return restore(([codes for codes, _ in new], [scales for _, scales in new]), like)


@partial(jax.jit, static_argnums=2)  # It is then traced once for all the leaves of a shape.
def _values(codes: jax.Array, scales: jax.Array, signed: bool) -> jax.Array:
    return decode(codes, signed) * spread(scales, codes)


@partial(jax.jit, static_argnums=(1, 2, 3))
def _coded(
    x: jax.Array, shape: tuple[int, ...], signed: bool, like_torchao: bool
) -> tuple[jax.Array, jax.Array]:
    x = x.astype(jnp.float32)
    # A square that overflowed would otherwise turn its whole block into NaN.
    least = 1e-12 if like_torchao else _TINY
    scales = jnp.clip(block_max(jnp.abs(x) if signed else x, shape), least, 1 / _TINY)
    codes = encode(x * spread(1 / scales, x), signed)  # A CPU would store a quotient.
    if not (signed or like_torchao):
        codes = jnp.maximum(codes, (x > 0).astype(codes.dtype))
    return codes, scales
