"""Proving a cause with no PyTorch, from what its run gave when the recording was made.

A stored cause has *witnesses*: the fingerprints of a few results that it changes, or the loss, each
on two draws of the weights. It is proven if JAX has one of them, on both draws.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from parity_tests._report import Kind, factor_text

from .._locate import (
    Fault,
    Matching,
    Region,
    Search,
    adds_no_error,
    allowed_error,
    destinations,
    fault_at,
    first_difference,
    gradient_fault,
    place_of,
    region_of,
)
from .._runs import (
    GIVEN,
    ModelTrial,
    Operation,
    TorchTrial,
    Value,
    factor_or_offset,
    is_nontrivial,
    norm,
    relative_error,
    sketch,
)
from ._side import RecordedSide
from ._trials import is_kept_whole

_SUMMARY_LENGTH = 3
# The most error that constants in float32 may leave. One number can agree by chance more easily.
_MOST_LEFT, _MOST_LEFT_OF_LOSS = 1e-5, 1e-6
_CLOSE = 3e-7  # A factor or an offset may have been rounded to float32.
_NEAR = 32  # So many of JAX's results after the last match may be a suspect's counterpart.
Trial = TypeVar("Trial", bound=TorchTrial)
Cause = Mapping[str, Any]


def summary(values: np.ndarray) -> np.ndarray:
    """Return a sketch of a few numbers, for arrays of which a recording has very many."""
    short = sketch(values, _SUMMARY_LENGTH)
    return np.pad(short, (0, _SUMMARY_LENGTH - len(short)))


def draws_of(trials: Sequence[Trial]) -> list[Trial]:
    """Return the trials on which causes are run: two of the first batch, and one of the second."""
    return [*trials[:2], *(x for x in trials[2:3] if x.batch_index)]


def _kind(cause: Cause) -> Kind:
    return Kind[cause["kind"].upper()]


def _nearest(trial: ModelTrial, fingerprint: np.ndarray | None) -> tuple[int, float]:
    return (-1, 1.0) if fingerprint is None else trial.jax_run.forward.nearest(fingerprint, 0)


def _is_of_order(cause: Cause) -> bool:
    """Whether a converter that lays weights in another order can have the same effect."""
    is_rotary = _kind(cause) is Kind.POSITIONS and "pairs of" in cause["text"]
    return is_rotary or _kind(cause) in (Kind.ORDER, Kind.LAYOUT, Kind.AXES)


class RecordedSearch(Search):
    """A search that ends at the first fault, since it cannot run PyTorch past it."""

    def __init__(
        self,
        side: RecordedSide,
        trials: Sequence[ModelTrial],
        progress: Callable[[str], None],
        *,
        given_only: bool,
    ) -> None:
        given = [x for x in trials if x.weights == GIVEN]
        super().__init__(given if given_only else trials, progress)
        self._side, self._draws, self._gradient_draws = (
            side,
            draws_of(trials),
            (trials[0], given[0]),
        )
        self._forward = [] if given_only else side.data["causes"]["forward"]
        self._backward = [] if given_only else side.data["causes"]["backward"]
        # Causes number the operations and the activations as the first trial does.
        self._operations = trials[0].torch_run.operations
        self._keys = list(trials[0].torch_run.activations)

    def run(self) -> None:
        super().run()
        for i, fault in enumerate(self.faults):
            if fault.finding.kind is Kind.UNKNOWN:
                text = f"{fault.finding.evidence} A live compare_models knows more causes."
                finding = dataclasses.replace(fault.finding, evidence=text)
                self.faults[i] = fault._replace(finding=finding)

    def _unexplained(self, matching: Matching, first: Value) -> Fault:
        found = first_difference(matching, first)
        value, matched = found.place.outputs[0], {x.jax_position for x in matching.matches.values()}
        ours = value.fingerprint
        if ours is None or value in matching.matches or not is_nontrivial(ours):
            return found.fault()
        near = enumerate(matching.jax_run.activations[found.start :][:_NEAR], found.start)
        # The latest comes first, since a port may apply a factor in several steps.
        for position, x in reversed([each for each in near if each[0] not in matched]):
            for word, number in factor_or_offset(ours, x.fingerprint, _CLOSE):
                size = relative_error(ours, x.fingerprint)
                return found._replace(jax_position=position, size=size).fault(
                    f" Going by its extremes and its mean, JAX's value, from {x.site.line}, is "
                    f"PyTorch's {word} {factor_text(number)}."
                )
        return found.fault()

    def _found_in(self, matching: Matching, positions: Sequence[int]) -> list[Operation]:
        values = (matching.activations.get(self._operations[x].outputs[0].key) for x in positions)
        return [x.operation for x in values if x and x.operation]

    def _witnesses(self, matching: Matching, cause: Cause) -> Iterator[tuple[Value, Any]]:
        """Yield each activation with its fingerprint on each draw."""
        table = self._side.data["causes"]["trimmed" if self._draws[0].torch_trim else "witnesses"]
        for number, row in cause["witnesses"]:
            if value := matching.activations.get(self._keys[number]):
                yield value, table[row : row + len(cause["sizes"])]

    def _order(self, matching: Matching, cause: Cause) -> list[int]:
        """Return the indices of a cause's draws, first any in which the fault has shown."""
        trial = matching.comparison.trial
        return sorted(range(len(cause["sizes"])), key=lambda i: self._draws[i] is not trial)

    def _fault(self, matching: Matching, cause: Cause, place: Operation, position: int) -> Fault:
        size, line = cause["sizes"][self._order(matching, cause)[0]], matching.jax_line(position)
        text = cause["text"]
        if _is_of_order(cause) and (leaves := destinations(matching, place)):
            text += f" The converter may be what differs, and not these lines.{leaves}"
        return fault_at(place, "forward", _kind(cause), text, size, line)

    def _explain_eps(self, matching: Matching, operation: Operation, goal: float) -> Fault | None:
        if matching.comparison.trial not in self._draws[:2]:
            return None
        (i, j), fits = (0, 1) if matching.comparison.trial is self._draws[0] else (1, 0), []
        one, other = self._draws[i], self._draws[j]
        for cause in (x for x in self._forward if x["kind"] == "eps"):
            if self._found_in(matching, cause["operations"]) == [operation]:
                for value, results in self._witnesses(matching, cause):
                    position, error = _nearest(one, results[i])
                    is_fit = value is operation.outputs[0] and error <= goal
                    if is_fit and adds_no_error(other, other.torch_run, operation, results[j]):
                        fits.append((error, self._fault(matching, cause, operation, position)))
        return min(fits, key=lambda fit: fit[0])[1] if fits else None

    def _closes_gap(
        self, matching: Matching, first: Value, gap: float, errors: Any, most: float
    ) -> bool:
        inputs = matching.last_matches(matching.operations[first.position].inputs)
        inherited = max(map(matching.error, inputs), default=0)
        return gap > 0 and max(errors) <= min(
            most, allowed_error(matching, gap, errors[0], inherited)
        )

    def _is_proven(self, matching: Matching, first: Value, cause: Cause, later: set[Value]) -> bool:
        """Whether JAX has a witness that is computed from the suspect, or else the loss."""
        order = self._order(matching, cause)
        one, claimed = self._draws[order[0]], {x.jax_position for x in matching.matches.values()}
        for value, results in self._witnesses(matching, cause):
            is_suspect = value in later and value not in matching.matches
            if not is_suspect or not is_nontrivial(results[order[0]]):
                continue
            positions, errors = zip(
                *(_nearest(self._draws[i], results[i]) for i in order), strict=True
            )
            was = one.torch_run.activations.get(value.key)
            gap = _nearest(one, was.fingerprint if was else None)[1]
            is_new = positions[0] not in claimed or one is not matching.comparison.trial
            if is_new and self._closes_gap(matching, first, gap, errors, _MOST_LEFT):
                return True
        if not (losses := cause["losses"]):
            return False
        errors = tuple(relative_error(losses[i], self._draws[i].jax_run.loss) for i in order)
        gap = relative_error(one.torch_run.loss, one.jax_run.loss)
        return self._closes_gap(matching, first, gap, errors, _MOST_LEFT_OF_LOSS)

    def _explain_forward(self, matching: Matching, first: Value) -> Fault | None:
        region, later = region_of(matching, first), {first}
        for operation in matching.operations[first.position :]:
            if later.intersection(operation.inputs):
                later.update(operation.outputs)
        near = {*region.suspects, *region.upstream, *region.block}
        for cause in self._forward:
            edited = self._found_in(matching, cause["operations"])
            if near.intersection(edited) and self._is_proven(matching, first, cause, later):
                place = next(iter(self._found_in(matching, cause["place"])), None)
                place = place or place_of(region, edited)
                return self._fault(matching, cause, place, matching.last_match_before(place) + 1)
        return None

    def _gradient_error(self, trial: ModelTrial, summaries: np.ndarray | None) -> float:
        """Return the worst error of any gradient, in a cause's run or else in PyTorch's own."""
        in_torch, in_jax = trial.torch_run.gradients, trial.jax_run.gradients
        rows = {name: i for i, name in enumerate(self._side.data["trials"][0]["gradients"])}
        least, errors = 1e-4 * max(map(norm, in_torch.values())), [0.0]
        for name in (x for x in in_torch if not is_kept_whole(x)):
            row = rows[self._side.specs[name].first_name]
            ours = summary(in_torch[name]) if summaries is None else summaries[row]
            size = max(norm(in_torch[name]), least)
            errors.append(relative_error(ours, summary(in_jax[name]), size))
        return max(errors)

    def _explain_backward(self, matching: Matching, region: Region) -> Fault | None:
        gap = max(self._gradient_error(x, None) for x in self._gradient_draws)
        for cause in self._backward if gap > 0 else ():
            edited = self._found_in(matching, cause["operations"])
            if {*region.suspects, *region.detaches, *region.block}.intersection(edited):
                error = max(map(self._gradient_error, self._gradient_draws, cause["gradients"]))
                if error <= allowed_error(matching, gap, error):
                    edits: Any = dict.fromkeys(edited)  # They only name the modules.
                    fault = gradient_fault(matching, edited[0], _kind(cause), cause["text"], edits)
                    return fault._replace(edits={})
        return None
