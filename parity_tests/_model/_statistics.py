"""The buffers stage: BatchNorm's running statistics after one step."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from parity_tests._report import Kind

from ._blame import Blame
from ._fault import Fault, fault_at, with_edits
from ._search import Search
from ._torch_tape import Operation, named, replaced
from ._trials import COARSE, Comparison
from ._twins import gap, norm


class Statistics(NamedTuple):
    """The faults, and the modules whose running variance JAX keeps biased."""

    faults: list[Fault]
    biased: list[str]


def batch_norm_edit(
    momentum: float | None, is_biased: bool, call: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Do a BatchNorm with another momentum, or average its biased variance."""
    function = torch.nn.functional.batch_norm
    if momentum is not None:
        args, kwargs = replaced(function, args, kwargs, momentum=momentum)
    options, result = named(function, args, kwargs), call(*args, **kwargs)
    if is_biased and options["training"] and options["running_var"] is not None:
        x = options["input"].detach().transpose(0, 1).flatten(1)
        options["running_var"].data -= options["momentum"] * x.var(1) / x.shape[1]
    return result


@dataclasses.dataclass
class _Check:
    comparison: Comparison
    start: dict[str, np.ndarray]
    theirs: dict[str, np.ndarray]

    def agrees(self, ours: dict[str, np.ndarray], names: list[str]) -> bool:
        floor = self.comparison.floor.statistics
        for name in names:
            rounding = norm(floor[name] - self.comparison.run.statistics[name])
            allowed = COARSE * rounding + 1e-6 * max(norm(ours[name]), norm(self.start[name]))
            if not norm(ours[name] - self.theirs[name]) <= allowed:
                return False
        return True

    def tried(self, operations: list[Operation], *variant: Any) -> dict[str, np.ndarray]:
        edit = functools.partial(batch_norm_edit, *variant)
        edits = with_edits(self.comparison.edits, {each.key: edit for each in operations})
        return self.comparison.trial.torch(edits, None, backward=False).statistics

    def momenta(self, operations: list[Operation], name: str) -> Iterator[float]:
        """Yield the usual mistakes, and then the momentum that fits best."""
        momentum = operations[0].options["momentum"]
        yield from (1 - momentum, 0.01, 0.0)
        ours, theirs = (
            x[name] - self.start[name] for x in (self.comparison.run.statistics, self.theirs)
        )
        if norm(ours):
            yield float(f"{momentum * (ours @ theirs) / (ours @ ours):.5g}")


def check_statistics(search: Search) -> Statistics | None:
    """Compare the statistics as far as the forward pass agrees. None if JAX shows none."""
    trial = search.trials[0]
    if not trial.bench.buffers or (theirs := trial.jax.statistics) is None:
        return None
    trial.bench.progress("comparing the running statistics")
    trial.bench.load(trial.weights)
    start = {link.name: link.values().copy() for link in trial.bench.buffers}
    comparison = Comparison(trial, search.edits, trial.torch(search.edits, backward=False))
    check, blame, result = (
        _Check(comparison, start, theirs),
        Blame(comparison, COARSE),
        Statistics([], []),
    )
    norms = [each for each in blame.operations if each.name == "batch_norm"]
    tried = functools.cache(functools.partial(check.tried, norms))
    for module in dict.fromkeys(name.rpartition(".")[0] for name in start):
        names = [name for name in start if name.rpartition(".")[0] == module]
        own = [each for each in blame.operations if each.module == module]
        own = [each for each in own if each in norms] or own or blame.operations[-1:]
        if own[-1].position >= search.reached or check.agrees(comparison.run.statistics, names):
            continue
        if check.agrees(tried(None, True), names):
            result.biased.append(module)
            continue
        kind, text = (
            Kind.UNKNOWN,
            "the running statistics differ after a step, and no momentum fits.",
        )
        for momentum in check.momenta(own, names[0]) if own[0] in norms else ():
            if any(check.agrees(tried(momentum, x), names) for x in (True, False)):
                kind, text = Kind.MOMENTUM, _momentum_text(own[0].options["momentum"], momentum)
                break
        size = max(
            gap(comparison.run.statistics[x] - start[x], theirs[x] - start[x]) for x in names
        )
        match = blame.matches.get(own[0].outputs[0])
        line = blame.jax_line(match.position) if match else None
        result.faults.append(fault_at(own[0], "buffers", kind, text, size, line))
    return result


def _momentum_text(ours: float, theirs: float) -> str:
    if not theirs:
        return "PyTorch updates the running statistics, and JAX leaves them as they were."
    return (
        f"the batch gets a share of {ours:g} of the running statistics in PyTorch, and {theirs:g} "
        f"in JAX, whose momentum is the share kept. So write {1 - ours:g} for {1 - theirs:g}."
    )
