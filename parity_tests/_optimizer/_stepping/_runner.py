"""What driving an optimizer means in either framework. Flat float64 vectors go in and out."""

import abc
import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from parity_tests._float64 import Lifting

from .._flat import FlatLayout
from .._problem import LEAVES, Gradients

GradientAt = Callable[[np.ndarray], np.ndarray]  # From weights to their gradient, for a closure.


class OptimizerError(Exception):
    """The user's optimizer, scheduler or hook failed on inputs that the checker made up."""


@dataclass(frozen=True)
class Sides:
    """How to build and step both sides. All but `lifting` are arguments of `compare`."""

    make_torch: Callable[[Any], Any]
    tx: Any
    groups: Mapping[str, Mapping[str, Any]] | None = None
    named: bool = False
    closure: bool = False
    torch_hook: Callable[..., Any] | None = None
    optax_hook: Callable[..., Any] | None = None
    step_args: Mapping[str, Any] = field(default_factory=dict)
    update_args: Mapping[str, Any] = field(default_factory=dict)
    lifting: Lifting | None = None  # It applies to float64 weights only.


class Runner(abc.ABC):
    """One side's optimizer and weights.

    An error in the user's code is raised as it is, or as an `OptimizerError` if `is_probing`.
    """

    def __init__(
        self, sides: Sides, layout: FlatLayout, dtype: str, device: torch.device | str = "cpu"
    ) -> None:
        self.sides, self.layout, self.dtype = sides, layout, dtype
        self.device, self.is_probing = torch.device(device), False
        self.lifting = sides.lifting if dtype == "float64" else None

    @abc.abstractmethod
    def reset(self, start: np.ndarray) -> None:
        """Begin anew at these weights, with fresh state."""

    @abc.abstractmethod
    def step(self, step: int, gradient: np.ndarray, gradient_at: GradientAt) -> None:
        """Take one step. Only the user's hooks read `step`, and they count from 0."""

    @abc.abstractmethod
    def values(self) -> np.ndarray:
        """Return a copy of the weights."""

    @abc.abstractmethod
    def move_to(self, weights: np.ndarray) -> None:
        """Overwrite the weights, and keep the optimizer's state."""

    def update_at(
        self, weights: np.ndarray, step: int, gradient: np.ndarray, gradient_at: GradientAt
    ) -> np.ndarray:
        """Take one step from `weights`, and return how it changed them."""
        self.move_to(weights)
        self.step(step, gradient, gradient_at)
        return self.values() - weights

    @contextlib.contextmanager
    def _users_code(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self.is_probing:
                raise OptimizerError(f"{type(error).__name__}: {error}") from error
            if self.layout.shapes.keys() == LEAVES.keys() and not hasattr(error, "__notes__"):
                leaves = ", ".join(f"{name} {x}" for name, x in self.layout.shapes.items())
                error.add_note(
                    f"The checker used its built-in leaves: {leaves}. If the optimizer does not "
                    "take such leaves, pass your own as leaves= or model=."
                )
            raise


def gradient_at(gradients: Gradients, layout: FlatLayout, step: int) -> GradientAt:
    """Return `gradients` at one step, on flat vectors. The user's function counts from 0."""

    @np.errstate(all="ignore")  # A run that overflows is reported, not warned about.
    def evaluate(weights: np.ndarray) -> np.ndarray:
        return layout.flatten(gradients(layout.split(weights.copy()), step - 1))

    return evaluate
