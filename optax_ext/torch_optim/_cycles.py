"""The twins of CyclicLR and OneCycleLR. Each moves the momentum against the rate."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from optax_ext._core import (
    LAST_STEP,
    Scalar,
    between,
    choice,
    flag,
    number,
    powers,
    real,
    since,
    static,
    steps,
)

ScaleFn = Callable[[jax.Array], Any]


def _triangles(
    rest: Scalar,
    peak: Scalar,
    step_size_up: float,
    step_size_down: float | None,
    mode: str,
    gamma: Scalar,
    scale_fn: ScaleFn | None,
    scale_mode: str,
) -> optax.Schedule:
    up = down = float(number("step_size_up", static("step_size_up", step_size_up), "(0, inf)"))
    if step_size_down is not None:
        down = float(number("step_size_down", static("step_size_down", step_size_down), "[0, inf)"))
    gamma, period = number("gamma", gamma, "[0, inf)"), up + down
    by_cycle = choice("scale_mode", scale_mode, ("cycle", "iterations")) == "cycle"
    if scale_fn is None:
        mode = choice("mode", mode, ("triangular", "triangular2", "exp_range"))
    elif not callable(scale_fn):
        raise TypeError(f"scale_fn must be a function or None, got {scale_fn!r}")

    def scale(t: jax.Array, cycles: jax.Array) -> Scalar:
        if scale_fn is not None:
            return real(scale_fn(real(cycles + 1 if by_cycle else t)))
        if mode == "triangular":
            return 1.0
        return powers(0.5, cycles) if mode == "triangular2" else powers(gamma, t)

    def schedule(count: ArrayLike) -> jax.Array:
        t = jnp.asarray(count)
        whole = period.is_integer() and period <= LAST_STEP
        cycles, at = map(real, jnp.divmod(t, int(period)) if whole else jnp.divmod(real(t), period))
        height = jnp.where(at <= up, at / up, (period - at) / (down or 1)) * scale(t, cycles)
        return rest * (1 - height) + peak * height

    return schedule


def cyclic_lr(
    base_lr: Scalar,
    max_lr: Scalar,
    *,
    step_size_up: float = 2000,
    step_size_down: float | None = None,
    mode: str = "triangular",
    gamma: Scalar = 1.0,
    scale_fn: ScaleFn | None = None,
    scale_mode: str = "cycle",
) -> optax.Schedule:
    """`CyclicLR`'s rate: up a line and down another, again and again.

    By default PyTorch cycles the momentum too: give the optimizer `cyclic_momentum`.

    Args:
        base_lr: The rate at the start of each cycle.
        max_lr: The rate at the top, before scaling.
        step_size_up: The number of steps up.
        step_size_down: The number of steps down. By default the same.
        mode: "triangular"; "triangular2", which halves the height after each cycle; or
            "exp_range", which multiplies it by gammaᵗ.
        gamma: For "exp_range".
        scale_fn: In place of `mode`, a function that gives the height's factor. JAX must be able
            to trace it.
        scale_mode: What `scale_fn` gets, as a float: the "cycle", from 1, or the "iterations".

    >>> [float(cyclic_lr(1.0, 3.0, step_size_up=2)(t)) for t in range(5)]
    [1.0, 2.0, 3.0, 2.0, 1.0]
    """
    ends = number("base_lr", base_lr, "[0, inf)"), number("max_lr", max_lr, "[0, inf)")
    return _triangles(*ends, step_size_up, step_size_down, mode, gamma, scale_fn, scale_mode)


def cyclic_momentum(
    *,
    base_momentum: Scalar = 0.8,
    max_momentum: Scalar = 0.9,
    step_size_up: float = 2000,
    step_size_down: float | None = None,
    mode: str = "triangular",
    gamma: Scalar = 1.0,
    scale_fn: ScaleFn | None = None,
    scale_mode: str = "cycle",
) -> optax.Schedule:
    """`CyclicLR`'s momentum, for the `momentum` or `b1` of a twin.

    Args:
        base_momentum: The momentum where the rate is at its top, before scaling.
        max_momentum: The momentum at the start of each cycle.
        step_size_up, step_size_down, mode, gamma, scale_fn, scale_mode: As given to `cyclic_lr`.

    >>> [round(float(cyclic_momentum(step_size_up=2)(t)), 5) for t in range(5)]
    [0.9, 0.85, 0.8, 0.85, 0.9]
    """
    ends = _momenta(max_momentum, base_momentum)
    return _triangles(*ends, step_size_up, step_size_down, mode, gamma, scale_fn, scale_mode)


def _momenta(max_momentum: Scalar, base_momentum: Scalar) -> tuple[Scalar, Scalar]:
    return (
        number("max_momentum", max_momentum, "[0, 1)"),
        number("base_momentum", base_momentum, "[0, 1)"),
    )


def _one_cycle(
    first: Scalar,
    peak: Scalar,
    last: Scalar,
    total_steps: int,
    pct_start: float,
    anneal_strategy: str,
    three_phase: bool,
) -> optax.Schedule:
    total = steps("total_steps", total_steps)
    share = float(number("pct_start", static("pct_start", pct_start), "[0, 1]"))
    cosine = choice("anneal_strategy", anneal_strategy, ("cos", "linear")) == "cos"
    # The corners of the curve, as (step, value). PyTorch does not round their steps.
    corners = [(0.0, first), (share * total - 1, peak), (total - 1.0, last)]
    if flag("three_phase", three_phase):
        corners.insert(2, (2 * share * total - 2, first))

    def phase(t: jax.Array, k: int) -> jax.Array:
        (begin, start), (finish, end) = corners[k : k + 2]
        if begin == finish:  # PyTorch divides by zero.
            return real(end)
        return between(start, end, since(t, begin), -since(t, finish), cosine=cosine)

    def schedule(count: ArrayLike) -> jax.Array:
        t = jnp.asarray(count)
        t = jnp.where(t > total, total - 1, t)
        value = phase(t, len(corners) - 2)
        for k in reversed(range(len(corners) - 2)):
            value = jnp.where(since(t, corners[k + 1][0]) <= 0, phase(t, k), value)
        return value

    return schedule


def one_cycle_lr(
    max_lr: Scalar,
    total_steps: int,
    *,
    pct_start: float = 0.3,
    anneal_strategy: str = "cos",
    div_factor: Scalar = 25.0,
    final_div_factor: Scalar = 1e4,
    three_phase: bool = False,
) -> optax.Schedule:
    """`OneCycleLR`'s rate: up to `max_lr`, then down to far below where it began.

    By default PyTorch cycles the momentum too: give the optimizer `one_cycle_momentum`.

    The curve ends at step `total_steps` − 1. PyTorch follows it for one more step, and so does
    this; where PyTorch then raises, this gives the rate of step `total_steps` − 1. A phase of no
    length, for which PyTorch divides by zero, is over at once.

    Args:
        max_lr: The highest rate.
        total_steps: The length of the run: PyTorch's `epochs` times `steps_per_epoch`.
        pct_start: The share of the run in which the rate rises.
        anneal_strategy: "cos" or "linear".
        div_factor: `max_lr` over the first rate.
        final_div_factor: The first rate over the last.
        three_phase: Come back to the first rate as fast as it rose, and only then go lower.

    >>> [round(float(one_cycle_lr(1.0, 5, pct_start=0.6)(t)), 3) for t in range(5)]
    [0.04, 0.52, 1.0, 0.5, 0.0]
    """
    peak = number("max_lr", max_lr, "[0, inf)")
    first = peak / number("div_factor", div_factor, "(0, inf]")
    last = first / number("final_div_factor", final_div_factor, "(0, inf]")
    return _one_cycle(first, peak, last, total_steps, pct_start, anneal_strategy, three_phase)


def one_cycle_momentum(
    total_steps: int,
    *,
    base_momentum: Scalar = 0.85,
    max_momentum: Scalar = 0.95,
    pct_start: float = 0.3,
    anneal_strategy: str = "cos",
    three_phase: bool = False,
) -> optax.Schedule:
    """`OneCycleLR`'s momentum, for the `momentum` or `b1` of a twin.

    Args:
        total_steps, pct_start, anneal_strategy, three_phase: As given to `one_cycle_lr`.
        base_momentum: The momentum where the rate is highest.
        max_momentum: The first and last momentum.

    >>> [round(float(one_cycle_momentum(5, pct_start=0.6)(t)), 3) for t in range(5)]
    [0.95, 0.9, 0.85, 0.9, 0.95]
    """
    high, low = _momenta(max_momentum, base_momentum)
    return _one_cycle(high, low, high, total_steps, pct_start, anneal_strategy, three_phase)
