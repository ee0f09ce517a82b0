"""What is kept of PyTorch's runs on one batch and one set of weights. Recordings store it."""

import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import numpy as np

from .._runs import GIVEN, SMALL, WeightSet, norm

AS_TRAINED = "as trained"
LOSS = ""  # Stands among the names of the weights.


def trials_as_trained(batches: int) -> list[tuple[WeightSet, int]]:
    """Return the weights and the batch's index for each comparison without float64."""
    # More noise than in float64. Attention that is nearly uniform would hide a fault in rounding.
    noisy = WeightSet("perturbed weights", 1.5)
    return [*((noisy, i) for i in range(batches)), (SMALL, 0), (GIVEN, 0)]


class NotRunnableError(ValueError):
    """A side raises or overflows in its own dtypes, which it may not do in float64."""


def half_weights(dtypes: Iterable[str]) -> str | None:
    """Name the first of the weights' dtypes that is narrower than float32."""
    return next((f"weights in {x}" for x in dtypes if "float16" in x or "float8" in x), None)


class Call(NamedTuple):
    """An operation of PyTorch's."""

    module: str
    operation: str
    line: str | None


class Activation(NamedTuple):
    """A result on the way to the loss that is no weight and no mere rearrangement."""

    call: Call
    bits: int  # Of its significand, as trained.
    inputs: list[int]  # The positions of the activations that it is computed from.
    uses_params: bool
    is_layer: bool  # Its operation combines weights with data.


@dataclasses.dataclass(frozen=True, kw_only=True)
class PrecisionRecord:
    """The wide run, and the errors of the others.

    Those are `AS_TRAINED`, and runs with results rounded to some number of bits, such as "8".

    Attributes:
        half_precision: The first use of it, and where, if PyTorch has any.
        loss: The wide run's loss.
        gradients: A `projection` of each of its gradients, in the order of the weights' first use.
        first_uses: The operation that first uses each weight, and for `LOSS` the last of all.
        errors: For each other run, how far off its loss is, and then each of those projections.
        activations: Those of the wide run, in order.
        summaries: For each, its `summary`, and that without the last entry of any axis of `length`.
        length: That of the batch's sequences, or 0.
        summary_errors: For each other run, the `summary_errors` of each activation.
    """

    half_precision: str | None
    loss: float
    gradients: dict[str, np.ndarray]
    first_uses: dict[str, Call]
    errors: dict[str, np.ndarray]
    activations: list[Activation]
    summaries: np.ndarray
    length: int
    summary_errors: dict[str, np.ndarray]

    def bear_on_loss(self, names: Iterable[str]) -> list[str]:
        """Return the parameters whose gradients count, unlike an unused head's or a key's bias."""
        sizes = {name: norm(x) for name, x in self.gradients.items()}
        return [name for name in names if sizes.get(name, 0) > 1e-6 * max(sizes.values())]

    def to_data(self) -> dict[str, Any]:
        """Return the fields as a tree of JSON's values and of arrays."""
        return vars(self) | {
            "first_uses": {name: list(call) for name, call in self.first_uses.items()},
            "activations": [[list(call), *rest] for call, *rest in self.activations],
        }

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> Self:
        """The inverse of `to_data`."""
        first_uses = {name: Call(*call) for name, call in data["first_uses"].items()}
        activations = [Activation(Call(*call), *rest) for call, *rest in data["activations"]]
        return dataclasses.replace(cls(**data), first_uses=first_uses, activations=activations)
