"""The twin of `transformers.Adafactor`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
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
    counter,
    ema,
    factored_zeros,
    flag,
    is_zero,
    mean_square_along,
    number,
    optimizer,
    read,
    rms,
    rsqrt,
    sqrt,
    unshared,
    weak,
)


class HuggingFaceAdafactorState(NamedTuple):
    """The state of `adafactor`.

    A leaf has either `v_row` and `v_col`, or `v`. The unused ones are scalar placeholders.

    Attributes:
        count: The steps taken.
        v_row: R, the average of the squares over the last axis, which keeps size 1.
        v_col: C, the same over the last axis but one.
        v: The average of the squared gradients, for a leaf of fewer than two axes.
        mu: The average of the steps, rate included, or None without `b1`.
    """

    count: jax.Array  # type: ignore[assignment]
    v_row: PyTree
    v_col: PyTree
    v: PyTree
    mu: PyTree | None


def _rate(
    learning_rate: optax.ScalarOrSchedule | None, relative_step: bool | None, warmup_init: bool
) -> optax.ScalarOrSchedule:
    """The given rate, or the optimizer's own."""
    is_own = learning_rate is None
    if relative_step is not None and flag("relative_step", relative_step) != is_own:
        raise ValueError(
            f"learning_rate must be {'given' if is_own else 'None'} with "
            f"relative_step={relative_step}, got {learning_rate!r}"
        )
    if flag("warmup_init", warmup_init) and not is_own:
        raise ValueError(f"learning_rate must be None with warmup_init, got {learning_rate!r}")

    def own(count: jax.Array) -> jax.Array:
        n = weak(count) + 1
        return jnp.minimum(1e-6 * n if warmup_init else 1e-2, lax.rsqrt(n))

    return own if learning_rate is None else learning_rate


def adafactor(
    learning_rate: optax.ScalarOrSchedule | None = None,
    *,
    eps1: Scalar = 1e-30,
    eps2: Scalar = 1e-3,
    clip_threshold: Scalar = 1.0,
    decay_rate: Scalar = -0.8,
    b1: Scalar | None = None,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    scale_parameter: bool = True,
    relative_step: bool | None = None,
    warmup_init: bool = False,
    weight_decay_mask: Mask = None,
    mask: Mask = None,
    state_dtype: DTypeLike | None = None,
    axis_name: AxisName = None,
    pack: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """`transformers.Adafactor`, which factors the last two axes of every leaf that has two.

        β = 1 − n^decay_rate;   s = g² + ε₁
        R ← βR + (1−β)·(row means of s);   C ← βC + (1−β)·(column means of s)
        v = RC / mean R,   or for a vector   v ← βv + (1−β)s
        u = g / √v;   α = γ·max(ε₂, rms θ)
        m ← β₁m + (1−β₁)·αu / max(1, rms(u)/clip_threshold)
        θ ← θ − m − αλθ

    A matrix and its transpose take the same steps. For a Flax kernel of more axes, use
    `optax_ext.in_layout`.

    Args:
        learning_rate: γ, a number or a schedule. By default it is min(0.01, 1/√n).
        eps1: ε₁, the first of the source's `eps`.
        eps2: ε₂, the second.
        clip_threshold: The largest root mean square of a leaf's direction.
        decay_rate: How fast β approaches 1.
        b1: β₁, the source's `beta1`. By default there is no momentum.
        weight_decay: λ, a number or a schedule.
        scale_parameter: If False, α = γ. The Trainer sets it so.
        relative_step: Whether γ is the default one. The source must be told. Here it follows from
            `learning_rate`, and if it is given the two must agree.
        warmup_init: Make the default γ min(1e-6·n, 1/√n).
        state_dtype: The dtype of the state, or "8bit". By default float32, or float64 for float64
            parameters.
        axis_name: Under `shard_map`, pass () if each device has a model of its own. A shard of a
            leaf is refused, since the step needs all of it.
        weight_decay_mask, mask, pack: As for `torch_optim.adam`.

    >>> tx, params = adafactor(), jnp.array([3.0, -3.0])
    >>> [round(float(x), 5) for x in tx.update(params, tx.init(params), params)[0]]
    [-0.03, 0.03]
    """
    eps1, eps2 = number("eps1", eps1, "[0, inf)"), number("eps2", eps2, "[0, inf)")
    limit = number("clip_threshold", clip_threshold, "(0, inf]")
    decay_rate = number("decay_rate", decay_rate, "(-inf, 0]")
    b1 = None if b1 is None else number("b1", b1, "[0, 1)")
    is_scaled = flag("scale_parameter", scale_parameter)
    storage = Storage.of(state_dtype)

    def init(params: PyTree) -> HuggingFaceAdafactorState:
        mu = None if b1 is None else storage.signed(params)
        return HuggingFaceAdafactorState(counter(), *factored_zeros(params, storage), mu)

    def update(
        step: Step, state: HuggingFaceAdafactorState
    ) -> tuple[Leaves, HuggingFaceAdafactorState]:
        gain = step.n**decay_rate
        beta, grads_again = 1 - gain, unshared(step.grads)
        rows, cols, vs = (read(x, step.grads) for x in (state.v_row, state.v_col, state.v))
        rates = [step.rate * (jnp.fmax(eps2, rms(p)) if is_scaled else 1) for p in step.params]
        moves = []
        for k, g in enumerate(step.grads):
            if g.ndim > 1:
                rows[k] = beta * rows[k] + gain * (mean_square_along(g, -1) + eps1)
                cols[k] = beta * cols[k] + gain * (mean_square_along(grads_again[k], -2) + eps1)
                # R / mean R would underflow for a row that has had no gradient.
                by_row = sqrt(jnp.mean(rows[k], -2, keepdims=True)) * rsqrt(rows[k])
                by_col = rsqrt(cols[k])
            else:
                vs[k] = beta * vs[k] + gain * (g * g + eps1)
                by_row, by_col = rsqrt(vs[k]), weak(1.0)
            by_row_again, by_col_again = unshared((by_row, by_col))
            excess = jnp.maximum(1, rms(g * by_col_again * by_row_again) / limit)
            moves.append(rates[k] / excess * (g * by_col * by_row))
        state = state._replace(v_row=rows, v_col=cols, v=vs)
        if b1 is not None:
            moves = ema(state.mu, moves, b1)
            state = state._replace(mu=moves)
        parts = zip(moves, rates, step.decays, step.params, strict=True)
        return [-m if is_zero(wd) else -m - (rate * wd) * p for m, rate, wd, p in parts], state

    schedule = _rate(learning_rate, relative_step, warmup_init)
    rule = Rule(init, update, per_leaf=True, axis_name=axis_name)
    return optimizer(rule, schedule, weight_decay, weight_decay_mask, mask, pack=pack)
