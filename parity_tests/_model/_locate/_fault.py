"""A fault that has been placed, and the edits that let the search go on past it."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from parity_tests._report import Finding, Kind

from .._record import Edit, Operation
from ._confirm import call_site


class Fault(NamedTuple):
    finding: Finding
    position: int  # Of its operation, in PyTorch's run.
    edits: Mapping[Operation, Edit]  # They make PyTorch do as JAX does. Empty if none was found.


def fault_at(
    operation: Operation,
    stage: str,
    kind: Kind,
    evidence: str,
    size: float,
    jax_source: str | None,
    edits: Mapping[Operation, Edit] | None = None,
) -> Fault:
    """Describe a fault in an operation, which the same operation in other layers may share."""
    alike = [each for each in edits or () if call_site(each) == call_site(operation)]
    finding = Finding(
        kind,
        evidence,
        stage=stage,
        module=operation.module,
        modules=list(dict.fromkeys(each.module for each in (operation, *alike))),
        operation=operation.name,
        torch_source=operation.line,
        jax_source=jax_source,
        size=size,
    )
    return Fault(finding, operation.position, edits or {})


def merged_findings(faults: Iterable[Fault]) -> list[Finding]:
    """Return the findings in order, with one for a fault that several modules share."""
    found: dict[Any, Finding] = {}
    for new, _, _ in sorted(faults, key=lambda x: (x.finding.stage != "forward", x.position)):
        key = new.stage, new.operation, new.cause or new.torch_source
        old = found.get(key, new)
        modules = list(dict.fromkeys(old.modules + new.modules))
        found[key] = dataclasses.replace(old, modules=modules)
    return list(found.values())
