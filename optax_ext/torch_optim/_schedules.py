"""The twins of the PyTorch schedulers that start from the optimizer's rate."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from optax_ext._core import LAST_STEP, Scalar, between, number, powers, real, steps


def _rate(learning_rate: Scalar) -> Scalar:
    return number("learning_rate", learning_rate, "[0, inf)")


def _milestones(values: Any) -> list[int]:
    if not isinstance(values, Iterable):
        raise TypeError(f"milestones must be a list of integers, got {values!r}")
    listed = values.elements() if isinstance(values, Counter) else values  # As PyTorch keeps them.
    return [steps("milestones", value, 0) for value in listed]


def step_lr(learning_rate: Scalar, step_size: int, *, gamma: Scalar = 0.1) -> optax.Schedule:
    """`StepLR`: learning_rate·gamma^⌊t / step_size⌋.

    Args:
        learning_rate: The first rate.
        step_size: The number of steps between two cuts.
        gamma: The factor of each cut.

    >>> [round(float(step_lr(1.0, 2)(t)), 5) for t in range(5)]
    [1.0, 1.0, 0.1, 0.1, 0.01]
    """
    decay, size = exponential_lr(learning_rate, gamma), steps("step_size", step_size)
    return lambda count: decay(jnp.asarray(count) // size)


def multi_step_lr(
    learning_rate: Scalar, milestones: Iterable[int], *, gamma: Scalar = 0.1
) -> optax.Schedule:
    """`MultiStepLR`: the rate is multiplied by gamma at each milestone.

    Args:
        learning_rate: The first rate.
        milestones: The steps of the cuts, in any order. One that is listed twice counts twice.
        gamma: The factor of each cut.

    >>> [round(float(multi_step_lr(1.0, [1, 3])(t)), 5) for t in range(4)]
    [1.0, 0.1, 0.1, 0.01]
    """
    decay, cuts = exponential_lr(learning_rate, gamma), _milestones(milestones)
    return lambda count: decay(sum((real(count >= cut) for cut in cuts), 0 * real(count)))


def exponential_lr(learning_rate: Scalar, gamma: Scalar) -> optax.Schedule:
    """`ExponentialLR`: learning_rate·gammaᵗ.

    Args:
        learning_rate: The first rate.
        gamma: The factor of each step.

    >>> round(float(exponential_lr(1.0, 0.5)(3)), 5)
    0.125
    """
    rate, gamma = _rate(learning_rate), number("gamma", gamma, "[0, inf)")
    return lambda count: rate * powers(gamma, count)


def constant_lr(
    learning_rate: Scalar, *, factor: Scalar = 1 / 3, total_iters: int = 5
) -> optax.Schedule:
    """`ConstantLR`: a share of the rate at first, then all of it.

    Args:
        learning_rate: The rate from step `total_iters` on.
        factor: The share before that.
        total_iters: The number of steps at the lower rate. As in PyTorch, 0 means all of them.

    >>> [float(constant_lr(1.0, factor=0.5, total_iters=2)(t)) for t in range(3)]
    [0.5, 0.5, 1.0]
    """
    rate, factor = _rate(learning_rate), number("factor", factor, "[0, 1]")
    total = steps("total_iters", total_iters, 0)
    return lambda count: rate * real(jnp.where((count < total) | (total == 0), factor, 1.0))


def linear_lr(
    learning_rate: Scalar,
    *,
    start_factor: Scalar = 1 / 3,
    end_factor: Scalar = 1.0,
    total_iters: int = 5,
) -> optax.Schedule:
    """`LinearLR`: the rate times a factor that moves along a line, and then stays.

    Args:
        learning_rate: What the factor multiplies.
        start_factor: The factor at step 0.
        end_factor: The factor from step `total_iters` on.
        total_iters: The length of the line. As in PyTorch, at 0 the factor stays at its start.

    >>> [float(linear_lr(1.0, start_factor=0.5, total_iters=2)(t)) for t in range(4)]
    [0.5, 0.75, 1.0, 1.0]
    """
    rate, total = _rate(learning_rate), steps("total_iters", total_iters, 0)
    start = number("start_factor", start_factor, "(0, 1]")
    end = number("end_factor", end_factor, "[0, 1]")

    def schedule(count: ArrayLike) -> jax.Array:
        t = jnp.minimum(count, total)
        return rate * between(start, end, t, max(total, 1) - t)

    return schedule


def polynomial_lr(
    learning_rate: Scalar, *, total_iters: int = 5, power: Scalar = 1.0
) -> optax.Schedule:
    """`PolynomialLR`: learning_rate·(1 − t / total_iters)^power, and then 0.

    Args:
        learning_rate: The first rate.
        total_iters: The step at which the rate reaches 0.
        power: The exponent.

    >>> [float(polynomial_lr(1.0, total_iters=2, power=2)(t)) for t in range(4)]
    [1.0, 0.25, 0.0, 0.0]
    """
    rate, power = _rate(learning_rate), number("power", power, "[0, inf)")
    line = linear_lr(1.0, start_factor=1.0, end_factor=0.0, total_iters=total_iters)
    return lambda count: rate * line(count) ** power


def cosine_annealing_lr(
    learning_rate: Scalar, T_max: int, *, eta_min: Scalar = 0.0
) -> optax.Schedule:
    """`CosineAnnealingLR`: eta_min + (learning_rate − eta_min)·(1 + cos(πt / T_max))/2.

    As in PyTorch, the rate rises again after `T_max`.

    Args:
        learning_rate: The first rate.
        T_max: The step at which the rate reaches `eta_min`.
        eta_min: The lowest rate.

    >>> [round(float(cosine_annealing_lr(1.0, 2)(t)), 5) for t in range(5)]
    [1.0, 0.5, 0.0, 0.5, 1.0]
    """
    rate, total = _rate(learning_rate), steps("T_max", T_max)
    eta_min = number("eta_min", eta_min, "[0, inf)")

    def schedule(count: ArrayLike) -> jax.Array:
        halves, t = jnp.divmod(count, total)
        t = jnp.where(halves % 2 == 0, t, total - t)
        return between(rate, eta_min, t, total - t, cosine=True)

    return schedule


def cosine_annealing_warm_restarts(
    learning_rate: Scalar, T_0: int, *, T_mult: int = 1, eta_min: Scalar = 0.0
) -> optax.Schedule:
    """`CosineAnnealingWarmRestarts`: half a cosine down to eta_min, again and again.

    Args:
        learning_rate: The rate at each restart.
        T_0: The step of the first restart.
        T_mult: How many times longer each descent is than the one before.
        eta_min: The rate that each descent heads for.

    >>> [round(float(cosine_annealing_warm_restarts(1.0, 2, T_mult=2)(t)), 2) for t in range(7)]
    [1.0, 0.5, 1.0, 0.85, 0.5, 0.15, 1.0]
    """
    rate, first, growth = _rate(learning_rate), steps("T_0", T_0), steps("T_mult", T_mult)
    eta_min = number("eta_min", eta_min, "[0, inf)")

    def schedule(count: ArrayLike) -> jax.Array:
        t = jnp.asarray(count)
        done = t % first
        left, start, length = real(first - done), first, first * growth
        while growth > 1 and start <= LAST_STEP:  # At most 31 descents fit in a counter.
            cut = min(length, LAST_STEP)
            done = jnp.where(t < start, done, t - start)
            left = jnp.where(t < start, left, real(cut - done) + float(length - cut))
            start, length = start + length, length * growth
        return between(rate, eta_min, done, left, cosine=True)

    return schedule


def sequential_lr(
    schedulers: Sequence[optax.Schedule], milestones: Sequence[int]
) -> optax.Schedule:
    """`SequentialLR`: one schedule after another, each from its own step 0.

    Args:
        schedulers: The schedules. In PyTorch they all start from the optimizer's rate, so give
            each that `learning_rate`.
        milestones: The steps at which the second, third, ... take over. With a milestone of 0 the
            first never runs, as in PyTorch 2.13. In 2.9 it runs for one step.

    >>> warm_up = linear_lr(1.0, start_factor=0.5, total_iters=2)
    >>> schedule = sequential_lr([warm_up, cosine_annealing_lr(1.0, 2)], [2])
    >>> [round(float(schedule(t)), 5) for t in range(5)]
    [0.5, 0.75, 1.0, 0.5, 0.0]
    """
    if not isinstance(schedulers, Sequence) or not all(map(callable, schedulers)):
        raise TypeError(f"schedulers must be a list of schedules, got {schedulers!r}")
    starts = _milestones(milestones)
    if len(starts) != len(schedulers) - 1 or starts != sorted(starts):
        raise ValueError(
            f"milestones must be in order, and one fewer than the {len(schedulers)} schedulers, "
            f"got {starts}"
        )
    floats = [lambda count, part=part: real(part(count)) for part in schedulers]
    return optax.join_schedules(floats, starts)
