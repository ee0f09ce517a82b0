"""The update stage on a live model.

The optimizer checker, `compare`, gives both optimizers PyTorch's gradients, so that a fault in them
gets its diagnosis.
"""

import copy
import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any

from parity_tests._float64 import Lifting
from parity_tests._optimizer import compare
from parity_tests._report import Finding, Kind, Report

from ._runs import GIVEN
from ._torch import Loop, TorchSide, train, unused_params
from ._update_stage import Steps, UpdateStage, by_torch_name, whole_steps

# Optax accumulates gradients, and works out schedules and Adam's corrections, in float32.
_SHARED_TOLERANCE = 1e-6


@dataclasses.dataclass(kw_only=True)
class LiveUpdate(UpdateStage):
    """The update stage, with PyTorch's loop at hand."""

    side: TorchSide
    loop: Loop
    horizon: int | None

    @property
    def _clips(self) -> bool:
        return bool(self.loop.max_grad_norm)

    @functools.cached_property
    def _unused(self) -> set[str]:
        return unused_params(self.side, self.batches)

    def _train_torch(self) -> tuple[Steps, list[dict[str, float]]]:
        return train(self.side, self.loop, self.batches, self._lifting)

    def _compare(self, loop: Loop, tx: Any = None, **options: Any) -> Report:
        side, still = self.side, self._still
        mapped = still | {link.name for link in self.models.trained}

        def loss(model: Any, index: int) -> Any:
            return side.plain_loss(model, self.batches[index])

        def make_torch(params: Mapping[str, Any]) -> Any:
            return loop({x: copy.deepcopy(p) if x in still else p for x, p in params.items()})

        self.models.load(GIVEN)
        for name, p in side.model.named_parameters():  # What the user ignores is not compared.
            p.requires_grad_(name in mapped)
        tx = by_torch_name(self.models.jax, tx or self.tx, still)
        indices = range(len(self.batches))
        return compare(
            make_torch, tx, model=side.model, loss=loss, batches=indices, steps=len(indices),
            named=True, device=side.torch_device, min_tolerance=_SHARED_TOLERANCE,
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
            whole = dataclasses.replace(loop, accumulate=1), whole_steps(self.tx, loop.accumulate)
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
