"""The buffers stage: BatchNorm's running statistics after one step."""

import functools
from typing import Any

import numpy as np
from torch.nn.functional import batch_norm

from _optax_ext_common import some
from parity_tests._report import Kind

from ._locate import Fault, Matching, Search, fault_at
from ._record import LOOSE, Comparison, by_name, norm, relative_error, replaced, with_edits


def _edited_batch_norm(
    momentum: float | None, is_biased: bool, call: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Do a BatchNorm with another momentum, or have it average the biased variance."""
    if momentum is not None:
        args, kwargs = replaced(batch_norm, args, kwargs, momentum=momentum)
    options, result = by_name(batch_norm, args, kwargs), call(*args, **kwargs)
    if is_biased and options["training"] and options["running_var"] is not None:
        x = options["input"].detach().transpose(0, 1).flatten(1)
        options["running_var"].data -= options["momentum"] * x.var(1) / x.shape[1]
    return result


def _momentum_text(in_torch: float, in_jax: float) -> str:
    if not in_jax:
        return "PyTorch updates the running statistics, and JAX leaves them as they were."
    return (
        f"the batch gets a share of {in_torch:g} of the running statistics in PyTorch, and "
        f"{in_jax:g} in JAX, whose momentum is the share kept. So write {1 - in_torch:g} for "
        f"{1 - in_jax:g}."
    )


def check_buffers(search: Search) -> tuple[list[Fault], list[str]]:
    """Return the faults and the notes, for the modules whose inputs agree with JAX's."""
    trial = search.trials[0]
    trial.load()
    start = {link.name: link.values().copy() for link in trial.models.buffers}
    comparison = Comparison(trial, search.edits, backward=False)
    matching, operations = Matching(comparison, LOOSE), comparison.run.operations
    in_torch, in_jax = comparison.run.statistics, trial.jax_run.statistics or {}
    norms = [each for each in operations if each.name == "batch_norm"]

    @functools.cache
    def rerun(momentum: float | None, is_biased: bool) -> dict[str, np.ndarray]:
        edit = functools.partial(_edited_batch_norm, momentum, is_biased)
        edits = with_edits(comparison.edits, dict.fromkeys(norms, edit))
        return trial.run_torch(edits, None, backward=False).statistics

    def agree(statistics: dict[str, np.ndarray], names: list[str]) -> bool:
        for name in names:
            rounding_error = norm(comparison.rounded_run().statistics[name] - in_torch[name])
            size = max(norm(statistics[name]), norm(start[name]))
            if not norm(statistics[name] - in_jax[name]) <= LOOSE * rounding_error + 1e-6 * size:
                return False
        return True

    faults, biased = [], []
    for module in dict.fromkeys(name.rpartition(".")[0] for name in start):
        names = [name for name in start if name.rpartition(".")[0] == module]
        calls = [each for each in operations if each.module == module]
        calls = [each for each in calls if each in norms] or calls or operations[-1:]
        if calls[-1].position >= search.reached or agree(in_torch, names):
            continue
        if agree(rerun(None, True), names):
            biased.append(module)
            continue
        moves = [(in_torch[name] - start[name], in_jax[name] - start[name]) for name in names]
        kind = Kind.UNKNOWN
        text = "the running statistics differ after a step, and no momentum fits."
        if calls[0] in norms:
            momentum = calls[0].options["momentum"]
            ours, theirs = moves[0]  # The usual mistakes come first, and then the best fit.
            fit = float(f"{momentum * (ours @ theirs) / (ours @ ours or 1):.5g}")
            for other in (1 - momentum, 0.01, 0.0, fit):
                if agree(rerun(other, True), names) or agree(rerun(other, False), names):
                    kind, text = Kind.MOMENTUM, _momentum_text(momentum, other)
                    break
        size = max(relative_error(*move) for move in moves)
        nearest = matching.nearest.get(calls[0].outputs[0])
        line = matching.jax_line(nearest.jax_position) if nearest else None
        faults.append(fault_at(calls[0], "buffers", kind, text, size, line))
    note = (
        f"Running variance: JAX averages the biased variance in {some(biased)}, as Flax always "
        "does, and PyTorch the unbiased one. That shows only in evaluation."
    )
    return faults, [note] if biased else []
