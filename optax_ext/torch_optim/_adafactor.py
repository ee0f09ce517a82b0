"""The twin of `torch.optim.Adafactor`."""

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
    factored_zeros,
    mean_square_along,
    number,
    optimizer,
    read,
    rms,
    rsqrt,
    sqrt,
    times,
    unshared,
    weak,
)


class AdafactorState(NamedTuple):
    """The state of `adafactor`.

    A leaf has either `v_row` and `v_col`, or `v`. The unused ones are scalar placeholders.

    Attributes:
        count: The steps taken.
        v_row: R, the average of the squares over the last axis, which keeps size 1.
        v_col: C, the same over the last axis but one.
        v: The average of the squared gradients, for a leaf of fewer than two axes.
    """

    count: jax.Array  # type: ignore[assignment]
    v_row: PyTree
    v_col: PyTree
    v: PyTree


def _direction(g: jax.Array, by_row: jax.Array, by_col: Scalar, largest: Scalar) -> jax.Array:
    return g * jnp.minimum(times(by_row, by_col), largest)


def adafactor(
    learning_rate: optax.ScalarOrSchedule = 1e-2,
    *,
    beta2_decay: Scalar = -0.8,
    eps1: Scalar | None = None,
    eps2: Scalar = 1e-3,
    d: Scalar = 1.0,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    weight_decay_mask: Mask = None,
    mask: Mask = None,
    maximize: bool = False,
    state_dtype: DTypeLike | None = None,
    axis_name: AxisName = None,
    pack: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """`torch.optim.Adafactor`, which factors the last two axes of every leaf that has two.

        β = 1 − n^beta2_decay
        R ← βR + (1−β)·(row means of g²);   C ← βC + (1−β)·(column means of g²)
        v = RC / max(mean R, ε₁),   or for a vector   v ← βv + (1−β)g²
        u = g / max(√v, ε₁)
        θ ← θ − min(γ, 1/√n)·max(ε₂, rms θ)·u / max(1, rms(u)/d) − γλθ

    The result depends on the order of a leaf's axes: for Flax kernels, use `optax_ext.in_layout`.

    Args:
        learning_rate: γ, a number or a schedule. It caps a step relative to the size of θ.
        beta2_decay: How fast β approaches 1.
        eps1: ε₁, the first of PyTorch's `eps`. By default the machine epsilon of the leaf's dtype.
        eps2: ε₂, the second.
        d: The largest root mean square of a leaf's direction.
        weight_decay: λ, a number or a schedule.
        state_dtype: The dtype of the statistics, or "8bit" for those that are not factored. By
            default float32, or float64 for float64 parameters.
        axis_name: Under `shard_map`, pass () if each device has a model of its own. A shard of a
            leaf is refused, since the step needs all of it.
        weight_decay_mask, mask, maximize, pack: As for `adam`.

    >>> state = adafactor().init(jnp.ones((5, 3, 2)))
    >>> state.v_row.shape, state.v_col.shape
    ((5, 3, 1), (5, 1, 2))
    """
    beta2_decay = number("beta2_decay", beta2_decay, "(-inf, 0]")
    eps1 = None if eps1 is None else number("eps1", eps1, "[0, inf)")
    eps2, d = number("eps2", eps2, "[0, inf)"), number("d", d, "[1, inf]")
    storage = Storage.of(state_dtype)

    def init(params: PyTree) -> AdafactorState:
        return AdafactorState(counter(), *factored_zeros(params, storage))

    def update(step: Step, state: AdafactorState) -> tuple[Leaves, AdafactorState]:
        gain = step.n**beta2_decay
        beta, rate = 1 - gain, jnp.minimum(step.rate, lax.rsqrt(step.n))
        rows, cols, vs = (read(x, step.grads) for x in (state.v_row, state.v_col, state.v))
        updates, grads_again = [], unshared(step.grads)
        for k, (g, p) in enumerate(zip(step.grads, step.params, strict=True)):
            floor = weak(float(jnp.finfo(step.param_dtypes[k]).eps) if eps1 is None else eps1)
            if g.ndim > 1:
                rows[k] = beta * rows[k] + gain * mean_square_along(g, -1)
                cols[k] = beta * cols[k] + gain * mean_square_along(grads_again[k], -2)
                mean = jnp.maximum(jnp.mean(rows[k], -2, keepdims=True), floor)
                factors = times(sqrt(mean), rsqrt(rows[k])), rsqrt(cols[k])
            else:
                vs[k] = beta * vs[k] + gain * g * g
                factors = rsqrt(vs[k]), weak(1.0)
            u = _direction(g, *factors, 1 / floor)
            again = _direction(g, *unshared((*factors, 1 / floor)))
            size = jnp.fmax(eps2, rms(p))
            updates.append(-rate * size / jnp.fmax(1, rms(again) / d) * u)
        return step.decayed(updates, -step.rate), state._replace(v_row=rows, v_col=cols, v=vs)

    rule = Rule(init, update, per_leaf=True, axis_name=axis_name)
    return optimizer(
        rule, learning_rate, weight_decay, weight_decay_mask, mask, maximize, pack=pack
    )
