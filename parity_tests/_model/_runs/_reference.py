"""PyTorch's side of a check, as the rest sees it. It is a live model or a recording."""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from optax_ext._mapping import Match, Shape, TensorSpec, Trace
from parity_tests._calls import map_instances

from ._fingerprints import QUANTILES, SKETCH_LENGTH, is_rounded, norm, relative_error
from ._operations import Dropout, Edits, Operand, Operation, Value

FLOAT32_BITS = 24  # Of the significand.
UNIT_ROUNDOFF = 2.0**-FLOAT32_BITS
WHOLE_RUN = range(2**62)  # The window that holds every operation.
_CAPS = ("relu6", "hardtanh", "clamp", "clamp_max", "clamp_min", "clip")


class WeightSet(NamedTuple):
    """How a trial's weights are made from the given ones: add noise, and then scale."""

    name: str
    noise: float = 0.0
    vector_scale: float = 1.0
    matrix_scale: float = 1.0

    def factors(self, shape: Sequence[int]) -> tuple[float, float]:
        """Return the most that is added to a weight of this shape, and the scale."""
        sizes = [size for size in shape if size > 1]
        if len(sizes) > 1:
            return self.noise / math.sqrt(math.prod(sizes[1:])), self.matrix_scale
        return self.noise / 4, self.vector_scale

    def statistic(self, given: Any, draw: Any) -> Any:
        """Return a running statistic, which stays positive. `draw` is between 0 and 1."""
        return given * (1 + self.noise * draw) + 0.2 * self.noise * draw


GIVEN = WeightSet("the given weights")
PERTURBED = WeightSet("perturbed weights", 0.5)  # Zero biases and unit scales would hide faults.
SMALL = WeightSet("small weights", 0.5, 0.1, 0.1)  # These make an eps matter.
LARGE = WeightSet("large weights", 0.5, 6.0, 1.5)  # These and the next reach caps, as in ReLU6.
HUGE = WeightSet("huge weights", 0.5, 12.0, 8.0)


class EditedRunError(Exception):
    """The user's model raised with edits in place, as when they do not fit its tensors."""


class StopRun(BaseException):
    """Ends a run early. It is no `Exception`, so that the user's code does not catch it."""


class Average(NamedTuple):
    """One step of a running statistic. `biased` differs from `batch` only for a variance."""

    momentum: float
    batch: np.ndarray
    biased: np.ndarray


@dataclasses.dataclass(kw_only=True)
class SideRun:
    """The loss of one side's run, and a sketch of each gradient by PyTorch's name."""

    loss: float = np.nan
    gradients: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    state: dict[Any, Any] = dataclasses.field(default_factory=dict)  # What it leaves to the next.

    @property
    def is_finite(self) -> bool:
        return abs(self.loss) < np.inf and all(norm(x) < np.inf for x in self.gradients.values())


@dataclasses.dataclass
class TorchRun(SideRun):
    """What is kept of a PyTorch run. The loss is NaN if it stopped at the end of a window.

    Attributes:
        other_gradients: The sketches for the parameters that no leaf stands for.
        statistics: The running statistics that leaves stand for, after the run.
        averages: What BatchNorm averaged into each running statistic.
        changed: The buffers of floats that the run changed.
        first_random: The first operation that may draw random numbers.
        half_precision: The first place that asks for it.
    """

    edits: Edits = dataclasses.field(default_factory=dict)
    operations: list[Operation] = dataclasses.field(default_factory=list)
    dropouts: list[Dropout] = dataclasses.field(default_factory=list)
    loss_value: Value | None = None
    other_gradients: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    statistics: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    averages: dict[str, list[Average]] = dataclasses.field(default_factory=dict)
    changed: list[str] = dataclasses.field(default_factory=list)
    first_random: str | None = None
    half_precision: str | None = None

    @functools.cached_property
    def activations(self) -> dict[Any, Value]:
        """The results of the operations, by key and in order."""
        return {x.key: x for operation in self.operations for x in operation.outputs}

    @functools.cached_property
    def has_float32_constants(self) -> bool:
        """Whether it uses a constant that was rounded to float32, such as a table of positions."""
        operands: list[Operand] = []
        map_instances(operands.append, [(x.args, x.kwargs) for x in self.operations], Operand)
        # The batch is the same on both sides, whatever its dtype was.
        tensors = {x.constant for x in operands if not x.value or x.value.operation} - {None}
        return any(is_rounded(x.numpy(force=True).real) for x in tensors)

    def bear_on_loss(self, names: Sequence[str]) -> list[str]:
        """Return the parameters whose gradients count, unlike an unused head or a key's bias."""
        sizes = {name: norm(x) for name, x in (self.gradients | self.other_gradients).items()}
        return [name for name in names if not sizes.get(name, 0) <= 1e-10 * max(sizes.values())]


class RoundingErrors(NamedTuple):
    """How far rounding moves each result of a run.

    For the two kinds of fingerprint that is a relative error, by the activation's key.
    """

    loss: float
    gradients: dict[str, float]
    statistics: dict[str, float]
    fingerprint: dict[Any, float]
    gradient_fingerprint: dict[Any, float]

    @classmethod
    def between(cls, exact: TorchRun, rounded: TorchRun) -> Self:
        def distances(field: str) -> dict[str, float]:
            ours, theirs = getattr(exact, field), getattr(rounded, field)
            return {name: norm(x - ours[name]) for name, x in theirs.items()}

        def errors(field: str) -> dict[Any, float]:
            return {
                key: relative_error(ours, theirs)
                for key, value in rounded.activations.items()
                if (theirs := getattr(value, field)) is not None
                if (ours := getattr(exact.activations.get(key), field, None)) is not None
            }

        loss = norm(rounded.loss - exact.loss)
        of_values = errors("fingerprint"), errors("gradient_fingerprint")
        return cls(loss, distances("gradients"), distances("statistics"), *of_values)


class Source(abc.ABC):
    """What the JAX model needs of a PyTorch model, in order to get its weights.

    Attributes:
        tensors: Its parameters and buffers.
        constants: The shape of each tensor that is no parameter, or None if it cannot be read.
    """

    tensors: list[TensorSpec]
    constants: dict[str, Shape | None]

    @abc.abstractmethod
    def values(self, name: str) -> np.ndarray:
        """Return a tensor's present values. They must not be written to."""

    @abc.abstractmethod
    def run_converter(self, convert: Any, split: Callable[[Any], Any]) -> tuple[Any, Trace]:
        """Return the JAX model that a converter makes, and where it puts each weight."""

    @abc.abstractmethod
    def use_order(self, batch: Any) -> list[str]:
        """Return the parameters' names, in the order in which the loss first uses them."""

    def linked(self, link: Match, read: Callable[[str], np.ndarray] | None = None) -> np.ndarray:
        """Return what a link's leaves stand for, in the tensor's layout."""
        read = read or self.values
        values = link_part(link, read(link.name))
        if link.second_name is not None:
            values = values.copy()
            values[: link.added] += read(link.second_name)[: link.added]
        return values


def link_part(link: Match, x: Any) -> Any:
    """Return the part that a link's leaves stand for, in an array like its tensor."""
    return x[link.start :] if link.start else x


class Reference(Source):
    """A source that also gives PyTorch's runs.

    Attributes:
        device: Where it runs.
        version: PyTorch's.
        tf32: On a GPU, the operations that use TF32.
        drop_path: The rates of stochastic depth, which is switched off.
        quantiles: The number of them in a fingerprint.
        sketch_length: That of a gradient's sketch.
        params: The parameters that are compared, which `link` sets.
        buffers: Likewise.
    """

    device: str
    version: str
    tf32: list[str] | None
    drop_path: set[Any]
    quantiles, sketch_length = QUANTILES, SKETCH_LENGTH

    def link(self, params: Sequence[Match], buffers: Sequence[Match]) -> None:
        """Say which tensors the other side has."""
        self.params, self.buffers = params, buffers

    def root_mean_square(self, link: Match) -> float:
        """Return that of the user's weights. The given ones must be loaded."""
        return norm(self.linked(link).astype(float, copy=False)) / math.sqrt(link.size or 1)

    def refuse_random_loss(self, trial: "TorchTrial") -> None:
        """Raise if the loss changes with the seed. A recording was checked when it was made."""

    @abc.abstractmethod
    def load(self, weights: WeightSet, state: Any = None) -> None:
        """Take on these weights, and the state that a run has left."""

    @abc.abstractmethod
    def run(
        self,
        trial: "TorchTrial",
        edits: Edits,
        window: range | None,
        backward: bool,
        **options: int,
    ) -> TorchRun:
        """Return a trial's run. `Recorder` describes the arguments. A recording takes no edits."""

    @abc.abstractmethod
    def rounding_errors(self, trial: "TorchTrial", run: TorchRun, bits: int) -> RoundingErrors:
        """Return what changes in a run if every result is rounded to so many bits."""


@dataclasses.dataclass(eq=False)
class TorchTrial:
    """One batch and one set of weights. `_last_position` explains the length to trim."""

    torch: Reference
    weights: WeightSet
    batch: Any
    batch_index: int
    torch_trim: int = 0
    before: Self | None = None  # Each side starts in the state that this one left it in.

    @property
    def name(self) -> str:
        return f"{self.weights.name}, batch {self.batch_index + 1}"

    def load(self) -> None:
        """Give the PyTorch model the weights and the state that the trial starts with."""
        self.torch.load(self.weights, self.before.torch_run.state if self.before else None)

    def run_torch(
        self,
        edits: Edits,
        window: range | None = WHOLE_RUN,
        *,
        backward: bool = True,
        **options: int,
    ) -> TorchRun:
        """Run PyTorch under a `Recorder`, which describes the arguments."""
        return self.torch.run(self, edits, window, backward, **options)

    @functools.cached_property
    def torch_run(self) -> TorchRun:
        """The PyTorch run with no edits."""
        return self.run_torch({})

    def on_all_weights(self, later: Sequence[Self]) -> list[Self]:
        """Given the trials of the later batches, return all trials.

        Those on other weights than the given ones come first, since they show faults more clearly.
        """
        perturbed = [dataclasses.replace(self, weights=PERTURBED)]
        for trial in later:
            perturbed.append(dataclasses.replace(trial, weights=PERTURBED, before=perturbed[-1]))
        has_cap = any(operation.name in _CAPS for operation in self.torch_run.operations)
        sets = (SMALL, LARGE, HUGE) if has_cap else (SMALL, LARGE)
        small, *large = (dataclasses.replace(self, weights=weights) for weights in sets)
        return [perturbed[0], small, *perturbed[1:], *large, self, *later]
