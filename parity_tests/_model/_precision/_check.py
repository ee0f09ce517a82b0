"""One comparison of JAX's gradient step with a record, and the reasons for what is off."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from _optax_ext_common import some
from optax_ext._runs import placement_problems
from parity_tests._report import Finding, Kind

from .._runs import ModelPair, WeightSet, sites
from ._places import Places
from ._port import Port
from ._programs import SINGLE, is_narrow_sum
from ._record import LOSS, Call, NotRunnableError, PrecisionRecord
from ._tolerance import Tolerance

# The primitives that are tried in float32, with what JAX does in them and the remedy.
_SUMS = {
    "reduce_sum": (
        "sums in half precision where a value was broadcast, as a bias is",
        "Add or multiply in float32 there, and cast the result.",
    ),
    "scatter-add": (
        "looks up rows in half precision, and so sums their gradients in it",
        "Look the rows up in float32, as an Embed with no dtype does, and cast the result.",
    ),
}


@dataclasses.dataclass
class Outcome:
    """What goes into the report. `errors` are its `precision_errors`."""

    findings: list[Finding] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    errors: dict[str, tuple[float, float]] = dataclasses.field(default_factory=dict)


class PrecisionCheck:
    """Runs the port on the weights that PyTorch has now, which must be those of the record.

    Args:
        port: The JAX side.
        arrays: The batch's.
        record: The PyTorch side.
        is_proven: Whether the two agree in float64, so that only rounding can differ.

    Attributes:
        errors: Those of the loss and of each gradient, against the wide run.
    """

    def __init__(
        self, port: Port, arrays: list[Any], record: PrecisionRecord, *, is_proven: bool
    ) -> None:
        self._port, self.record, self._is_proven = port, record, is_proven
        self._arrays = arrays
        self.tolerance = Tolerance(record, port.rounding, is_exact=not is_proven)
        self.errors = self.tolerance.errors(*port.run(arrays))
        self.loss_error = self.errors[LOSS]
        self.findings: list[Finding] = []
        self.notes: list[str] = []
        self.is_half = port.rounding < SINGLE or (is_proven and bool(record.half_precision))
        if failing := self._without_narrow_sums(self.tolerance.failing(self.errors)):
            self.findings.append(self._placed(failing))

    @functools.cached_property
    def _places(self) -> Places:
        return Places(self.record, self._port, self._arrays, self.tolerance.summaries)

    def _worst(self, names: list[str]) -> str:
        return max(names, key=lambda name: self.errors[name] / (self.tolerance.allowed(name) or 1))

    def _how_far(self, names: list[str]) -> str:
        name = self._worst(names)
        error, expected = self.errors[name], self.tolerance.expected(name)
        what = f"the gradient of {name}" if name != LOSS else "the loss"
        if error == float("inf"):
            return f"{what} is not finite in JAX"
        return f"{what} is off by {error:.1e} in JAX, where PyTorch's rounding gives {expected:.1e}"

    def _finding(
        self, kind: Kind, stage: str, text: str, names: list[str], call: Call, line: str | None
    ) -> Finding:
        return Finding(
            kind, text, leaves=[name for name in names if name != LOSS], stage=stage,
            module=call.module, modules=[call.module], operation=call.operation,
            torch_source=call.line, jax_source=line, size=self.errors[self._worst(names)],
        )  # fmt: skip

    def _at_weight(self, name: str, primitive: str | None = None) -> tuple[Call, str | None]:
        """Return where PyTorch uses a weight, and the line at which JAX computes its gradient."""
        call = self.record.first_uses.get(name, Call(name.rpartition(".")[0], "", None))
        makers = sorted(self._port.makers(name), key=lambda site: site.name != primitive)
        return call, next((site.line for site in makers), None)

    def _without_narrow_sums(self, failing: list[str]) -> list[str]:
        """Explain the gradients that sums in float32 put right, and return the rest."""
        equations = [site.equations[-1] for site in sites(self._port.step.jaxpr)]
        widened: tuple[str, ...] = ()
        for primitive, (what, remedy) in _SUMS.items():
            if not failing or not any(is_narrow_sum(x, [primitive]) for x in equations):
                continue
            widened = (*widened, primitive)
            left = self.tolerance.failing(
                self.tolerance.errors(*self._port.run(self._arrays, widened))
            )
            mended = [name for name in failing if name not in left]
            failing = [name for name in failing if name in left]
            if mended and primitive == "reduce_sum" and jax.default_backend() == "cpu":
                self.notes.append(
                    f"Sums on a CPU: {self._how_far(mended)}, since this backend sums in half "
                    f"precision. With sums in float32, that is put right in {some(mended)}. If you "
                    "train on an accelerator, run this check there too."
                )
                continue
            places: dict[Any, list[str]] = {}
            for name in mended:
                places.setdefault(self._at_weight(name, primitive)[1], []).append(name)
            for line, names in places.items():
                text = (
                    f"{self._how_far(names)}. JAX {what}. Sums in float32 put that right. {remedy}"
                )
                call = self._at_weight(names[0])[0]
                self.findings.append(
                    self._finding(Kind.PRECISION, "precision", text, names, call, line)
                )
        return failing

    def _at_activation(self, position: int) -> str:
        """Say what is known of the first activation that differs."""
        places, activations = self._places, self.record.activations
        before, text = places.unmatched_before(position), "This is the first result that JAX lacks."
        if activations[position].is_layer and before == [position]:
            text += " Its inputs agree, though their entries may be in another order."
        if tables := [i for i in before if not activations[i].uses_params]:
            position, call = tables[0], activations[tables[0]].call
            text += f" It also lacks the {call.operation} at {call.line}, a table that leads here."
        if places.is_narrow(position):
            line = places.jax_line(position)
            text += f" PyTorch has that in float32, and JAX has half precision at {line}."
        return text

    def _placed(self, failing: list[str]) -> Finding:
        """Return the finding at the first activation that differs, or else at the last weight."""
        places, calls = self._places, [x.call for x in self.record.activations]
        position = places.first_difference(loss_agrees=LOSS not in failing)
        if position is not None:
            stage, call, line = "forward", calls[position], places.jax_line(position)
            seen = self._at_activation(position)
        elif LOSS in failing:
            stage, (call, line) = "forward", self._at_weight(LOSS)
            seen = "The activations agree, so look at the loss's own terms and factors."
        else:
            stage, (call, line) = "backward", self._at_weight(failing[-1])
            if not line and call in calls:  # JAX computes no gradient for it.
                line = places.jax_line(calls.index(call))
            seen = "The activations agree, and this is the last layer whose gradient does not."
        text = f"{self._how_far(failing)}. {seen}"
        if not self._is_proven:
            return self._finding(Kind.UNKNOWN, stage, text, failing, call, line)
        text += " The two agree in float64, so compute this part in float32, and cast its result."
        return self._finding(Kind.PRECISION, "precision", text, failing, call, line)

    def _narrower_places(self) -> list[str]:
        """Return a note on where JAX computes in half precision and PyTorch does not."""
        if self._port.rounding == SINGLE:
            return []
        if not self.record.half_precision:
            return [
                "Only JAX computes in half precision, so its errors were compared with those of "
                f"PyTorch with results rounded to {self._port.rounding} bits."
            ]
        found: dict[str | None, Call] = {}
        for position in self._places.narrower():
            found.setdefault(
                self._places.jax_line(position), self.record.activations[position].call
            )
        texts = [
            f"{call.operation} in {call.module or 'no submodule'} ({line})"
            for line, call in found.items()
            if line not in (finding.jax_source for finding in self.findings)
        ]
        if not texts:
            return []
        harm = "" if self.findings else ", but no harm was measured on this batch"
        return [
            f"Narrower: JAX has half precision where PyTorch has float32{harm}: "
            f"{'; '.join(texts)}. Sums in half precision lose more as the batch grows, so check "
            "with a batch of the size that you train with."
        ]

    def _limits(self) -> str:
        allowed = np.median([self.tolerance.allowed(name) for name in self.errors])
        text = (
            f"Without float64, a typical gradient may be off by {allowed:.0e} and still pass. "
            "Dropout, running statistics and state between batches were not checked."
        )
        if self._port.rounding == SINGLE and jax.default_backend() != "cpu":
            text += " JAX's products were done in full float32, which is not its default here."
        return text

    def outcome(self) -> Outcome:
        notes = [] if self._is_proven else [self._limits()]
        if all(finding.stage == "precision" for finding in self.findings):
            notes += [*self.notes, *self._narrower_places()]
        errors = {x: (error, self.tolerance.expected(x)) for x, error in self.errors.items()}
        del errors[LOSS]
        return Outcome(self.findings, notes, errors)


@dataclasses.dataclass
class AsTrained:
    """The two models, and the batches on which they can be compared as they train.

    Attributes:
        record: Gives PyTorch's side, for a set of weights, which is loaded, and a batch's index.
            It need only have the roundings that are listed.
        shardings: Those of the batches' arrays, by shape.
    """

    models: ModelPair
    batches: list[Any]
    record: Callable[[WeightSet, int, list[int]], PrecisionRecord]
    shardings: dict[Any, Any] = dataclasses.field(default_factory=dict)
    _ports: dict[str, Port] = dataclasses.field(default_factory=dict)

    def _port(self, batch: Any) -> tuple[Port, list[Any]]:
        side = self.models.jax
        loss, arrays, signature = side.loss_function(batch)
        if problems := placement_problems(side.model.params):
            raise NotRunnableError(problems[0])

        def like(x: np.ndarray, floats: Any) -> jax.ShapeDtypeStruct:
            dtype = floats if x.dtype.kind == "f" else jax.dtypes.canonicalize_dtype(x.dtype)
            return jax.ShapeDtypeStruct(x.shape, dtype, sharding=self.shardings.get(x.shape))

        # As in PyTorch, a batch's floats are in float32 unless the model takes only its own dtype.
        failure = None
        for floats in dict.fromkeys(
            [np.dtype("float32"), jax.tree.leaves(side.model.params)[0].dtype]
        ):
            try:
                if signature not in self._ports:
                    self._ports[signature] = Port(side, loss, [like(x, floats) for x in arrays])
                return self._ports[signature], arrays
            except TypeError as error:
                failure = failure or error
        raise NotRunnableError(f"jax_loss raises in its own dtypes: {failure}") from failure

    def check(self, weights: WeightSet, index: int, *, is_proven: bool) -> PrecisionCheck:
        """Compare the two on one set of weights and one batch."""
        self.models.load(weights)
        port, arrays = self._port(self.batches[index])
        record = self.record(weights, index, [port.rounding])
        return PrecisionCheck(port, arrays, record, is_proven=is_proven)
