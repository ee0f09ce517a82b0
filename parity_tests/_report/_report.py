"""The result of a comparison, as data, text, HTML and JSON."""

import dataclasses

import numpy as np

from ._results import Results, counted, printable
from ._shown import Shown, tagged, wrapped

_LEAVES_SHOWN = 8


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class Report(Results, Shown):
    """What `compare` found. It is true if nothing was found.

    Attributes:
        max_error: The worst error of any leaf at any step; NaN if a weight was not finite.
        first_bad_step: The first step past the tolerance, counted from 1. None if every step that
            was taken agrees, even if looking ahead then found a difference.
        first_bad_leaf: The worst leaf at that step.
        findings: The likely causes of a bad step, or else the differences that looking ahead found.
        hints: The findings as text, each "Label: evidence".
        twin: After a mismatch, the exact Optax twin of a stock PyTorch optimizer, if not in use.
        horizon: The step up to which the rates were compared; 0 if there was no looking ahead.
        reached: What looking ahead tried, as phrases.
        not_reached: What this pair has, and could not be tried, each with the reason.
        floor_multiple: Below float64, the worst error as a multiple of PyTorch's own rounding
            error, not counting a few weights whose update has the other sign. None in float64.
        steps: The number of steps taken.
        dtype: The dtype that was asked for.
        measured_in: The dtype of the run that the errors come from. It is float64 in place of
            `dtype` when the float64 run that goes alongside fails.
        lifted: The coarsest dtype that a step rounds to, if that was done in float64 instead.
        seed: The seed of the problem.
        device: Each framework's device.
        versions: The versions of Python and the libraries.
        recorded_steps: The steps of the history. A run of more than 1,000 steps is cut into
            equal spans, each with its worst error.
        errors: For each leaf, its error at each recorded step.
        tolerances: For each leaf, its tolerance at each recorded step.
    """

    def _notes(self) -> list[str]:
        notes = [f"Worst error: {self.max_error:.1e} of the distance travelled."]
        if self.measured_in != self.dtype:
            notes[0] += f" These figures are from the float64 run beside the {self.dtype} one."
        notes += self.hints
        if self.lifted:
            notes.append(f"The formulas were checked with float64 in place of {self.lifted}.")
        if self.twin:
            notes.append(f"{self.twin} is the exact twin of this PyTorch optimizer.")
        if self.reached:
            notes.append(f"Also tried: {'; '.join(self.reached)}. Nothing beyond was tried.")
        elif self.ok:
            notes.append("Not tried: later steps, huge gradients and larger leaves.")
        return notes + [f"Not reached: {part}." for part in self.not_reached]

    def _rows(self) -> list[tuple[str, ...]]:
        rows: list[tuple[str, ...]] = [("leaf", "worst error", "at step", "tolerance", "")]
        for leaf in self._worst_leaves()[:_LEAVES_SHOWN]:
            errors, tolerances = np.array(self.errors[leaf]), np.array(self.tolerances[leaf])
            bad = ~(errors <= tolerances)
            i = np.argmax(np.where(bad, errors, -1) if bad.any() else errors)
            figures = f"{errors[i]:.1e}", str(self.recorded_steps[i]), f"{tolerances[i]:.1e}"
            rows.append((printable(leaf), *figures, "FAIL" if bad.any() else "ok"))
        if (more := len(self.errors) - _LEAVES_SHOWN) > 0:
            rows.append((f"and {more} more", "", "", "", ""))
        return rows

    def _setting(self) -> list[str]:
        steps = counted(self.steps, "step")
        devices = f"PyTorch on {self.device['torch']}, JAX on {self.device['jax']}"
        return [
            f"{steps}, {self.dtype}, seed {self.seed}, {devices}",
            ", ".join(f"{name} {version}" for name, version in self.versions.items()),
        ]

    def __repr__(self) -> str:
        lines = [self._headline()]
        for note in self._notes():
            lines += wrapped(note, "- ")
        if self.first_bad_step:
            rows = self._rows()
            width = max(len(row[0]) for row in rows)
            template = f"  {{:{width}}}  {{:>11}}  {{:>7}}  {{:>9}}  {{}}"
            lines += ["", *(template.format(*row).rstrip() for row in rows), ""]
        return "\n".join([*lines, *self._setting()])

    def _repr_html_(self) -> str:
        header, *rows = self._rows()
        body = "".join(f"<tr>{tagged('td', row)}</tr>" for row in rows)
        return (
            f"<div>{tagged('strong', [self._headline()])}<ul>{tagged('li', self._notes())}</ul>"
            f"<table><tr>{tagged('th', header)}</tr>{body}</table>"
            f"{tagged('small', ['; '.join(self._setting())])}</div>"
        )
