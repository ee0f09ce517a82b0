"""Running the stages in order, and gathering their results into a report."""

from collections.abc import Callable
from typing import Any

from _optax_ext_common import some
from parity_tests._report import ModelReport, Point, versions

from ._buffers import check_buffers
from ._converter import converter_findings, converter_notes
from ._dropout import check_dropout
from ._locate import Matching, Search, merged_findings
from ._notes import notes_on
from ._runs import (
    GIVEN,
    LOOSE,
    Comparison,
    ModelPair,
    ModelTrial,
    aligned,
    host_platform,
    norm,
    relative_error,
)
from ._training import UpdateStage


def _all_trials(given: list[ModelTrial]) -> list[ModelTrial]:
    first, small, *_ = trials = given[0].on_all_weights(given[1:])
    jax_run = given[0].jax_run
    if jax_run.is_finite and jax_run.loss == first.jax_run.loss == small.jax_run.loss:
        raise ValueError(
            "jax_loss does not depend on the model that it is given: use its first argument"
        )
    return trials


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
    make_search: Callable[[list[ModelTrial], Callable[[str], None]], Search],
    update: UpdateStage | None,
    progress: Callable[[str], None],
) -> ModelReport:
    """Run `forward`, `backward`, `buffers` and `update`, as far as each can be checked."""
    progress("tracing the models")
    given: list[ModelTrial] = []
    for index, batch in enumerate(batches):
        before = given[-1] if given else None
        trial = ModelTrial(models.torch, GIVEN, batch, index, before=before, models=models)
        given.append(aligned(trial))
    models.torch.refuse_random_loss(given[0])

    trials = _all_trials(given)
    search = make_search(trials, progress)
    search.run()
    stages, findings = ["forward"], merged_findings(search.faults)
    notes = [*notes_on(given[0], is_match=not findings), *converter_notes(models)]
    if paths := models.jax.filled:
        notes.append(f"Abstract, so filled from PyTorch's buffers and not checked: {some(paths)}.")
    if findings and (names := list(models.jax.other_buffers)):
        notes.append(f"Buffers: JAX holds other values than PyTorch in {some(names)}.")
    if search.is_complete or findings[-1].stage == "backward":
        stages.append("backward")
    findings = [*converter_findings(trials[0]), *findings]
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
        device={"torch": models.torch.device, "jax": host_platform()},
        versions=versions(torch=models.torch.version),
    )
