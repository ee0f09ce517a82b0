"""A fault that has been placed, and the edits that let the search go on past it."""

import dataclasses
import functools
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from parity_tests._calls import map_instances
from parity_tests._report import Finding, Kind

from .._runs import Edit, Edits, Operand, Operation, with_edits


class Fault(NamedTuple):
    finding: Finding
    position: int  # Of its operation, in PyTorch's run.
    edits: Mapping[Operation, Edit]  # They make PyTorch do as JAX does. Empty if none was found.
    is_default: bool = False  # It may come from a library's default, and so recur on any line.
    is_repeat: bool = False  # It is an earlier fault, in one more operation.


def _call(operation: Operation) -> str:
    """Return an operation's name and arguments, with only the rank of each tensor."""
    arguments = map_instances(lambda x: len(x.shape), (operation.args, operation.kwargs), Operand)
    return repr((operation.name, arguments))


def call_site(operation: Operation) -> str:
    """Return what an operation has in common with itself in another layer or time step."""
    module = re.sub(r"(?<![^.])\d+(?![^.])", "*", operation.module)  # As in "blocks.*.attn".
    return repr((module, operation.line, _call(operation)))


def is_in_caller(operation: Operation, other: Operation) -> bool:
    """Whether an operation's module holds the module of another."""
    prefix = f"{operation.module}." if operation.module else ""
    return other.module != operation.module and other.module.startswith(prefix)


def repeated_at(
    operations: Iterable[Operation], edits: Mapping[Operation, Edit], *, anywhere: bool = False
) -> dict[Operation, Edit]:
    """Return the edits for those operations that have the same call site, or just the same call."""
    site = _call if anywhere else call_site
    names, by_site = {each.name for each in edits}, {site(x): edit for x, edit in edits.items()}
    return {x: by_site[site(x)] for x in operations if x.name in names and site(x) in by_site}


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
    by_patch: dict[str, Any] = {}
    for fault in sorted(faults, key=lambda x: (x.finding.stage != "forward", x.position)):
        new = fault.finding
        key = new.stage, new.operation, new.cause or new.torch_source
        if fault.edits and not new.cause:
            # In a later layer it may first show at another operation, but the same patch mends it.
            key = by_patch.setdefault(call_site(next(iter(fault.edits))), key)
        old = found.get(key, new)
        modules = list(dict.fromkeys(old.modules + new.modules))
        found[key] = dataclasses.replace(old, modules=modules)
    return list(found.values())


def edits_of(faults: Iterable[Fault]) -> Edits:
    """Return the edits of all the faults together."""
    return functools.reduce(with_edits, (fault.edits for fault in faults), {})
