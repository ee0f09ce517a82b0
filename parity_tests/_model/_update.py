"""The update stage, in two parts.

First the optimizer checker, `compare`, gives both optimizers PyTorch's gradients, so that a fault
in them gets its diagnosis. If nothing has differed, each side then trains on its own gradients.
"""

import contextlib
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
from parity_tests._float64 import Lifting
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
        moving = (link for link in links if link.name in grads.keys() - still)
        return zeros | {x.name: _join(x, leaves, grads[x.name].shape) for x in moving}, state

    return optax.GradientTransformation(lambda params: tx.init(tree(params)), update)


def _whole_steps(tx: Any, batches: int) -> optax.GradientTransformation:
    """Give each gradient to an accumulating transformation as often as it takes to step."""

    def update(grads: Any, state: Any, params: Any) -> tuple[Any, Any]:
        def again(_: Any, carry: Any) -> tuple[Any, Any]:
            updates, state = tx.update(grads, carry[1], params)
            return optax.tree.add(carry[0], updates), state

        return jax.lax.fori_loop(1, batches, again, tx.update(grads, state, params))

    return optax.GradientTransformation(tx.init, update)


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
    _lifting: Lifting | None = None  # If the optimizers compute in low precision, as Muon does.
    # Above `_OWN_TOLERANCE` for an optimizer that cannot be lifted, such as torchao's.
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

    @functools.cached_property
    def _still(self) -> set[str]:
        """The parameters that sit out `compare`.

        It gives every leaf a gradient, and cannot pair a recurrent cell's two biases with one.
        """
        links = [x for x in self.models.params if x.second is not None or x.start]
        biases = {tensor for link in links for tensor in (link.tensor, link.second)}
        named = self.models.torch.model.named_parameters()
        return self._unused | {name for name, p in named if p in biases and p.requires_grad}

    def _compare(self, loop: Loop, tx: Any = None, **options: Any) -> Report:
        side, still = self.models.torch, self._still
        mapped = still | {link.name for link in self.models.trained}

        def loss(model: Any, index: int) -> Any:
            return side.plain_loss(model, self.batches[index])

        def make_torch(params: Mapping[str, Any]) -> Any:
            return loop({x: copy.deepcopy(p) if x in still else p for x, p in params.items()})

        self.models.load(GIVEN)
        for name, p in side.model.named_parameters():  # What the user ignores is not compared.
            p.requires_grad_(name in mapped)
        tx = _by_torch_name(self.models.jax, tx or self.tx, still)
        indices = range(len(self.batches))
        return compare(
            make_torch, tx, model=side.model, loss=loss, batches=indices, steps=len(indices),
            named=True, device=side.device, min_tolerance=_SHARED_TOLERANCE,
            torch_hook=loop.before_batch_step if loop.torch_hook else None,
            progress=lambda _: None, **options,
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
        report = self._compare(loop, horizon=self.horizon if loop.accumulate == 1 else 0)
        self._tolerances = {name: 4 * max(each) for name, each in report.tolerances.items()}
        self._lifting = Lifting() if report.lifted else None
        causes = self._causes(report) if report.first_bad_step else report.findings
        unit = f"one batch, and PyTorch updates after every {loop.accumulate}"
        if report.ok and loop.accumulate > 1 and self.horizon != 0:
            # Steps can be skipped only where each one is a step of the optimizers.
            whole = dataclasses.replace(loop, accumulate=1), _whole_steps(self.tx, loop.accumulate)
            report = self._compare(*whole, horizon=self.horizon)
            causes, unit = report.findings, f"one of the optimizer's, on {loop.accumulate} batches"
        if causes and loop.accumulate > 1:
            self.notes.append(f"A step here is {unit}.")
        if report.twin:
            self.notes.append(f"{report.twin} is the exact twin of this PyTorch optimizer.")
        self.notes += [f"The optimizers' check did not reach {x}." for x in report.not_reached]
        leaf = report.first_bad_leaf or self.models.trained[0].name
        for cause in causes:
            size = report.max_error if report.first_bad_step else None
            self._add(cause, leaf, report.first_bad_step, size)

    def _causes(self, report: Report) -> list[Finding]:
        """Explain a bad step by another loop, or else as `compare` did."""
        for kind, text, variant in self._loop_variants():
            if self._compare(self._nearer(variant), diagnose=False).ok:
                return kind.found(text)
        # The tolerance covers rounding to float32, so that is not the cause.
        if report.findings[0].kind is Kind.ROUNDING and not report.lifted:
            return Kind.UNKNOWN.found("the optimizers part, and no known cause fits.")
        return report.findings

    def _train_torch(self, round_to: int = 0) -> Iterator[dict[str, np.ndarray]]:
        """Yield a sketch of each weight after each step."""
        models = self.models
        models.load(GIVEN)
        models.loaded = None  # Training changes them, so they must be loaded again.
        params = {name: p for name, p in models.torch.model.named_parameters() if p.requires_grad}
        lifted = self._lifting.in_torch if self._lifting else contextlib.nullcontext
        with lifted():
            optimizers, schedulers = optimizers_and_schedulers(self.loop(params))
        for step, batch in enumerate(self.batches, 1):
            gradients = models.torch.plain_gradients(models.torch.model, batch, round_to)
            for p in params.values():
                p.grad = gradients[p].clone() if p in gradients else None
            with lifted():
                self.loop.before_batch_step(step - 1, optimizers[0])
                for optimizer in optimizers:
                    optimizer.step()
            for scheduler in schedulers:
                step_scheduler(scheduler, step, {})
            yield {link.name: sketch(link.values()) for link in models.params}

    def _train_jax(self, *, hides_frozen: bool = False) -> Iterator[dict[str, np.ndarray]]:
        """Likewise, in PyTorch's layouts. With `hides_frozen`, tx gets no frozen gradients."""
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
            yield {link.name: sketch(joined(link, leaves)) for link in self.models.params}

    def _without_frozen(self, gradients: Any) -> Any:
        """Return the gradients, with zeros where PyTorch trains nothing."""
        side, trained = self.models.jax, {x for link in self.models.trained for x in link.leaves}
        leaves = side.leaves(gradients, np, "gradients").items()
        kept = {path: leaf if path in trained else np.zeros_like(leaf) for path, leaf in leaves}
        return side.tree(kept, side.model.params, np, "gradients")

    def _on_own_gradients(self) -> None:
        # The runs share the PyTorch model, so each must end before the next begins.
        runs = self._train_jax(), self._train_torch(), self._train_torch(round_to=FLOAT32_BITS)
        in_jax, *in_torch = map(list, runs)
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
                cause = Finding(Kind.CLIPPING if self.loop.max_grad_norm else Kind.FROZEN, text)
        self._add(cause, bad[0], step, shares[bad[0]])

    def _judged(self, *runs: list[Any]) -> Iterator[tuple[dict[str, float], list[str]]]:
        """Yield each step's errors and bad weights, from JAX, PyTorch and PyTorch rounded."""
        self.models.load(GIVEN)
        start = {link.name: sketch(link.values()) for link in self.models.params}
        rounding_error, travelled = dict.fromkeys(start, 0.0), dict.fromkeys(start, 0.0)
        for in_jax, in_torch, rounded in zip(*runs, strict=True):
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
            yield shares, bad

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
        if {link.name for link in self.models.trained} - self._still:
            self._on_shared_gradients()
        if gradients_agree and not self.findings:
            progress("training both sides")
            self._on_own_gradients()
