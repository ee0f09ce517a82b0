"""The weights of a recording's trials, which both machines make alike, one tensor at a time."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from optax_ext._mapping import TensorSpec

from .._runs import WeightSet, uniform

_BFLOAT16 = np.int64(-(2**45))  # The bits of a float64 that a bfloat16 has too.


def description_of(values: np.ndarray) -> dict[str, Any]:
    """Return all that is kept of a tensor whose values are to be drawn."""
    if not values.size:
        return {"mean": 0.0, "std": 0.0}
    values = values.astype(np.promote_types(values.dtype, np.float32), copy=False)
    mean, std = float(values.mean()), float(values.std())
    if values.min() > 0 or values.max() < 0:  # The draw keeps its sign, as a variance must.
        std = min(std, abs(mean) / 2)
    found: dict[str, Any] = {"mean": float(f"{mean:.2g}"), "std": float(f"{std:.2g}")}
    # A row for padding, or a pruned filter, can hide a fault or show one.
    if std and (rows := np.flatnonzero(~values.reshape(len(values), -1).any(1))).size:
        found["zero_rows"] = rows
    return found


class Weights:
    """Makes the values of the tensors that have an entry.

    An entry holds the tensor's `values`, or else its `description_of`. If it is `varied`, the
    trials add noise to it, but not to its `padding_row`.
    """

    def __init__(self, seed: int, entries: Mapping[str, Mapping[str, Any]]) -> None:
        self.seed, self.entries = seed, entries

    def _draw(self, purpose: str, x: TensorSpec) -> np.ndarray:
        return uniform(f"{self.seed} {purpose} {x.first_name}", x.size).reshape(x.shape)

    def _given(self, x: TensorSpec) -> np.ndarray:
        entry = self.entries[x.first_name]
        if "values" in entry:
            return entry["values"].astype(float if "float" in x.dtype else entry["values"].dtype)
        # Random weights as large as trained ones can make a deep model chaotic.
        sizes = [size for size in x.shape if size > 1]
        std = min(entry["std"], 1 / math.sqrt(math.prod(sizes[1:])))
        values = self._draw("weights", x)
        values *= math.sqrt(3) * std
        values += entry["mean"]
        values.view(np.int64)[...] &= _BFLOAT16  # So a model in half precision holds them exactly.
        if "zero_rows" in entry:
            values[entry["zero_rows"]] = 0
        return values

    def values(self, x: TensorSpec, weights: WeightSet) -> np.ndarray:
        """Return a tensor in one set of weights. Floats are in float64."""
        entry, given = self.entries[x.first_name], self._given(x)
        if not weights.noise or not entry.get("varied"):
            return given
        values = self._draw("noise", x)
        if x.is_buffer:
            return np.asarray(weights.statistic(given, (values + 1) / 2))
        most, scale = weights.factors(x.shape)
        values *= most
        values += given
        values *= scale
        if (row := entry.get("padding_row")) is not None:
            values[row] = given[row]
        return values
