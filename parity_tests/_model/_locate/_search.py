"""The forward and backward stages: compare, find a fault, edit PyTorch past it, and repeat."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

from parity_tests._report import Finding, Kind

from .._record import (
    GIVEN,
    HUGE,
    LARGE,
    LOOSE,
    TIGHT,
    Comparison,
    EditedRunError,
    Edits,
    ModelTrial,
    relative_error,
    with_edits,
)
from ._backward import explain_backward
from ._eps import wrong_eps
from ._fault import Fault
from ._forward import explain_forward
from ._matching import Matching
from ._patching import unexplained

_MAX_FAULTS, _MAX_PATCHES, _TRIALS_PER_FAULT = 24, 6, 3
_FAINT = 1e-4  # An activation this near to JAX's is the same quantity, slightly wrong.


def _edits_of(faults: Iterable[Fault]) -> Edits:
    return functools.reduce(with_edits, (fault.edits for fault in faults), {})


class Search:
    """The search for faults. `run` fills in these attributes.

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

    @property
    def edits(self) -> Edits:
        """What makes PyTorch do as JAX does, as far as that is known."""
        return _edits_of(self.faults)

    def run(self) -> None:
        """Search until the two sides agree, or until no edit gets past a fault."""
        try:
            while len(self.faults) < _MAX_FAULTS and self._find_next():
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
        """Add the next fault, and return whether to look for another.

        The best find is a forward fault with a cause, and the next best a suspect without one. Only
        if no activation is suspect is the fault sought in the backward pass.
        """
        failed: list[Matching] = []
        for comparison in itertools.islice(self._failures(), _TRIALS_PER_FAULT):
            matching = Matching(comparison, LOOSE)
            fault = wrong_eps(matching, exactly=False)
            # Variants are tried only up to the first trial that has a suspect. If none fits there,
            # one that fits on extreme weights, such as tiny ones, would be a coincidence.
            if not fault and not any(each.first_suspect for each in failed):
                fault = self._forward_cause(matching)
            if fault:
                self.faults.append(fault)
                return True
            failed.append(matching)
        if not failed:
            return self._find_eps_within_tolerance()
        starts = {each: each.first_suspect.position for each in failed if each.first_suspect}
        if starts:
            return self._patch_past(min(starts, key=starts.__getitem__))
        fault = next(filter(None, map(explain_backward, failed)), None)
        if not (fault and fault.edits):
            fault = _faint_forward_fault(failed) or fault or _unplaced(failed[0].comparison)
        self.faults.append(fault)
        return bool(fault.edits)

    def _forward_cause(self, loose: Matching) -> Fault | None:
        """Try variants at the first suspect of the tight margin, and then at that of the loose."""
        self._progress("trying causes")
        tight = Matching(loose.comparison, TIGHT)
        earliest, clearest = tight.first_suspect, loose.first_suspect
        # One that matches at the loose margin is usually just a constant held in float32.
        is_worth_trying = earliest is not clearest and earliest not in loose.matches
        if earliest and is_worth_trying and (fault := explain_forward(tight, earliest)):
            return fault
        return explain_forward(loose, clearest) if clearest else None

    def _find_eps_within_tolerance(self) -> bool:
        """Every trial agrees. Look for a wrong eps in those that do so only at the loose margin."""
        for comparison in itertools.islice((x for x in self.passed if not x.agrees(TIGHT)), 2):
            if fault := wrong_eps(Matching(comparison, LOOSE), exactly=True):
                self.first_failure = self.first_failure or comparison
                self.faults.append(fault)
                return True
        self.is_complete = True
        return False

    def _patch_past(self, matching: Matching) -> bool:
        """Add a fault with no known cause, and patch it to find the later forward faults.

        A patch holds the numbers of one trial and says nothing of gradients, so the search ends
        here. But if the causes found after it explain everything with no patch, the port only took
        another route to the same result. That is no fault, and the search goes on.
        """
        trial, earlier = matching.comparison.trial, list(self.faults)
        reached, patches, cause = math.inf, 0, None
        while first := matching.first_suspect:
            self._progress("following a difference that has no known cause")
            patches += cause is None
            self.faults.append(fault := cause or unexplained(matching, first))
            if not fault.edits or patches == _MAX_PATCHES or len(self.faults) == _MAX_FAULTS:
                reached = fault.position
                break
            matching = Matching(Comparison(trial, self.edits, backward=False), LOOSE)
            cause = wrong_eps(matching, exactly=False) or self._forward_cause(matching)
        explained = [x for x in self.faults[len(earlier) :] if x.finding.cause and x.edits]
        if explained and Comparison(trial, _edits_of(earlier + explained)).agrees(LOOSE):
            self.faults = earlier + explained
            return True
        self.trials, self.reached = [trial], reached
        return False


def _faint_forward_fault(failed: list[Matching]) -> Fault | None:
    """Return a forward difference that faded on its way to the loss, but not from the gradients."""
    for loose in failed:
        tight = Matching(loose.comparison, TIGHT)
        for value in tight.suspects():
            if value not in loose.matches and loose.error(value) < _FAINT:
                return unexplained(tight, value)._replace(edits={})
    return None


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
