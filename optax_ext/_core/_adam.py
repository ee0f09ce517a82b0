"""The maths that the Adam family shares."""

from typing import Any

import jax
import jax.numpy as jnp

from ._derivatives import sqrt
from ._leaves import Leaves, PyTree, ema, read
from ._scalars import Scalar, bias_correction, log


def second_moment(nu: PyTree, grads: Leaves, b2: Scalar) -> Leaves:
    """v ← β₂v + (1−β₂)g²."""
    return ema(nu, [g * g for g in grads], b2)


def running_max(tree: PyTree, values: Leaves, decay: Scalar = 1.0) -> Leaves:
    """max(decay·old, new), entry by entry."""
    return [jnp.maximum(decay * v, x) for v, x in zip(read(tree, values), values, strict=True)]


def normalized(mu: Leaves, nu: Leaves, eps: Scalar, scale: Scalar = 1.0) -> Leaves:
    """scale·m / (√v + eps)."""
    return [scale * m / (sqrt(v) + eps) for m, v in zip(mu, nu, strict=True)]


def adam_step(
    state: Any, grads: Leaves, n: jax.Array, b1: Scalar, b2: Scalar, eps: Scalar
) -> tuple[Leaves, Any]:
    """m̂ / (√v̂ + eps), and the state with its new mu and nu, and nu_max if it has one."""
    mu, nu = ema(state.mu, grads, b1), second_moment(state.nu, grads, b2)
    nu_max = None if state.nu_max is None else running_max(state.nu_max, nu)
    root = jnp.sqrt(bias_correction(b2, n))  # Both bias corrections are folded into two scalars.
    directions = normalized(mu, nu_max or nu, eps * root, root / bias_correction(b1, n))
    return directions, state._replace(mu=mu, nu=nu, nu_max=nu_max)


def rectification(b2: Scalar, n: jax.Array, threshold: Scalar) -> tuple[jax.Array, jax.Array]:
    """RAdam's test ρ > threshold, and its factor for the variance, which is 0 while that fails."""
    limit = 2 / (1 - b2) - 1
    a = -log(b2)
    # Early on, ρ∞ − 2n/expm1(na) is the difference of two near-equal numbers, too rough in float32
    # to be compared with the threshold. There it is expanded in a.
    na = jnp.minimum(n * a, 80.0)  # By then ρ is ρ∞, and an overflow would spoil its derivative.
    early = n + _coth_less_pole(a / 2) - n * _coth_less_pole(na / 2)
    rho = jnp.where(na < 0.1, early, limit - 2 * n / jnp.expm1(na))
    ready = rho > threshold
    ratio = (rho - 4) * (rho - 2) * limit / (rho * (limit - 4) * (limit - 2))
    return ready, jnp.sqrt(jnp.where(ready, ratio, 0.0))


def _coth_less_pole(x: Scalar) -> Scalar:
    """coth x − 1/x, exact to float64 for x < 0.05."""
    y = x * x
    return x * (1 / 3 - y * (1 / 45 - y * (2 / 945 - y / 4725)))
