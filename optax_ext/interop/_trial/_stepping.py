"""Stepping a miniature in both frameworks on the same gradients, and judging the result."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch

from optax_ext._core import PyTree, by_path, from_paths

from .._arrays import DTYPES, as_numpy, quick_jit
from .._links import Link
from .._optax_side import find_states
from .._plan import OptimizerPlan
from .._problems import Problems
from .._writing import plan_states, write_states
from ._miniature import log_uniform

STEPS = 6


class Stepper:
    """Steps a miniature and a transformation side by side.

    The gradient at θ is `size`·(noise + θ/256). The second term shows where SAM takes its own.
    """

    def __init__(self, plan: OptimizerPlan, tx: Any, size: float = 1.0) -> None:
        self.plan, self.tx, self.size, self.rng = plan, tx, size, np.random.default_rng(1)
        self.trained = {link.name for link in plan.trained_links()}
        self.signs = {link.name: np.sign(_values(link)) for link in plan.links}
        self.passes = 0  # How many gradients the transformation takes in a step.
        self.step_optax = quick_jit(self._step_optax)

    def draw(self, step: int) -> dict[str, np.ndarray]:
        """Noise in PyTorch's layout. It mostly opposes the weights, so Prodigy's d grows."""
        noise = {}
        for link in self.plan.links:
            # The first steps are small, to show eps and the decay. In float16 they would vanish.
            least, most = (1e-6, 1e-3) if step < STEPS // 2 else (1e-3, 1.0)
            if link.tensor.dtype == torch.float16:
                least, most = 0.5, 1.0
            sizes = log_uniform(self.rng, link.shape, least, most)
            signs = np.where(self.rng.random(link.shape) < 0.6, -1, 1) * self.signs[link.name]
            values = self.size * sizes * signs * (link.name in self.trained)
            noise[link.name] = np.asarray(values, DTYPES[link.tensor.dtype])
        return noise

    def slope(self, link: Link) -> float:
        # The sides round such a gradient apart, which would flip the signs of rotated entries.
        if self.plan.adapter.rotates and link.tensor.element_size() == 2:
            return 0.0
        return self.size / 256 * (link.name in self.trained)

    def step_torch(self, noise: dict[str, np.ndarray]) -> None:
        def closure() -> None:
            for link in self.plan.links:
                values = noise[link.name].astype(float) + self.slope(link) * _values(link)
                grad = torch.empty_like(link.tensor)  # Autograd gives it the weight's strides too.
                link.tensor.grad = grad.copy_(torch.tensor(values, device="cpu"))

        closure()
        with torch.compiler.set_stance("force_eager"):  # torchao would compile for each shape.
            # With `sam_value_and_grad`, the second pass is in the user's loop and not in `tx`.
            if self.plan.sam and self.passes > 1:
                self.plan.optimizer.step(closure)
            else:
                self.plan.adapter.optimizer.step()

    def _step_optax(self, params: PyTree, state: Any, noise: dict[str, Any]) -> Any:
        slopes = {path: self.slope(x) for x in self.plan.links for path in x.leaves}

        def grad_fn(point: PyTree, *_: Any) -> PyTree:
            self.passes += 1
            at = self.plan.stacks.layers(by_path(point))
            grads = {path: noise[path] + slopes[path] * at[path] for path in at}
            return from_paths(self.plan.stacks.stacked(grads, jnp), point)

        self.passes = 0
        updates, state = self.tx.update(grad_fn(params), state, params, grad_fn=grad_fn)
        return optax.apply_updates(params, updates), state

    def differences(
        self, params: PyTree, state: Any, position: int, steps: int = STEPS
    ) -> dict[str, float]:
        """The parameters that differ by more than rounding, each with its relative error."""
        plan = self.plan
        start = {link.name: _values(link) for link in plan.links}
        end = plan.scheduler.total_steps or math.inf  # A sampled schedule is held from there.
        for step in range(max(1, int(min(steps, end - position)))):
            try:
                plan.scheduler.advance(position + step)
            except ValueError:  # OneCycleLR has ended.
                break
            noise, paths = self.draw(step), dict[str, Any]()
            for link in plan.links:
                paths |= dict(zip(link.leaves, link.split(noise[link.name]), strict=True))
            params, state = self.step_optax(params, state, paths)
            self.step_torch(noise)
            if plan.adapter.rotates:  # Two right steps may leave different bases.
                write_state(plan, state)

        leaves = plan.stacks.layers(by_path(jax.device_get(params)))
        tolerance, errors = _tolerance(plan, state), {}
        others = {link.name for link in plan.trained_by_others()}
        for link in (link for link in plan.links if link.name not in others):
            theirs = link.join([np.asarray(leaves[path], float) for path in link.leaves])
            errors[link.name] = _error(plan, link, start[link.name], theirs, tolerance)
        return {name: error for name, error in errors.items() if not error <= tolerance}


def write_state(plan: OptimizerPlan, state: Any) -> None:
    """Give a miniature's optimizer the values of an Optax state."""
    problems = Problems()
    found = find_states(state, plan, problems)
    problems.refuse("it is refused")
    # Where a dtype differs, the real state has passed its checks, and the stand-in is rounded.
    write_states(plan.adapter, plan_states(plan, found, problems), found)


def _values(link: Link) -> np.ndarray:
    return np.array(as_numpy(link.tensor), float)


def _tolerance(plan: OptimizerPlan, state: Any) -> float:
    """It follows the coarsest dtype in sample, since a norm or Prodigy's d spreads its rounding."""
    slots = (x for link in plan.links for x in plan.adapter.entries(link.tensor).values())
    stored = [DTYPES[x.dtype] for x in slots if torch.is_tensor(x) and x.ndim and x.dtype in DTYPES]
    stored += [x.dtype for x in jax.tree.leaves(state) if x.ndim and x.dtype in DTYPES.values()]
    weights = max(torch.finfo(link.tensor.dtype).eps for link in plan.links)
    of_state = 4 * max((float(jnp.finfo(dtype).eps) for dtype in stored), default=0.0)
    # Even in float64, PyTorch holds some scalars in float32, and a recursive schedule drifts.
    least = 2e-5 if weights < 1e-15 else 2e-3
    return max(least, 16 * weights, of_state, plan.adapter.step_error)


def _error(
    plan: OptimizerPlan, link: Link, start: np.ndarray, theirs: np.ndarray, tolerance: float
) -> float:
    """The gap as a share of the distance travelled, less what rounding the weights accounts for."""
    if not np.isfinite(ours := _values(link)).all():
        raise FloatingPointError(f"PyTorch's steps left {link.name} not finite")
    eps = max(torch.finfo(link.tensor.dtype).eps, plan.adapter.weight_error)
    rounding = STEPS * eps * np.maximum(abs(start), abs(ours))
    gaps = np.sort(np.maximum(abs(ours - theirs) - rounding, 0), axis=None)
    if tolerance > 1e-3 and np.isfinite(gaps).all():  # Rounding may flip a few signs or clips.
        gaps = gaps[: -1 - gaps.size // 16]
    elif plan.adapter.quantizes(link) and np.isfinite(gaps).all():  # Or a few 8-bit codes.
        gaps = gaps[: -gaps.size // 512]
    gap = np.linalg.norm(gaps)
    return float(gap and gap / max(np.linalg.norm(ours - start), np.linalg.norm(theirs - start)))
