"""A difference that has been located, and the edits that let the search go on past it."""

import dataclasses
import re
from collections.abc import Iterable, Mapping
from typing import Any

from parity_tests._report import Finding, Kind

from ._torch_tape import Edit, Edits, Key, Operand, Operation, on_tensors


@dataclasses.dataclass
class Fault:
    """A finding, with the position of its operation in PyTorch's run."""

    finding: Finding
    position: int
    edits: dict[Key, Edit] = dataclasses.field(default_factory=dict)


def fault_at(
    operation: Operation,
    stage: str,
    kind: Kind,
    evidence: str,
    size: float,
    jax_source: str | None,
    modules: Iterable[str] = (),
    edits: Mapping[Operation, Edit] | None = None,
) -> Fault:
    """Describe a fault in an operation, which other modules may share."""
    finding = Finding(
        kind,
        evidence,
        stage=stage,
        module=operation.module,
        modules=list(dict.fromkeys([operation.module, *modules])),
        operation=operation.name,
        torch_source=operation.line,
        jax_source=jax_source,
        size=size,
    )
    return Fault(finding, operation.position, {x.key: edit for x, edit in (edits or {}).items()})


def merged(faults: Iterable[Fault]) -> list[Finding]:
    """Return the findings in order, with one for a fault that several modules share."""
    found: dict[Any, Finding] = {}
    for fault in sorted(faults, key=lambda x: (x.finding.stage != "forward", x.position)):
        new = fault.finding
        same = new.stage, new.operation, new.torch_source if new.cause is None else new.cause
        old = found.setdefault(same, new)
        found[same] = dataclasses.replace(
            old, modules=list(dict.fromkeys(old.modules + new.modules))
        )
    return list(found.values())


def with_edits(edits: Edits, more: Mapping[Key, Edit]) -> Edits:
    """Return the edits with some more."""
    return {**edits, **{key: (*edits.get(key, ()), edit) for key, edit in more.items()}}


def likeness(operation: Operation) -> str:
    """Return what an operation has in common with itself in another layer or time step."""
    options = on_tensors(lambda x: len(x.shape), (operation.args, operation.kwargs), Operand)
    module = re.sub(r"(?<![^.])\d+(?![^.])", "*", operation.module)
    return repr((module, operation.name, operation.line, options))
