"""The results of a comparison as plain data, which the text and the plot both read."""

import dataclasses
import enum
from typing import Any

import numpy as np


class Kind(enum.StrEnum):
    """What a finding is about. The value is its label."""

    RATE = "Learning rate"
    SIGN = "Flipped sign"
    SCHEDULE_OFFSET = "Schedule off"
    SCHEDULE = "Schedule"
    LATE_STEPS = "Late steps"
    BIAS_CORRECTION = "Bias correction"
    STEP_SIZE = "Step size"
    WEIGHT_DECAY = "Weight decay"
    COUPLED_DECAY = "Coupled decay"
    DECAY_ORDER = "Decay order"
    WEIGHT_SIZE = "Weight size"
    EPS = "Eps"
    CLIPPING = "Clipping"
    THRESHOLD = "Threshold"
    MOMENTUM = "Momentum"
    SECOND_MOMENT = "Second moment"
    LAYOUT = "Layout"
    LEAF_SIZE = "Leaf size"
    BASIS = "Basis"
    HESSIAN = "Hessian"
    ACCUMULATION = "Accumulation"
    ALGORITHM = "Different algorithms"
    CLOSURE = "Closure"
    ROUNDING = "Rounding"
    QUANTIZATION = "8-bit state"
    NOT_FINITE = "Not finite"
    NO_MOVEMENT = "No movement"
    PADDING = "Padding"
    ACTIVATION = "Activation"
    NORMALISATION = "Normalisation"
    AXES = "Order of axes"
    ORDER = "Order of parts"
    SCALE = "Scale"
    CONSTANT = "Constant"
    MASK = "Mask"
    HEADS = "Attention heads"
    POSITIONS = "Positions"
    ROUTING = "Routing"
    RESIZING = "Resizing"
    BROADCAST = "Broadcast"
    NAN = "NaN"
    INPUT = "Input"
    OPERATION = "Operation"
    LOSS = "Loss"
    GRADIENT = "Gradient"
    PRECISION = "Precision"
    DROPOUT = "Dropout"
    FROZEN = "Frozen weight"
    CONVERTER = "Converter"
    UNKNOWN = "Unknown"

    def found(self, evidence: str, **place: Any) -> list["Finding"]:
        """Return a list of one finding. A test for a cause returns that, or an empty list."""
        return [Finding(self, evidence, **place)]


@dataclasses.dataclass(frozen=True)
class Finding:
    """One conclusion of a check. As text it is "Label: evidence".

    Attributes:
        kind: A member of a string enum, equal to its label, such as "Weight decay".
        evidence: What was seen, in sentences whose wording may change.
        leaves: The leaves that it is confined to. Empty if it is not confined.
        step: The step, counted from 1, if the finding is about one.
        offset: For "Schedule off", the steps by which Optax's schedule is ahead.
        cause: The finding as text if it names a cause, and None if it only says what was seen.
        stage: "forward", "backward", "buffers", "precision" or "update". This and the rest are set
            by `compare_models` alone.
        module: PyTorch's dotted name for the first module with the fault. It is "" for the model's
            own `forward` and for the loss.
        modules: Every module that has it.
        operation: PyTorch's name for the operation, such as "conv2d".
        torch_source: "file:line" of that operation, in your code.
        jax_source: The same for its counterpart in JAX.
        size: The difference, as a share of the size of what differs.
        torch_operations: With no cause, what PyTorch runs from the last values that match to the
            first that differs. Each entry is "file:line: operations".
        jax_operations: The same for JAX.
    """

    kind: Kind
    evidence: str
    _: dataclasses.KW_ONLY
    leaves: list[str] = dataclasses.field(default_factory=list)
    step: int | None = None
    offset: int = 0
    stage: str | None = None
    module: str | None = None
    modules: list[str] = dataclasses.field(default_factory=list)
    operation: str | None = None
    torch_source: str | None = None
    jax_source: str | None = None
    size: float | None = None
    torch_operations: list[str] = dataclasses.field(default_factory=list)
    jax_operations: list[str] = dataclasses.field(default_factory=list)
    cause: str | None = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        is_named = self.kind not in (Kind.UNKNOWN, Kind.NOT_FINITE)
        object.__setattr__(self, "cause", str(self) if is_named else None)

    def __str__(self) -> str:
        amount = ("", " by one", " by two", " by three")[abs(self.offset)]
        return f"{self.kind}{amount}: {self.evidence}"


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class Results:
    """The fields of `Report`, which describes them."""

    max_error: float
    first_bad_step: int | None
    first_bad_leaf: str | None
    hints: list[str]
    twin: str | None
    floor_multiple: float | None
    steps: int
    dtype: str
    measured_in: str
    seed: int
    device: dict[str, str]
    versions: dict[str, str]
    recorded_steps: list[int]
    errors: dict[str, list[float]]
    tolerances: dict[str, list[float]]
    findings: list[Finding] = dataclasses.field(default_factory=list)
    horizon: int = 0
    reached: list[str] = dataclasses.field(default_factory=list)
    not_reached: list[str] = dataclasses.field(default_factory=list)
    lifted: str | None = None

    @property
    def ok(self) -> bool:
        """Whether nothing was found, in the steps that were taken or beyond them."""
        return self.first_bad_step is None and not self.findings

    def _headline(self) -> str:
        steps = counted(self.steps, f"{self.dtype} step")
        if self.first_bad_step is None:
            return f"MATCH over {steps}" if self.ok else f"MISMATCH beyond {steps} that agree"
        return f"MISMATCH from step {self.first_bad_step}, in leaf {self.first_bad_leaf!r}"

    def _worst_leaves(self) -> list[str]:
        """Return the leaves by falling error, after the first bad one."""
        worst = {leaf: np.nan_to_num(np.max(e), nan=np.inf) for leaf, e in self.errors.items()}
        return sorted(worst, key=lambda leaf: (leaf != self.first_bad_leaf, -worst[leaf]))


def counted(count: int, noun: str) -> str:
    """Return "1 step" or "2 steps"."""
    return f"{count} {noun}s" if count > 1 else f"{count} {noun}"


def factor_text(factor: float) -> str:
    """Return a factor with so many digits that one near 1 does not read as 1."""
    return f"{factor:.6g}" if abs(factor - 1) > 1e-3 else f"{factor:.9g}"


def printable(text: str) -> str:
    """Spell out control characters, so that a name cannot steer the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
