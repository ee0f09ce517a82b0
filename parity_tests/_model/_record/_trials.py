"""Running both models on one batch and one set of weights."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import torch

from ._dropout import JaxDropouts
from ._fingerprints import FingerprintIndex, fingerprint, norm, sketch, without_last
from ._jax_side import JaxSide, joined
from ._jaxpr import Site
from ._operations import Operation, Value
from ._recorder import LARGE_WEIGHT, Edits, Recorder, StopRun
from ._torch_side import TorchSide, WeightSet
from ._torch_state import Changes

WHOLE_RUN = range(2**62)  # The window that holds every operation.


class EditedRunError(Exception):
    """The user's model raised with edits in place, as when they do not fit its tensors."""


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
    """What is kept of a PyTorch run. The loss is NaN if it stopped at the end of a window."""

    recorder: Recorder
    loss_value: Value | None = None
    statistics: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)

    @property
    def operations(self) -> list[Operation]:
        return self.recorder.operations

    @functools.cached_property
    def activations(self) -> dict[Any, Value]:
        """The results of the operations, by key and in order."""
        return {x.key: x for operation in self.operations for x in operation.outputs}


class JaxValue(NamedTuple):
    """One result of a JAX operation."""

    site: Site
    size: int
    scalars: list[float]  # The operation's scalar inputs, such as an eps.
    fingerprint: np.ndarray


@dataclasses.dataclass
class JaxRun(SideRun):
    """What is kept of a JAX run. Gradients and statistics have PyTorch's names and layouts."""

    statistics: dict[str, np.ndarray] | None
    activations: list[JaxValue]  # An index into this is a position in JAX's forward pass.
    forward: FingerprintIndex
    backward_values: list[JaxValue]  # Likewise for its backward pass.
    backward: FingerprintIndex
    dropouts: JaxDropouts


class ModelPair:
    """The copies of the two models, which hold the weights of one trial at a time."""

    def __init__(
        self,
        torch_model: Any,
        torch_loss: Any,
        jax_model: Any,
        jax_loss: Any,
        batch: Any,
        **naming: Any,
    ) -> None:
        self.torch = TorchSide(torch_model, torch_loss)
        self.jax = JaxSide(jax_model, jax_loss, self.torch, batch, **naming)
        # Each link ties a PyTorch tensor to the JAX leaves that stand for it.
        self.params, self.buffers = self.jax.mapping.params, self.jax.mapping.buffers
        self.trained = [link for link in self.params if link.tensor.requires_grad]
        if not self.trained:
            raise ValueError("no parameter that requires a gradient is left to compare")
        self.loaded: WeightSet | None = None

    def load(self, weights: WeightSet, state: Changes | None = None) -> None:
        """Put these weights into the PyTorch model, from which the JAX side reads them."""
        if weights != self.loaded:
            links = (*self.params, *self.buffers)
            self.torch.load(weights, {x for link in links for x in (link.tensor, link.second)})
            self.loaded = weights
        self.torch.state.reset(state or {})
        self.jax.state = {}


@dataclasses.dataclass(eq=False)
class ModelTrial:
    """One batch and one set of weights. `_last_position` explains the two lengths to trim."""

    models: ModelPair
    weights: WeightSet
    batch: Any
    batch_index: int
    torch_trim: int = 0
    jax_trim: int = 0
    before: "ModelTrial | None" = None  # Each side starts in the state that this one left it in.

    @property
    def name(self) -> str:
        return f"{self.weights.name}, batch {self.batch_index + 1}"

    def load(self) -> None:
        """Give the PyTorch model the weights and the state that the trial starts with."""
        self.models.load(self.weights, self.before.torch_run.state if self.before else None)

    def run_torch(
        self,
        edits: Edits,
        window: range | None = WHOLE_RUN,
        *,
        backward: bool = True,
        round_to: int = 0,
        seed: int = 0,
    ) -> TorchRun:
        """Run PyTorch under a `Recorder`, which describes the arguments."""
        models, trained = self.models, self.models.trained if backward else []
        self.load()
        model = models.torch.model
        run = TorchRun(Recorder(model, edits, window, round_to=round_to, trim=self.torch_trim))
        try:
            loss = models.torch.loss(run.recorder, self.batch, seed)
            gradients = models.torch.gradients(model, loss) if backward else {}
        except StopRun:
            return run
        except Exception as error:  # The user's code may raise anything on an edited result.
            if not edits:
                raise
            raise EditedRunError(f"{type(error).__name__}: {error}") from error
        run.loss, run.loss_value = loss.item(), run.recorder.values.get(loss)
        run.state = models.torch.state.changes()
        models.torch.state.reset(run.state)  # The run may have replaced a link's tensor.
        run.statistics = {link.name: link.values().copy() for link in models.buffers}
        for link in trained:
            gradient = gradients.get(link.tensor, torch.zeros(()).expand_as(link.tensor))
            run.gradients[link.name] = sketch(link.part(gradient).numpy(force=True))
        return run

    @functools.cached_property
    def torch_run(self) -> TorchRun:
        """The PyTorch run with no edits."""
        return self.run_torch({})

    def _run_jax(self, on_value: Callable[[np.ndarray, JaxValue], None]) -> tuple[Any, ...]:
        """Return JAX's results and dropouts, and pass on each array that has a fingerprint."""
        state = self.before.jax_run.state if self.before else {}
        self.load()
        self.models.jax.state, dropouts = state, JaxDropouts()
        params, statistics = self.models.jax.weights()
        shapes = [shape for link in self.models.params for shape in link.leaves.values()]
        shapes += [x.shape for x in jax.tree.leaves(params)]
        large = {tuple(sorted(shape)) for shape in shapes if np.prod(shape) > LARGE_WEIGHT}

        def watch(array: np.ndarray, site: Site, scalars: list[float]) -> None:
            if site.label is not None:
                dropouts.add(array, site)
                return
            if tuple(sorted(array.shape)) in large:  # A large weight, or its gradient.
                return
            if not site.is_backward:
                array = np.asarray(array[without_last(array.shape, self.jax_trim)])
            if (found := fingerprint(array)) is not None:
                on_value(array, JaxValue(site, array.size, scalars, found))

        return *self.models.jax.run(params, statistics, self.batch, watch), dropouts

    @functools.cached_property
    def jax_run(self) -> JaxRun:
        """The JAX run. One is enough, since only PyTorch is ever edited."""
        values: list[JaxValue] = []
        loss, tree, new_statistics, dropouts = self._run_jax(lambda _, x: values.append(x))
        models, statistics = self.models, None
        leaves = models.jax.leaves(tree, of="gradients")
        gradients = {link.name: sketch(joined(link, leaves)) for link in models.trained}
        if new_statistics is not None:
            leaves = models.jax.leaves(new_statistics)
            statistics = {link.name: joined(link, leaves).copy() for link in models.buffers}
        activations = [x for x in values if not x.site.is_backward]
        forward = FingerprintIndex([x.fingerprint for x in activations])
        later = [x for x in values if x.site.is_backward]
        backward = FingerprintIndex([x.fingerprint for x in later])
        run = JaxRun(statistics, activations, forward, later, backward, dropouts)
        run.loss, run.gradients, run.state = loss, gradients, models.jax.state
        return run

    def jax_arrays(self, positions: set[int]) -> dict[int, np.ndarray]:
        """Run JAX again, and return the whole activations at these positions."""
        found: dict[int, np.ndarray] = {}
        count = itertools.count()

        def keep(array: np.ndarray, _: JaxValue) -> None:
            if (position := next(count)) in positions:
                found[position] = np.array(array)
            if len(found) == len(positions):
                raise StopRun

        with contextlib.suppress(StopRun):
            self._run_jax(keep)
        return found
