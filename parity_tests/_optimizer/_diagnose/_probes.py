"""Short float64 runs on chosen gradients, with the weights put back before every step.

Holding the weights at zero removes decay, zero gradients leave nothing but decay, and huge
gradients remove eps. So each probe shows one part of the update rule.
"""

import functools
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from optax_ext._wording import some

from .._judge import Both, epsilon
from .._problem import axis_scales
from .._stepping._runners import OptaxRunner, TorchRunner, resized, rounded, shrunk

Gradient = Literal["random", "uneven", "swelling", "steady", "signs", "fading", "weights", "zero"]
Point = Literal["zero", "held", "moving", "path"]

SMALL, LARGE = 2.0**-40, 2.0**30
EXACT = 1e-11  # Differences below this are float64 rounding.
EARLY_STEPS = 12
MAX_STEPS = 3000
_WEIGHT_ROUNDING = 1e-15  # Of a step that is read off weights near 1.


class Trace(NamedTuple):
    """All that one probe records."""

    steps: Both  # As arrays of (kept step, weight).
    closure_offsets: Both  # Where the closure was evaluated, from the weights.
    rates: np.ndarray  # PyTorch's learning rate at every step.
    sizes: np.ndarray  # The length of PyTorch's step at every step.
    optax_sizes: np.ndarray
    factors: np.ndarray  # The multiple of the first nearest to the second, or not finite.


class Probes:
    """Runs probes on both sides, each one once, as far as the step at which they parted."""

    def __init__(
        self, torch: TorchRunner, optax: OptaxRunner, first_bad_step: int, run_length: int
    ) -> None:
        self.runners = shrunk(torch, optax)
        self.layout = self.runners[0].layout
        self.stored = torch.precision, optax.precision
        # The closest that a fit can be expected to come.
        self.tolerance = max(1e-6, 2 * max(map(epsilon, self.stored)), torch.float32_error)
        self._in_float32 = bool(torch.float32_error)  # PyTorch rounds even float64 weights so.
        self.weight_rounding = epsilon("float32") if self._in_float32 else _WEIGHT_ROUNDING
        self.count = min(first_bad_step, MAX_STEPS) + EARLY_STEPS
        self.full_count = max(min(run_length, MAX_STEPS), self.count)
        steps = np.arange(self.count)
        self.kept = steps[(steps < EARLY_STEPS) | (steps >= self.count - 2 * EARLY_STEPS)]
        rng = np.random.default_rng(0)
        shapes = self.layout.shapes
        self._scales = self.layout.flatten({n: axis_scales(s, rng) for n, s in shapes.items()})
        self.weights = self._draw(1, 0) / 2
        self.trace = functools.cache(self._trace)

    @functools.cached_property
    def period(self) -> int:
        """The number of steps over which both sides accumulate gradients before they move."""
        trace = self.trace("random", 1.0, "zero")
        return max(int(np.gcd.reduce(np.flatnonzero(trace.sizes + trace.optax_sizes) + 1)), 1)

    def _draw(self, *key: int) -> np.ndarray:
        """Return numbers of either sign whose sizes are between 0.5 and 1.5."""
        uniform = np.random.default_rng(key).uniform(-1, 1, self.layout.sizes.sum())
        return rounded(
            uniform + np.copysign(0.5, uniform), "float32" if self._in_float32 else "float64"
        )

    def gradient(self, kind: Gradient, step: int) -> np.ndarray:
        """Return the gradient that a probe of this kind uses at `step`."""
        return {
            "random": lambda: self._scales * self._draw(0, step),
            "uneven": lambda: self.gradient("random", step) * 4.0 ** (step // self.period % 3),
            # It passes any usual threshold for clipping on the way.
            "swelling": lambda: self.gradient("random", step) * 2 ** (24 * step / self.count - 16),
            "steady": lambda: self.gradient("random", 0),
            "signs": lambda: self.gradient("random", 0) * np.sign(self._draw(0, step)),
            "fading": lambda: self.gradient("steady", 0) * (1e-3 if step > 3 else 1),
            "weights": lambda: self.weights,
            "zero": lambda: np.zeros_like(self.weights),
        }[kind]()

    def point(self, kind: Point, step: int) -> np.ndarray:
        """Return the weights that a probe of this kind holds at `step`. A path starts at zero."""
        if kind == "path":
            return self.point("zero", step)
        if kind == "moving":
            return self._draw(1, step) / 2
        return {"held": self.weights, "zero": np.zeros_like(self.weights)}[kind]

    def _trace(
        self, gradient: Gradient, scale: float, point: Point, *, full: bool = False
    ) -> Trace:
        """Run a probe a little past the first bad step; or, if `full`, as long as the real run."""
        count = self.full_count if full else self.count
        return self._run(self.runners, gradient, scale, point, count, slice(None))

    def _run(
        self, runners: Any, kind: Gradient, scale: float, point: Point, count: int, order: Any
    ) -> Trace:
        """Run one probe. `order` indexes our flat vectors to give those of `runners`."""
        kept = self.kept[self.kept < count].tolist()
        steps, offsets = np.zeros((2, 2, len(kept), len(self.weights)))
        rates, sizes, optax_sizes, factors = np.zeros((4, count))
        changes = np.zeros((2, len(self.weights)))
        self.gradient(kind, 0)  # It may need `period`, whose own probe must not interrupt this one.
        for runner in runners:
            runner.reset(self.point(point, 0)[order])
        for step in range(count):
            at, gradient = self.point(point, step)[order], scale * self.gradient(kind, step)[order]
            if point == "path":  # Both sides follow PyTorch's.
                at = runners[0].values()
            for side, runner in enumerate(runners):
                asked_at = [at]
                runner.move_to(at)
                runner.step(step, gradient, functools.partial(_closure, asked_at, gradient))
                changes[side] = runner.values() - at
                if step in kept:
                    steps[side, kept.index(step), order] = changes[side]
                    offsets[side, kept.index(step), order] = asked_at[-1] - at
            rates[step] = runners[0].rate
            sizes[step], optax_sizes[step] = np.linalg.norm(changes, axis=1)
            factors[step] = changes[0] @ changes[1] / sizes[step] ** 2
        return Trace(Both(*steps), Both(*offsets), rates, sizes, optax_sizes, factors)

    def __call__(self, gradient: Gradient, scale: float = 1.0, point: Point = "zero") -> Both:
        """Return both sides' steps on `scale` times a kind of gradient, at a kind of point."""
        return self.trace(gradient, scale, point).steps

    def odd_and_even(self, scale: float) -> tuple[Both, Both]:
        """Split the steps at held weights: what turns round with the gradient, and what stays."""
        forth, back = (np.array(self("random", sign * scale, "held")) for sign in (1, -1))
        return Both(*(forth - back) / 2), Both(*(forth + back) / 2)

    def single_step(self, step: int, scale: float) -> Both:
        """Return one of the early steps on a steady gradient."""
        steps = self._run(self.runners, "steady", scale, "zero", step + 1, slice(None)).steps
        return Both(steps.torch[-1], steps.optax[-1])

    def transposed(self) -> Both:
        """Return the steps of the random probe on transposed leaves, transposed back."""
        indices = self.layout.split(np.arange(len(self.weights)))
        order = np.concatenate([leaf.T.ravel() for leaf in indices.values()])
        runners = resized(*self.runners, {name: leaf.T.shape for name, leaf in indices.items()})
        return self._run(runners, "random", 1.0, "zero", self.count, order).steps

    def shuffled(self) -> Both:
        """Return the steps of the random probe with each leaf's weights in another order."""
        rng, indices = np.random.default_rng(0), np.arange(len(self.weights))
        order = np.concatenate([rng.permutation(indices[part]) for part in self.layout.slices])
        return self._run(self.runners, "random", 1.0, "zero", self.count, order).steps

    def torch_options(self) -> set[float]:
        """Return every float among the options of PyTorch's parameter groups."""
        values = jax.tree.leaves(self.runners[0].groups)
        return {value for value in values if isinstance(value, float)}

    def can_hold_weights(self) -> bool:
        """False if just one side returns to its own copy of the weights when they are moved."""
        back = self.point("moving", 0) - self.point("moving", 1)
        torch, optax = (
            np.linalg.norm(steps[1] - back) < 0.1 * np.linalg.norm(back)
            for steps in self("zero", point="moving")
        )
        return bool(torch == optax)

    def per_leaf(self, values: np.ndarray) -> np.ndarray:
        """Sum the last axis within each leaf."""
        return np.add.reduceat(values, self.layout.offsets, axis=-1)

    def spread(self, values: np.ndarray) -> np.ndarray:
        """Repeat each leaf's entry of the last axis for all its weights."""
        return np.repeat(values, self.layout.sizes, axis=-1)

    def leaf_gaps(self, a: np.ndarray, b: np.ndarray, *, held: bool = False) -> np.ndarray:
        """Return each leaf's relative difference. `held` allows for steps read off weights."""
        return self._gaps(a, b, held, lambda squares: self.per_leaf(squares.sum(0)))

    def gap(self, a: np.ndarray, b: np.ndarray, *, held: bool = False) -> float:
        """Return the worst relative difference of any leaf or any step."""
        # A step at a rate of almost zero is judged against the longest one.
        steps = self._gaps(a, b, held, lambda s: s.sum(1), least=1e-8)
        return float(np.max([*self.leaf_gaps(a, b, held=held), *steps]))

    def _gaps(self, a: Any, b: Any, held: bool, total: Any, least: float = 0.0) -> np.ndarray:
        difference = np.maximum(np.abs(a - b) - held * self.weight_rounding, 0)
        size = np.maximum(total(a**2), total(b**2))
        size = np.maximum(size, max(least * size.max(initial=0), 1e-300))
        return np.sqrt(total(difference**2) / size)

    def agree(self, a: np.ndarray, b: np.ndarray, *, held: bool = False) -> bool:
        """Whether two sets of steps are equal, as far as the state's precision can tell."""
        return self.gap(a, b, held=held) <= self.tolerance

    def multiples(self, base: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Return the multiple of `base` that is nearest to `steps`, per step and leaf."""
        return np.nan_to_num(self.per_leaf(base * steps) / self.per_leaf(base * base))

    def are_parallel(self, response: Both) -> bool:
        """Whether each Optax step is a multiple of PyTorch's, where that is not zero."""
        torch, optax = (steps[response.torch.any(1)] for steps in response)
        factors = (torch * optax).sum(1) / (torch * torch).sum(1)
        return len(torch) > 0 and self.agree(factors[:, None] * torch, optax)

    def only(self, chosen: np.ndarray) -> list[str]:
        """Return the names of the chosen leaves, or none if all are chosen."""
        return [] if chosen.all() else [self.layout.names[leaf] for leaf in np.flatnonzero(chosen)]

    def names(self, chosen: np.ndarray) -> str:
        """List the chosen leaves."""
        return some([repr(self.layout.names[leaf]) for leaf in np.flatnonzero(chosen)], most=4)


def _closure(asked_at: list[np.ndarray], gradient: np.ndarray, point: np.ndarray) -> np.ndarray:
    """Give the same gradient anywhere, and note where it was asked for."""
    asked_at.append(point)
    return gradient
