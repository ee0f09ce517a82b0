"""The results of comparing two models as plain data, which the text and the plot both read."""

import dataclasses

from ._results import Finding


@dataclasses.dataclass(frozen=True)
class Point:
    """The error of one result in PyTorch's forward pass. `position` counts the operations."""

    position: int
    module: str
    operation: str
    error: float


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class ModelResults:
    """The fields of `ModelReport`, which describes them."""

    findings: list[Finding]
    notes: list[str]
    stages: list[str]
    is_complete: bool
    loss_error: float
    gradient_errors: dict[str, float]
    forward_errors: list[Point]
    explained_errors: list[Point]
    update_errors: list[float]
    precision_errors: dict[str, tuple[float, float]] = dataclasses.field(default_factory=dict)
    float64: bool = True
    trial: str
    batches: int
    device: dict[str, str]
    versions: dict[str, str]

    @property
    def ok(self) -> bool:
        """Whether there is no finding."""
        return not self.findings

    @property
    def max_error(self) -> float:
        """The worst error of the loss or of any gradient."""
        return max(self.loss_error, *self.gradient_errors.values())

    def _headline(self) -> str:
        if self.ok:
            *first, last = self.stages
            return f"MATCH in {', '.join(first)} and {last}"
        count = len(self.findings)
        return f"MISMATCH: {count} finding{'s' if count > 1 else ''}"
