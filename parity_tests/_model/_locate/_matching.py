"""Matching each PyTorch activation to a JAX one, and finding the suspects."""

import functools
import math
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from typing import NamedTuple

from .._runs import (
    LOOSE,
    UNIT_ROUNDOFF,
    WHOLE_RUN,
    Comparison,
    Edit,
    EditedRunError,
    Edits,
    Operation,
    TorchRun,
    TorchTrial,
    Value,
    is_nontrivial,
    norm,
    with_edits,
)

_MAX_ROUNDING_ERROR = 1e-5  # A larger one means that rounding changed which entries are zero.
_SLICING = re.compile("[gs]etitem|chunk|split|unbind|narrow|cat|stack|view_as_real|neg")


class Nearest(NamedTuple):
    """The JAX activation whose fingerprint is nearest to that of a PyTorch one."""

    jax_position: int
    error: float
    is_match: bool  # Whether the error is within the tolerance.


def first_arithmetic(operations: list[Operation]) -> Operation:
    """Skip operations that only slice and join, since a right port often does that otherwise."""
    return next((each for each in operations if not _SLICING.fullmatch(each.name)), operations[0])


def ancestors(
    values: Iterable[Value | None], stop_at: Callable[[Value], bool] = lambda _: False
) -> list[Value]:
    """Return these values and what they are computed from, the nearest first, up to `stop_at`."""
    found, pending = dict[Value, None](), list(values)
    for value in pending:
        if value and value not in found:
            found[value] = None
            if value.operation and not stop_at(value):
                pending += value.operation.inputs
    return list(found)


def is_layer_result(value: Value) -> bool:
    return bool(value.operation and value.operation.applies_weights)


def _since_last_layers(values: Iterable[Value | None]) -> list[Value]:
    return [value for value in ancestors(values, is_layer_result) if not is_layer_result(value)]


def edited_run(
    trial: TorchTrial, edits: Edits, window: range | None, *, backward: bool = False
) -> TorchRun | None:
    """Run PyTorch with edits. Return None if they make the model raise, as wrong guesses may."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return trial.run_torch(edits, window, backward=backward)
    except EditedRunError:
        return None


class Matching:
    """The matches between one PyTorch run and the JAX run of a trial.

    Args:
        comparison: It gives the JAX run and the rounding errors.
        margin: The tolerance, as a multiple of the rounding error.
        run: The PyTorch run, if it is not the comparison's own.
        claimed: The JAX positions that activations before the run's window have matched.
        doubts_loss: Take the loss to differ, even if it is within the tolerance.
    """

    def __init__(
        self,
        comparison: Comparison,
        margin: float,
        run: TorchRun | None = None,
        claimed: Set[int] = frozenset(),
        *,
        doubts_loss: bool = False,
    ) -> None:
        self.comparison, self.margin, self._claimed = comparison, margin, claimed
        self.run, self.jax_run = run or comparison.run, comparison.trial.jax_run
        self.operations, self.activations = self.run.operations, self.run.activations
        self.edits, self._doubts_loss = self.run.edits, doubts_loss

    def stricter(self, margin: float, *, doubts_loss: bool = False) -> "Matching":
        """Match the same run at another margin."""
        return Matching(self.comparison, margin, self.run, self._claimed, doubts_loss=doubts_loss)

    def rerun(
        self, more: Iterable[Mapping[Operation, Edit]], window: range, *, backward: bool = False
    ) -> "Matching | None":
        """Run PyTorch with more edits, and match that. Return None if they make the model raise."""
        edits = functools.reduce(with_edits, more, self.edits)
        if not (run := edited_run(self.comparison.trial, edits, window, backward=backward)):
            return None
        claimed = {x.jax_position for at, x in self.matches.items() if at.position < window.start}
        return Matching(self.comparison, self.margin, run, claimed)

    def window_around(self, values: Iterable[Value]) -> range:
        """Return a window that holds these values in a run with other weights."""
        if any(each.name in ("topk", "argmax", "nonzero") for each in self.operations):
            return WHOLE_RUN  # The weights may decide which operations run.
        positions = [value.position for value in values]
        is_last = bool(self.run.loss_value and self.run.loss_value.position in positions)
        return WHOLE_RUN[max(min(positions), 0) : None if is_last else max(positions) + 1]

    def _find_nearest(self, field: str) -> dict[Value, Nearest]:
        """Look up one of the two fingerprints of each activation that has it."""
        index = self.jax_run.forward if field == "fingerprint" else self.jax_run.backward
        found = {}
        for value in self.activations.values():
            if (fingerprint := getattr(value, field)) is None:
                continue
            tolerance = self.margin * UNIT_ROUNDOFF
            position, error = index.nearest(fingerprint, tolerance)
            if tolerance < error <= self.margin * _MAX_ROUNDING_ERROR:  # Only now measure it.
                rounding_errors = getattr(self.comparison.rounding_errors(), field)
                tolerance = max(tolerance, self.margin * rounding_errors.get(value.key, 0))
            found[value] = Nearest(position, error, error <= tolerance)
        return found

    @functools.cached_property
    def nearest(self) -> dict[Value, Nearest]:
        """The nearest JAX activation to each of PyTorch's that has a fingerprint."""
        return self._find_nearest("fingerprint")

    @functools.cached_property
    def matches(self) -> dict[Value, Nearest]:
        """Those of `nearest` that are within the tolerance."""
        return {value: nearest for value, nearest in self.nearest.items() if nearest.is_match}

    def error(self, value: Value) -> float:
        """Return an activation's error, or NaN if it has none. It may come from another run."""
        nearest = self.nearest.get(self.activations.get(value.key, value))
        return nearest.error if nearest else math.nan

    @functools.cached_property
    def loss_agrees(self) -> bool:
        """Whether the run reached its loss, and that is JAX's."""
        if self._doubts_loss or math.isnan(self.run.loss):
            return False
        return self.comparison.loss_agrees(self.margin, self.run)

    @functools.cached_property
    def convincing(self) -> set[Value]:
        """The non-trivial matches whose JAX activation no earlier one has claimed.

        Without that condition, `x + 0 * y` would clear any y, by matching JAX's x.
        """
        found, claimed = set(), set(self._claimed)
        for value, match in self.matches.items():
            is_new = match.jax_position not in claimed
            if is_new and value.uses_params and is_nontrivial(value.fingerprint):
                found.add(value)
            claimed.add(match.jax_position)
        return found - {self.run.loss_value}

    @functools.cached_property
    def cleared(self) -> set[Value]:
        """The activations that are shown to be right: convincing matches, and their ancestors."""
        cleared = ancestors(self.convincing, lambda value: value.is_discrete)
        # Indices, such as a router's choices, may stay the same after a fault in an earlier layer.
        cleared += _since_last_layers(value for value in cleared if value.is_discrete)
        if self.loss_agrees and self.margin == LOOSE:
            # A fault can fade to within the loose margin on its way to the loss. So at that margin
            # the loss clears only what comes after the last layers.
            cleared += _since_last_layers([self.run.loss_value])
        elif self.loss_agrees:
            cleared += self._feeds_loss
        return set(cleared)

    @functools.cached_property
    def _feeds_loss(self) -> set[Value]:
        return set(ancestors([self.run.loss_value]))

    def is_suspect(self, value: Value) -> bool:
        """Whether an activation that bears on the loss has no match, and no later one clears it."""
        if loss := self.run.loss_value:
            if value is loss.origin:
                return not self.loss_agrees
            if value not in self._feeds_loss:
                return False
        is_unmatched = value in self.nearest and value not in self.matches
        return is_unmatched and value.uses_params and value not in self.cleared

    def suspects(self) -> Iterator[Value]:
        """Yield the suspects in the order of the forward pass."""
        return filter(self.is_suspect, self.activations.values())

    @functools.cached_property
    def feeds_layers(self) -> set[Value]:
        """The values from which some layer is computed. The others bear only on the loss."""
        layers = (each for each in self.operations if each.applies_weights)
        return set(ancestors(value for each in layers for value in each.outputs))

    @functools.cached_property
    def first_suspect(self) -> Value | None:
        """The earliest suspect, but terms of the loss come last, as nothing else clears them."""
        suspects = list(self.suspects())
        return next((x for x in suspects if x in self.feeds_layers), next(iter(suspects), None))

    @functools.cached_property
    def gradient_matches(self) -> dict[Value, Nearest]:
        """Like `matches`, for the gradients of the activations."""
        nearest = self._find_nearest("gradient_fingerprint")
        return {value: each for value, each in nearest.items() if each.is_match}

    @functools.cached_property
    def matched_gradients(self) -> set[object]:
        """The keys of the activations and parameters whose gradient is JAX's."""
        run = self.run
        params = {x for x in run.gradients if self.comparison.gradient_agrees(x, self.margin, run)}
        return params | {value.key for value in self.gradient_matches}

    @functools.cached_property
    def gradient_suspects(self) -> list[Value]:
        """The values whose gradient is suspect, in the order of the backward pass.

        Gradients flow from an operation's outputs to its inputs. So here a convincing match at an
        input clears the outputs, where in the forward pass one at an output clears the inputs.
        """
        matched, gradients = self.matched_gradients, self.run.gradients
        largest = max(map(norm, gradients.values()))
        cleared: set[Value] = set()
        suspects: dict[Value, None] = {}
        for operation in self.operations:
            for param in operation.inputs:
                if param.operation is None and param.key in gradients:
                    if param.key not in matched:
                        suspects[param] = None
                    elif norm(gradients[param.key]) > 1e-5 * largest:
                        cleared.add(param)
            for value in operation.outputs:
                convinces = value.key in matched and is_nontrivial(value.gradient_fingerprint)
                if convinces or cleared.intersection(operation.inputs):
                    cleared.add(value)
                elif value.gradient_fingerprint is not None and value.key not in matched:
                    suspects[value] = None
        loss = self.run.loss_value  # Its own gradient is 1, which JAX need not compute.
        return [value for value in reversed(suspects) if not (loss and value is loss.origin)]

    def last_matches(self, values: Iterable[Value]) -> list[Value]:
        """Return the latest matching activations that these values are computed from."""

        def is_matched(value: Value) -> bool:
            return value in self.matches and is_nontrivial(value.fingerprint)

        found = filter(is_matched, ancestors(values, is_matched))
        return [x for x in found if x.uses_params and not x.is_weight]

    def last_match_before(self, operation: Operation) -> int:
        """Return the JAX position of the latest match that an operation is computed from, or -1."""
        values = self.last_matches(operation.inputs)
        return max((self.matches[x].jax_position for x in values), default=-1)

    def jax_scalars(self, operation: Operation) -> list[float]:
        """Return the scalars that JAX uses near an operation, as guesses for an eps or a scale."""
        values, start = self.jax_run.activations, max(self.last_match_before(operation), 0)
        near = [*values[start : start + 70], *reversed(values[max(start - 30, 0) : start])]
        usual = dict.fromkeys(x for value in near for x in value.scalars if math.isfinite(x))
        # A rotary base is used far from the layer that it spoils, so large ones may lie anywhere.
        large = dict.fromkeys(x for value in values for x in value.scalars if 1e3 <= x < 1e8)
        return [*list(usual)[:24], *list(large)[:4]]

    def jax_line(self, position: int) -> str | None:
        """Return the user's line for a position in JAX's forward pass."""
        values = self.jax_run.activations
        return values[position].site.line if 0 <= position < len(values) else None
