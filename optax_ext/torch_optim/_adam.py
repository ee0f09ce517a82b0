"""The twins of PyTorch's Adam family."""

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
    accumulate,
    adam_step,
    bias_correction,
    counter,
    ema,
    flag,
    normalized,
    number,
    optimizer,
    rectification,
    round_to,
    running_max,
    scalar,
    scheduled,
    second_moment,
    sqrt,
    weak,
)
from optax_ext.torch_optim._momentum import Momentum


class AdamState(NamedTuple):
    """The state of `adam` and `adamw`.

    Attributes:
        count: The steps taken.
        mu: The average of the gradients, PyTorch's `exp_avg`.
        nu: The average of their squares, `exp_avg_sq`.
        nu_max: The largest `nu` so far, `max_exp_avg_sq`, or None without `amsgrad`.
    """

    count: jax.Array  # type: ignore[assignment]
    mu: PyTree
    nu: PyTree
    nu_max: PyTree | None


class AdamaxState(AdamState):
    """The state of `adamax`, in a class of its own so that interop cannot take it for Adam's.

    Attributes:
        count: The steps taken.
        mu: The average of the gradients, PyTorch's `exp_avg`.
        nu: The decaying maximum of their absolute values, `exp_inf`.
        nu_max: Always None.
    """

    __slots__ = ()


class RAdamState(AdamState):
    """The state of `radam`, with the fields of `AdamState`. `nu_max` is always None."""

    __slots__ = ()


class NAdamState(NamedTuple):
    """The state of `nadam`.

    Attributes:
        count: The steps taken.
        mu: The average of the gradients, PyTorch's `exp_avg`.
        nu: The average of their squares, `exp_avg_sq`.
        mu_product: The product of the momentum coefficients so far.
    """

    count: jax.Array  # type: ignore[assignment]
    mu: PyTree
    nu: PyTree
    mu_product: jax.Array


def _checked(
    b1: Momentum, b2: Scalar, eps: Scalar
) -> tuple[Callable[[jax.Array], Scalar], Scalar, Scalar]:
    b1_at = scheduled("b1", b1, "[0, 1)")
    return b1_at, number("b2", b2, "[0, 1)"), number("eps", eps, "[0, inf)")


def _init(
    kind: type[AdamState], state_dtype: DTypeLike | None, amsgrad: bool = False
) -> Callable[[PyTree], AdamState]:
    storage = Storage.of(state_dtype)

    def init(params: PyTree) -> AdamState:
        nu_max = storage.unsigned(params) if amsgrad else None
        return kind(counter(), storage.signed(params), storage.unsigned(params), nu_max)

    return init


def _decay(step: Step, decoupled: bool) -> tuple[Leaves, Callable[[Leaves], Leaves]]:
    """The gradients, and a function from directions to updates. One of them adds λθ."""
    if decoupled:
        return step.grads, lambda directions: step.descend(step.decayed(directions))
    return step.decayed(step.grads), step.descend


def adam(
    learning_rate: optax.ScalarOrSchedule = 1e-3,
    *,
    b1: Momentum = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    weight_decay_mask: Mask = None,
    mask: Mask = None,
    amsgrad: bool = False,
    decoupled_weight_decay: bool = False,
    maximize: bool = False,
    state_dtype: DTypeLike | None = None,
    like_torchao: bool = False,
    pack: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """`torch.optim.Adam`.

        g ← g + λθ
        m ← β₁m + (1−β₁)g;   v ← β₂v + (1−β₂)g²
        θ ← θ − γ·(m / (1−β₁ⁿ)) / (√(v / (1−β₂ⁿ)) + eps)

    Args:
        learning_rate: γ, a number or a schedule.
        b1: β₁, a number or a schedule.
        b2: β₂.
        eps: Added to the root.
        weight_decay: λ, a number or a schedule.
        weight_decay_mask: The leaves that decay: a tree of booleans, or a function of params.
        mask: Optax's name for `weight_decay_mask`.
        amsgrad: Divide by the largest v so far.
        decoupled_weight_decay: Add λθ to the direction, as AdamW does, and not to g.
        maximize: Climb the gradient.
        state_dtype: The dtype of m and v, or "8bit". By default float32, or float64 for float64
            parameters.
        like_torchao: Round 8-bit state exactly as torchao does, which can diverge where some
            weights seldom get a gradient. By default a positive v never rounds to zero.
        pack: Stack small leaves of one shape, in the state too, for a model that has many.

    >>> tx, params = adam(0.5, amsgrad=True), jnp.ones(())
    >>> round(float(tx.update(3 * params, tx.init(params), params)[0]), 5)
    -0.5
    """
    b1_at, b2, eps = _checked(b1, b2, eps)
    decoupled = flag("decoupled_weight_decay", decoupled_weight_decay)

    def update(step: Step, state: AdamState) -> tuple[Leaves, AdamState]:
        grads, descend = _decay(step, decoupled)
        directions, state = adam_step(state, grads, step.n, b1_at(state.count), b2, eps)
        return descend(directions), state

    init = _init(AdamState, state_dtype, flag("amsgrad", amsgrad))
    rule = Rule(init, update, like_torchao=flag("like_torchao", like_torchao))
    return optimizer(
        rule, learning_rate, weight_decay, weight_decay_mask, mask, maximize, pack=pack
    )


def adamw(
    learning_rate: optax.ScalarOrSchedule = 1e-3,
    *,
    b1: Momentum = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    weight_decay: optax.ScalarOrSchedule = 0.01,
    weight_decay_mask: Mask = None,
    mask: Mask = None,
    amsgrad: bool = False,
    maximize: bool = False,
    state_dtype: DTypeLike | None = None,
    like_torchao: bool = False,
    pack: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """`torch.optim.AdamW`: `adam` with decoupled decay.

        θ ← θ − γ·((m / (1−β₁ⁿ)) / (√(v / (1−β₂ⁿ)) + eps) + λθ)

    Args:
        learning_rate: γ, a number or a schedule.
        b1: β₁, a number or a schedule.
        b2: β₂.
        eps: Added to the root.
        weight_decay: λ, a number or a schedule. The default is 100 times that of `optax.adamw`.
        amsgrad: Divide by the largest v so far.
        state_dtype: The dtype of m and v, or "8bit". By default float32, or float64 for float64
            parameters.
        weight_decay_mask, mask, maximize, pack, like_torchao: As for `adam`.

    >>> tx, params = adamw(0.5, weight_decay=0.25), jnp.ones(1)
    >>> tx.update(jnp.zeros(1), tx.init(params), params)[0].tolist()
    [-0.125]
    """
    return adam(
        learning_rate, b1=b1, b2=b2, eps=eps, weight_decay=weight_decay,
        weight_decay_mask=weight_decay_mask, amsgrad=amsgrad, decoupled_weight_decay=True,
        mask=mask, maximize=maximize, state_dtype=state_dtype, like_torchao=like_torchao,
        pack=pack,
    )  # fmt: skip


def adamax(
    learning_rate: optax.ScalarOrSchedule = 2e-3,
    *,
    b1: Momentum = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    weight_decay_mask: Mask = None,
    mask: Mask = None,
    maximize: bool = False,
    state_dtype: DTypeLike | None = None,
    pack: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """`torch.optim.Adamax`.

        g ← g + λθ
        m ← β₁m + (1−β₁)g;   v ← max(β₂v, |g| + eps)
        θ ← θ − γ·(m / (1−β₁ⁿ)) / v

    Args:
        learning_rate: γ, a number or a schedule.
        b1: β₁, a number or a schedule.
        b2: β₂.
        eps: Added to |g|.
        weight_decay: λ, a number or a schedule.
        state_dtype: The dtype of m and v, or "8bit". By default float32, or float64 for float64
            parameters.
        weight_decay_mask, mask, maximize, pack: As for `adam`.

    >>> tx, params = adamax(), jnp.ones(1)
    >>> tx.update(jnp.array([-3.0]), tx.init(params), params)[1].nu.tolist()
    [3.0]
    """
    b1_at, b2, eps = _checked(b1, b2, eps)

    def update(step: Step, state: AdamState) -> tuple[Leaves, AdamState]:
        grads, b1 = step.decayed(step.grads), b1_at(state.count)
        mu = ema(state.mu, grads, b1)
        nu = running_max(state.nu, [jnp.abs(g) + eps for g in grads], b2)
        directions = [m / v for m, v in zip(mu, nu, strict=True)]
        updates = step.descend(directions, 1 / bias_correction(b1, step.n))
        return updates, state._replace(mu=mu, nu=nu)

    rule = Rule(_init(AdamaxState, state_dtype), update)
    return optimizer(
        rule, learning_rate, weight_decay, weight_decay_mask, mask, maximize, pack=pack
    )


def nadam(
    learning_rate: optax.ScalarOrSchedule = 2e-3,
    *,
    b1: Momentum = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    weight_decay_mask: Mask = None,
    mask: Mask = None,
    momentum_decay: Scalar = 4e-3,
    decoupled_weight_decay: bool = False,
    maximize: bool = False,
    state_dtype: DTypeLike | None = None,
    pack: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """`torch.optim.NAdam`: `adam` that looks ahead, with a momentum μ that warms up.

        μₙ = β₁·(1 − 0.96^(nψ) / 2);   P ← P·μₙ
        θ ← θ − γ·(μₙ₊₁m / (1 − Pμₙ₊₁) + (1−μₙ)g / (1−P)) / (√(v / (1−β₂ⁿ)) + eps)

    As in PyTorch, P is rounded to float32 whatever the dtype of the parameters.

    Args:
        learning_rate: γ, a number or a schedule.
        b1: β₁, a number or a schedule.
        b2: β₂.
        eps: Added to the root.
        weight_decay: λ, a number or a schedule.
        momentum_decay: ψ.
        decoupled_weight_decay: Add λθ to the direction, as AdamW does, and not to g.
        state_dtype: The dtype of m and v, or "8bit". By default float32, or float64 for float64
            parameters.
        weight_decay_mask, mask, maximize, pack: As for `adam`.

    >>> tx, params = nadam(b1=0.5, momentum_decay=0.0), jnp.ones(1)
    >>> float(tx.update(params, tx.init(params), params)[1].mu_product)
    0.25
    """
    b1_at, b2, eps = _checked(b1, b2, eps)
    psi = number("momentum_decay", momentum_decay, "[0, inf)")
    decoupled = flag("decoupled_weight_decay", decoupled_weight_decay)
    storage = Storage.of(state_dtype)

    def init(params: PyTree) -> NAdamState:
        return NAdamState(
            counter(), storage.signed(params), storage.unsigned(params), scalar(params, 1)
        )

    def update(step: Step, state: NAdamState) -> tuple[Leaves, NAdamState]:
        grads, descend = _decay(step, decoupled)
        b1 = b1_at(state.count)
        mu, nu = ema(state.mu, grads, b1), second_moment(state.nu, grads, b2)
        now, ahead = (b1 * (1 - 0.96 ** (n * psi) / 2) for n in (step.n, step.n + 1))
        product = _single(weak(state.mu_product) * _single(now))
        blend = accumulate(mu, ahead / (1 - product * ahead), (1 - now) / (1 - product), grads)
        root = jnp.sqrt(bias_correction(b2, step.n))
        directions = normalized(blend, nu, eps * root, root)
        return descend(directions), state._replace(mu=mu, nu=nu, mu_product=product)

    rule = Rule(init, update)
    return optimizer(
        rule, learning_rate, weight_decay, weight_decay_mask, mask, maximize, pack=pack
    )


def radam(
    learning_rate: optax.ScalarOrSchedule = 1e-3,
    *,
    b1: Momentum = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    weight_decay_mask: Mask = None,
    mask: Mask = None,
    decoupled_weight_decay: bool = False,
    maximize: bool = False,
    state_dtype: DTypeLike | None = None,
    pack: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """`torch.optim.RAdam`: momentum alone until v can be trusted, then a damped `adam`.

        ρ∞ = 2/(1−β₂) − 1;   ρ = ρ∞ − 2nβ₂ⁿ/(1−β₂ⁿ);   r = √((ρ−4)(ρ−2)ρ∞ / ((ρ∞−4)(ρ∞−2)ρ))
        θ ← θ − γ·(m / (1−β₁ⁿ))·(r·√(1−β₂ⁿ) / (√v + eps) if ρ > 5 else 1)

    Args:
        learning_rate: γ, a number or a schedule.
        b1: β₁, a number or a schedule.
        b2: β₂.
        eps: Added to the root, before its bias correction.
        weight_decay: λ, a number or a schedule.
        decoupled_weight_decay: Add λθ to the direction, as AdamW does, and not to g.
        state_dtype: The dtype of m and v, or "8bit". By default float32, or float64 for float64
            parameters.
        weight_decay_mask, mask, maximize, pack: As for `adam`.

    >>> tx, params = radam(0.5), jnp.ones(())
    >>> round(float(tx.update(3 * params, tx.init(params), params)[0]), 5)
    -1.5
    """
    b1_at, b2, eps = _checked(b1, b2, eps)
    decoupled = flag("decoupled_weight_decay", decoupled_weight_decay)

    def update(step: Step, state: AdamState) -> tuple[Leaves, AdamState]:
        grads, descend = _decay(step, decoupled)
        b1 = b1_at(state.count)
        mu, nu = ema(state.mu, grads, b1), second_moment(state.nu, grads, b2)
        ready, r = rectification(b2, step.n, 5.0)
        scale = jnp.where(ready, r * jnp.sqrt(bias_correction(b2, step.n)), 1.0)
        scale = scale / bias_correction(b1, step.n)
        directions = [
            scale * m / jnp.where(ready, sqrt(v) + eps, 1) for m, v in zip(mu, nu, strict=True)
        ]
        return descend(directions), state._replace(mu=mu, nu=nu)

    rule = Rule(_init(RAdamState, state_dtype), update)
    return optimizer(
        rule, learning_rate, weight_decay, weight_decay_mask, mask, maximize, pack=pack
    )


def _single(x: jax.Array) -> jax.Array:
    """A scalar, rounded to float32."""
    return weak(round_to(x, jnp.float32))
