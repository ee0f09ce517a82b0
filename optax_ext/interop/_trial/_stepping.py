"""Stepping a miniature in both frameworks on the same gradients, and judging the result."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch

from optax_ext._core import PyTree, by_path, from_paths
from optax_ext._mapping import Stacks

from .._arrays import DTYPES, as_numpy, quick_jit
from .._links import Link
from .._plan import OptimizerPlan
from ._miniature import spread

STEPS = 6


class Gradients:
    """The gradient at θ is noise + size·θ. The second term shows where SAM takes its own."""

    def __init__(self, plan: OptimizerPlan, size: float) -> None:
        self.plan, self.size, self.rng = plan, size, np.random.default_rng(1)
        self.trained = {link.name for links in plan.members for link in links}
        self.signs = {link.name: np.sign(_values(link)) for link in plan.links}

    def draw(self, step: int) -> dict[str, np.ndarray]:
        """Noise in PyTorch's layout. It leans against the weights, so Prodigy's d grows."""
        noise = {}
        for link in self.plan.links:
            # The first steps are small, to show eps and the decay. In float16 they would vanish.
            least, most = (1e-6, 1e-3) if step < STEPS // 2 else (1e-3, 1.0)
            if link.tensor.dtype == torch.float16:
                least, most = 0.5, 1.0
            sizes = spread(self.rng, link.shape, least, most)
            signs = np.where(self.rng.random(link.shape) < 0.6, -1, 1) * self.signs[link.name]
            values = self.size * sizes * signs * (link.name in self.trained)
            noise[link.name] = np.asarray(values, DTYPES[link.tensor.dtype])
        return noise

    def slope(self, link: Link) -> float:
        return self.size / 256 * (link.name in self.trained)

    def step_torch(self, noise: dict[str, np.ndarray], two_passes: bool = False) -> None:
        def closure() -> None:
            for link in self.plan.links:
                values = noise[link.name].astype(float) + self.slope(link) * _values(link)
                grad = torch.empty_like(link.tensor)  # Autograd gives it the weight's strides too.
                link.tensor.grad = grad.copy_(torch.tensor(values, device="cpu"))

        closure()
        with torch.compiler.set_stance("force_eager"):  # torchao would compile for each shape.
            if two_passes and self.plan.sam:
                self.plan.optimizer.step(closure)
            else:
                self.plan.adapter.optimizer.step()


class Stepper:
    """Steps a miniature and a transformation side by side. It compiles once."""

    def __init__(
        self, plan: OptimizerPlan, tx: Any, size: float = 1.0, stacks: Stacks | None = None
    ) -> None:
        self.plan, self.tx, self.stacks = plan, tx, stacks or Stacks()
        self.gradients, self.passes = Gradients(plan, size), 0
        self.step_optax = quick_jit(self._step_optax)

    def _step_optax(self, params: PyTree, state: Any, noise: dict[str, Any]) -> Any:
        slopes = {path: self.gradients.slope(x) for x in self.plan.links for path in x.leaves}

        def grad_fn(point: PyTree, *_: Any) -> PyTree:
            self.passes += 1
            at = self.stacks.layers(by_path(point))
            grads = {path: noise[path] + slopes[path] * at[path] for path in at}
            return from_paths(self.stacks.stacked(grads, jnp), point)

        self.passes = 0
        updates, state = self.tx.update(grad_fn(params), state, params, grad_fn=grad_fn)
        return optax.apply_updates(params, updates), state

    def differences(
        self, params: PyTree, state: Any, position: int, steps: int = STEPS
    ) -> dict[str, float]:
        """The parameters that part by more than rounding, each with its share of the distance."""
        plan = self.plan
        start = {link.name: _values(link) for link in plan.links}
        end = plan.scheduler.total_steps or math.inf  # A sampled schedule is held from there.
        for step in range(max(1, int(min(steps, end - position)))):
            try:
                plan.scheduler.advance(position + step)
            except ValueError:  # OneCycleLR has ended.
                break
            noise, paths = self.gradients.draw(step), dict[str, Any]()
            for link in plan.links:
                paths |= dict(zip(link.leaves, link.split(noise[link.name]), strict=True))
            params, state = self.step_optax(params, state, paths)
            # With `sam_value_and_grad`, the second pass is in the user's loop and not in `tx`.
            self.gradients.step_torch(noise, two_passes=self.passes > 1)

        leaves = self.stacks.layers({path: np.asarray(x) for path, x in by_path(params).items()})
        tolerance, errors, others = _tolerance(plan, state), {}, {x.name for x in plan.elsewhere}
        for link in (link for link in plan.links if link.name not in others):
            theirs = link.join([np.asarray(leaves[path], float) for path in link.leaves])
            errors[link.name] = _error(plan, link, start[link.name], theirs, tolerance)
        return {name: error for name, error in errors.items() if not error <= tolerance}


def _values(link: Link) -> np.ndarray:
    return np.array(as_numpy(link.tensor), float)


def _tolerance(plan: OptimizerPlan, state: Any) -> float:
    """It follows the coarsest dtype in play, since a norm or Prodigy's d spreads its rounding."""
    slots = (x for link in plan.links for x in plan.adapter.entries(link.tensor).values())
    stored = [DTYPES[x.dtype] for x in slots if torch.is_tensor(x) and x.ndim and x.dtype in DTYPES]
    stored += [x.dtype for x in jax.tree.leaves(state) if x.ndim and x.dtype in DTYPES.values()]
    weights = max(torch.finfo(link.tensor.dtype).eps for link in plan.links)
    of_state = 4 * max((float(jnp.finfo(dtype).eps) for dtype in stored), default=0.0)
    # Even in float64, PyTorch holds some scalars in float32, and a recursive schedule drifts.
    least = 2e-5 if weights < 1e-15 else 2e-3
    return max(least, 16 * weights, of_state, plan.adapter.rounding)


def _error(
    plan: OptimizerPlan, link: Link, start: np.ndarray, theirs: np.ndarray, tolerance: float
) -> float:
    """The gap as a share of the distance travelled, less what rounding the weights accounts for."""
    if not np.isfinite(ours := _values(link)).all():
        raise FloatingPointError(f"PyTorch's steps left {link.name} not finite")
    eps = max(torch.finfo(link.tensor.dtype).eps, plan.adapter.weight_rounding)
    rounding = STEPS * eps * np.maximum(abs(start), abs(ours))
    gaps = np.sort(np.maximum(abs(ours - theirs) - rounding, 0), axis=None)
    if tolerance > 1e-3 and np.isfinite(gaps).all():  # A few signs or clips may fall either way.
        gaps = gaps[: -1 - gaps.size // 16]
    elif plan.adapter.quantizes(link) and np.isfinite(gaps).all():  # So may a code on a boundary.
        gaps = gaps[: -gaps.size // 512]
    gap = np.linalg.norm(gaps)
    return float(gap and gap / max(np.linalg.norm(ours - start), np.linalg.norm(theirs - start)))
