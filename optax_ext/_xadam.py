"""XAdam: the optimizer of microsoft/DeBERTa."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from optax_ext._core import (
    AxisName,
    Leaves,
    Mask,
    PyTree,
    Rule,
    Scalar,
    Step,
    Storage,
    accumulate,
    bias_correction,
    choice,
    counter,
    direction,
    flag,
    norm,
    normalized,
    number,
    optimizer,
    rectification,
    running_max,
)


class XAdamState(NamedTuple):
    """The state of `xadam` and `scale_by_xadam`.

    Attributes:
        count: The steps taken.
        mu: The average of the gradients.
        nu: The average of the squared gradients.
    """

    count: jax.Array  # type: ignore[assignment]
    mu: PyTree
    nu: PyTree


def _rule(
    b1: Scalar,
    b2: Scalar,
    eps: Scalar,
    max_grad_norm: Scalar,
    with_radam: bool,
    radam_th: Scalar,
    opt_type: str | None,
    state_dtype: DTypeLike | None,
    axis_name: AxisName,
) -> Rule:
    b1, b2 = number("b1", b1, "[0, 1)"), number("b2", b2, "[0, 1)")
    eps = number("eps", eps, "[0, inf)")
    limit = number("max_grad_norm", max_grad_norm, "(-inf, inf]")
    with_radam, radam_th = flag("with_radam", with_radam), number("radam_th", radam_th, "[4, inf)")
    kind = choice(
        "opt_type", "adam" if opt_type in (None, "") else opt_type, ("adam", "admax", "adamax")
    )
    storage = Storage.of(state_dtype)
    never = with_radam and 2 / (1 - b2) - 1 <= radam_th
    if not isinstance(never, jax.core.Tracer) and never:
        raise ValueError(
            f"with_radam and radam_th={radam_th} need b2 above {1 - 2 / (radam_th + 1):.6g}, got "
            f"{b2}: no step would ever be taken"
        )

    def init(params: PyTree) -> XAdamState:
        return XAdamState(counter(), storage.signed(params), storage.unsigned(params))

    def update(step: Step, state: XAdamState) -> tuple[Leaves, XAdamState]:
        scale = 1 / number("grad_scale", step.extra.get("grad_scale", 1.0), "(0, inf)")
        factor = number("lr_scale", step.extra.get("lr_scale", 1.0), "[0, inf)")
        if not isinstance(limit, float) or limit > 0:
            divisor = limit if isinstance(limit, float) else jnp.where(limit > 0, limit, 1.0)
            excess = scale * norm(step.grads, axis_name) / divisor
            scale = scale / jnp.where(limit > 0, jnp.maximum(1, excess), 1.0)

        # For speed, each moment scales g in its own way. XLA would write a shared scale·g to
        # memory.
        mu = accumulate(state.mu, b1, (1 - b1) * scale, step.grads)
        if kind == "adam":
            root = (1 - b2) ** 0.5 * scale
            nu = accumulate(state.nu, b2, 1.0, [jnp.square(root * g) for g in step.grads])
            directions = normalized(mu, nu, eps)
        else:
            nu = running_max(state.nu, [scale * jnp.abs(g) for g in step.grads], b2)
            directions = [m / (v + eps) for m, v in zip(mu, nu, strict=True)]
        if with_radam:
            correction = jnp.sqrt(bias_correction(b2, step.n)) / bias_correction(b1, step.n)
            factor = factor * correction * rectification(b2, step.n, radam_th)[1]
        return step.descend(step.decayed(directions), factor), state._replace(mu=mu, nu=nu)

    return Rule(init, update)


def xadam(
    learning_rate: optax.ScalarOrSchedule,
    *,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    weight_decay: optax.ScalarOrSchedule = 0.01,
    weight_decay_mask: Mask = None,
    mask: Mask = None,
    max_grad_norm: Scalar = 1.0,
    with_radam: bool = False,
    radam_th: Scalar = 4.0,
    opt_type: str | None = None,
    state_dtype: DTypeLike | None = None,
    axis_name: AxisName = None,
    pack: bool = False,
    rounding: str = "stochastic",
) -> optax.GradientTransformationExtraArgs:
    """DeBERTa's XAdam: AdamW with clipping and without bias correction.

        g ← g / max(1, ‖g‖ / max_grad_norm)
        m ← β₁m + (1−β₁)g;   v ← β₂v + (1−β₂)g²
        θ ← θ − γ·(m / (√v + eps) + λθ)

    `update` takes two optional extra arguments: `grad_scale` divides g before it is clipped, and
    `lr_scale` multiplies γ.

    Args:
        learning_rate: γ, a number or a schedule such as `xadam_schedule`.
        b1: β₁.
        b2: β₂.
        eps: Added to the root.
        weight_decay: λ, a number or a schedule.
        max_grad_norm: The largest norm of the whole gradient; 0 or less turns clipping off.
        with_radam: Multiply γ by RAdam's factor. The first few steps then only fill the moments.
        radam_th: The length ρ of the variance's average at which RAdam starts to step.
        opt_type: "adam", the default, or "admax" (also "adamax") for v ← max(β₂v, |g|).
        state_dtype: The dtype of m and v, or "8bit". By default float32, or float64 for float64
            parameters.
        axis_name: Under `shard_map`, the axes over which the parameters are sharded.
        weight_decay_mask, mask, pack, rounding: As for `lion`.

    >>> tx, params = xadam(1e-3, b1=0.0), jnp.ones(1)
    >>> tx.update(jnp.array([8.0]), tx.init(params), params, grad_scale=16.0)[1].mu.tolist()
    [0.5]
    """
    rule = _rule(b1, b2, eps, max_grad_norm, with_radam, radam_th, opt_type, state_dtype, axis_name)
    return optimizer(
        rule, learning_rate, weight_decay, weight_decay_mask, mask, pack=pack, rounding=rounding
    )


def scale_by_xadam(
    *,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    max_grad_norm: Scalar = 1.0,
    with_radam: bool = False,
    radam_th: Scalar = 4.0,
    opt_type: str | None = None,
    state_dtype: DTypeLike | None = None,
    axis_name: AxisName = None,
    pack: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """The direction of `xadam`, clipped and rectified, with no learning rate, sign or decay."""
    rule = _rule(b1, b2, eps, max_grad_norm, with_radam, radam_th, opt_type, state_dtype, axis_name)
    return direction(rule, pack)
