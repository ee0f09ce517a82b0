"""Which of PyTorch's values have twins, and the first that is not harmless."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ._torch_tape import Operation, Value
from ._trials import COARSE, ROUNDING, Comparison, TorchRun
from ._twins import gap, is_telling, norm

_MOST_FLOOR = 1e-5  # A larger one means that rounding changed which entries are zero.
_CUTTING = (
    "getitem",
    "chunk",
    "split",
    "unbind",
    "narrow",
    "cat",
    "stack",
    "view_as_real",
    "neg",
    "setitem",
)


class Match(NamedTuple):
    """The JAX value that is nearest to a PyTorch value."""

    position: int
    error: float
    tolerance: float

    @property
    def is_twin(self) -> bool:
        return self.error <= self.tolerance


def origin(value: Value) -> Value:
    """Return the value that this one is a rearrangement of."""
    while value.operation and value.operation.rearranges and value.operation.inputs:
        value = value.operation.inputs[0]
    return value


class Blame:
    """The twins of one run, judged at one grain by the floor of a comparison."""

    def __init__(self, comparison: Comparison, grain: float) -> None:
        self.comparison, self.grain, self._taken = comparison, grain, set[int]()
        self._judge(comparison.run)

    def of(self, run: TorchRun) -> "Blame":
        """Judge an edited run in the same way. It may have been watched only from some place on."""
        new = Blame(self.comparison, self.grain)
        new._judge(run)
        start = run.tape.watch.start if run.tape.watch else 0
        earlier = (x for x in self.matches if x.position < start)
        new._taken = {self.matches[x].position for x in earlier if self.has_twin(x)}
        return new

    def _judge(self, run: TorchRun) -> None:
        self.run = run
        self.operations = self.run.tape.operations
        self.by_key = run.values
        self.values = list(self.by_key.values())

    def _matches(self, field: str) -> dict[Value, Match]:
        jax, found = self.comparison.trial.jax, {}
        twins = jax.forward if field == "summary" else jax.backward
        for value in self.values:
            if (summary := getattr(value, field)) is None:
                continue
            tolerance = self.grain * ROUNDING
            position, error = twins.nearest(summary, tolerance)
            if tolerance < error <= self.grain * _MOST_FLOOR:
                both = (
                    x.values.get(value.key) for x in (self.comparison.run, self.comparison.floor)
                )
                one, other = (getattr(each, field, None) for each in both)
                if one is not None and other is not None:
                    tolerance = self.grain * max(min(gap(one, other), _MOST_FLOOR), ROUNDING)
            found[value] = Match(position, error, tolerance)
        return found

    @functools.cached_property
    def matches(self) -> dict[Value, Match]:
        """The nearest JAX value to each forward value that has a fingerprint."""
        return self._matches("summary")

    def has_twin(self, value: Value) -> bool:
        """Whether a value has a twin."""
        return value in self.matches and self.matches[value].is_twin

    @functools.cached_property
    def loss_agrees(self) -> bool:
        """Whether the run reached its loss, and that is JAX's."""
        return not np.isnan(self.run.loss) and self.comparison.loss_agrees(self.grain, self.run)

    @functools.cached_property
    def vouched(self) -> set[Value]:
        """The values that have a telling twin of their own, and all that they were computed from.

        A twin that an earlier value has too proves nothing. `x + 0 * y` has one, whatever y is.
        """
        found, taken = set(), set(self._taken)
        for value, match in self.matches.items():
            if match.is_twin and match.position not in taken:
                taken.add(match.position)
                if value.depends and is_telling(value.summary):
                    found.add(value)
        found.discard(self.run.loss_value)
        by_loss = {self.run.loss_value} if self.loss_agrees else set()
        for operation in reversed(self.operations):
            if found.intersection(operation.outputs):
                found.update(operation.inputs)
            # At the coarse grain the loss is a poor judge, and speaks only for its own terms.
            if by_loss.intersection(operation.outputs):
                if self.grain == COARSE and operation.has_weights:
                    by_loss.difference_update(operation.outputs)
                else:
                    by_loss.update(operation.inputs)
        return {value for value in found | by_loss if value}

    @functools.cached_property
    def _used(self) -> set[Value | None]:
        """What the loss is computed from."""
        used = {self.run.loss_value}
        for operation in reversed(self.operations):
            if used.intersection(operation.outputs):
                used.update(operation.inputs)
        return used

    def is_harmless(self, value: Value) -> bool:
        """Whether a forward value gives no sign of a fault."""
        if self.run.loss_value and value is origin(self.run.loss_value):
            return self.loss_agrees
        is_idle = self.run.loss_value is not None and value not in self._used
        has_numbers = value.depends and value in self.matches and not is_idle
        return not has_numbers or value in self.vouched or self.has_twin(value)

    def suspects(self) -> Iterator[Value]:
        """Yield the forward values that are not harmless, in order."""
        return (value for value in self.values if not self.is_harmless(value))

    @functools.cached_property
    def proven_gradients(self) -> set[object]:
        """The keys of the values and parameters whose gradient is JAX's."""
        run, matches = self.run, self._matches("gradient")
        keys = {value.key for value, match in matches.items() if match.is_twin}
        return keys | {
            x for x in run.gradients if self.comparison.gradient_agrees(x, self.grain, run)
        }

    @functools.cached_property
    def wrong_gradients(self) -> list[Value]:
        """The values whose gradient is not harmless, in the order of the backward pass.

        This mirrors the forward pass: a right gradient speaks for those that it was computed from.
        """
        proven, gradients = self.proven_gradients, self.run.gradients
        largest = max(map(norm, gradients.values()))
        vouched: set[Value] = set()
        wrong: dict[Value, None] = {}
        for operation in self.operations:
            for value in operation.inputs:
                if value.operation is None and value.key in gradients:
                    if value.key not in proven:
                        wrong[value] = None
                    elif norm(gradients[value.key]) > 1e-5 * largest:
                        vouched.add(value)
            for value in operation.outputs:
                is_proven = value.key in proven
                if vouched.intersection(operation.inputs) or (
                    is_proven and is_telling(value.gradient)
                ):
                    vouched.add(value)
                elif value.gradient is not None and not is_proven:
                    wrong[value] = None
        return list(reversed(wrong))

    def consumers(self, value: Value) -> list[Operation]:
        """Return the operations that use a value, or a rearrangement of it."""
        return [each for each in self.operations if value in map(origin, each.inputs)]

    def anchor(self, operation: Operation) -> int:
        """Return the position in JAX of the last twin that an operation was computed from."""
        pending, seen, positions = list(operation.inputs), set(), [0]
        while pending:
            if (value := pending.pop()) in seen or not value.depends or value.is_weight:
                continue
            seen.add(value)
            if self.has_twin(value) and is_telling(value.summary):
                positions.append(self.matches[value].position)
            elif value.operation:
                pending += value.operation.inputs
        return max(positions)

    def numbers(self, operation: Operation) -> list[float]:
        """Return JAX's scalars near an operation. Large ones, such as a base, may lie anywhere."""
        values, anchor = self.comparison.trial.jax.values, self.anchor(operation)
        near = [*values[anchor : anchor + 70], *reversed(values[max(anchor - 30, 0) : anchor])]
        usual = dict.fromkeys(x for value in near for x in value.scalars if np.isfinite(x))
        large = dict.fromkeys(x for value in values for x in value.scalars if 1e3 <= x < 1e8)
        return [*list(usual)[:24], *list(large)[:4]]

    @staticmethod
    def culprit(suspects: list[Operation]) -> Operation:
        """Return the first suspect that computes, since a port often cuts its arrays otherwise."""
        return next((each for each in suspects if each.name not in _CUTTING), suspects[0])

    def jax_line(self, position: int) -> str | None:
        """Return the user's line for a position among JAX's forward values."""
        values = self.comparison.trial.jax.values
        return values[position].site.line if 0 <= position < len(values) else None
