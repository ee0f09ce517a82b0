"""The update stage: the optimizers on shared gradients, and then each side on its own."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch

from optax_ext.interop._mapping import Link
from parity_tests._optimizer import compare, optimizers_and_schedulers, step_scheduler
from parity_tests._report import Finding, Kind, Report

from ._jax_side import JaxSide, joined
from ._jaxpr import host
from ._loop import Loop
from ._rounding import FLOAT32_BITS
from ._torch_tape import Tape
from ._trials import COARSE, GIVEN, Bench
from ._twins import norm, sketch

# Optax accumulates gradients, and works out schedules and Adam's corrections, in float32.
_SHARED_TOLERANCE, _OWN_TOLERANCE = 1e-6, 1e-4
_NEAR = 1e-3


def _split(link: Link, x: Any) -> Iterator[Any]:
    """Split as the link does. The probes of `compare` may have shortened the axes."""
    if x.shape == link.shape:
        return link.split(x)
    x = x.transpose(link.layout.axes) if x.ndim == len(link.layout.axes) else x
    return iter(jnp.array_split(x, len(link.leaves), -1))


def _join(link: Link, leaves: Mapping[str, Any], shape: tuple[int, ...]) -> Any:
    if shape == link.shape:
        return joined(link, leaves, jnp)
    x = jnp.concatenate([leaves[path] for path in link.leaves], -1)
    return x.transpose(np.argsort(link.layout.axes)) if x.ndim == len(link.layout.axes) else x


def _by_torch_name(side: JaxSide, tx: Any) -> optax.GradientTransformation:
    """Make a transformation of the JAX model's tree take PyTorch's tensors, as `compare` wants."""
    links = side.mapping.params

    def tree(tensors: Mapping[str, Any]) -> Any:
        leaves: dict[str, Any] = {}
        for link in links:
            x = tensors[link.name] if link.name in tensors else jnp.zeros(link.shape)
            leaves.update(zip(link.leaves, _split(link, x), strict=True))
        return side.tree(leaves, side.model.params, jnp)

    def update(grads: Any, state: Any, params: Any) -> tuple[Any, Any]:
        updates, state = tx.update(tree(grads), state, tree(params))
        leaves = side.leaves(updates)
        return {
            x.name: _join(x, leaves, grads[x.name].shape) for x in links if x.name in grads
        }, state

    return optax.GradientTransformation(lambda params: tx.init(tree(params)), update)


class Update(NamedTuple):
    """The findings, the notes, and the worst error of a weight after each step."""

    findings: list[Finding]
    notes: list[str]
    errors: list[float]


class UpdateStage:
    """Both optimizers, on some batches."""

    def __init__(
        self, bench: Bench, loop: Loop, tx: Any, batches: list[Any], steps: int, horizon: int | None
    ) -> None:
        self.bench, self.loop, self.tx, self.horizon = bench, loop, tx, horizon
        self.batches = list(itertools.islice(itertools.cycle(batches), steps))
        self._rounding: dict[str, float] = {}  # What an optimizer in low precision is allowed.
        self._moved_tables: list[str] = []

    def _compare(self, loop: Loop, **options: Any) -> Report:
        side, mapped = self.bench.torch, {link.name for link in self.bench.trained}

        def loss(model: Any, index: int) -> Any:
            return side.loss(Tape(model, {}, None), self.batches[index])

        self.bench.load(GIVEN)
        for name, p in side.model.named_parameters():  # What the user ignores is not compared.
            p.requires_grad_(name in mapped)
        tx, indices = _by_torch_name(self.bench.jax, self.tx), range(len(self.batches))
        return compare(
            loop, tx, model=side.model, loss=loss, batches=indices, steps=len(indices),
            named=True, device=side.device, min_tolerance=_SHARED_TOLERANCE, **options,
        )  # fmt: skip

    def _loop_variants(self) -> Iterator[tuple[Kind, str, Loop]]:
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

    def _matches(self, loop: Loop) -> bool:
        """Whether JAX follows a loop, with or without the 1e-6 in PyTorch's clipping."""
        report = self._compare(dataclasses.replace(loop, clip_eps=0.0), diagnose=False)
        is_near = loop.max_grad_norm and report.max_error < _NEAR
        return report.ok or bool(
            is_near and self._compare(dataclasses.replace(loop, clip_eps=1e-6), diagnose=False)
        )

    def _on_shared_gradients(self) -> Update:
        loop, notes = self.loop, []
        if loop.max_grad_norm:
            exact = dataclasses.replace(loop, clip_eps=0.0)
            errors = [self._compare(each, diagnose=False).max_error for each in (loop, exact)]
            if errors[1] < errors[0]:
                self.loop = loop = exact
                notes.append(
                    "PyTorch adds 1e-6 to the norm when it clips, and optax.clip_by_global_norm "
                    "does not. That was allowed for."
                )
        report = self._compare(loop, horizon=self.horizon)
        self._rounding = {name: 4 * max(each) for name, each in report.tolerances.items()}
        if report.ok:
            return self._ahead(report.findings, notes)
        variants = (
            Finding(kind, text) for kind, text, x in self._loop_variants() if self._matches(x)
        )
        causes = list(itertools.islice(variants, 1)) or report.findings
        if causes[0].kind is Kind.ROUNDING:  # That is allowed for, so the probes missed the cause.
            causes = Kind.UNKNOWN.found("the optimizers part, and no known cause fits.")
        if loop.accumulate > 1:
            notes.append(
                f"A step here is one batch, and PyTorch updates after every {loop.accumulate}."
            )
        if report.twin:
            notes.append(f"{report.twin} is the exact twin of this PyTorch optimizer.")
        leaf, step = str(report.first_bad_leaf), report.first_bad_step
        return Update([_placed(x, leaf, step, report.max_error) for x in causes], notes, [])

    def _ahead(self, found: list[Finding], notes: list[str]) -> Update:
        """Judge what `compare` saw beyond these steps. Rates may part after the run has ended."""
        findings, first = [], self.bench.trained[0].name
        for each in found:
            is_late = each.kind in (Kind.SCHEDULE, Kind.LATE_STEPS)
            if each.kind is Kind.CLIPPING or (is_late and self.horizon):
                findings.append(_placed(each, first, None, None))
            elif not is_late or self.loop.accumulate == 1:  # Skipping cannot reach its schedulers.
                remedy = " If the run gets there it is a fault: give its length as horizon."
                notes.append(f"Beyond these steps. {each}{remedy * is_late}")
        return Update(findings, notes, [])

    def _torch_path(self, bits: int) -> Iterator[dict[str, np.ndarray]]:
        bench = self.bench
        bench.load(GIVEN)
        bench.loaded = None
        params = {name: p for name, p in bench.torch.model.named_parameters() if p.requires_grad}
        optimizers, schedulers = optimizers_and_schedulers(self.loop(params))
        for step, batch in enumerate(self.batches, 1):
            loss = bench.torch.loss(Tape(bench.torch.model, {}, None, bits=bits), batch)
            gradients = torch.autograd.grad(loss, list(params.values()), materialize_grads=True)
            for p, gradient in zip(params.values(), gradients, strict=True):
                p.grad = gradient.clone()
            for optimizer in optimizers:
                optimizer.step()
            for scheduler in schedulers:
                step_scheduler(scheduler, step, {})
            yield {link.name: sketch(link.values()) for link in bench.links}

    def _jax_path(self) -> Iterator[dict[str, np.ndarray]]:
        side, tx = self.bench.jax, self.tx
        self.bench.load(GIVEN)
        params, statistics = jax.tree.map(np.array, side.weights())

        @jax.jit
        def step(params: Any, state: Any, gradients: Any) -> tuple[Any, Any]:
            updates, state = tx.update(gradients, state, params)
            return optax.apply_updates(params, updates), state

        with jax.enable_x64(True), host():
            state = jax.jit(tx.init)(params)
        for batch in self.batches:
            _, gradients, new = side.run(params, statistics, batch)
            statistics = statistics if new is None else new
            with jax.enable_x64(True), host():
                params, state = step(params, state, gradients)
            leaves = side.leaves(jax.tree.map(np.asarray, params))
            self._moved_tables = [x for x, old in side.tables.items() if (leaves[x] != old).any()]
            yield {link.name: sketch(joined(link, leaves)) for link in self.bench.links}

    def _on_own_gradients(self) -> tuple[list[Finding], list[float]]:
        self.bench.load(GIVEN)
        start = {link.name: sketch(link.values()) for link in self.bench.links}
        paths = [list(self._jax_path()), *(list(self._torch_path(x)) for x in (0, FLOAT32_BITS))]
        floors, farthest = dict.fromkeys(start, 0.0), dict.fromkeys(start, 0.0)
        findings: list[Finding] = []
        errors = []
        for step, (theirs, ours, rounded) in enumerate(zip(*paths, strict=True), 1):
            shares, bad = {}, []
            for name in start:
                floors[name] = max(floors[name], norm(rounded[name] - ours[name]))
                farthest[name] = max(farthest[name], norm(ours[name] - start[name]))
                distance = norm(theirs[name] - ours[name])
                allowed = max(_OWN_TOLERANCE, self._rounding.get(name, 0)) * farthest[
                    name
                ] + 1e-12 * norm(start[name])
                if distance > max(allowed, COARSE * floors[name]) or distance == np.inf:
                    bad.append(name)
                if name in bad or COARSE * floors[name] < farthest[name]:  # Else it only jitters.
                    shares[name] = (
                        distance / (farthest[name] or distance) if distance < np.inf else 1
                    )
            errors.append(max(shares.values(), default=0.0))
            if bad and not findings:
                findings.append(_placed(self._drift(bad), bad[0], step, shares[bad[0]]))
        return findings, errors

    def _drift(self, names: list[str]) -> Finding:
        links = {link.name: link for link in self.bench.links}
        if frozen := [name for name in names if not links[name].tensor.requires_grad]:
            text = f"{frozen[0]} is frozen in PyTorch, and tx moves it."
            return Finding(Kind.FROZEN, text, leaves=frozen)
        if tables := self._moved_tables:
            text = f"{tables[0]} is a constant in PyTorch, and tx moves it."
            return Finding(Kind.FROZEN, text, leaves=tables)
        if summed := [name for name in names if links[name].second is not None]:
            text = (
                f"{summed[0]} parts: PyTorch trains two biases, and JAX their sum as one. To have "
                "them train alike, freeze bias_hh."
            )
            return Finding(Kind.UNKNOWN, text, leaves=summed)
        text = f"with each side on its own gradients, {names[0]} parts, and no known cause fits."
        return Finding(Kind.UNKNOWN, text, leaves=names)

    def run(self, *, gradients_agree: bool) -> Update:
        """Compare the optimizers, and then whole steps if nothing differs so far."""
        self.bench.progress("comparing the optimizers")
        is_one_to_one = not any(link.second is not None or link.start for link in self.bench.links)
        result = self._on_shared_gradients() if is_one_to_one else Update([], [], [])
        if result.findings or not gradients_agree:
            return result
        self.bench.progress("training both sides")
        findings, errors = self._on_own_gradients()
        return Update(findings, result.notes, errors)


def _placed(finding: Finding, leaf: str, step: int | None, size: float | None) -> Finding:
    modules = list(dict.fromkeys(name.rpartition(".")[0] for name in finding.leaves or [leaf]))
    return dataclasses.replace(
        finding, stage="update", module=modules[0], modules=modules, operation="optimizer.step",
        step=finding.step or step, size=size,
    )  # fmt: skip
