"""Big Vision's Adafactor: Zhai et al. 2021, arXiv:2106.04560, as the package timm has it."""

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
    counter,
    direction,
    flag,
    integer,
    mean_square_along,
    number,
    optimizer,
    read,
    round_to,
    rounded,
    rsqrt,
    sqrt,
    state_like,
    statistic,
    unshared,
    widen,
    with_caution,
)


class AdafactorState(NamedTuple):
    """The state of `adafactor_bv` and `scale_by_adafactor_bv`.

    A leaf has either `v_row` and `v_col`, or `v`. The unused ones are scalar placeholders.

    Attributes:
        count: The steps taken.
        v_row: R, the average of the squares over the largest axis, which keeps size 1.
        v_col: C, the same over the second largest axis.
        v: The average of the squared gradients, for a leaf that is not factored.
        mu: The average of the directions, or None without momentum.
    """

    count: jax.Array  # type: ignore[assignment]
    v_row: PyTree
    v_col: PyTree
    v: PyTree
    mu: PyTree | None


def factored_axes(shape: tuple[int, ...], min_size: int) -> tuple[int, int] | None:
    """The second largest and the largest axis, if a leaf of this shape is factored."""
    order = sorted(range(len(shape)), key=lambda axis: (shape[axis], axis))
    return (order[-2], order[-1]) if len(shape) > 1 and shape[order[-2]] >= min_size else None


def _clip(u: jax.Array, threshold: Scalar, legacy: bool) -> jax.Array:
    rms = sqrt(jnp.mean(jnp.square(u)))
    if legacy:
        return u / jnp.where(rms == 0, 1, jnp.minimum(1, rms * threshold))
    return u / jnp.maximum(1, rms / threshold)


def _momentum(m: jax.Array, u: jax.Array, gain: Scalar) -> jax.Array:
    old = widen(m)
    new = rounded(u, m.dtype).astype(old.dtype)
    return round_to(old + gain * (new - old), m.dtype)


def _rule(
    min_dim_size_to_factor: int | None,
    decay_rate: Scalar,
    decay_offset: Scalar,
    beta2_cap: Scalar,
    momentum: Scalar | None,
    momentum_dtype: DTypeLike,
    eps: Scalar | None,
    clipping_threshold: Scalar | None,
    caution: bool,
    legacy: bool,
    state_dtype: DTypeLike | None,
    axis_name: AxisName,
    unscaled_wd: bool = False,
) -> Rule:
    min_size = 16 if min_dim_size_to_factor is None else min_dim_size_to_factor
    min_size = integer("min_dim_size_to_factor", min_size, 1)
    decay_rate = number("decay_rate", decay_rate, "(0, inf)")
    decay_offset = number("decay_offset", decay_offset, "[0, inf)")
    beta2_cap = number("beta2_cap", beta2_cap, "[0, 1]")
    momentum = None if momentum is None else number("momentum", momentum, "[0, 1)")
    eps = None if eps is None else number("eps", eps, "[0, inf)")
    if clipping_threshold is not None:
        clipping_threshold = number("clipping_threshold", clipping_threshold, "(0, inf)")
    caution, legacy = flag("caution", caution), flag("legacy", legacy)
    unscaled_wd = flag("unscaled_wd", unscaled_wd)
    mu_storage = Storage.of(momentum_dtype, "momentum_dtype")
    storage = Storage.of(state_dtype)

    def factor(p: jax.Array, which: int) -> jax.Array:
        axes = factored_axes(p.shape, min_size)
        return statistic(p, axes[which] if axes else None, storage.dtype)

    def init(params: PyTree) -> AdafactorState:
        return AdafactorState(
            count=counter(),
            v_row=state_like(lambda p: factor(p, 1), params),
            v_col=state_like(lambda p: factor(p, 0), params),
            v=storage.unsigned(params, lambda p: not factored_axes(p.shape, min_size)),
            mu=None if momentum is None else mu_storage.signed(params),
        )

    def update(step: Step, state: AdafactorState) -> tuple[Leaves, AdafactorState]:
        age = step.n if legacy else jnp.maximum(step.n - decay_offset, 1)
        gain = jnp.maximum(1 - beta2_cap, age**-decay_rate)
        beta = 1 - gain
        rows, cols, vs = (read(x, step.grads) for x in (state.v_row, state.v_col, state.v))
        directions, again = [], unshared(step.grads)
        for k, (g, g_dtype) in enumerate(zip(step.grads, step.grad_dtypes, strict=True)):
            tiny = eps if eps is not None else 1e-7 if g_dtype == jnp.float16 else 1e-30
            if axes := factored_axes(g.shape, min_size):
                i, j = axes
                rows[k] = beta * rows[k] + gain * (mean_square_along(g, j) + tiny)
                cols[k] = beta * cols[k] + gain * (mean_square_along(again[k], i) + tiny)
                mean = jnp.mean(rows[k], i - 1 if legacy and i > j else i, keepdims=True)
                # Roots first: R / mean R underflows for a zero row beside huge ones.
                u = g * (jnp.sqrt(mean) / jnp.sqrt(rows[k])) * rsqrt(cols[k])
            else:
                vs[k] = beta * vs[k] + gain * (g * g + tiny)
                u = g * rsqrt(vs[k])
            directions.append(
                u if clipping_threshold is None else _clip(u, clipping_threshold, legacy)
            )

        mu = None
        if momentum is not None:
            pairs = zip(jax.tree.leaves(state.mu), directions, strict=True)
            mu = [_momentum(jnp.asarray(m), u, 1 - momentum) for m, u in pairs]
            directions = read(mu, step.grads)
        if caution and mu is not None:
            directions = list(map(with_caution, directions, step.grads))
        if unscaled_wd:
            updates = step.decayed(step.descend(directions), -1.0)
        else:
            updates = step.descend(step.decayed(directions))
        return updates, state._replace(v_row=rows, v_col=cols, v=vs, mu=mu)

    return Rule(init, update, per_leaf=True, axis_name=axis_name)


def adafactor_bv(
    learning_rate: optax.ScalarOrSchedule = 1.0,
    *,
    min_dim_size_to_factor: int | None = None,
    decay_rate: Scalar = 0.8,
    decay_offset: Scalar = 0,
    beta2_cap: Scalar = 0.999,
    momentum: Scalar | None = 0.9,
    momentum_dtype: DTypeLike = "bfloat16",
    eps: Scalar | None = None,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    weight_decay_mask: Mask = None,
    mask: Mask = None,
    clipping_threshold: Scalar | None = None,
    unscaled_wd: bool = False,
    caution: bool = False,
    legacy: bool = False,
    state_dtype: DTypeLike | None = None,
    axis_name: AxisName = None,
    pack: bool = False,
    rounding: str = "stochastic",
) -> optax.GradientTransformationExtraArgs:
    """Big Vision's Adafactor (arXiv:2106.04560): a matrix keeps only row and column statistics.

        β = min(beta2_cap, 1 − n^(−decay_rate));   q = g² + eps
        R ← βR + (1−β)·(row means of q);   C ← βC + (1−β)·(column means of q)
        m ← μm + (1−μ)·g / √(R / mean R) / √C
        θ ← θ − γ·(m + λθ)

    A leaf that is not factored keeps the whole average of q instead of R and C.

    Args:
        learning_rate: γ, a number or a schedule. It is an absolute rate, as in Adam.
        min_dim_size_to_factor: Factor a leaf if two of its axes are this long. By default 16.
        decay_rate: How fast β approaches its cap.
        decay_offset: Subtracted from n in β.
        beta2_cap: The largest β.
        momentum: μ, or None to store no momentum.
        momentum_dtype: The dtype of m, its name, or "8bit".
        eps: By default 1e-30, or 1e-7 for a float16 gradient.
        weight_decay: λ, a number or a schedule.
        clipping_threshold: The largest root mean square of a leaf's direction.
        unscaled_wd: Decay by λθ, not by γλθ.
        caution: Drop the coordinates where m and g disagree in sign, and rescale the rest.
            Without momentum it does nothing.
        legacy: Repeat older timm releases, with their bugs in R's mean, clipping and decay_offset.
        state_dtype: The dtype of the statistics, or "8bit" for those that are not factored. By
            default float32, or float64 for float64 parameters.
        axis_name: Under `shard_map`, pass () if each device has a model of its own. A shard of a
            leaf is refused, since the step needs all of it.
        weight_decay_mask, mask, pack, rounding: As for `lion`.

    >>> state = adafactor_bv(1e-3).init(jnp.ones((32, 64)))
    >>> state.v_row.shape, state.v_col.shape, state.mu.dtype.name
    ((32, 1), (1, 64), 'bfloat16')
    """
    rule = _rule(
        min_dim_size_to_factor, decay_rate, decay_offset, beta2_cap, momentum, momentum_dtype,
        eps, clipping_threshold, caution, legacy, state_dtype, axis_name, unscaled_wd,
    )  # fmt: skip
    return optimizer(
        rule, learning_rate, weight_decay, weight_decay_mask, mask, pack=pack, rounding=rounding
    )


def scale_by_adafactor_bv(
    *,
    min_dim_size_to_factor: int | None = None,
    decay_rate: Scalar = 0.8,
    decay_offset: Scalar = 0,
    beta2_cap: Scalar = 0.999,
    momentum: Scalar | None = 0.9,
    momentum_dtype: DTypeLike = "bfloat16",
    eps: Scalar | None = None,
    clipping_threshold: Scalar | None = None,
    caution: bool = False,
    legacy: bool = False,
    state_dtype: DTypeLike | None = None,
    axis_name: AxisName = None,
    pack: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """The direction of `adafactor_bv`, with no learning rate, sign or decay."""
    rule = _rule(
        min_dim_size_to_factor, decay_rate, decay_offset, beta2_cap, momentum, momentum_dtype,
        eps, clipping_threshold, caution, legacy, state_dtype, axis_name,
    )  # fmt: skip
    return direction(rule, pack)
