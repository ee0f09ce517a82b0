"""Short float64 runs on chosen gradients, with the weights set anew before every step.

Zero weights remove the decay, zero gradients leave nothing but the decay, and huge gradients remove
eps. So each probe shows one part of the update rule. For example, `probes("random", HUGE)` gives
each side's updates on huge random gradients at zero weights, as arrays of (step, weight).
"""

import functools
from typing import Any, Literal, NamedTuple

import numpy as np

from _optax_ext_common import some

from .._flat import Both
from .._problem import away_from_zero, axis_scales
from .._stepping import EPS, Runners, rounded

Gradient = Literal[
    "random", "rescaled", "growing", "constant", "signs", "dropping", "weights", "zero"
]
Weights = Literal["zero", "fixed", "random", "trajectory"]

TINY, HUGE = 2.0**-40, 2.0**30  # Scales of a gradient.
EXACT = 1e-11  # A gap below this is float64 rounding.
EARLY_STEPS = 12
MAX_STEPS = 3000


class ProbeRecord(NamedTuple):
    """All that one probe records."""

    updates: Both  # At each of `Probes.kept`.
    closure_offsets: Both  # At those steps, where the closure was evaluated, minus the weights.
    rates: np.ndarray  # PyTorch's learning rate at every step.
    norms: Both  # Of the update at every step.
    factors: np.ndarray  # At every step. Not finite where PyTorch does not move.


class Probes:
    """Runs probes on both sides, each one once, to a little past the first bad step.

    Attributes:
        precisions: The coarsest dtype that each side rounds to inside a step.
        tolerance: The gap below which updates count as equal, given those precisions.
        kept: The indices of the steps whose updates are returned: the first and the last few.
    """

    def __init__(self, runners: Runners, first_bad_step: int, run_length: int) -> None:
        self.precisions, torchao_error = runners.precisions(), runners.torch.torchao_error()
        self.tolerance = max(1e-6, *(2 * EPS[dtype] for dtype in self.precisions), torchao_error)
        # An update is a difference of weights, so it has their rounding. torchao's are float32.
        self._weight_dtype = "float32" if torchao_error else "float64"
        self.weight_rounding = EPS["float32"] if torchao_error else 1e-15
        self.runners = runners.for_probing()
        self.layout = self.runners.layout
        self.count = min(first_bad_step, MAX_STEPS) + EARLY_STEPS
        self.full_count = max(min(run_length, MAX_STEPS), self.count)
        steps = np.arange(self.count)
        self.kept = steps[(steps < EARLY_STEPS) | (steps >= self.count - 2 * EARLY_STEPS)]
        rng, shapes = np.random.default_rng(0), self.layout.shapes
        self._scales = self.layout.flatten({n: axis_scales(s, rng) for n, s in shapes.items()})
        self.fixed_weights = self._draw(1, 0) / 2
        self.record = functools.cache(self._record)

    @functools.cached_property
    def period(self) -> int:
        """The number of steps over which both sides accumulate gradients before they move."""
        norms = self.record("random", 1.0, "zero").norms
        return max(int(np.gcd.reduce(np.flatnonzero(norms.torch + norms.optax) + 1)), 1)

    def _draw(self, *seed: int) -> np.ndarray:
        values = away_from_zero(np.random.default_rng(seed), len(self._scales))
        return rounded(values, self._weight_dtype)

    def gradient(self, kind: Gradient, index: int) -> np.ndarray:
        """Return a probe's gradient, at the step with this index."""
        return {
            "random": lambda: self._scales * self._draw(0, index),
            "rescaled": lambda: self.gradient("random", index) * 4.0 ** (index // self.period % 3),
            # From 2⁻¹⁶ to 2⁸, which passes any usual threshold for clipping.
            "growing": lambda: self.gradient("random", index) * 2 ** (24 * index / self.count - 16),
            "constant": lambda: self.gradient("random", 0),
            "signs": lambda: self.gradient("constant", 0) * np.sign(self._draw(0, index)),
            "dropping": lambda: self.gradient("constant", 0) * (1e-3 if index > 3 else 1),
            "weights": lambda: self.fixed_weights,
            "zero": lambda: np.zeros_like(self._scales),
        }[kind]()

    def weights(self, kind: Weights, index: int) -> np.ndarray:
        """Return the weights from which a probe takes the step with this index."""
        return {
            "zero": lambda: np.zeros_like(self._scales),
            "fixed": lambda: self.fixed_weights,
            "random": lambda: self._draw(1, index) / 2,
            # They start at zero, and then follow PyTorch's updates.
            "trajectory": lambda: self.runners.torch.values() if index else self.weights("zero", 0),
        }[kind]()

    def _record(
        self, gradient: Gradient, scale: float, at: Weights, *, full: bool = False
    ) -> ProbeRecord:
        """Run a probe. If `full`, it lasts as long as the real run."""
        return self._run(self.runners, gradient, scale, at, self.full_count if full else self.count)

    def _run(
        self,
        runners: Runners,
        kind: Gradient,
        scale: float,
        at: Weights,
        count: int,
        order: Any = ...,
    ) -> ProbeRecord:
        """Run one probe. `order` indexes our flat vectors to give those of `runners`."""
        kept = self.kept[self.kept < count].tolist()
        updates, offsets = np.zeros((2, 2, len(kept), len(self._scales)))
        rates, factors, *norms = np.zeros((4, count))
        self.gradient(kind, 0)  # It may need `period`, whose own probe must not interrupt this one.
        runners.reset(self.weights(at, 0)[order])
        for index in range(count):
            weights = self.weights(at, index)[order]
            gradient, both = scale * self.gradient(kind, index)[order], []
            for side, runner in enumerate(runners):
                points = [weights]
                closure = functools.partial(_noting_closure, points, gradient)
                both.append(runner.update_at(weights, index + 1, gradient, closure))
                norms[side][index] = np.linalg.norm(both[side])
                if index in kept:
                    updates[side, kept.index(index)][order] = both[side]
                    offsets[side, kept.index(index)][order] = points[-1] - weights
            rates[index] = runners.torch.rate
            factors[index] = both[0] @ both[1] / norms[0][index] ** 2
        return ProbeRecord(Both(*updates), Both(*offsets), rates, Both(*norms), factors)

    def __call__(self, gradient: Gradient, scale: float = 1.0, at: Weights = "zero") -> Both:
        """Return both sides' updates on `scale` times a kind of gradient, at a kind of weights."""
        return self.record(gradient, scale, at).updates

    def odd_and_even(self, scale: float) -> tuple[Both, Both]:
        """Split the updates at fixed weights into their parts that are odd and even in g."""
        plus, minus = (np.array(self("random", sign * scale, "fixed")) for sign in (1, -1))
        return Both(*(plus - minus) / 2), Both(*(plus + minus) / 2)

    def single_update(self, index: int, scale: float) -> Both:
        """Return the update of one of the early steps, on a constant gradient."""
        torch, optax = self._run(self.runners, "constant", scale, "zero", index + 1).updates
        return Both(torch[-1], optax[-1])

    def transposed(self) -> Both:
        """Return the updates of the random probe on transposed leaves, transposed back."""
        indices = self.layout.split(np.arange(len(self._scales)))
        order = np.concatenate([leaf.T.ravel() for leaf in indices.values()])
        runners = self.runners.variant({name: leaf.T.shape for name, leaf in indices.items()})
        return self._run(runners, "random", 1.0, "zero", self.count, order).updates

    def shuffled(self) -> Both:
        """Return the updates of the random probe on leaves that are shuffled, and put back."""
        rng, indices = np.random.default_rng(0), np.arange(len(self._scales))
        order = np.concatenate([rng.permutation(indices[part]) for part in self.layout.slices])
        return self._run(self.runners, "random", 1.0, "zero", self.count, order).updates

    def leaf_gaps(self, a: np.ndarray, b: np.ndarray, *, at_zero: bool = True) -> np.ndarray:
        """Return each leaf's gap. Unless `at_zero`, allow for the rounding of the weights."""
        return self._gaps(a, b, at_zero, lambda squares: self.layout.sums(squares.sum(0)))

    def gap(self, a: np.ndarray, b: np.ndarray, *, at_zero: bool = True) -> float:
        """Return the largest gap of any leaf or any step."""
        # An update at a rate of almost zero is judged against the longest one.
        step_gaps = self._gaps(a, b, at_zero, lambda squares: squares.sum(1), least=1e-8)
        return float(np.max([*self.leaf_gaps(a, b, at_zero=at_zero), *step_gaps]))

    def _gaps(self, a: Any, b: Any, at_zero: bool, total: Any, least: float = 0.0) -> np.ndarray:
        difference = np.maximum(np.abs(a - b) - (0 if at_zero else self.weight_rounding), 0)
        size = np.maximum(total(a**2), total(b**2))
        size = np.maximum(size, max(least * size.max(initial=0), 1e-300))
        return np.sqrt(total(difference**2) / size)

    def agree(self, a: np.ndarray, b: np.ndarray, *, at_zero: bool = True) -> bool:
        """Whether two sets of updates are equal within the tolerance."""
        return self.gap(a, b, at_zero=at_zero) <= self.tolerance

    def factors(self, base: np.ndarray, updates: np.ndarray) -> np.ndarray:
        """Return the factor from `base` to `updates` by (step, leaf), or 0 where there is none."""
        return np.nan_to_num(self.layout.sums(base * updates) / self.layout.sums(base * base))

    def leaf_factors(self, torch: np.ndarray, optax: np.ndarray) -> np.ndarray:
        """Return each leaf's factor over all steps. It is not finite if PyTorch never moves."""
        return self.layout.sums((torch * optax).sum(0)) / self.layout.sums((torch * torch).sum(0))

    def are_parallel(self, updates: Both) -> bool:
        """Whether each Optax update is a multiple of PyTorch's, where that is not zero."""
        torch, optax = (side[updates.torch.any(1)] for side in updates)
        factors = (torch * optax).sum(1) / (torch * torch).sum(1)
        return len(torch) > 0 and self.agree(factors[:, None] * torch, optax)

    def names(self, chosen: np.ndarray) -> str:
        """List the leaves of a mask."""
        return some([repr(self.layout.names[leaf]) for leaf in np.flatnonzero(chosen)], most=4)


def _noting_closure(points: list[np.ndarray], gradient: np.ndarray, at: np.ndarray) -> np.ndarray:
    """Give the same gradient anywhere, and note where it was asked for."""
    points.append(at)
    return gradient
