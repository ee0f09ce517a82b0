"""A schedule that is a table. Saved runs name it, so it must stay."""

import base64

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike


class Packed(str):
    """Little-endian float64s in base 64: exact, quick to compare, fit for JSON, short to print."""

    def __repr__(self) -> str:
        values = _unpacked(self)
        return f"<{len(values):,} values, from {values[0]:.6g} to {values[-1]:.6g}>"


def packed(values: np.ndarray) -> Packed:
    return Packed(base64.b64encode(values.astype("<f8").tobytes()).decode())


def _unpacked(text: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text, validate=True), "<f8")


def sampled(values: str, *, first: int = 0) -> optax.Schedule:
    """The values of the steps from `first` on. Outside the table its nearer end holds."""
    table = _unpacked(values)

    def schedule(count: ArrayLike) -> jax.Array:
        index = jnp.clip(jnp.asarray(count) - first, 0, len(table) - 1)
        return jnp.asarray(table, float)[index]

    return schedule
