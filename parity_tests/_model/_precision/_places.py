"""Matching PyTorch's activations to JAX's by their summaries, in the precision of training.

The rule is that of `_locate`: the fault is at the first activation with no match, unless a later
match clears it. But these matches are rough, so they clear less.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ._port import Port
from ._programs import SINGLE
from ._record import PrecisionRecord
from ._summaries import summary_errors

_SMALL_TERM = 0.3  # In half precision, a fault in a term with less of a sum's scale may not show.
_NEAR, _SAME_SCALE = 12, 0.1  # Where to look for a wrong counterpart, and how alike it must be.


def _matches(rows: np.ndarray, table: np.ndarray, tolerances: np.ndarray) -> list[list[int]]:
    """Return the rows of the table that are within the tolerance of each, the nearest first."""
    errors = ((summary_errors(x, table) / y).max(-1) for x, y in zip(rows, tolerances, strict=True))
    return [sorted(np.flatnonzero(each <= 1), key=each.__getitem__) for each in errors]


class Places:
    """Which of JAX's activations each of PyTorch's matches. Both are named by their positions."""

    def __init__(
        self, record: PrecisionRecord, port: Port, arrays: list[Any], tolerances: np.ndarray
    ) -> None:
        self._torch, self._is_half = record.activations, port.rounding < SINGLE
        self._scales = record.summaries[:, 0, 0]
        first = next((i for i, x in enumerate(self._torch) if x.uses_params), None)
        run = functools.cache(functools.partial(port.activations, arrays))
        # One side may compute the last position of a sequence, which no loss reads.
        trims = [(0, 0), (1, 0), (0, record.length), (0, 0)] if record.length else [(0, 0)]
        for in_torch, in_jax in trims:
            self._jax, self._table = run(in_jax)
            self._matches = _matches(record.summaries[:, in_torch], self._table, tolerances)
            if first is None or self._matches[first]:
                break
        self._taken = {x for matches in self._matches for x in matches}

    def _reach(self, start: list[int], passes: Callable[[int], bool]) -> list[int]:
        """Return some activations and, in order, those that they are computed from and pass."""
        found, pending = set(start), list(start)
        for position in pending:
            new = [i for i in self._torch[position].inputs if i not in found and passes(i)]
            found.update(new)
            pending += new
        return sorted(found)

    def unmatched_before(self, position: int) -> list[int]:
        """Return the activations from the last matches up to this one."""
        return self._reach([position], lambda i: not self._matches[i])

    def _counterparts(self, position: int) -> Iterator[int]:
        """Yield what JAX computes from an activation's last match, and PyTorch does not."""
        uses_params = self._torch[position].uses_params
        inputs = (i for at in self.unmatched_before(position) for i in self._torch[at].inputs)
        last = [i for i in inputs if self._matches[i] and self._torch[i].uses_params == uses_params]
        reached = set(self._matches[max(last)] if last else ())
        for i, x in enumerate(self._jax):
            if x.inputs & reached or (uses_params and not last):
                reached.add(i)
                if i not in self._taken:
                    yield i

    def _may_hide(self, position: int, operand: int) -> bool:
        """Whether a result in half precision may match though this operand of it is wrong."""
        name, scale = self._torch[position].call.operation, self._scales[operand]
        if name in ("add", "iadd"):
            return bool(scale < _SMALL_TERM * self._scales[position])
        if "softmax" in name or "attention" in name:
            near = itertools.islice(self._counterparts(operand), _NEAR)
            return any(abs(self._table[i, 0] / scale - 1) < _SAME_SCALE for i in near)
        return False

    def _cleared_by(self, position: int) -> set[int]:
        """Return what a match shows to be right. It may come by chance, so it goes a layer back."""
        found, pending = set[int](), [(position, 0)]
        for at, layers in pending:
            for i in self._torch[at].inputs:
                if i in found or self._matches[i] or layers + self._torch[i].is_layer > 1:
                    continue
                if not (self._is_half and self._may_hide(at, i)):
                    found.add(i)
                    pending.append((i, layers + self._torch[i].is_layer))
        return found

    def first_difference(self, *, loss_agrees: bool) -> int | None:
        """Return the first activation that JAX lacks, and that no later match clears."""
        cleared, claimed = set[int](), set[int]()
        for position, matches in enumerate(self._matches):
            if fresh := [x for x in matches if x not in claimed]:
                claimed.add(fresh[0])
                cleared |= self._cleared_by(position)
        layers = [i for i, x in enumerate(self._torch) if x.is_layer]
        # A port may take another route from its last layer to the loss.
        positions = self._reach(layers, lambda _: True) if loss_agrees else range(len(self._torch))
        suspects = (i for i in positions if not self._matches[i] and i not in cleared)
        return next((i for i in suspects if self._torch[i].uses_params), None)

    def jax_line(self, position: int) -> str | None:
        """Return the line of an activation's match, or else that of its likeliest counterpart."""
        found = itertools.chain(self._matches[position], self._counterparts(position))
        return next((self._jax[i].site.line for i in found), None)

    def is_narrow(self, position: int) -> bool:
        """Whether PyTorch has an activation in float32, and JAX only in half precision."""
        found = self._matches[position] or itertools.islice(self._counterparts(position), 1)
        bits = max((self._jax[i].bits for i in found), default=SINGLE)
        return bits < SINGLE <= self._torch[position].bits

    def narrower(self) -> list[int]:
        """Return the activations that match, of which that is so."""
        return [i for i, matches in enumerate(self._matches) if matches and self.is_narrow(i)]
