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
    WHOLE_RUN,
    Comparison,
    EditedRunError,
    Edits,
    ModelTrial,
    Value,
    relative_error,
    with_edits,
)
from ._backward import explain_backward
from ._budget import runs_allowed
from ._eps import wrong_eps
from ._fault import Fault, call_site
from ._forward import explain_forward
from ._matching import Matching
from ._proof import NO_ERROR
from ._repeating import with_repeats
from ._unknown import unexplained

_MAX_FAULTS, _MAX_PATCHES, _TRIALS_PER_FAULT = 24, 6, 3
_RUNS_PER_PATCH = 16  # A large model has time for fewer patches, and for fewer trials.
_FAINT = 1e-4  # An activation this near to JAX's is the same quantity, slightly wrong.


def _edits_of(faults: Iterable[Fault]) -> Edits:
    return functools.reduce(with_edits, (fault.edits for fault in faults), {})


def _start(matching: Matching) -> float:
    return matching.first_suspect.position if matching.first_suspect else math.inf


def _patches_allowed(matching: Matching) -> int:
    return min(_MAX_PATCHES, 1 + runs_allowed(matching, WHOLE_RUN) // _RUNS_PER_PATCH)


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
        self._refuted: set[str] = set()  # For `with_repeats`.
        self._without_cause: set[object] = set()  # The suspects at which every variant has failed.

    @property
    def edits(self) -> Edits:
        """What makes PyTorch do as JAX does, as far as that is known."""
        return _edits_of(self.faults)

    @property
    def _is_full(self) -> bool:
        return sum(not fault.is_repeat for fault in self.faults) >= _MAX_FAULTS

    def run(self) -> None:
        """Search until the two sides agree, or until no edit gets past a fault."""
        try:
            while not self._is_full and self._find_next():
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

    def _draws(self, matching: Matching) -> list[ModelTrial]:
        """Return the trials of the same batch with other weights, the user's own first."""
        trial = matching.comparison.trial
        others = [x for x in self.trials if x.batch_index == trial.batch_index and x is not trial]
        return sorted(others, key=lambda each: each.weights != GIVEN)[:_TRIALS_PER_FAULT]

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
                self._follow(matching, fault)
                return True
            failed.append(matching)
            if matching.first_suspect and _patches_allowed(matching) < _MAX_PATCHES:
                break
        if not failed:
            return self._find_eps_within_tolerance()
        if (earliest := min(failed, key=_start)).first_suspect:
            return self._patch_past(earliest)
        fault = next(filter(None, (explain_backward(x, self._draws(x)) for x in failed)), None)
        if not (fault and fault.finding.cause):
            fault = _faint_forward_fault(failed) or fault or _unplaced(failed[0].comparison)
        self.faults.append(fault)
        return bool(fault.edits)

    def _cause(self, loose: Matching, *, eps_only: bool = False) -> Fault | None:
        """Return the next forward fault, if its cause can be proven."""
        self._progress("trying causes")
        trial, draws = loose.comparison.trial, self._draws(loose)
        if (fault := wrong_eps(loose, draws, exactly=False)) or eps_only:
            return fault
        others = (x for x in self.trials if x.batch_index != trial.batch_index)
        batches = list(itertools.islice(others, _TRIALS_PER_FAULT))
        for matching, first in _where_to_look(loose):
            if first and (key := (trial, first.key, len(self.faults))) not in self._without_cause:
                if fault := explain_forward(matching, first, draws, batches):
                    return fault
                self._without_cause.add(key)
        return None

    def _add(self, matching: Matching, fault: Fault) -> Matching | None:
        """Add a forward fault and its repeats, and return the matching of a run with them."""
        self.faults.append(fault)
        repeats, after = with_repeats(matching, self.faults, self._refuted)
        self.faults += repeats
        return None if self._is_full else after

    def _follow(self, matching: Matching, fault: Fault | None) -> None:
        """Add a fault, and the later ones whose causes show in the forward pass of this trial."""
        while fault and (after := self._add(matching, fault)):
            matching, fault = after, self._cause(after)

    def _find_eps_within_tolerance(self) -> bool:
        """Every trial agrees. Look for a wrong eps in those that do so only at the loose margin."""
        for comparison in itertools.islice((x for x in self.passed if not x.agrees(TIGHT)), 2):
            matching = Matching(comparison, LOOSE)
            if fault := wrong_eps(matching, self._draws(matching), exactly=True):
                self.first_failure = self.first_failure or comparison
                self._add(matching, fault)
                return True
        self.is_complete = True
        return False

    def _patch_past(self, matching: Matching) -> bool:
        """Add a fault with no known cause, and patch it to find the later forward faults.

        A patch says nothing of gradients or of other batches, so the search ends with this trial's
        forward pass. But if the causes found after it explain everything with no patch, the port
        only took another route to the same result. That is no fault, and the search goes on.
        """
        trial, earlier = matching.comparison.trial, list(self.faults)
        reached, allowed, sites, cause = math.inf, _patches_allowed(matching), [], None
        while first := matching.first_suspect:
            self._progress("following a difference that has no known cause")
            if not (fault := cause):
                fault = unexplained(matching, first)
                sites.append(call_site(matching.operations[first.position]))
            if not fault.edits or (len(sites) == allowed and not cause):
                self.faults.append(fault)
            elif after := self._add(matching, fault):
                matching, first = after, after.first_suspect
                is_new = first and call_site(after.operations[first.position]) not in sites
                cause = self._cause(matching, eps_only=not is_new)
                continue
            reached = fault.position
            break
        explained = [x for x in self.faults[len(earlier) :] if x.finding.cause and x.edits]
        if explained and Comparison(trial, _edits_of(earlier + explained)).agrees(LOOSE):
            self.faults = earlier + explained
            return True
        self.trials, self.reached = [trial], reached
        return False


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


def _faint_forward_fault(failed: list[Matching]) -> Fault | None:
    for loose in failed:
        if value := _faint_value(loose):
            return unexplained(loose, value)._replace(edits={})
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
