"""The search on a live model, which edits PyTorch's run past each fault to find the next."""

import itertools
import math
from collections.abc import Callable, Sequence

from .._locate import Fault, Matching, Region, Search, call_site, edits_of
from .._runs import GIVEN, LOOSE, WHOLE_RUN, Comparison, ModelTrial, Operation, Value
from ._backward import explain_backward
from ._budget import runs_allowed
from ._eps import wrong_eps
from ._forward import explain_forward
from ._repeating import with_repeats
from ._unknown import unexplained

_MAX_FAULTS, _MAX_PATCHES, _RETRIALS = 24, 6, 3
_RUNS_PER_PATCH = 16  # A large model has time for fewer patches, and for fewer trials.


def _patches_allowed(matching: Matching) -> int:
    return min(_MAX_PATCHES, 1 + runs_allowed(matching, WHOLE_RUN) // _RUNS_PER_PATCH)


class LiveSearch(Search):
    """A search that proves each cause by running PyTorch with it."""

    def __init__(self, trials: Sequence[ModelTrial], progress: Callable[[str], None]) -> None:
        super().__init__(trials, progress)
        self._refuted: set[str] = set()  # For `with_repeats`.

    @property
    def _is_full(self) -> bool:
        return sum(not fault.is_repeat for fault in self.faults) >= _MAX_FAULTS

    def _find_next(self) -> bool:
        return not self._is_full and super()._find_next()

    def _is_costly(self, matching: Matching) -> bool:
        return _patches_allowed(matching) < _MAX_PATCHES

    def _draws(self, matching: Matching) -> list[ModelTrial]:
        """Return the trials of the same batch with other weights, the user's own first."""
        trial = matching.comparison.trial
        others = [x for x in self.trials if x.batch_index == trial.batch_index and x is not trial]
        return sorted(others, key=lambda each: each.weights != GIVEN)[:_RETRIALS]

    def _explain_eps(self, matching: Matching, operation: Operation, goal: float) -> Fault | None:
        return wrong_eps(matching, operation, goal, self._draws(matching))

    def _explain_forward(self, matching: Matching, first: Value) -> Fault | None:
        others = (x for x in self.trials if x.batch_index != matching.comparison.trial.batch_index)
        batches = list(itertools.islice(others, _RETRIALS))
        return explain_forward(matching, first, self._draws(matching), batches)

    def _explain_backward(self, matching: Matching, region: Region) -> Fault | None:
        return explain_backward(matching, region, self._draws(matching))

    def _unexplained(self, matching: Matching, first: Value) -> Fault:
        return unexplained(matching, first)

    def _add(self, matching: Matching, fault: Fault) -> Matching | None:
        """Add a forward fault and its repeats, and return the matching of a run with them."""
        self.faults.append(fault)
        repeats, after = with_repeats(matching, self.faults, self._refuted)
        self.faults += repeats
        return None if self._is_full else after

    def _follow(self, matching: Matching, fault: Fault | None) -> bool:
        """Add a fault, and the later ones whose causes show in the forward pass of this trial."""
        while fault and (after := self._add(matching, fault)):
            matching, fault = after, self._cause(after)
        return True

    def _follow_unknown(self, matching: Matching, first: Value | None) -> bool:
        """Add a fault with no known cause, and patch it to find the later forward faults.

        A patch says nothing of gradients or of other batches, so the search ends with this trial's
        forward pass. But if the causes found after it explain everything with no patch, the port
        only took another route to the same result. That is no fault, and the search goes on.
        """
        trial, earlier = matching.comparison.trial, list(self.faults)
        reached, allowed, sites, cause = math.inf, _patches_allowed(matching), [], None
        while first:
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
        if explained and Comparison(trial, edits_of(earlier + explained)).agrees(LOOSE):
            self.faults = earlier + explained
            return True
        self.trials, self.reached = [trial], reached
        return False
