"""The forward and backward stages: compare, find a fault, edit PyTorch past it, and repeat."""

import abc
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

from parity_tests._report import Finding, Kind

from .._runs import (
    GIVEN,
    HUGE,
    LARGE,
    LOOSE,
    TIGHT,
    Comparison,
    EditedRunError,
    Edits,
    ModelTrial,
    Operation,
    Value,
    relative_error,
)
from ._difference import first_difference
from ._errors import NO_ERROR, eps_suspects
from ._fault import Fault, edits_of
from ._gradients import gradient_region, unexplained_gradient
from ._matching import Matching
from ._region import Region

_TRIALS_PER_FAULT = 3
_FAINT = 1e-4  # An activation this near to JAX's is the same quantity, slightly wrong.


def _start(matching: Matching) -> float:
    return matching.first_suspect.position if matching.first_suspect else math.inf


class Search(abc.ABC):
    """The search for faults. `run` fills in these attributes.

    A subclass proves causes. If it can edit PyTorch's run, it also takes the search past a fault.

    Attributes:
        faults: The faults, in the order in which they were found.
        first_failure: The comparison that showed the first of them.
        passed: The comparisons that agreed in the last round, with the edits of all the faults.
        is_complete: Whether all of them did, so that no fault is left.
        reached: The position of the last forward fault, if the search could not get past it.
        stopped_by: What the user's model raised with the edits in place, if that ended the search.
    """

    def __init__(self, trials: Sequence[ModelTrial], progress: Callable[[str], None]) -> None:
        self.trials, self._progress = trials, progress
        self.faults: list[Fault] = []
        self.first_failure: Comparison | None = None
        self.passed: list[Comparison] = []
        self.is_complete = False
        self.reached = math.inf
        self.stopped_by: str | None = None
        self._without_cause: set[object] = set()  # The suspects at which every variant has failed.

    @property
    def edits(self) -> Edits:
        """What makes PyTorch do as JAX does, as far as that is known."""
        return edits_of(self.faults)

    def run(self) -> None:
        """Search until the two sides agree, or until no edit gets past a fault."""
        try:
            while self._find_next():
                pass
        except EditedRunError as error:  # An edit that fits one batch may not fit the next.
            self.stopped_by = str(error)

    def _failures(self) -> Iterator[Comparison]:
        """Give the verdict on each trial in turn, and yield those that fail."""
        self.passed = []
        for trial in self.trials:
            self._progress(f"comparing on {trial.name}")
            comparison = Comparison(trial, self.edits)
            if not comparison.run.is_finite:
                if trial.weights == GIVEN and not self.edits:
                    raise ValueError(
                        f"PyTorch's own loss or gradient is not finite on {trial.name}"
                    )
            elif trial.weights in (LARGE, HUGE) and not trial.jax_run.is_finite:
                continue  # A naive softmax may overflow on weights that training never reaches.
            elif comparison.agrees(LOOSE):
                self.passed.append(comparison)
            else:
                self.first_failure = self.first_failure or comparison
                yield comparison

    def _find_next(self) -> bool:
        """Add the next faults, and return whether to look for more.

        The best find is a forward fault with a cause, and the next best a suspect without one. Only
        if no activation is suspect is the fault sought in the backward pass.
        """
        failed: list[Matching] = []
        for comparison in itertools.islice(self._failures(), _TRIALS_PER_FAULT):
            matching = Matching(comparison, LOOSE)
            # Another trial is worth the variants only if it shows a fault earlier.
            is_earlier = all(_start(matching) < _start(x) for x in failed if x.first_suspect)
            if fault := self._cause(matching, eps_only=not is_earlier):
                return self._follow(matching, fault)
            failed.append(matching)
            if matching.first_suspect and self._is_costly(matching):
                break
        if not failed:
            return self._find_eps_within_tolerance()
        if (earliest := min(failed, key=_start)).first_suspect:
            return self._follow_unknown(earliest, earliest.first_suspect)
        fault = next(filter(None, map(self._backward_fault, failed)), None)
        if not (fault and fault.finding.cause):
            fault = self._faint_forward_fault(failed) or fault or _unplaced(failed[0].comparison)
        self.faults.append(fault)
        return bool(fault.edits)

    def _cause(self, loose: Matching, *, eps_only: bool = False) -> Fault | None:
        """Return the next forward fault, if its cause can be proven."""
        self._progress("trying causes")
        trial = loose.comparison.trial
        if (fault := self._wrong_eps(loose, exactly=False)) or eps_only:
            return fault
        for matching, first in _where_to_look(loose):
            if first and (key := (trial, first.key, len(self.faults))) not in self._without_cause:
                if fault := self._explain_forward(matching, first):
                    return fault
                self._without_cause.add(key)
        return None

    def _find_eps_within_tolerance(self) -> bool:
        """Every trial agrees. Look for a wrong eps in those that do so only at the loose margin."""
        for comparison in itertools.islice((x for x in self.passed if not x.agrees(TIGHT)), 2):
            matching = Matching(comparison, LOOSE)
            if fault := self._wrong_eps(matching, exactly=True):
                self.first_failure = self.first_failure or comparison
                return self._follow(matching, fault)
        self.is_complete = True
        return False

    def _wrong_eps(self, matching: Matching, *, exactly: bool) -> Fault | None:
        faults = (self._explain_eps(matching, *x) for x in eps_suspects(matching, exactly=exactly))
        return next(filter(None, faults), None)

    def _backward_fault(self, matching: Matching) -> Fault | None:
        if not (region := gradient_region(matching)):
            return None
        return self._explain_backward(matching, region) or unexplained_gradient(matching, region)

    def _faint_forward_fault(self, failed: list[Matching]) -> Fault | None:
        for loose in failed:
            if value := _faint_value(loose):
                return self._unexplained(loose, value)._replace(edits={})
        return None

    @abc.abstractmethod
    def _explain_eps(self, matching: Matching, operation: Operation, goal: float) -> Fault | None:
        """Return the fault, if another eps brings an operation's error down to the `goal`."""

    @abc.abstractmethod
    def _explain_forward(self, matching: Matching, first: Value) -> Fault | None:
        """Return the fault at a suspect, if its cause can be proven."""

    @abc.abstractmethod
    def _explain_backward(self, matching: Matching, region: Region) -> Fault | None:
        """Likewise for a fault in the gradients."""

    def _unexplained(self, matching: Matching, first: Value) -> Fault:
        """Return the fault at a suspect, with no cause."""
        return first_difference(matching, first).fault()

    def _is_costly(self, matching: Matching) -> bool:
        """Whether one trial with a suspect has to do, for lack of time."""
        return False

    def _follow(self, matching: Matching, fault: Fault) -> bool:
        """Add a forward fault, and return whether to look for more."""
        self.faults.append(fault)
        self.trials, self.reached = [matching.comparison.trial], fault.position
        return False

    def _follow_unknown(self, matching: Matching, first: Value) -> bool:
        """Likewise for a suspect that has no known cause."""
        return self._follow(matching, self._unexplained(matching, first))


def _where_to_look(loose: Matching) -> Iterator[tuple[Matching, Value | None]]:
    """Yield the values at which to try variants, each with the matching that is to judge them."""
    tight = loose.stricter(TIGHT)
    # One that matches at the loose margin is usually just a constant held in float32.
    if tight.first_suspect is not loose.first_suspect and tight.first_suspect not in loose.matches:
        yield tight, tight.first_suspect
    if (faint := _faint_value(loose)) and faint.position < _start(loose):
        yield loose, faint
    yield loose, loose.first_suspect
    if not loose.first_suspect and loose.run is loose.comparison.run:
        # The verdict has failed, so a fault may be too faint to show in anything but gradients.
        yield (middle := loose.stricter(LOOSE / 8)), middle.first_suspect
        if relative_error(loose.run.loss, loose.jax_run.loss) > NO_ERROR:
            yield (doubting := loose.stricter(LOOSE, doubts_loss=True)), doubting.first_suspect


def _faint_value(loose: Matching) -> Value | None:
    """Return an activation that is slightly wrong, but whose error fades on its way to the loss."""
    unmatched = (x for x in loose.stricter(TIGHT).suspects() if x not in loose.matches)
    return next((value for value in unmatched if loose.error(value) < _FAINT), None)


def _unplaced(comparison: Comparison) -> Fault:
    """Say what differs, when the verdict is a mismatch but there is no suspect."""
    in_torch, in_jax = comparison.run, comparison.trial.jax_run
    names = [name for name in in_torch.gradients if not comparison.gradient_agrees(name, LOOSE)]
    if comparison.loss_agrees(LOOSE):
        stage, module = "backward", names[-1].rpartition(".")[0]
        size = relative_error(in_torch.gradients[names[-1]], in_jax.gradients[names[-1]])
        text = f"the losses agree, but the gradient of {names[-1]} does not."
    else:
        stage, module, size = "forward", "", relative_error(in_torch.loss, in_jax.loss)
        text = f"the loss is {in_torch.loss:.9g} in PyTorch and {in_jax.loss:.9g} in JAX."
    finding = Finding(
        Kind.UNKNOWN, text, stage=stage, module=module, modules=[module], leaves=names, size=size
    )
    return Fault(finding, 0, {})
