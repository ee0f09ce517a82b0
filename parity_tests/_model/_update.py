"""The update stage, in two parts.

First the optimizer checker, `compare`, gives both optimizers PyTorch's gradients, so that a fault
in them gets its diagnosis. If nothing has differed, each side then trains on its own gradients.
"""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_ext.interop import Link
from parity_tests._optimizer import compare
from parity_tests._report import Finding, Kind, Report
from parity_tests._torch_objects import optimizers_and_schedulers, step_scheduler

from ._loop import Loop
from ._record import FLOAT32_BITS, GIVEN, LOOSE, JaxSide, ModelPair, host, joined, norm, sketch

# Optax accumulates gradients, and works out schedules and Adam's corrections, in float32.
_SHARED_TOLERANCE, _OWN_TOLERANCE = 1e-6, 1e-4


def _split(link: Link, x: Any) -> Iterator[Any]:
    """Split a tensor into the link's leaves. `compare` also tries tensors with shorter axes."""
    if x.shape == link.shape:
        return link.split(x)
    x = x.transpose(link.layout.axes) if x.ndim == len(link.layout.axes) else x
    return iter(jnp.array_split(x, len(link.leaves), -1))


def _join(link: Link, leaves: Mapping[str, Any], shape: tuple[int, ...]) -> Any:
    """The inverse of `_split`."""
    if shape == link.shape:
        return joined(link, leaves, jnp)
    x = jnp.concatenate([leaves[path] for path in link.leaves], -1)
    return x.transpose(np.argsort(link.layout.axes)) if x.ndim == len(link.layout.axes) else x


def _by_torch_name(side: JaxSide, tx: Any, still: set[str]) -> optax.GradientTransformation:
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
        updates = {x.name: _join(x, leaves, grads[x.name].shape) for x in links if x.name in grads}
        return updates | zeros, state

    return optax.GradientTransformation(lambda params: tx.init(tree(params)), update)


@dataclasses.dataclass
class UpdateStage:
    """The two optimizers, and the batch for each step. `run` fills in the findings and the rest."""

    models: ModelPair
    loop: Loop
    tx: Any
    batches: list[Any]
    horizon: int | None
    findings: list[Finding] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    errors: list[float] = dataclasses.field(default_factory=list)  # Of the worst weight, by step.
    # Above `_OWN_TOLERANCE` for an optimizer that computes in low precision, such as Muon.
    _tolerances: dict[str, float] = dataclasses.field(default_factory=dict)
    _moved: list[str] = dataclasses.field(default_factory=list)  # JAX's constants that tx changed.

    def __post_init__(self) -> None:
        if names := self.models.jax.mapping.cut:
            raise ValueError(
                f"the converter keeps only part of {names[0]}, so training cannot be compared. "
                "Give no make_torch and tx, or name it in ignore"
            )

    @functools.cached_property
    def _unused(self) -> set[str]:
        """The parameters that some batch gives no gradient, so that PyTorch skips their step."""
        side, found = self.models.torch, set[str]()
        self.models.load(GIVEN)
        for batch in self.batches:
            used = side.plain_gradients(side.model, batch)
            found |= {link.name for link in self.models.trained if link.tensor not in used}
        return found

    def _compare(self, loop: Loop, **options: Any) -> Report:
        side, mapped = self.models.torch, {link.name for link in self.models.trained}

        def loss(model: Any, index: int) -> Any:
            return side.plain_loss(model, self.batches[index])

        def make_torch(params: Mapping[str, Any]) -> Any:
            # `compare` gives every leaf a gradient, so the unused ones sit this part out.
            return loop({x: copy.deepcopy(p) if x in unused else p for x, p in params.items()})

        unused = self._unused
        self.models.load(GIVEN)
        for name, p in side.model.named_parameters():  # What the user ignores is not compared.
            p.requires_grad_(name in mapped)
        tx, indices = _by_torch_name(self.models.jax, self.tx, unused), range(len(self.batches))
        return compare(
            make_torch, tx, model=side.model, loss=loss, batches=indices, steps=len(indices),
            named=True, device=side.device, min_tolerance=_SHARED_TOLERANCE, **options,
        )  # fmt: skip

    def _loop_variants(self) -> Iterator[tuple[Kind, str, Loop]]:
        """Yield the other ways of clipping and accumulating that `tx` might follow."""
        loop = self.loop
        if loop.accumulate > 1 and loop.max_grad_norm:
            text = (
                "JAX clips the gradient of each batch, and PyTorch their mean. Put the clipping "
                "inside optax.MultiSteps."
            )
            yield Kind.CLIPPING, text, dataclasses.replace(loop, clips_each=True)
        if loop.accumulate > 1:
            text = "JAX sums the gradients of the batches, and PyTorch takes their mean."
            yield Kind.ACCUMULATION, text, dataclasses.replace(loop, sums=True)
        if loop.max_grad_norm:
            text = (
                f"PyTorch clips to a norm of {loop.max_grad_norm:g}, and JAX does not clip the "
                "gradient. In optax.chain, clipping must come before the optimizer."
            )
            yield Kind.CLIPPING, text, dataclasses.replace(loop, max_grad_norm=None)
            for limit in sorted({0.1, 0.5, 1.0, 2.0, 5.0, 10.0} - {loop.max_grad_norm}):
                text = f"PyTorch clips to a norm of {loop.max_grad_norm:g}, and JAX to {limit:g}."
                yield Kind.CLIPPING, text, dataclasses.replace(loop, max_grad_norm=limit)

    def _nearer(self, loop: Loop) -> Loop:
        """Return the loop with or without the 1e-6 in PyTorch's clipping, whichever is nearer."""
        if not loop.max_grad_norm:
            return loop
        both = (dataclasses.replace(loop, clip_eps=eps) for eps in (1e-6, 0.0))
        return min(both, key=lambda each: self._compare(each, diagnose=False).max_error)

    def _on_shared_gradients(self) -> None:
        self.loop = loop = self._nearer(self.loop)
        if not loop.clip_eps:
            self.notes.append(
                "PyTorch adds 1e-6 to the norm when it clips, and optax.clip_by_global_norm "
                "does not. That was allowed for."
            )
        report = self._compare(loop, horizon=self.horizon)
        self._tolerances = {name: 4 * max(each) for name, each in report.tolerances.items()}
        if report.ok:
            self._beyond_these_steps(report.findings)
            return
        causes = report.findings
        if causes[0].kind is Kind.ROUNDING:  # The tolerance covers that, so it is not the cause.
            causes = Kind.UNKNOWN.found("the optimizers part, and no known cause fits.")
        for kind, text, variant in self._loop_variants():
            if self._compare(self._nearer(variant), diagnose=False).ok:
                causes = kind.found(text)
                break
        if loop.accumulate > 1:
            self.notes.append(
                f"A step here is one batch, and PyTorch updates after every {loop.accumulate}."
            )
        if report.twin:
            self.notes.append(f"{report.twin} is the exact twin of this PyTorch optimizer.")
        for cause in causes:
            self._add(cause, str(report.first_bad_leaf), report.first_bad_step, report.max_error)

    def _beyond_these_steps(self, found: list[Finding]) -> None:
        """Sort what `compare` saw beyond these steps into findings and notes."""
        for each in found:
            is_late = each.kind in (Kind.SCHEDULE, Kind.LATE_STEPS)
            if each.kind is Kind.CLIPPING or (is_late and self.horizon):
                self._add(each, self.models.trained[0].name, None, None)
            elif not is_late:
                self.notes.append(f"Beyond these steps. {each}")
            elif self.loop.accumulate == 1:  # Or `compare` could not advance the schedulers.
                remedy = "If the run gets there it is a fault: give its length as horizon."
                self.notes.append(f"Beyond these steps. {each} {remedy}")

    def _train_torch(self, round_to: int = 0) -> Iterator[dict[str, np.ndarray]]:
        """Yield a sketch of each weight after each step."""
        models = self.models
        models.load(GIVEN)
        models.loaded = None  # Training changes them, so they must be loaded again.
        params = {name: p for name, p in models.torch.model.named_parameters() if p.requires_grad}
        optimizers, schedulers = optimizers_and_schedulers(self.loop(params))
        for step, batch in enumerate(self.batches, 1):
            gradients = models.torch.plain_gradients(models.torch.model, batch, round_to)
            for p in params.values():
                p.grad = gradients[p].clone() if p in gradients else None
            for optimizer in optimizers:
                optimizer.step()
            for scheduler in schedulers:
                step_scheduler(scheduler, step, {})
            yield {link.name: sketch(link.values()) for link in models.params}

    def _train_jax(self) -> Iterator[dict[str, np.ndarray]]:
        """Likewise, in PyTorch's layouts."""
        side, tx = self.models.jax, self.tx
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
            with host():
                params, state = step(params, state, gradients)
            leaves = side.leaves(jax.tree.map(np.asarray, params))
            self._moved = [x for x, old in side.constants.items() if (leaves[x] != old).any()]
            yield {link.name: sketch(joined(link, leaves)) for link in self.models.params}

    def _on_own_gradients(self) -> None:
        self.models.load(GIVEN)
        start = {link.name: sketch(link.values()) for link in self.models.params}
        runs = self._train_jax(), self._train_torch(), self._train_torch(round_to=FLOAT32_BITS)
        rounding_error, travelled = dict.fromkeys(start, 0.0), dict.fromkeys(start, 0.0)
        # The runs share the PyTorch model, so each must end before the next begins.
        for step, (in_jax, in_torch, rounded) in enumerate(zip(*map(list, runs), strict=True), 1):
            shares, bad = {}, []
            for name, weight in in_torch.items():
                rounding_error[name] = max(rounding_error[name], norm(rounded[name] - weight))
                travelled[name] = max(travelled[name], norm(weight - start[name]))
                distance, noise = norm(in_jax[name] - weight), LOOSE * rounding_error[name]
                tolerance = max(_OWN_TOLERANCE, self._tolerances.get(name, 0))
                allowed = tolerance * travelled[name] + 1e-12 * norm(start[name])
                if distance > max(allowed, noise) or distance == np.inf:
                    bad.append(name)
                if name in bad or noise < travelled[name]:  # Or only rounding has moved it.
                    share = distance / (travelled[name] or distance)
                    shares[name] = share if distance < np.inf else 1
            self.errors.append(max(shares.values(), default=0.0))
            if bad and not self.findings:
                self._add(self._explain_drift(bad), bad[0], step, shares[bad[0]])

    def _explain_drift(self, names: list[str]) -> Finding:
        links = {link.name: link for link in self.models.params}
        if frozen := [name for name in names if not links[name].tensor.requires_grad]:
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
        if summed := [name for name in names if links[name].second is not None]:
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
        # `compare` cannot pair a recurrent cell's two biases with the single one of its port.
        if not any(link.second is not None or link.start for link in self.models.params):
            self._on_shared_gradients()
        if gradients_agree and not self.findings:
            progress("training both sides")
            self._on_own_gradients()
