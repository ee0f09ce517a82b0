"""Running the stages in order, and gathering their results into a report."""

import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from _optax_ext_common import some
from parity_tests._report import ModelReport, Point, versions

from ._buffers import check_buffers
from ._converter import converter_findings, converter_notes
from ._dropout import check_dropout
from ._locate import Matching, Search, merged_findings
from ._notes import notes_on
from ._record import (
    GIVEN,
    HUGE,
    LARGE,
    LOOSE,
    PERTURBED,
    SMALL,
    Comparison,
    ModelPair,
    ModelTrial,
    aligned,
    host_platform,
    norm,
    relative_error,
)
from ._update import UpdateStage

_CAPS = ("relu6", "hardtanh", "clamp", "clamp_max", "clamp_min", "clip")


def _refuse_random_loss(trial: ModelTrial) -> None:
    loss, place = trial.torch_run.loss, trial.torch_run.recorder.first_random
    again = trial.run_torch({}, None, backward=False, seed=1).loss
    if trial.torch_run.is_finite and relative_error(loss, again) > 1e-12:
        raise ValueError(
            f"torch_loss depends on random numbers, from {place or 'TorchScript or Python'}, which "
            "JAX cannot draw alike. Switch that off, as with eval() on its module, or put the "
            "noise in the batch"
        )


def _all_trials(given: list[ModelTrial]) -> list[ModelTrial]:
    """Add the trials on other weights, in front, since those show faults more clearly."""
    first, *others = itertools.accumulate(
        given[1:],
        lambda before, trial: replace(trial, weights=PERTURBED, before=before),
        initial=replace(given[0], weights=PERTURBED),
    )
    small, large, huge = (replace(given[0], weights=x) for x in (SMALL, LARGE, HUGE))
    jax_run = given[0].jax_run
    if jax_run.is_finite and jax_run.loss == first.jax_run.loss == small.jax_run.loss:
        raise ValueError(
            "jax_loss does not depend on the model that it is given: use its first argument"
        )
    trials = [first, small, *others, large]
    if any(operation.name in _CAPS for operation in given[0].torch_run.operations):
        trials.append(huge)
    return trials + given


def _forward_errors(comparison: Comparison) -> list[Point]:
    """Return each activation's error, but for those that JAX skips on its way to a match."""
    matching = Matching(comparison, LOOSE)
    return [
        Point(operation.position, operation.module, operation.name, nearest.error)
        for value, nearest in matching.nearest.items()
        if (operation := value.operation) and value.uses_params
        if nearest.is_match or matching.is_suspect(value)
    ]


def _gradient_errors(comparison: Comparison) -> dict[str, float]:
    """Return each gradient's error. One that is all but zero is measured against the others."""
    in_torch, in_jax = comparison.run.gradients, comparison.trial.jax_run.gradients
    least = 1e-4 * max(map(norm, in_torch.values()))
    return {name: relative_error(x, in_jax[name], least) for name, x in in_torch.items()}


def run_stages(
    models: ModelPair,
    batches: list[Any],
    update: UpdateStage | None,
    progress: Callable[[str], None],
) -> ModelReport:
    """Run `forward`, `backward`, `buffers` and `update`, as far as each can be checked."""
    progress("tracing the models")
    given: list[ModelTrial] = []
    for index, batch in enumerate(batches):
        trial = ModelTrial(models, GIVEN, batch, index, before=given[-1] if given else None)
        given.append(aligned(trial))
    _refuse_random_loss(given[0])

    search = Search(_all_trials(given), progress)
    search.run()
    stages, findings = ["forward"], merged_findings(search.faults)
    notes = [*notes_on(given[0], is_match=not findings), *converter_notes(models)]
    if paths := models.jax.filled:
        notes.append(f"Abstract, so filled from PyTorch's buffers and not checked: {some(paths)}.")
    if findings and (names := list(models.jax.other_buffers)):
        notes.append(f"Buffers: JAX holds other values than PyTorch in {some(names)}.")
    if search.is_complete or findings[-1].stage == "backward":
        stages.append("backward")
    findings = [*converter_findings(given[0]), *findings]
    if search.stopped_by:
        notes.append(f"The search for faults ended early, on {search.stopped_by}")
    elif models.buffers and search.trials[0].jax_run.statistics is not None:
        progress("comparing the running statistics")
        stages.append("buffers")
        faults, more_notes = check_buffers(search)
        findings += merged_findings(faults)
        notes += more_notes
    gradients_agree = not findings
    findings += check_dropout(search)
    if update:
        stages.append("update")
        update.run(progress, gradients_agree=gradients_agree)
        findings += update.findings
        notes += update.notes

    if failure := search.first_failure:
        shown = [failure]
        explained = [x for x in search.passed if search.is_complete and x.trial is failure.trial]
    else:  # Other weights may be ill-conditioned, and their errors would say little of the user's.
        shown, explained = [x for x in search.passed if x.trial in given], []
    errors = list(map(_gradient_errors, shown))
    return ModelReport(
        findings=findings,
        notes=notes,
        stages=stages,
        is_complete=search.is_complete,
        loss_error=max(relative_error(x.run.loss, x.trial.jax_run.loss) for x in shown),
        gradient_errors={x: max(each[x] for each in errors) for x in errors[0]},
        forward_errors=_forward_errors(shown[0]),
        explained_errors=_forward_errors(explained[0]) if explained else [],
        update_errors=update.errors if update else [],
        trial=shown[0].trial.name,
        batches=len(batches),
        device={"torch": str(models.torch.device), "jax": host_platform()},
        versions=versions(),
    )
