"""The result of comparing two models, as text and HTML."""

import dataclasses

from _optax_ext_common import some

from ._model_results import ModelResults
from ._results import Finding, Kind, printable
from ._shown import Shown, tagged, wrapped


def _how_near(error: float) -> str:
    return f"to {error:.0e}" if error else "exactly"


def _title(finding: Finding) -> str:
    what = f"step {finding.step}" if finding.stage == "update" else finding.operation
    parts = [finding.module or "outside any submodule", what]
    if finding.size is not None:
        parts.append(f"off by {finding.size:.0e}")
    return f"{finding.stage}: {', '.join(filter(None, parts))}"


def _details(finding: Finding) -> list[str]:
    rows = {
        "PyTorch": finding.torch_source,
        "JAX": finding.jax_source,
        "also in": some(finding.modules[1:]),
    }
    lines = [f"{name + ':':8} {text}" for name, text in rows.items() if text]
    for side, each in (("PyTorch", finding.torch_operations), ("JAX", finding.jax_operations)):
        if each:
            lines += [f"After the last values that match, {side} runs", *(f"  {x}" for x in each)]
    return lines


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class ModelReport(ModelResults, Shown):
    """What `compare_models` found. It is true if the models match.

    Every error is a distance as a share of the size of what is compared.

    Attributes:
        findings: The faults, by stage and then from the first layer to the last.
        notes: What is worth knowing but is no fault, as text.
        stages: The stages that were checked.
        is_complete: Whether the loss and every gradient agree once PyTorch does what the findings
            say that JAX does. If not, more faults may hide behind the last one.
        loss_error: The error of the loss. After a match it is the worst of any batch, on the
            given weights.
        gradient_errors: Likewise for the gradient of each parameter.
        forward_errors: For each result of PyTorch's forward pass, its `position`, `module`,
            `operation` and `error`, which is against the nearest value in JAX.
        explained_errors: The same with the causes in place, if they explain everything.
        update_errors: The worst error of a weight after each step, against the distance travelled.
        precision_errors: For each gradient as it is really computed, JAX's error against PyTorch in
            float32, and the error that PyTorch's own rounding gives. Empty if that was not run.
        float64: Whether the other errors were measured in float64, or else as the port trains.
        trial: The weights and the batch that `forward_errors` come from.
        batches: The number of batches that were read.
        device: Where each side ran.
        versions: The versions of Python and the libraries.
    """

    def _summary(self) -> str:
        worst = max(self.gradient_errors.values())
        stages = {x.stage for x in self.findings if x.kind is not Kind.DROPOUT}  # That was off.
        if not stages & {"forward", "backward"} and (self.float64 or self.ok):
            loss, gradients = _how_near(self.loss_error), _how_near(worst)
            text = f"The loss agrees {loss}, and every gradient {gradients}."
            if self.ok and self.update_errors:
                count, error = len(self.update_errors), max(self.update_errors)
                text += f" Over {count} steps the weights agree {_how_near(error)}"
                text += " of the distance travelled." if error else "."
            if self.float64 and self.precision_errors:
                in_jax, in_torch = map(max, zip(*self.precision_errors.values(), strict=True))
                text += f" In half precision the worst gradient is off by {in_jax:.0e} in JAX,"
                text += f" and by {in_torch:.0e} in PyTorch."
            return text
        text = f"The loss is off by {self.loss_error:.0e}, and the worst gradient by {worst:.0e}."
        if not self.loss_error:
            text = f"The loss agrees exactly, and the worst gradient is off by {worst:.0e}."
        if self.is_complete:
            return f"{text} With these causes in place, the loss and every gradient agree."
        return f"{text} More faults may show once these are mended."

    def _setting(self) -> list[str]:
        batches = f"{self.batches} batch{'es' if self.batches > 1 else ''}"
        dtype, device = "float64" if self.float64 else "as trained", self.device
        return [
            f"{batches}, {dtype}, PyTorch on {device['torch']}, JAX on {device['jax']}",
            ", ".join(f"{name} {version}" for name, version in self.versions.items()),
        ]

    def __repr__(self) -> str:
        lines = [self._headline(), *wrapped(self._summary(), "")]
        for number, finding in enumerate(self.findings, 1):
            lines += ["", f"{number}. {printable(_title(finding))}", *wrapped(str(finding), "   ")]
            lines += [f"   {printable(detail)}" for detail in _details(finding)]
        if self.notes:
            lines += ["", "Notes", *(line for note in self.notes for line in wrapped(note, "- "))]
        return "\n".join([*lines, "", *self._setting()])

    def _repr_html_(self) -> str:
        findings = "".join(
            f"<li>{tagged('strong', [_title(finding)])}{tagged('div', [str(finding)])}"
            f"{tagged('pre', [chr(10).join(_details(finding))])}</li>"
            for finding in self.findings
        )
        return (
            f"<div>{tagged('strong', [self._headline()])}{tagged('p', [self._summary()])}"
            f"<ol>{findings}</ol><ul>{tagged('li', self.notes)}</ul>"
            f"{tagged('small', ['; '.join(self._setting())])}</div>"
        )
