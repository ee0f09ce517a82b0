"""Sophia: Liu et al. 2023, arXiv:2305.14342.

The steps only read the Hessian diagonal; `_hessian.py` writes it.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from optax_ext._core import (
    Leaves,
    Mask,
    PyTree,
    Rule,
    Scalar,
    Step,
    Storage,
    bias_correction,
    counter,
    direction,
    ema,
    number,
    optimizer,
    read,
    scalar,
)


class SophiaState(NamedTuple):
    """The state of `sophia` and `scale_by_sophia`.

    Attributes:
        count: The steps taken.
        mu: The average of the gradients.
        hessian: The average of the estimates of the Hessian's diagonal.
        b2: The decay of that average, which `update_hessian` reads.
        threshold: What scaled the Hessian in the last step, which `diagnostics` reads.
        refreshed_at: The count at the last estimate, finite or not, or -1 before the first.
        skipped: How many estimates were not finite.
    """

    count: jax.Array  # type: ignore[assignment]
    mu: PyTree
    hessian: PyTree
    b2: jax.Array
    threshold: jax.Array
    refreshed_at: jax.Array
    skipped: jax.Array

    @staticmethod
    def ratio(m: jax.Array, h: jax.Array, threshold: Scalar) -> jax.Array:
        """The direction before it is clipped to [−1, 1]."""
        return m * (1 / threshold) * jax.lax.rsqrt(jnp.maximum(jnp.abs(h), 1e-8))


class SophiaGState(SophiaState):
    """The state of `sophia_g` and `scale_by_sophia_g`, with the fields of `SophiaState`."""

    __slots__ = ()

    @staticmethod
    def ratio(m: jax.Array, h: jax.Array, threshold: Scalar) -> jax.Array:
        return m / (threshold * jnp.maximum(h, 0) + 1e-15)


def _rule(
    kind: type[SophiaState],
    threshold_at: Callable[[jax.Array], Scalar],
    size: Scalar,
    b1: Scalar,
    b2: Scalar,
    state_dtype: DTypeLike | None,
) -> Rule:
    """Both variants step by size·clip(ratio, −1, 1)."""
    b2, storage = number("b2", b2, "[0, 1)"), Storage.of(state_dtype)

    def init(params: PyTree) -> SophiaState:
        return kind(
            count=counter(),
            mu=storage.signed(params),
            hessian=storage.signed(params),
            b2=scalar(params, b2),
            threshold=scalar(params, 1.0),
            refreshed_at=counter() - 1,
            skipped=counter(),
        )

    def update(step: Step, state: SophiaState) -> tuple[Leaves, SophiaState]:
        mu, threshold = ema(state.mu, step.grads, b1), threshold_at(step.n)
        directions = [
            size * jnp.clip(kind.ratio(m, h, threshold), -1, 1)
            for m, h in zip(mu, read(state.hessian, mu), strict=True)
        ]
        state = state._replace(mu=mu, b2=jnp.asarray(b2), threshold=jnp.asarray(threshold))
        return step.descend(step.decayed(directions)), state

    return Rule(init, update)


def _sophia(b1: Scalar, b2: Scalar, rho: Scalar, state_dtype: DTypeLike | None) -> Rule:
    b1, rho = number("b1", b1, "[0, 1)"), number("rho", rho, "[0, inf)")

    def threshold_at(n: jax.Array) -> Scalar:
        # At rho = 0 the step is zero whatever the ratio, which must only not be 0/0.
        return jnp.where(rho > 0, rho, 1.0) * bias_correction(b1, n)

    return _rule(SophiaState, threshold_at, rho, b1, b2, state_dtype)


def _sophia_g(
    b1: Scalar, b2: Scalar, rho: Scalar, batch_size: Scalar, state_dtype: DTypeLike | None
) -> Rule:
    threshold = number("rho", rho, "[0, inf)") * number("batch_size", batch_size, "(0, inf)")
    b1 = number("b1", b1, "[0, 1)")
    return _rule(SophiaGState, lambda _: threshold, 1.0, b1, b2, state_dtype)


def sophia_g(
    learning_rate: optax.ScalarOrSchedule = 1e-4,
    *,
    b1: Scalar = 0.965,
    b2: Scalar = 0.99,
    rho: Scalar = 0.04,
    batch_size: Scalar = 5120,
    weight_decay: optax.ScalarOrSchedule = 0.1,
    weight_decay_mask: Mask = None,
    mask: Mask = None,
    maximize: bool = False,
    state_dtype: DTypeLike | None = None,
    pack: bool = False,
    rounding: str = "stochastic",
) -> optax.GradientTransformationExtraArgs:
    """Sophia as in its paper (arXiv:2305.14342): momentum over curvature, clipped.

        m ← β₁m + (1−β₁)g
        θ ← θ − γ·(clip(m / (ρ·batch_size·max(h, 0) + 1e-15), −1, 1) + λθ)

    Call `update_hessian` every few steps. Until then h is zero, and this is sign descent.

    Args:
        learning_rate: γ, a number or a schedule.
        b1: β₁, the decay of the momentum.
        b2: The decay of h in `update_hessian`.
        rho: ρ. The larger it is, the fewer coordinates are clipped.
        batch_size: The number of examples or tokens behind a `gauss_newton_bartlett` estimate;
            1 for `hutchinson`.
        weight_decay: λ, a number or a schedule.
        state_dtype: The dtype of m and h, or "8bit". By default float32, or float64 for float64
            parameters.
        weight_decay_mask, mask, maximize, pack, rounding: As for `lion`.

    >>> tx, params = sophia_g(0.5, weight_decay=0.0), jnp.ones(2)
    >>> tx.update(jnp.array([3.0, -0.1]), tx.init(params), params)[0].tolist()
    [-0.5, 0.5]
    """
    rule = _sophia_g(b1, b2, rho, batch_size, state_dtype)
    return optimizer(
        rule, learning_rate, weight_decay, weight_decay_mask, mask, maximize,
        pack=pack, rounding=rounding,
    )  # fmt: skip


def sophia(
    learning_rate: optax.ScalarOrSchedule = 1e-4,
    *,
    b1: Scalar = 0.965,
    b2: Scalar = 0.99,
    rho: Scalar = 0.04,
    batch_size: Scalar = 5120,
    weight_decay: optax.ScalarOrSchedule = 0.1,
    weight_decay_mask: Mask = None,
    mask: Mask = None,
    maximize: bool = False,
    state_dtype: DTypeLike | None = None,
    pack: bool = False,
    rounding: str = "stochastic",
) -> optax.GradientTransformationExtraArgs:
    """A variant of Sophia, for runs that began with it. For new work use `sophia_g`.

        m ← β₁m + (1−β₁)g
        θ ← θ − γ·(clip(m / (1−β₁ⁿ) / √max(|h|, 1e-8), −ρ, ρ) + λθ)

    The paper's results do not apply to it, and at its defaults nearly every coordinate is
    clipped. The arguments are those of `sophia_g`; `batch_size` has no effect.

    >>> tx, params = sophia(1.0, rho=0.25, weight_decay=0.0), jnp.ones(2)
    >>> tx.update(jnp.array([3.0, -0.1]), tx.init(params), params)[0].tolist()
    [-0.25, 0.25]
    """
    number("batch_size", batch_size, "(0, inf)")
    rule = _sophia(b1, b2, rho, state_dtype)
    return optimizer(
        rule, learning_rate, weight_decay, weight_decay_mask, mask, maximize,
        pack=pack, rounding=rounding,
    )  # fmt: skip


def scale_by_sophia_g(
    *,
    b1: Scalar = 0.965,
    b2: Scalar = 0.99,
    rho: Scalar = 0.04,
    batch_size: Scalar = 5120,
    state_dtype: DTypeLike | None = None,
    pack: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """The direction of `sophia_g`, with no learning rate, sign or decay."""
    return direction(_sophia_g(b1, b2, rho, batch_size, state_dtype), pack)


def scale_by_sophia(
    *,
    b1: Scalar = 0.965,
    b2: Scalar = 0.99,
    rho: Scalar = 0.04,
    state_dtype: DTypeLike | None = None,
    pack: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """The direction of `sophia`, with no learning rate, sign or decay."""
    return direction(_sophia(b1, b2, rho, state_dtype), pack)
