"""Running both models on one batch and one set of weights."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from ._dropout import JaxDropouts
from ._fingerprints import LARGE_WEIGHT, FingerprintIndex, fingerprint, sketch, without_last
from ._jax_side import JaxSide, joined
from ._jaxpr import Site
from ._reference import Reference, SideRun, StopRun, TorchTrial, WeightSet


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
    """The two sides, which hold the weights of one trial at a time."""

    def __init__(
        self, torch: Reference, jax_model: Any, jax_loss: Any, batch: Any, **naming: Any
    ) -> None:
        self.torch, self.jax = torch, JaxSide(jax_model, jax_loss, torch, batch, **naming)
        self.params, self.buffers = self.jax.mapping.params, self.jax.mapping.buffers
        self.trained = self.jax.trained
        torch.link(self.params, self.buffers)

    def load(self, weights: WeightSet) -> None:
        """Start both sides afresh. The JAX side reads its weights from PyTorch's."""
        self.torch.load(weights)
        self.jax.state = {}


@dataclasses.dataclass(eq=False, kw_only=True)
class ModelTrial(TorchTrial):
    """A trial of both sides."""

    models: ModelPair
    jax_trim: int = 0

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
            if (found := fingerprint(array, self.torch.quantiles)) is not None:
                on_value(array, JaxValue(site, array.size, scalars, found))

        return *self.models.jax.run(params, statistics, self.batch, watch), dropouts

    @functools.cached_property
    def jax_run(self) -> JaxRun:
        """The JAX run. One is enough, since only PyTorch is ever edited."""
        values: list[JaxValue] = []
        loss, tree, new_statistics, dropouts = self._run_jax(lambda _, x: values.append(x))
        models, statistics = self.models, None
        leaves = models.jax.leaves(tree, of="gradients")
        length = self.torch.sketch_length
        gradients = {x.name: sketch(joined(x, leaves), length) for x in models.trained}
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
