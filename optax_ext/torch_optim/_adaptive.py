"""The twins of RMSprop, Adagrad and Adadelta, which divide by a root with no bias correction."""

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
    accumulate,
    counter,
    ema,
    flag,
    is_zero,
    normalized,
    number,
    optimizer,
    read,
    scheduled,
    second_moment,
    zeros,
)
from optax_ext.torch_optim._momentum import Momentum, heavy_ball, paused


class RMSpropState(NamedTuple):
    """The state of `rmsprop`.

    Attributes:
        count: The steps taken.
        nu: The average of the squared gradients, PyTorch's `square_avg`.
        grad_avg: The average of the gradients, or None without `centered`.
        mu: PyTorch's `momentum_buffer`, or None without `momentum`.
    """

    count: jax.Array  # type: ignore[assignment]
    nu: PyTree
    grad_avg: PyTree | None
    mu: PyTree | None


class AdagradState(NamedTuple):
    """The state of `adagrad`.

    Attributes:
        count: The steps taken.
        nu: The sum of the squared gradients, PyTorch's `sum`.
    """

    count: jax.Array  # type: ignore[assignment]
    nu: PyTree


class AdadeltaState(NamedTuple):
    """The state of `adadelta`.

    Attributes:
        count: The steps taken.
        nu: The average of the squared gradients, PyTorch's `square_avg`.
        acc_delta: The average of the squared steps, before the rate.
    """

    count: jax.Array  # type: ignore[assignment]
    nu: PyTree
    acc_delta: PyTree


def rmsprop(
    learning_rate: optax.ScalarOrSchedule = 1e-2,
    *,
    alpha: Scalar = 0.99,
    eps: Scalar = 1e-8,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    weight_decay_mask: Mask = None,
    mask: Mask = None,
    momentum: Momentum | None = None,
    centered: bool = False,
    maximize: bool = False,
    state_dtype: DTypeLike | None = None,
    pack: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """`torch.optim.RMSprop`.

        g ← g + λθ
        v ← αv + (1−α)g²;   a ← αa + (1−α)g if centered, else 0
        m ← μm + g / (√(v − a²) + eps);   θ ← θ − γm

    Args:
        learning_rate: γ, a number or a schedule.
        alpha: α.
        eps: Added to the root.
        weight_decay: λ, a number or a schedule.
        momentum: μ, a number or a schedule. None takes the same steps as 0, and stores no m.
        centered: Divide by the standard deviation of g.
        state_dtype: The dtype of v, a and m, or "8bit", which if centered quantises only m. By
            default float32, or float64 for float64 parameters.
        weight_decay_mask, mask, maximize, pack: As for `adam`.

    >>> tx, params = rmsprop(0.5, alpha=0.75), jnp.ones(1)
    >>> tx.update(jnp.array([4.0]), tx.init(params), params)[0].tolist()
    [-1.0]
    """
    alpha, eps = number("alpha", alpha, "[0, 1]"), number("eps", eps, "[0, inf)")
    momentum_at = scheduled("momentum", 0.0 if momentum is None else momentum, "[0, inf)")
    centered, storage = flag("centered", centered), Storage.of(state_dtype)

    def init(params: PyTree) -> RMSpropState:
        return RMSpropState(
            count=counter(),
            # v − a² would turn negative if the two were rounded as coarsely as 8 bits.
            nu=zeros(params, storage.dtype) if centered else storage.unsigned(params),
            grad_avg=zeros(params, storage.dtype) if centered else None,
            mu=None if momentum is None else storage.signed(params),
        )

    def update(step: Step, state: RMSpropState) -> tuple[Leaves, RMSpropState]:
        grads = step.decayed(step.grads)
        nu = spread = second_moment(state.nu, grads, alpha)
        grad_avg = mu = None
        if centered:
            grad_avg = ema(state.grad_avg, grads, alpha)
            spread = [v - a * a for v, a in zip(nu, grad_avg, strict=True)]
        directions = normalized(grads, spread, eps)
        if momentum is not None:
            decay = momentum_at(state.count)
            mu, off = heavy_ball(state.mu, directions, decay), paused(decay)
            directions = mu if is_zero(off) else accumulate(mu, 1 - off, off, directions)
        return step.descend(directions), state._replace(nu=nu, grad_avg=grad_avg, mu=mu)

    rule = Rule(init, update)
    return optimizer(
        rule, learning_rate, weight_decay, weight_decay_mask, mask, maximize, pack=pack
    )


def adagrad(
    learning_rate: optax.ScalarOrSchedule = 1e-2,
    *,
    lr_decay: Scalar = 0.0,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    weight_decay_mask: Mask = None,
    mask: Mask = None,
    initial_accumulator_value: Scalar = 0.0,
    eps: Scalar = 1e-10,
    maximize: bool = False,
    state_dtype: DTypeLike | None = None,
    pack: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """`torch.optim.Adagrad`.

        g ← g + λθ;   v ← v + g²
        θ ← θ − γ/(1 + (n−1)η) · g / (√v + eps)

    Args:
        learning_rate: γ, a number or a schedule.
        lr_decay: η.
        weight_decay: λ, a number or a schedule.
        initial_accumulator_value: Where v starts.
        eps: Added to the root.
        state_dtype: The dtype of v, or "8bit". By default float32, or float64 for float64
            parameters.
        weight_decay_mask, mask, maximize, pack: As for `adam`.

    >>> tx, params = adagrad(initial_accumulator_value=1.0), jnp.ones(1)
    >>> tx.update(jnp.array([3.0]), tx.init(params), params)[1].nu.tolist()
    [10.0]
    """
    lr_decay, eps = number("lr_decay", lr_decay, "[0, inf)"), number("eps", eps, "[0, inf)")
    start = number("initial_accumulator_value", initial_accumulator_value, "[0, inf)")
    storage = Storage.of(state_dtype)

    def init(params: PyTree) -> AdagradState:
        return AdagradState(
            counter(), jax.tree.map(lambda v: v + start, zeros(params, storage.dtype))
        )

    def update(step: Step, state: AdagradState) -> tuple[Leaves, AdagradState]:
        grads = step.decayed(step.grads)
        nu = accumulate(state.nu, 1.0, 1.0, [g * g for g in grads])
        factor = 1 / (1 + (step.n - 1) * lr_decay)
        return step.descend(normalized(grads, nu, eps), factor), state._replace(nu=nu)

    rule = Rule(init, update)
    return optimizer(
        rule, learning_rate, weight_decay, weight_decay_mask, mask, maximize, pack=pack
    )


def adadelta(
    learning_rate: optax.ScalarOrSchedule = 1.0,
    *,
    rho: Scalar = 0.9,
    eps: Scalar = 1e-6,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    weight_decay_mask: Mask = None,
    mask: Mask = None,
    maximize: bool = False,
    state_dtype: DTypeLike | None = None,
    pack: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """`torch.optim.Adadelta`.

        g ← g + λθ;   v ← ρv + (1−ρ)g²
        Δ = g·√((a + eps) / (v + eps));   a ← ρa + (1−ρ)Δ²;   θ ← θ − γΔ

    Args:
        learning_rate: γ, a number or a schedule.
        rho: ρ.
        eps: Added under both roots.
        weight_decay: λ, a number or a schedule.
        state_dtype: The dtype of v and a, or "8bit". By default float32, or float64 for float64
            parameters.
        weight_decay_mask, mask, maximize, pack: As for `adam`.

    >>> tx, params = adadelta(rho=0.75), jnp.ones(1)
    >>> tx.update(jnp.array([4.0]), tx.init(params), params)[1].nu.tolist()
    [4.0]
    """
    rho, eps = number("rho", rho, "[0, 1]"), number("eps", eps, "[0, inf)")
    storage = Storage.of(state_dtype)

    def init(params: PyTree) -> AdadeltaState:
        return AdadeltaState(counter(), storage.unsigned(params), storage.unsigned(params))

    def update(step: Step, state: AdadeltaState) -> tuple[Leaves, AdadeltaState]:
        grads = step.decayed(step.grads)
        nu = second_moment(state.nu, grads, rho)
        deltas, averages = [], []
        for g, v, a in zip(grads, nu, read(state.acc_delta, grads), strict=True):
            ratio = (a + eps) / (v + eps)
            a = rho * a + (1 - rho) * (ratio * g * g)
            if isinstance(rho, float) and rho > 0:
                # For speed, the same ratio from the new a: XLA would copy a donated buffer whose
                # old value is still needed. All terms are positive, so no digits are lost.
                ratio = (a + rho * eps) / (rho * v + rho * eps + (1 - rho) * g * g)
            deltas.append(g * jnp.sqrt(ratio))
            averages.append(a)
        return step.descend(deltas), state._replace(nu=nu, acc_delta=averages)

    rule = Rule(init, update)
    return optimizer(
        rule, learning_rate, weight_decay, weight_decay_mask, mask, maximize, pack=pack
    )
