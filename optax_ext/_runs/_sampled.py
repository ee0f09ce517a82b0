"""A schedule that is a table of values."""

import base64

import jax.numpy as jnp
import numpy as np
import optax


class EncodedTable(str):
    """Little-endian float64s in base 64: exact, quick to compare, fit for JSON, short to print."""

    @classmethod
    def of(cls, values: np.ndarray) -> "EncodedTable":
        return cls(base64.b64encode(values.astype("<f8").tobytes()).decode())

    def decode(self) -> np.ndarray:
        return np.frombuffer(base64.b64decode(self, validate=True), "<f8")

    def __repr__(self) -> str:
        values = self.decode()
        return f"<{len(values):,} values, from {values[0]:.6g} to {values[-1]:.6g}>"


def sampled(values: str, *, first: int = 0) -> optax.Schedule:
    """A schedule that is a table of the steps from `first` on. Outside it, its nearer end holds."""
    table = EncodedTable(values).decode()
    return lambda count: jnp.asarray(table, float)[jnp.clip(count - first, 0, len(table) - 1)]
