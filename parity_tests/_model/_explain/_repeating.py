"""Most faults recur in every layer. So those that are proven are tried in all later layers at once.

Without this the search would find the same faults, but with several runs for each layer.
"""

import dataclasses
import itertools
from typing import NamedTuple

from parity_tests._report import Kind

from .._locate import Fault, Matching, call_site, inherited_error, repeated_at
from .._runs import WHOLE_RUN, Edit, Operation


class _Guess(NamedTuple):
    """That an operation shares a fault which was proven elsewhere."""

    operation: Operation
    edit: Edit
    fault: Fault

    def as_fault(self) -> Fault:
        """Return a fault that `merged_findings` adds to the one that was proven."""
        finding = self.fault.finding
        is_alike = self.operation.name == finding.operation
        finding = dataclasses.replace(finding, modules=[self.operation.module] if is_alike else [])
        position = max(self.operation.position, self.fault.position + 1)
        return Fault(finding, position, {self.operation: self.edit}, is_repeat=True)


def _guesses(matching: Matching, faults: list[Fault]) -> list[_Guess]:
    """Return where the faults may recur, from the last one on and in the order of the run."""
    later = matching.operations[min(each.position for each in faults[-1].edits) :]
    taken = {(x.finding.cause, each.key) for x in faults for each in x.edits}
    found = []
    for fault in faults:
        if fault.finding.cause and fault.finding.stage == "forward" and not fault.is_repeat:
            for each, edit in repeated_at(later, fault.edits, anywhere=fault.is_default).items():
                if (fault.finding.cause, each.key) not in taken:
                    taken.add((fault.finding.cause, each.key))
                    found.append(_Guess(each, edit, fault))
    return sorted(found, key=lambda guess: guess.operation.position)


def _is_right(whole: Matching, guess: _Guess) -> bool | None:
    """Judge a guess by a run that has it. Return None if an earlier difference is in the way."""
    result = whole.activations.get(guess.operation.outputs[0].key)
    if not result or not result.operation:
        return None
    if guess.fault.finding.kind is Kind.EPS:  # A wrong one may leave no suspect.
        inherited = inherited_error(whole, result.operation)
        return None if inherited is None else whole.error(result) <= inherited
    if not (suspect := whole.first_suspect) or (guess.fault.is_default and result in whole.matches):
        return True
    if result.position > suspect.position:
        return None
    start = result.position if result in whole.matches else result.position + 1
    return any(x.applies_weights for x in whole.operations[start : suspect.position])


def with_repeats(
    matching: Matching, faults: list[Fault], refuted: set[str]
) -> tuple[list[Fault], Matching | None]:
    """Return the repeats that hold, and the matching of a run with them and the last fault.

    `refuted` holds the call sites at which a guess has failed, and is updated.
    """
    refuted -= set(map(call_site, faults[-1].edits))
    guesses = [x for x in _guesses(matching, faults) if call_site(x.operation) not in refuted]
    kept: list[_Guess] = []
    while True:
        edits = [faults[-1].edits, *({x.operation: x.edit} for x in kept + guesses)]
        whole = matching.rerun(edits, WHOLE_RUN)
        verdicts = [whole and _is_right(whole, guess) for guess in guesses]
        count = len(list(itertools.takewhile(bool, verdicts)))
        kept, guesses = kept + guesses[:count], guesses[count:]
        if not guesses:
            return [guess.as_fault() for guess in kept], whole
        if verdicts[count] is None:
            guesses = []
        else:
            refuted.add(call_site(guesses[0].operation))
            guesses = [x for x in guesses if call_site(x.operation) not in refuted]
