"""Running the stages in order, and gathering their results into a report."""

from collections.abc import Callable
from typing import Any

import jax

from _optax_ext_common import some
from parity_tests._report import ModelReport, Point, versions

from ._buffers import check_buffers
from ._converter import converter_findings, converter_notes
from ._dropout import check_dropout
from ._locate import Matching, Search, merged_findings
from ._notes import half_precision, left_out, notes_on
from ._precision import AsTrained, NotRunnableError, Outcome
from ._runs import (
    GIVEN,
    LOOSE,
    Comparison,
    ModelPair,
    ModelTrial,
    WeightSet,
    aligned,
    host_platform,
    norm,
    relative_error,
)
from ._update_stage import UpdateStage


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


def _precision(
    trial: ModelTrial,
    as_trained: AsTrained,
    progress: Callable[[str], None],
    *,
    gradients_agree: bool,
) -> Outcome:
    """Run the `precision` stage if there is half precision, or say why it cannot run."""
    if not (asked := half_precision(trial)):
        return Outcome()
    reason = "the models differ in float64"
    if gradients_agree:
        progress("comparing in half precision")
        try:
            outcome = as_trained.check(GIVEN, 0, is_proven=True).outcome()
        except NotRunnableError as error:
            reason = str(error)
        else:
            outcome.notes.insert(0, f"Half precision: {asked}")
            return outcome
    return Outcome(notes=[f"Half precision was not checked, since {reason}. {asked}"])


def run_as_trained(
    as_trained: AsTrained, trials: list[tuple[WeightSet, int]], progress: Callable[[str], None]
) -> ModelReport:
    """Compare without float64, on each set of weights and batch until one shows a fault."""
    models, skipped = as_trained.models, []
    for weights, index in trials:
        progress(f"comparing on {(name := f'{weights.name}, batch {index + 1}')}")
        try:
            check = as_trained.check(weights, index, is_proven=False)
        except NotRunnableError as error:
            if weights == GIVEN:  # Those come last.
                raise
            skipped.append(f"Not checked on {name}, since {error}.")
            continue
        if check.findings:
            break
    outcome, stages = check.outcome(), ["forward", "backward"]
    if check.is_half and all(x.stage == "precision" for x in outcome.findings):
        stages.append("precision")
    findings = [
        *converter_findings(models.jax.mapping, check.record.bear_on_loss),
        *outcome.findings,
    ]
    return ModelReport(
        findings=findings,
        notes=[*outcome.notes, *skipped, *left_out(models), *converter_notes(models)],
        stages=stages,
        is_complete=not findings,
        loss_error=check.loss_error,
        gradient_errors={name: in_jax for name, (in_jax, _) in outcome.errors.items()},
        forward_errors=[],
        explained_errors=[],
        update_errors=[],
        precision_errors=outcome.errors,
        float64=False,
        trial=name,
        batches=1 + max(index for _, index in trials),
        device={"torch": models.torch.device, "jax": jax.default_backend()},
        versions=versions(torch=models.torch.version),
    )


def run_stages(
    models: ModelPair,
    batches: list[Any],
    make_search: Callable[[list[ModelTrial], Callable[[str], None]], Search],
    update: UpdateStage | None,
    as_trained: AsTrained,
    progress: Callable[[str], None],
) -> ModelReport:
    """Run `forward`, `backward`, `buffers`, `precision` and `update`, as far as each can run."""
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
    if findings and (names := list(models.jax.other_buffers)):
        notes.append(f"Buffers: JAX holds other values than PyTorch in {some(names)}.")
    if search.is_complete or findings[-1].stage == "backward":
        stages.append("backward")
    findings = [
        *converter_findings(models.jax.mapping, trials[0].torch_run.bear_on_loss),
        *findings,
    ]
    precision = _precision(given[0], as_trained, progress, gradients_agree=not findings)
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
    findings += precision.findings
    notes += precision.notes
    if precision.errors:
        stages.append("precision")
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
        precision_errors=precision.errors,
        trial=shown[0].trial.name,
        batches=len(batches),
        device={"torch": models.torch.device, "jax": host_platform()},
        versions=versions(torch=models.torch.version),
    )
