"""The update stage, in two parts. It needs no PyTorch, whose half comes from a subclass.

First both optimizers get the same gradients. If nothing has differed, each side then trains on its
own gradients.
"""

import abc
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_ext._mapping import Match
from parity_tests._report import Finding, Kind

from ._runs import GIVEN, LOOSE, JaxSide, ModelPair, host, joined, norm, sketch

_OWN_TOLERANCE = 1e-4
Steps = list[dict[str, np.ndarray]]  # A sketch of each weight after each step.


def _split(link: Match, x: Any) -> Iterator[Any]:
    """Split a tensor into the link's leaves. `compare` also tries tensors with shorter axes."""
    if x.shape == link.shape:
        return link.split(x)
    x = x.transpose(link.layout.axes) if x.ndim == len(link.layout.axes) else x
    return iter(jnp.array_split(x, len(link.leaves), -1))


def _join(link: Match, leaves: Mapping[str, Any], shape: tuple[int, ...]) -> Any:
    """The inverse of `_split`."""
    if shape == link.shape:
        return joined(link, leaves, jnp)
    x = jnp.concatenate([leaves[path] for path in link.leaves], -1)
    return x.transpose(np.argsort(link.layout.axes)) if x.ndim == len(link.layout.axes) else x


def by_torch_name(side: JaxSide, tx: Any, still: set[str]) -> optax.GradientTransformation:
    """Make a transformation of the JAX model's tree take PyTorch's tensors, as `compare` wants.

    The tensors in `still` get no gradient and no update.
    """
    links = side.mapping.params

    def tree(tensors: Mapping[str, Any], of: Any = "weights") -> Any:
        leaves: dict[str, Any] = {}
        for link in links:
            x = tensors[link.name] if link.name in tensors else jnp.zeros(link.shape)
            leaves.update(zip(link.leaves, _split(link, x), strict=True))
        return side.tree(leaves, side.model.params, jnp, of)

    def update(grads: Any, state: Any, params: Any) -> tuple[Any, Any]:
        zeros = {name: jnp.zeros_like(grads[name]) for name in still & grads.keys()}
        updates, state = tx.update(tree(grads | zeros, "gradients"), state, tree(params))
        leaves = side.leaves(updates, jnp, "updates")
        moving = (link for link in links if link.name in grads.keys() - still)
        return zeros | {x.name: _join(x, leaves, grads[x.name].shape) for x in moving}, state

    return optax.GradientTransformation(lambda params: tx.init(tree(params)), update)


def whole_steps(tx: Any, batches: int) -> optax.GradientTransformation:
    """Give each gradient to an accumulating transformation as often as it takes to step."""

    def update(grads: Any, state: Any, params: Any) -> tuple[Any, Any]:
        def again(_: Any, carry: Any) -> tuple[Any, Any]:
            updates, state = tx.update(grads, carry[1], params)
            return optax.tree.add(carry[0], updates), state

        return jax.lax.fori_loop(1, batches, again, tx.update(grads, state, params))

    return optax.GradientTransformation(tx.init, update)


@dataclasses.dataclass
class UpdateStage(abc.ABC):
    """JAX's optimizer, and the batch for each step. `run` fills in the findings and the rest."""

    models: ModelPair
    tx: Any
    batches: list[Any]
    findings: list[Finding] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    errors: list[float] = dataclasses.field(default_factory=list)  # Of the worst weight, by step.
    _lifting: Any = None  # If the optimizers compute in low precision, as Muon does.
    # Above `_OWN_TOLERANCE` for an optimizer that cannot be lifted, such as torchao's.
    _tolerances: dict[str, float] = dataclasses.field(default_factory=dict)
    _moved: list[str] = dataclasses.field(default_factory=list)  # JAX's constants that tx changed.

    def __post_init__(self) -> None:
        if names := self.models.jax.mapping.cut:
            raise ValueError(
                f"the converter keeps only part of {names[0]}, so training cannot be compared. "
                "Give no make_torch and tx, or name it in ignore"
            )

    @property
    @abc.abstractmethod
    def _clips(self) -> bool:
        """Whether PyTorch's loop clips the gradient."""

    @property
    @abc.abstractmethod
    def _unused(self) -> set[str]:
        """The parameters that some batch gives no gradient, so that PyTorch skips their step."""

    @abc.abstractmethod
    def _on_shared_gradients(self) -> None:
        """Add the findings of the first part."""

    @abc.abstractmethod
    def _train_torch(self) -> tuple[Steps, list[dict[str, float]]]:
        """Return PyTorch's weights after each step, and their rounding errors."""

    @functools.cached_property
    def _still(self) -> set[str]:
        """The parameters that sit out the first part.

        It gives every leaf a gradient, and cannot pair a recurrent cell's two biases with one.
        """
        links = [x for x in self.models.params if x.second_name is not None or x.start]
        biases = {name for link in links for name in (link.name, link.second_name) if name}
        return self._unused | {x for x in biases if self.models.jax.specs[x].requires_grad}

    def _sketch(self, values: np.ndarray) -> np.ndarray:
        return sketch(values, self.models.torch.sketch_length)

    def _train_jax(self, *, hides_frozen: bool = False) -> Iterator[dict[str, np.ndarray]]:
        """Yield a sketch of each weight after each step. `hides_frozen` zeroes their gradients."""
        side = self.models.jax
        tx = self._lifting.in_optax(self.tx) if self._lifting else self.tx
        self.models.load(GIVEN)
        params, statistics = jax.tree.map(np.array, side.weights())

        @jax.jit
        def step(params: Any, state: Any, gradients: Any) -> tuple[Any, Any]:
            updates, state = tx.update(gradients, state, params)
            return optax.apply_updates(params, updates), state

        with host():
            state = jax.jit(tx.init)(params)
        for batch in self.batches:
            _, gradients, new = side.run(params, statistics, batch)
            statistics = statistics if new is None else new
            if hides_frozen:
                gradients = self._without_frozen(gradients)
            with host():
                params, state = step(params, state, gradients)
            leaves = side.leaves(jax.tree.map(np.asarray, params))
            self._moved = [x for x, old in side.constants.items() if (leaves[x] != old).any()]
            yield {link.name: self._sketch(joined(link, leaves)) for link in self.models.params}

    def _without_frozen(self, gradients: Any) -> Any:
        """Return the gradients, with zeros where PyTorch trains nothing."""
        side, trained = self.models.jax, {x for link in self.models.trained for x in link.leaves}
        leaves = side.leaves(gradients, np, "gradients").items()
        kept = {path: leaf if path in trained else np.zeros_like(leaf) for path, leaf in leaves}
        return side.tree(kept, side.model.params, np, "gradients")

    def _on_own_gradients(self) -> None:
        in_jax, in_torch = list(self._train_jax()), self._train_torch()
        steps = list(self._judged(in_jax, *in_torch))
        self.errors = [max(shares.values(), default=0.0) for shares, _ in steps]
        if not (failed := [(step, *x) for step, x in enumerate(steps, 1) if x[1]]):
            return
        step, shares, bad = failed[0]
        cause = self._explain_drift(bad)
        has_frozen = len(self.models.trained) < len(self.models.params) or self.models.jax.constants
        if cause.kind is Kind.UNKNOWN and has_frozen:
            again = self._judged(list(self._train_jax(hides_frozen=True)), *in_torch)
            if not any(still_bad for _, still_bad in again):
                text = (
                    "tx counts the gradients of frozen weights, as in a norm that it clips, and "
                    "PyTorch has none for them. With zeros in their place, the sides agree. Freeze "
                    "first, with the clipping inside optax.partition."
                )
                cause = Finding(Kind.CLIPPING if self._clips else Kind.FROZEN, text)
        self._add(cause, bad[0], step, shares[bad[0]])

    def _judged(self, *runs: list[Any]) -> Iterator[tuple[dict[str, float], list[str]]]:
        """Yield each step's errors and bad weights, from JAX, PyTorch and its rounding errors."""
        self.models.load(GIVEN)
        start = {
            link.name: self._sketch(self.models.jax.values(link)) for link in self.models.params
        }
        rounding_error, travelled = dict.fromkeys(start, 0.0), dict.fromkeys(start, 0.0)
        for in_jax, in_torch, errors in zip(*runs, strict=True):
            shares, bad = {}, []
            for name, weight in in_torch.items():
                rounding_error[name] = max(rounding_error[name], errors[name])
                travelled[name] = max(travelled[name], norm(weight - start[name]))
                distance, noise = norm(in_jax[name] - weight), LOOSE * rounding_error[name]
                tolerance = max(_OWN_TOLERANCE, self._tolerances.get(name, 0))
                allowed = tolerance * travelled[name] + 1e-12 * norm(start[name])
                if distance > max(allowed, noise) or distance == np.inf:
                    bad.append(name)
                if name in bad or noise < travelled[name]:  # Or only rounding has moved it.
                    share = distance / (travelled[name] or distance)
                    shares[name] = share if distance < np.inf else 1
            yield shares, bad

    def _explain_drift(self, names: list[str]) -> Finding:
        links = {link.name: link for link in self.models.params}
        if frozen := [name for name in names if not self.models.jax.specs[name].requires_grad]:
            text = f"{frozen[0]} is frozen in PyTorch, and tx moves it."
            return Finding(Kind.FROZEN, text, leaves=frozen)
        if unused := [name for name in names if name in self._unused]:
            text = (
                f"{unused[0]} has no gradient on some batch, so PyTorch skips its step. In JAX "
                "its gradient is zero, and tx still steps, as with weight decay or momentum."
            )
            return Finding(Kind.FROZEN, text, leaves=unused)
        if self._moved:
            text = f"{self._moved[0]} is a constant in PyTorch, and tx moves it."
            return Finding(Kind.FROZEN, text, leaves=self._moved)
        if summed := [name for name in names if links[name].second_name is not None]:
            text = (
                f"{summed[0]} parts: PyTorch trains two biases, and JAX their sum as one. To have "
                "them train alike, freeze bias_hh."
            )
            return Finding(Kind.UNKNOWN, text, leaves=summed)
        text = f"with each side on its own gradients, {names[0]} parts, and no known cause fits."
        return Finding(Kind.UNKNOWN, text, leaves=names)

    def _add(self, finding: Finding, leaf: str, step: int | None, size: float | None) -> None:
        """Add a finding, in the modules of its leaves, or else in that of `leaf`."""
        modules = list(dict.fromkeys(name.rpartition(".")[0] for name in finding.leaves or [leaf]))
        placed = dataclasses.replace(
            finding, stage="update", module=modules[0], modules=modules, operation="optimizer.step",
            step=finding.step or step, size=size,
        )  # fmt: skip
        self.findings.append(placed)

    def run(self, progress: Callable[[str], None], *, gradients_agree: bool) -> None:
        """Compare the optimizers, and then whole steps if nothing differs so far."""
        progress("comparing the optimizers")
        if {link.name for link in self.models.trained} - self._still:
            self._on_shared_gradients()
        if gradients_agree and not self.findings:
            progress("training both sides")
            self._on_own_gradients()
