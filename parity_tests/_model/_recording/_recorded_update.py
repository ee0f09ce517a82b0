"""The update stage from a recording.

PyTorch's gradients are not kept, so in its first part both optimizers get made-up ones, on small
stand-ins for the weights. That also reaches late steps and huge gradients.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from parity_tests._lifting import OptaxLifting
from parity_tests._report import Finding, Kind, factor_text

from .._runs import GIVEN, host, norm, uniform
from .._update_stage import Steps, UpdateStage, by_torch_name, whole_steps
from ._causes import summary
from ._side import RecordedSide

Arrays = dict[str, np.ndarray]
_FIRST_STEPS = 6  # These are never skipped. They show which scalars are counters.
_FIRST_TOLERANCE, _LATER_TOLERANCE = 1e-6, 1e-4  # Those of a live check.
_SHORT = 0.01  # An update below this share of the longest so far is mostly rounding.


class StandIns:
    """Made-up weights and gradients. The tensors that are not `moving` get gradients of zero."""

    def __init__(self, shapes: Mapping[str, Any], moving: list[str]) -> None:
        self.shapes, self.moving = {name: tuple(x) for name, x in shapes.items()}, moving
        self.start = {name: self._draw("stand-in", name) / 2 for name in shapes}

    def _draw(self, purpose: str, name: str) -> np.ndarray:
        shape = self.shapes[name]
        return uniform(f"{purpose} {name}", math.prod(shape)).reshape(shape)

    def gradient(self, step: int, size: float) -> Arrays:
        """Return a gradient whose norm is about `size`, with no entry near zero."""
        scale = size / math.sqrt(sum(self.start[name].size for name in self.moving))
        found = {name: np.zeros(shape) for name, shape in self.shapes.items()}
        for name in self.moving:
            draw = self._draw(f"gradient {step}", name)
            found[name] = np.asarray(scale * (draw + np.sign(draw) / 2))
        return found

    def kept(self, update: Mapping[str, Any]) -> np.ndarray:
        """Return a row for each moving tensor: the norm of its update, and then a summary."""
        return np.array([[norm(update[x]), *summary(np.asarray(update[x]))] for x in self.moving])


class _Difference(NamedTuple):
    """A step at which the updates differ."""

    step: int
    agreed: int  # The last step before it at which both sides moved alike, or 0.
    gradient_norm: float
    leaves: list[str]  # Empty if all differ.
    error: float
    distance: float
    factor: float | None


def _scalars(state: Any) -> dict[int, Any]:
    leaves = enumerate(jax.tree.leaves(state))
    return {i: np.asarray(x) for i, x in leaves if not x.shape and isinstance(x.dtype, np.dtype)}


def _counters(readings: list[dict[int, Any]]) -> list[int] | None:
    """Return the scalars that rise by one with each step, or None if steps cannot be skipped."""
    rises = {i: set(np.diff([float(x[i]) for x in readings[2:]])) for i in readings[-1]}
    if any(readings[-1][i].dtype.kind == "i" and x not in ({0}, {1}) for i, x in rises.items()):
        return None  # It wraps or waits.
    return [i for i, x in rises.items() if x == {1}]


@dataclasses.dataclass(kw_only=True)
class RecordedUpdate(UpdateStage):
    """The update stage, with PyTorch's half from a file. Both optimizers are always lifted."""

    side: RecordedSide

    def __post_init__(self) -> None:
        super().__post_init__()
        self._data, self._lifting = self.side.data["training"], OptaxLifting()
        self._stand_ins = StandIns(self._data["shapes"], self._data["moving"])

    @property
    def _clips(self) -> bool:
        return self._data["max_grad_norm"] is not None

    @functools.cached_property
    def _unused(self) -> set[str]:
        specs = self.side.specs
        return {
            x.name for x in self.models.trained if specs[x.name].first_name in self._data["unused"]
        }

    def _train_torch(self) -> tuple[Steps, list[dict[str, float]]]:
        side, weights, errors = self.side, [], []
        side.load(GIVEN)
        for step in range(len(self.batches)):
            kept = {name: x["sketches"][step] for name, x in self._data["weights"].items()}
            weights.append(dict[str, np.ndarray]())
            errors.append(dict.fromkeys((x.name for x in self.models.params), 0.0))
            for link in self.models.params:
                if stored := self._data["weights"].get(side.specs[link.name].first_name):
                    weights[-1][link.name] = side.linked_sketch(link, kept, adds=True)
                    errors[-1][link.name] = stored["errors"][step]
                else:  # A buffer that JAX holds among its parameters.
                    weights[-1][link.name] = self._sketch(side.linked(link))
        return weights, errors

    @functools.cached_property
    def _stepper(self) -> tuple[Any, Any]:
        """The first state, and a function of a gradient and a state that takes one step."""
        firsts = {x.name: self.side.specs[x.name].first_name for x in self.models.trained}
        names = {name: first for name, first in firsts.items() if first in self._stand_ins.moving}
        tx = by_torch_name(self.models.jax, whole_steps(self.tx, self._data["accumulate"]), set())
        tx = self._lifting.in_optax(tx)
        params = {name: self._stand_ins.start[first] for name, first in names.items()}

        @jax.jit
        def step(gradient: Arrays, state: Any) -> tuple[Arrays, Any]:
            updates, state = tx.update({x: gradient[names[x]] for x in names}, state, params)
            return {names[name]: x for name, x in updates.items()}, state

        return jax.jit(tx.init)(params), step

    def _jax_updates(self, run: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
        """Yield the update at each of a run's steps, and move the counters on past the others."""
        (state, take), last, readings = self._stepper, 0, list[dict[int, Any]]()
        for step, size in zip(run["steps"], run["norms"], strict=True):
            if skipped := step - last - 1:
                if (counters := _counters(readings[:_FIRST_STEPS])) is None:
                    self._not_reached(f"steps after {last}, since JAX's cannot be skipped")
                    return
                leaves, tree = jax.tree.flatten(state)
                leaves = [x + skipped if i in counters else x for i, x in enumerate(leaves)]
                state = jax.tree.unflatten(tree, leaves)
            update, state = take(self._stand_ins.gradient(step, size), state)
            last = step
            readings.append(_scalars(state))
            yield update

    def _not_reached(self, what: str) -> None:
        self.notes.append(f"The optimizers' check did not reach {what}.")

    def _differences(self, kind: str, run: Mapping[str, Any]) -> Iterator[_Difference]:
        moving, longest, agreed = self._stand_ins.moving, 0.0, 0
        for i, update in enumerate(self._jax_updates(run)):
            step, size, ours = run["steps"][i], run["norms"][i], run["updates"][i]
            is_held = np.array([name in update for name in moving])
            theirs = self._stand_ins.kept({x: update.get(x, 0.0) for x in moving})
            is_first = kind == "late" and step <= _FIRST_STEPS
            tolerance = _FIRST_TOLERANCE if is_first else _LATER_TOLERANCE
            if self._clips and 2 * size > self._data["max_grad_norm"]:
                tolerance += 2e-6 / size  # PyTorch adds 1e-6 to the norm when it clips.
            with np.errstate(all="ignore"):
                longest = np.fmax(longest, sizes := np.maximum(ours[:, 0], theirs[:, 0]))
                distances = np.maximum(np.linalg.norm(ours - theirs, axis=1) - 1e-14, 0)
                gaps = np.nan_to_num(distances / (sizes + _SHORT * longest + 1e-300), nan=np.inf)
            if (is_bad := (gaps > tolerance) & is_held).any() and np.isfinite(ours).all():
                leaves = [] if is_bad.all() else [moving[i] for i in np.flatnonzero(is_bad)]
                yield _Difference(
                    step, agreed, size, leaves, min(gaps[is_bad].max(), 2.0),
                    norm(distances[is_bad]), _factor(ours[is_bad, 1:], theirs[is_bad, 1:]),
                )  # fmt: skip
            elif ours.any():
                agreed = step

    def _on_shared_gradients(self) -> None:
        for what in self._data["not_reached"]:
            self._not_reached(what)
        if self.models.jax.mapping.pieces and self._data["is_shortened"]:
            self._not_reached("later steps, since the converter does more than move weights")
            return
        with host():
            for kind, run in self._data["runs"].items():
                differences = self._differences(kind, run)
                if first := next(differences, None):
                    found = dataclasses.replace(
                        _described(kind, first, differences), leaves=first.leaves
                    )
                    self._add(found, self.models.trained[0].name, first.step, first.error)
                    return


@np.errstate(all="ignore")
def _factor(ours: np.ndarray, theirs: np.ndarray) -> float | None:
    """Return JAX's update over PyTorch's, if one factor is all that differs."""
    if norm(ours) < 1e-9 * norm(theirs) < np.inf:
        return np.inf
    factor = np.vdot(ours, theirs) / np.vdot(ours, ours)
    left, gap = (norm(theirs - x * ours) for x in (factor, 1))
    return float(factor) if left < 1e-2 * gap and np.count_nonzero(ours) > 1 else None


def _factors(*differences: _Difference) -> str:
    return "".join(
        f" At step {x.step}, only Optax moves."
        if x.factor == np.inf
        else f" At step {x.step}, Optax's step is PyTorch's times {factor_text(x.factor)}."
        for x in differences
        if x.factor is not None
    )


def _described(kind: str, first: _Difference, rest: Iterator[_Difference]) -> Finding:
    """Describe a run's first difference. If that is a factor, the later ones are read too."""
    if kind == "huge":
        text = f"the sides differ by the time the gradient's norm is {first.gradient_norm:.2g}."
        return Finding(Kind.THRESHOLD, f"{text} Look for a clip, or a step that one side skips.")
    later = [] if first.factor is None else list(rest)
    parallel = [x for x in later if x.factor is not None]
    seen = _factors(first, *sorted(parallel, key=lambda x: x.distance)[-1:])
    since = f"the sides agree at step {first.agreed}, and" if first.agreed else "the sides"
    if first.step > _FIRST_STEPS:
        return Finding(
            Kind.LATE_STEPS if first.factor is None else Kind.SCHEDULE,
            f"{since} differ at step {first.step}.{seen} If your run ends before step "
            f"{first.step}, record with its length as horizon.",
        )
    if first.factor is None or parallel != later:
        return Finding(
            Kind.UNKNOWN,
            f"on the same made-up gradients, the optimizers differ at step {first.step}."
            f"{_factors(first)} For the cause, give both to parity_tests.compare, which needs "
            "PyTorch.",
        )
    text = f"{since} from step {first.step} on differ only in the length of their steps.{seen}"
    if first.agreed:
        return Finding(Kind.SCHEDULE, f"{text} Compare the schedules' lengths and shapes.")
    advice = "Compare the learning rates and warm-ups, and what else scales a step, like a clip."
    return Finding(Kind.STEP_SIZE, f"{text} {advice}")
