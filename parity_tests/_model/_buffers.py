"""The buffers stage: BatchNorm's running statistics after one step."""

import numpy as np

from _optax_ext_common import some
from parity_tests._report import Kind

from ._locate import Fault, Matching, Search, fault_at
from ._runs import LOOSE, Comparison, norm, relative_error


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
    start = {link.name: trial.torch.values(link.name).copy() for link in trial.models.buffers}
    comparison = Comparison(trial, search.edits, backward=False)
    matching, operations = Matching(comparison, LOOSE), comparison.run.operations
    in_torch, in_jax = comparison.run.statistics, trial.jax_run.statistics or {}
    averages = comparison.run.averages

    def redone(names: list[str], momentum: float | None, is_biased: bool) -> dict[str, np.ndarray]:
        """Return PyTorch's statistics with another momentum, or with the biased variance."""
        found = {name: (start if averages[name] else in_torch)[name] for name in names}
        for name in names:
            for step in averages[name]:
                share = step.momentum if momentum is None else momentum
                batch = step.biased if is_biased else step.batch
                found[name] = (1 - share) * found[name] + share * batch
        return found

    def agree(statistics: dict[str, np.ndarray], names: list[str]) -> bool:
        for name in names:
            rounding_error = comparison.rounding_errors().statistics[name]
            size = max(norm(statistics[name]), norm(start[name]))
            if not norm(statistics[name] - in_jax[name]) <= LOOSE * rounding_error + 1e-6 * size:
                return False
        return True

    faults, biased = [], []
    for module in dict.fromkeys(name.rpartition(".")[0] for name in start):
        names = [name for name in start if name.rpartition(".")[0] == module]
        calls = [each for each in operations if each.module == module]
        calls = [each for each in calls if each.name == "batch_norm"] or calls or operations[-1:]
        if calls[-1].position >= search.reached or agree(in_torch, names):
            continue
        if agree(redone(names, None, True), names):
            biased.append(module)
            continue
        moves = [(in_torch[name] - start[name], in_jax[name] - start[name]) for name in names]
        kind = Kind.UNKNOWN
        text = "the running statistics differ after a step, and no momentum fits."
        if steps := averages[names[0]]:
            momentum = steps[0].momentum
            ours, theirs = moves[0]  # The usual mistakes come first, and then the best fit.
            fit = float(f"{momentum * (ours @ theirs) / (ours @ ours or 1):.5g}")
            for other in (1 - momentum, 0.01, 0.0, fit):
                if any(agree(redone(names, other, flag), names) for flag in (True, False)):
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
