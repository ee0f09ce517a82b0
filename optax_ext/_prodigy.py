"""Prodigy: Mishchenko and Defazio 2023, arXiv:2306.06101, as the package prodigyopt has it."""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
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
    check_whole,
    counter,
    flag,
    in_one_kernel,
    integer,
    is_zero,
    number,
    optimizer,
    read,
    scalar,
    sqrt,
    state_dtype_for,
    state_like,
    times,
    total,
    weak,
    zeros,
)


class ProdigyState(NamedTuple):
    """The state of `prodigy`.

    Attributes:
        count: The steps taken.
        k: The steps that moved the parameters.
        d: The estimate of the distance to the solution, which multiplies the rate.
        d_max: The largest `d_hat` so far, or `d0` if that is larger.
        d_numerator: The decaying sum of the gradients' products with θ₀ − θ.
        d_denom: The sum of the absolute values in `s`.
        d_hat: The latest estimate, `d_coef * d_numerator / d_denom`.
        effective_rate: The rate of the last step, with `d` and any bias correction.
        mu: The average of d times the gradients, or None if `b1` is 0.
        nu: The average of the squares of those.
        s: The decaying sum of the weighted gradients. With `slice_p` > 1, it holds flat slices.
        p0: θ₀, the parameters at `init`, sliced like `s`.
    """

    count: jax.Array  # type: ignore[assignment]
    k: jax.Array
    d: jax.Array
    d_max: jax.Array
    d_numerator: jax.Array
    d_denom: jax.Array
    d_hat: jax.Array
    effective_rate: jax.Array
    mu: PyTree | None
    nu: PyTree
    s: PyTree
    p0: PyTree


def _slice(x: jax.Array, stride: int) -> jax.Array:
    """Every stride-th entry of a leaf, in row-major order."""
    if stride == 1:
        return x
    mesh = jax.typeof(x).sharding.mesh
    if mesh.size <= 1 or x.ndim == 0:
        return x.reshape(-1)[::stride]
    # Flattening would gather a sharded leaf. By index, only the chosen entries travel.
    index = jnp.unravel_index(lax.iota(int, -(-x.size // stride)) * stride, x.shape)
    replicated = NamedSharding(mesh, PartitionSpec()) if mesh.explicit_axes else None
    return x.at[index].get(mode="promise_in_bounds", out_sharding=replicated)


def prodigy(
    learning_rate: optax.ScalarOrSchedule = 1.0,
    *,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    b3: Scalar | None = None,
    eps: Scalar = 1e-8,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    weight_decay_mask: Mask = None,
    mask: Mask = None,
    decouple: bool = True,
    use_bias_correction: bool = False,
    safeguard_warmup: bool = False,
    d0: Scalar = 1e-6,
    d_coef: Scalar = 1.0,
    growth_rate: Scalar = math.inf,
    slice_p: int | None = None,
    state_dtype: DTypeLike | None = None,
    axis_name: AxisName = None,
    pack: bool = False,
    rounding: str = "stochastic",
) -> optax.GradientTransformationExtraArgs:
    """Prodigy (arXiv:2306.06101): Adam that estimates its own step size d.

        a = d·γ;   m ← β₁m + (1−β₁)·d·g;   v ← β₂v + (1−β₂)·d²·g²
        s ← β₃s + (d/d0)·a·g;   r ← β₃r + (d/d0)·a·Σ g·(θ₀ − θ)
        d ← max(d, d_coef·r / Σ|s|)
        θ ← θ − a·(m / (√v + d·eps) + λθ)

    A step with γ = 0, or with Σ|s| = 0, moves nothing.

    Args:
        learning_rate: γ, which multiplies d. Leave its peak at 1.
        b1: β₁. At 0, m is not stored.
        b2: β₂.
        b3: β₃; by default √β₂.
        eps: Added to the root, times d.
        weight_decay: λ, a number or a schedule.
        decouple: If False, λθ is added to the gradient instead.
        use_bias_correction: Multiply a by Adam's bias correction.
        safeguard_warmup: Use d in place of a in s, so that a warm-up does not inflate d.
        d0: The first d.
        d_coef: Scales the estimate. This is the option to tune.
        growth_rate: The most that d may be multiplied by in one step.
        slice_p: Estimate d from every slice_p-th entry, and store only those of s and θ₀.
            By default 1; 11 saves nearly half the state.
        state_dtype: The dtype of m, v and s; θ₀ is never rounded. By default float32, or float64
            for float64 parameters. "8bit" quantises m and v.
        axis_name: Under `shard_map`, the axes over which the parameters are sharded.
        weight_decay_mask, mask, pack, rounding: As for `lion`.

    >>> tx, params = prodigy(), jnp.array([1.0, -2.0])
    >>> state = tx.init(params)
    >>> for _ in range(10):  # The gradient of ½‖θ‖² is θ.
    ...     updates, state = tx.update(params, state, params)
    ...     params = optax.apply_updates(params, updates)
    >>> bool(state.d > 1e-4)
    True
    """
    b1, b2 = number("b1", b1, "[0, 1)"), number("b2", b2, "[0, 1)")
    beta3 = b2**0.5 if b3 is None else number("b3", b3, "[0, 1)")
    eps, d0 = number("eps", eps, "(0, inf)"), number("d0", d0, "(0, inf)")
    d_coef = number("d_coef", d_coef, "(0, inf)")
    growth_rate = number("growth_rate", growth_rate, "[1, inf]")
    decouple = flag("decouple", decouple)
    use_bias_correction = flag("use_bias_correction", use_bias_correction)
    safeguard_warmup = flag("safeguard_warmup", safeguard_warmup)
    stride = 1 if slice_p is None else integer("slice_p", slice_p, 1)
    storage = Storage.of(state_dtype)
    if stride > 1 and axis_name:
        raise ValueError(
            f"slice_p must be 1 with axis_name, got {stride}: a shard does not know where it lies "
            "in its leaf. Use jit over a mesh instead of shard_map."
        )

    def start(p: jax.Array) -> jax.Array:
        # Rounding θ₀ would look like distance travelled. The copy lets both be donated.
        stored = p.dtype if storage.eight_bit else state_dtype_for(p, storage.dtype)
        exact = stored == p.dtype or stored.itemsize > p.dtype.itemsize
        return jnp.array(_slice(p, stride), stored if exact else p.dtype, copy=True)

    def init(params: PyTree) -> ProdigyState:
        p0 = state_like(start, params)
        return ProdigyState(
            count=counter(),
            k=counter(),
            d=scalar(params, d0),
            d_max=scalar(params, d0),
            d_numerator=scalar(params, 0.0),
            d_denom=scalar(params, 0.0),
            d_hat=scalar(params, d0),
            effective_rate=scalar(params, 0.0),
            mu=None if is_zero(b1) else storage.signed(params),
            nu=storage.unsigned(params),
            s=zeros(p0, storage.dtype),
            p0=p0,
        )

    def update(step: Step, state: ProdigyState) -> tuple[Leaves, ProdigyState]:
        grads = step.grads if decouple else step.decayed(step.grads)
        if stride > 1:
            check_whole([*grads, *step.params], axis_name)
        d = weak(state.d)
        factor = d
        if use_bias_correction:
            n = weak(state.k) + 1
            factor = d * jnp.sqrt(bias_correction(b2, n)) / bias_correction(b1, n)
        a = factor * step.rate

        # A step at γ = 0 changes nothing. Said in the coefficients, that costs nothing per leaf.
        running = jnp.asarray(step.rate != 0)
        keep1, keep2, keep3 = (jnp.where(running, b, 1.0) for b in (b1, b2, beta3))
        gain1, gain2, gain3 = (
            jnp.where(running, gain, 0.0)
            for gain in ((1 - b1) * d, (1 - b2) * d * d, d / d0 * (d if safeguard_warmup else a))
        )
        gain1, gain2 = map(weak, in_one_kernel(gain1, gain2))
        sliced, now = (step.each(partial(_slice, stride=stride), x) for x in (grads, step.params))
        s = accumulate(state.s, keep3, gain3, sliced)

        progress = (
            jnp.sum(g * (p0 - p))
            for g, p0, p in zip(sliced, read(state.p0, sliced), now, strict=True)
        )
        numerator = beta3 * weak(state.d_numerator) + d / d0 * a * total(progress, axis_name)
        denominator = total((jnp.sum(jnp.abs(x)) for x in s), axis_name)
        numerator, denominator = map(weak, in_one_kernel(numerator, denominator))
        moving = running & (denominator != 0)
        d_hat = d_coef * numerator / jnp.where(moving, denominator, 1.0)
        first = state.d == jnp.asarray(d0, state.d.dtype)
        d_max = jnp.maximum(weak(state.d_max), d_hat)
        new_d = jnp.minimum(d_max, times(jnp.where(first, jnp.maximum(d, d_hat), d), growth_rate))
        advanced = dict(
            d=new_d, d_max=d_max, d_numerator=numerator, d_denom=denominator, d_hat=d_hat
        )
        scalars = {k: jnp.where(moving, x, weak(getattr(state, k))) for k, x in advanced.items()}
        new_d, factor = scalars["d"], jnp.where(moving, factor, 0.0)

        if storage.eight_bit:  # XLA would else keep all of m and v in float32 until d is known.
            gain1, gain2, new_d = lax.optimization_barrier((gain1, gain2, new_d))
        mu = None if state.mu is None else accumulate(state.mu, keep1, gain1, grads)
        nu = accumulate(state.nu, keep2, gain2, [g * g for g in grads])
        if mu is None:
            tops = [new_d * g for g in grads]
        elif isinstance(b1, float) and b1 > 0:
            tops = mu
        else:  # A traced b1 may be zero. Then m is the old d times g, and the step wants the new.
            renew = jnp.where(b1 > 0, 1.0, new_d / d)
            tops = [renew * m for m in mu]
        floor = new_d * eps
        directions = [m / (sqrt(v) + floor) for m, v in zip(tops, nu, strict=True)]
        return step.descend(step.decayed(directions) if decouple else directions, factor), (
            state._replace(
                k=jnp.where(moving, optax.safe_increment(state.k), state.k),
                effective_rate=factor * step.rate,
                mu=mu,
                nu=nu,
                s=s,
                **scalars,
            )
        )

    rule = Rule(init, update)
    return optimizer(
        rule, learning_rate, weight_decay, weight_decay_mask, mask, pack=pack, rounding=rounding
    )
