"""The forward and backward stages: find a fault, put its cause in place, and look again."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from parity_tests._report import Finding, Kind

from ._backward import explain_backward
from ._blame import Blame
from ._eps import wrong_eps
from ._fault import Fault, with_edits
from ._forward import explain_forward
from ._graft import unexplained
from ._torch_tape import Edits
from ._trials import COARSE, EXACT, GIVEN, HUGE, LARGE, Comparison, Trial
from ._twins import gap

_MOST_FAULTS, _MOST_GRAFTS, _TRIALS_PER_FAULT = 24, 6, 3
_FAINT = 1e-4  # Far less than two routes to one result differ by on their way.


@dataclasses.dataclass
class Search:
    """The state of the search.

    Attributes:
        edits: What makes PyTorch do as JAX does.
        first: The first comparison that failed, or else the first.
        last: The same trial with all the edits.
        reached: The position up to which the forward pass agrees with the edits.
        is_complete: Whether the gradients agree with them too.
        stopped_by: The error that ended the search early, if one did.
    """

    trials: Sequence[Trial]
    faults: list[Fault] = dataclasses.field(default_factory=list)
    edits: Edits = dataclasses.field(default_factory=dict)
    first: Comparison | None = None
    last: Comparison | None = None
    reached: float = np.inf
    is_complete: bool = False
    stopped_by: str | None = None
    passed: list[Comparison] = dataclasses.field(default_factory=list)

    def _comparisons(self) -> Iterator[Comparison]:
        for trial in self.trials:
            trial.bench.progress(f"comparing on {trial.name}")
            comparison = Comparison(trial, self.edits)
            # A naive softmax or sigmoid may overflow on large weights that training never reaches.
            if comparison.run.is_finite and (
                trial.weights not in (LARGE, HUGE) or trial.jax.is_finite
            ):
                yield comparison
            elif trial.weights == GIVEN and not self.edits:
                raise ValueError(f"PyTorch's own loss or gradient is not finite on {trial.name}")

    def _failures(self) -> Iterator[Comparison]:
        self.passed = []
        for comparison in self._comparisons():
            if comparison.agrees(COARSE):
                self.passed.append(comparison)
            else:
                self.first = self.first or comparison
                yield comparison

    def _add(self, fault: Fault) -> None:
        self.faults.append(fault)
        self.edits = with_edits(self.edits, fault.edits)

    def run(self) -> "Search":
        """Search until the sides agree, or until a fault cannot be passed."""
        try:
            while len(self.faults) < _MOST_FAULTS and self._step():
                pass
        except Exception as error:
            if self.first is None:
                raise
            # The verdict stands, whatever became of the search for its place.
            self.stopped_by = f"{type(error).__name__}: {error}"
            self.faults, self.reached = self.faults or [_unplaced(self.first)], -1
        self.first = self.first or self.passed[0]
        same = [each for each in self.passed if each.trial is self.first.trial]
        self.last = same[0] if self.is_complete and same else None
        return self

    def _step(self) -> bool:
        """Deal with one fault, and return whether to look for another."""
        blames: list[Blame] = []
        for comparison in itertools.islice(self._failures(), _TRIALS_PER_FAULT):
            blame = Blame(comparison, COARSE)
            # Degenerate weights can make a wrong guess fit, so the first trial to show it decides.
            is_decided = any(any(each.suspects()) for each in blames)
            if fault := wrong_eps(blame, exactly=False) or (None if is_decided else _cause(blame)):
                self._add(fault)
                return True
            blames.append(blame)
        if not blames:
            return self._below_rounding()
        if forward := [blame for blame in blames if any(blame.suspects())]:
            before = dataclasses.replace(self, faults=list(self.faults))
            self._past_unknown(min(forward, key=lambda each: next(each.suspects()).position))
            return self._without_detours(before)
        backward = (explain_backward(blame) for blame in blames if blame.wrong_gradients)
        fault = next(backward, None) or _unplaced(blames[0].comparison)
        self._add(fault if fault.edits else _faint_difference(blames) or fault)
        return bool(fault.edits)

    def _below_rounding(self) -> bool:
        """Look for an eps whose effect is smaller than float32's rounding, but is real."""
        for comparison in itertools.islice((x for x in self.passed if not x.agrees(EXACT)), 2):
            if fault := wrong_eps(Blame(comparison, COARSE), exactly=True):
                self.first = self.first or comparison
                self._add(fault)
                return True
        self.is_complete = True
        return False

    def _without_detours(self, before: "Search") -> bool:
        """Drop the unknown differences if the causes found after them explain everything.

        Those were only places where the port takes another route, with nothing to vouch for it.
        """
        known = [x for x in self.faults[len(before.faults) :] if x.finding.cause and x.edits]
        for fault in known:
            before._add(fault)
        if not known or not Comparison(self.trials[0], before.edits).agrees(COARSE):
            return False
        vars(self).update(vars(before))
        return True

    def _past_unknown(self, blame: Blame) -> None:
        """Bridge differences with JAX's values. Those fit one trial, and its forward pass only."""
        trial, grafts = blame.comparison.trial, 0
        self.trials, cause = [trial], None
        while first := next(blame.suspects(), None):
            trial.bench.progress("following a difference that has no known cause")
            grafts += cause is None
            self._add(fault := cause or unexplained(blame, first))
            if not fault.edits or grafts == _MOST_GRAFTS or len(self.faults) == _MOST_FAULTS:
                self.reached = fault.position
                return
            comparison = Comparison(trial, self.edits, trial.torch(self.edits, backward=False))
            blame = Blame(comparison, COARSE)
            cause = wrong_eps(blame, exactly=False) or _cause(blame)


def _cause(coarse: Blame) -> Fault | None:
    """Try causes where the sides first differ at all, and where they differ beyond rounding."""
    exact = Blame(coarse.comparison, EXACT)
    first, clear = (next(blame.suspects(), None) for blame in (exact, coarse))
    coarse.comparison.trial.bench.progress("trying causes")
    is_rounding = first is None or (first is not clear and coarse.has_twin(first))
    fault = explain_forward(exact, first) if first and not is_rounding else None
    return fault or (explain_forward(coarse, clear) if clear and clear is not first else None)


def _faint_difference(blames: list[Blame]) -> Fault | None:
    """Return a forward difference that faded on its way to the loss, but not from the gradients."""
    for coarse in blames:
        exact = Blame(coarse.comparison, EXACT)
        for value in exact.suspects():
            if not coarse.has_twin(value) and coarse.matches[value].error < _FAINT:
                return dataclasses.replace(unexplained(exact, value), edits={})
    return None


def _unplaced(comparison: Comparison) -> Fault:
    """Say what was seen, when no recorded operation is to blame."""
    ours, theirs = comparison.run, comparison.trial.jax
    names = [name for name in ours.gradients if not comparison.gradient_agrees(name, COARSE)]
    if comparison.loss_agrees(COARSE):
        stage, size = "backward", gap(ours.gradients[names[-1]], theirs.gradients[names[-1]])
        text = f"the losses agree, but the gradient of {names[-1]} does not."
    else:
        stage, size = "forward", gap(np.array(ours.loss), np.array(theirs.loss))
        text = f"the loss is {ours.loss:.9g} in PyTorch and {theirs.loss:.9g} in JAX."
    module = names[-1].rpartition(".")[0] if stage == "backward" else ""
    finding = Finding(
        Kind.UNKNOWN, text, stage=stage, module=module, modules=[module], leaves=names, size=size
    )
    return Fault(finding, 0)
