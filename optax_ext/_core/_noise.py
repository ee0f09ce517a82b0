"""Random bits that cost a few integer operations, and fuse into the kernel that uses them.

They are hashes, so they depend neither on the devices nor on JAX's settings. A resumed run relies
on them: they must never change.
"""

import hashlib
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# Two uint32 scalars, which any checkpointer can save and no sharding rule will try to divide.
Key = tuple[jax.Array, jax.Array]


def step_coefficients(count: jax.Array) -> list[jax.Array]:
    """The three odd numbers that `noise_from_values` uses in the step of this number."""
    x = 3 * count.astype(np.uint32) + np.arange(3, dtype=np.uint32)
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)  # MurmurHash3's finalizer.
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return list((x ^ (x >> 16)) | 1)


def noise_from_values(coefficients: list[jax.Array], g: jax.Array, p: jax.Array) -> jax.Array:
    """A uint32 for each weight, from its bits and its gradient's. Only the high bits are random.

    This is multiply-shift hashing with new coefficients in each step. It needs no key, and no
    position, so `torch_ref` draws the same bits for a weight in any layout.
    """
    a, b, c = coefficients
    g, p = (lax.bitcast_convert_type(x.astype(np.float32), np.uint32) for x in (g, p))
    return a + b * g + c * p


class Stream(NamedTuple):
    """The source of one array's bits in one step: a hash of a key, its name and each position."""

    key: Key
    salt: tuple[np.uint32, ...]

    @classmethod
    def named(cls, key: Key, name: str) -> "Stream":
        digest = hashlib.sha256(name.encode()).digest()
        return cls(key, tuple(np.frombuffer(digest, "<u4", count=2)))

    def bits(self, shape: tuple[int, ...]) -> jax.Array:
        """A uint32 for each entry. The high bits are the best mixed."""
        x = jnp.zeros(shape, np.uint32)
        for axis in range(len(shape)):
            stride = np.uint32(math.prod(shape[axis + 1 :]) % 2**32)
            x += lax.broadcasted_iota(np.uint32, shape, axis) * stride
        # Each line is a bijection, so a uniform key makes every entry exactly uniform. The odd
        # factors are 2³² over the golden ratio, and those of MurmurHash3's finalizer.
        x = ((x ^ self.salt[0]) + self.key[0]) * np.uint32(0x9E3779B9)
        x = ((x ^ (x >> 16) ^ self.key[1]) + self.salt[1]) * np.uint32(0x85EBCA6B)
        return (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)


def key_words(name: str, key: Any) -> jax.Array | np.ndarray:
    """The data of one JAX key, typed or raw."""
    typed = hasattr(key, "dtype") and jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    words = jax.random.key_data(key) if typed else key
    if getattr(words, "dtype", None) != np.uint32 or words.shape not in ((2,), (4,)):
        raise TypeError(f"{name} must be one JAX key, such as jax.random.key(0), got {key!r}")
    return words


def first_key(words: jax.Array | np.ndarray) -> Key:
    """The key that the data of a JAX key leads to, in buffers of its own."""
    key = jnp.zeros((), np.uint32), jnp.zeros((), np.uint32)
    for k in range(len(words)):
        key = next_key(key, words[k])
    return key


def next_key(key: Key, data: jax.Array | int = 0) -> Key:
    """Unlike `split`, `fold_in` does not depend on `jax_threefry_partitionable`."""
    typed = jax.random.wrap_key_data(jnp.stack(key), impl="threefry2x32")
    first, second = jax.random.key_data(jax.random.fold_in(typed, data))
    return first, second
