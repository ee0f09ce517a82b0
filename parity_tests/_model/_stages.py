"""Running the stages in order, and gathering their results into a report."""

import platform
from typing import Any

import jax
import numpy as np
import optax
import torch

from parity_tests._report import ModelReport, Point

from . import _notes
from ._blame import Blame
from ._fault import merged
from ._jaxpr import host_platform
from ._last_position import aligned_trial
from ._search import Search
from ._statistics import check_statistics
from ._trials import COARSE, HUGE, LARGE, PERTURBED, SMALL, Bench, Comparison, TorchRun, Trial
from ._twins import gap, norm
from ._update import Update, UpdateStage

_CAPS = ("relu6", "hardtanh", "clamp", "clamp_max", "clamp_min", "clip")


def _forward_points(comparison: Comparison | None) -> list[Point]:
    """Return the error of each value, but for those that JAX reaches by another route."""
    if comparison is None:
        return []
    blame = Blame(comparison, COARSE)
    return [
        Point(value.operation.position, value.operation.module, value.operation.name, match.error)
        for value, match in blame.matches.items()
        if value.operation and value.depends and (match.is_twin or not blame.is_harmless(value))
    ]


def _gradient_errors(comparison: Comparison) -> dict[str, float]:
    """Return each gradient's error. One that is all but zero is measured against the others."""
    ours, theirs = comparison.run.gradients, comparison.trial.jax.gradients
    least = 1e-4 * max(map(norm, ours.values()))
    return {
        name: gap(x, theirs[name])
        if max(norm(x), norm(theirs[name])) >= least
        else norm(x - theirs[name]) / least
        for name, x in ours.items()
    }


def _first_look(trial: Trial, run: TorchRun) -> list[str]:
    """Refuse a PyTorch loss that is random, and return the notes that the last run gives."""
    bench = trial.bench
    if run.tape.random and abs(
        trial.torch({}, None, backward=False, seed=1).loss - run.loss
    ) > 1e-12 * abs(run.loss):
        raise ValueError(
            f"torch_loss depends on random numbers, from {run.tape.random}, which JAX cannot draw "
            "alike. Switch that off, as with eval() on its module, or put the noise in the batch"
        )
    changed = bench.torch.changed_buffers()
    has_statistics = trial.jax.statistics is not None
    return [
        *_notes.initialisation(bench),
        *_notes.dropout(bench, run.tape),
        *_notes.left_out(bench, changed, has_statistics=has_statistics),
        *bench.jax.model.remarks,
        *_notes.matmul_precision(bench.torch.device, jax.default_backend()),
    ]


def _has_cap(run: TorchRun) -> bool:
    """Whether PyTorch bounds some value, which usual weights may never bring to the bound."""
    return any(each.name.rstrip("_") in _CAPS for each in run.tape.operations)


def run_stages(bench: Bench, batches: list[Any], update: UpdateStage | None) -> ModelReport:
    """Compare the two sides of a bench."""
    bench.progress("tracing the models")
    given = [aligned_trial(bench, batch, number) for number, batch in enumerate(batches)]
    perturbed = [Trial(bench, PERTURBED, x.batch, i, x.lengths) for i, x in enumerate(given)]
    small, large = (Trial(bench, x, batches[0], 0, given[0].lengths) for x in (SMALL, LARGE))
    first_run = given[0].torch({}, None, backward=False)
    notes = _first_look(given[0], first_run)
    if given[0].jax.loss == perturbed[0].jax.loss == small.jax.loss and given[0].jax.is_finite:
        raise ValueError(
            "jax_loss does not depend on the model that it is given: use its first argument"
        )
    huge = [Trial(bench, HUGE, batches[0], 0, given[0].lengths)] * _has_cap(first_run)
    search = Search([perturbed[0], small, *perturbed[1:], large, *huge, *given]).run()
    assert search.first
    stages, findings = ["forward"], merged(search.faults)
    if search.is_complete or findings[-1].stage == "backward":
        stages.append("backward")
    if search.stopped_by:
        notes.append(f"The search for faults ended early, on {search.stopped_by}")
    if statistics := check_statistics(search):
        stages.append("buffers")
        findings += merged(statistics.faults)
        notes += _notes.biased_variance(statistics.biased)
    result = Update([], [], [])
    if update:
        stages.append("update")
        result = update.run(gradients_agree=not findings)
    # Other weights may be ill-conditioned, and their errors would say little of the user's.
    judged = [search.first] if search.faults else [x for x in search.passed if x.trial in given]
    errors = list(map(_gradient_errors, judged))
    losses = [gap(np.array(x.run.loss), np.array(x.trial.jax.loss)) for x in judged]
    return ModelReport(
        findings=findings + result.findings,
        notes=notes + result.notes,
        stages=stages,
        is_complete=search.is_complete,
        loss_error=max(losses),
        gradient_errors={x: max(each[x] for each in errors) for x in errors[0]},
        forward_errors=_forward_points(judged[0]),
        explained_errors=_forward_points(search.last) if search.faults else [],
        update_errors=result.errors,
        trial=judged[0].trial.name,
        batches=len(batches),
        device={"torch": str(bench.torch.device), "jax": host_platform()},
        versions={
            "python": platform.python_version(),
            **{module.__name__: str(module.__version__) for module in (torch, jax, optax, np)},
        },
    )
