"""Both models on one batch and one set of weights, and whether they agree.

No tolerance is guessed. PyTorch runs once more with each result rounded to float32's digits, and
what that changes is the *floor*. Two sides agree if they are within a few floors of each other,
since a right port may hold constants in float32. If none does, they agree far more closely, and
the same measurement times `EXACT` shows a fault much sooner.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import torch

from ._jax_side import JaxSide, joined
from ._jaxpr import Site
from ._rounding import FLOAT32_BITS
from ._torch_side import TorchSide
from ._torch_tape import LARGE_WEIGHT, Edits, Enough, Tape, Value
from ._twins import Twins, fingerprint, norm, sketch, without_last

ROUNDING = 2.0**-FLOAT32_BITS
COARSE = 16.0  # A tolerance, as a multiple of the floor.
EXACT = COARSE / 2**14
EVERYTHING = range(2**62)
_NEAR_MISS = 1e-2


class Weights(NamedTuple):
    """How a trial's weights are made from the user's."""

    name: str
    noise: float = 0.0
    vectors: float = 1.0
    matrices: float = 1.0


GIVEN = Weights("the given weights")
PERTURBED = Weights("perturbed weights", 0.5)  # Zero biases and unit scales hide faults.
SMALL = Weights("small weights", 0.5, 0.1, 0.1)  # An eps counts for more.
LARGE = Weights("large weights", 0.5, 6.0, 1.5)  # A cap on an activation is reached.
HUGE = Weights("huge weights", 0.5, 12.0, 8.0)


class Lengths(NamedTuple):
    """For each side, the length of the axes whose last entry the other side does not compute."""

    torch: int = 0
    jax: int = 0


@dataclasses.dataclass(kw_only=True)
class _Run:
    loss: float = np.nan
    gradients: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)  # Sketches.

    @property
    def is_finite(self) -> bool:
        """Whether the loss and the gradients are numbers."""
        return abs(self.loss) < np.inf and all(norm(x) < np.inf for x in self.gradients.values())


@dataclasses.dataclass
class TorchRun(_Run):
    """What is kept of a PyTorch run. The loss is NaN if it was ended early."""

    tape: Tape
    loss_value: Value | None = None
    statistics: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def values(self) -> dict[Any, Value]:
        """The result of each operation, by key and in order."""
        return {x.key: x for operation in self.tape.operations for x in operation.outputs}


class JaxValue(NamedTuple):
    """One intermediate result in JAX, and the scalars that went into it."""

    site: Site
    size: int
    scalars: list[float]
    summary: np.ndarray


@dataclasses.dataclass
class JaxRun(_Run):
    """What is kept of a JAX run. Everything is named and arranged as in PyTorch."""

    statistics: dict[str, np.ndarray] | None
    values: list[JaxValue]  # Those of the forward pass.
    forward: Twins
    backward: Twins


class Bench:
    """The two sides, which hold the weights of one trial at a time."""

    def __init__(self, torch: TorchSide, jax: JaxSide, progress: Callable[[str], None]) -> None:
        self.torch, self.jax, self.progress = torch, jax, progress
        self.links, self.buffers = jax.mapping.params, jax.mapping.buffers
        self.trained = [link for link in self.links if link.tensor.requires_grad]
        if not self.trained:
            raise ValueError("no parameter that requires a gradient is left to compare")
        self.loaded: Weights | None = None

    def load(self, weights: Weights) -> None:
        """Put these weights into the PyTorch model, from which the JAX side reads them."""
        if weights != self.loaded:
            mapped = {
                id(x) for each in (*self.links, *self.buffers) for x in (each.tensor, each.second)
            }
            self.torch.load(*weights[1:], mapped)
            self.loaded = weights
        self.torch.reset_buffers()


class Trial:
    """One batch and one set of weights."""

    def __init__(
        self, bench: Bench, weights: Weights, batch: Any, number: int, lengths: Lengths
    ) -> None:
        self.bench, self.weights, self.batch = bench, weights, batch
        self.lengths = lengths
        self.name = f"{weights.name}, batch {number + 1}"

    def torch(
        self,
        edits: Edits,
        watch: range | None = EVERYTHING,
        *,
        backward: bool = True,
        bits: int = 0,
        seed: int = 0,
    ) -> TorchRun:
        """Run PyTorch. The arguments are those of `Tape`."""
        bench = self.bench
        bench.load(self.weights)
        run = TorchRun(Tape(bench.torch.model, edits, watch, bits=bits, length=self.lengths.torch))
        with contextlib.suppress(Enough):
            loss = bench.torch.loss(run.tape, self.batch, seed)
            run.loss, run.loss_value = loss.item(), run.tape.value_of(loss)
            run.statistics = {link.name: link.values().copy() for link in bench.buffers}
            if backward:
                tensors = [link.tensor for link in bench.trained]
                gradients = torch.autograd.grad(loss, tensors, materialize_grads=True)
                for link, gradient in zip(bench.trained, gradients, strict=True):
                    run.gradients[link.name] = sketch(
                        link.part(gradient.to_dense()).numpy(force=True)
                    )
        return run

    def _watch_jax(self, watcher: Callable[[np.ndarray, JaxValue, bool], None]) -> Any:
        side = self.bench.jax
        self.bench.load(self.weights)
        params, statistics = side.weights()
        program, _ = side.program(params, statistics, self.batch)
        shapes = [shape for link in self.bench.links for shape in link.leaves.values()]
        shapes += [x.shape for x in jax.tree.leaves(params)]
        large = {tuple(sorted(shape)) for shape in shapes if np.prod(shape) > LARGE_WEIGHT}

        def watch(array: np.ndarray, site: Site, scalars: list[float]) -> None:
            is_weight = tuple(sorted(array.shape)) in large  # Or a weight's gradient.
            if not program.is_backward(site):
                array = np.asarray(array[without_last(array.shape, self.lengths.jax)])
            if not is_weight and (summary := fingerprint(array)) is not None:
                watcher(
                    array, JaxValue(site, array.size, scalars, summary), program.is_backward(site)
                )

        return side.run(params, statistics, self.batch, watch)

    @functools.cached_property
    def jax(self) -> JaxRun:
        """The JAX run, which no edit changes."""
        passes: tuple[list[JaxValue], ...] = [], []
        loss, tree, new = self._watch_jax(lambda _, value, backward: passes[backward].append(value))
        side, statistics = self.bench.jax, None
        leaves = side.leaves(tree)
        gradients = {link.name: sketch(joined(link, leaves)) for link in self.bench.trained}
        if new is not None:
            leaves = side.leaves(new)
            statistics = {link.name: joined(link, leaves).copy() for link in self.bench.buffers}
        forward, backward = (Twins([value.summary for value in each]) for each in passes)
        return JaxRun(statistics, passes[0], forward, backward, loss=loss, gradients=gradients)

    def jax_arrays(self, positions: set[int]) -> dict[int, np.ndarray]:
        """Run JAX again, and return the forward values at these positions."""
        found: dict[int, np.ndarray] = {}
        count = iter(EVERYTHING)

        def keep(array: np.ndarray, *_: Any) -> None:
            if (position := next(count)) in positions:
                found[position] = np.array(array)
            if len(found) == len(positions):
                raise Enough

        with contextlib.suppress(Enough):
            self._watch_jax(keep)
        return found


class Comparison:
    """A trial's JAX run beside a PyTorch run in which some operations are edited."""

    def __init__(self, trial: Trial, edits: Edits, run: TorchRun | None = None) -> None:
        self.trial, self.edits = trial, edits
        self.run = run or trial.torch(edits)
        self._floors: dict[int, TorchRun] = {}

    def _rounded(self, bits: int) -> TorchRun:
        if bits not in self._floors:
            watch, backward = EVERYTHING if bits == FLOAT32_BITS else None, bool(self.run.gradients)
            self._floors[bits] = self.trial.torch(self.edits, watch, bits=bits, backward=backward)
        return self._floors[bits]

    @property
    def floor(self) -> TorchRun:
        """The same run with every result rounded."""
        return self._rounded(FLOAT32_BITS)

    def _is_within(
        self, read: Callable[[_Run], Any], run: TorchRun | None, least: float, grain: float
    ) -> bool:
        """Whether JAX agrees on what `read` takes from a run. `least` is the least floor."""
        ours, unedited = read(run or self.run), read(self.run)
        distance, size = norm(ours - read(self.trial.jax)), norm(ours)
        if distance == np.inf or distance <= grain * max(ROUNDING * size, least):
            return distance < np.inf
        # One draw of the floor can be low by chance, so a near miss gets two more.
        for fewer in range(3 if grain == COARSE and distance < _NEAR_MISS * size else 1):
            floor = norm(read(self._rounded(FLOAT32_BITS - fewer)) - unedited) / 2**fewer
            if distance <= grain * floor < np.inf:
                return True
        return False

    def loss_agrees(self, grain: float, run: TorchRun | None = None) -> bool:
        """Whether JAX's loss is that of `run`, or else of the comparison's own."""
        return self._is_within(lambda each: np.array(each.loss), run, 0, grain)

    @functools.cached_property
    def _least(self) -> float:
        """The floor of a gradient that should be zero, such as that of a key's bias."""
        return 1e-3 * ROUNDING * max(map(norm, self.run.gradients.values()))

    def gradient_agrees(self, name: str, grain: float, run: TorchRun | None = None) -> bool:
        """Likewise for the gradient of a parameter."""
        return self._is_within(lambda each: each.gradients[name], run, self._least, grain)

    def agrees(self, grain: float) -> bool:
        """Whether the loss and every gradient agree."""
        gradients = (self.gradient_agrees(name, grain) for name in self.run.gradients)
        return self.loss_agrees(grain) and all(gradients)
