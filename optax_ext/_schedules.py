"""XAdam's six learning-rate schedules."""

import bisect
import math

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from optax_ext._core import Scalar, choice, number, static

_NAMES = (
    "warmup_constant",
    "warmup_cosine",
    "warmup_linear",
    "warmup_linear_shift",
    "warmup_linear_cosine",
    "warmup_cyclic_linear_cosine",
)


def xadam_schedule(
    name: str, peak_value: Scalar, total_steps: float, *, warmup: float = 0.0, ends: Scalar = 0.0
) -> optax.Schedule:
    """One of DeBERTa's schedules: a linear warm-up from zero, then the shape that is named.

    With x the share of the run done and y the share of the part after the warm-up:

        warmup_constant                1
        warmup_cosine                  (1 + cos πx)/2
        warmup_linear                  ends + (1−ends)·(1−x)
        warmup_linear_shift            ends + (1−ends)·(1−y)
        warmup_linear_cosine           ends + (1−ends)·(1 + cos πy)/2
        warmup_cyclic_linear_cosine    four half cosines, each a quarter lower, then ends

    All but the last start again after `total_steps`, as in the source.

    Args:
        name: One of the above.
        peak_value: What the factor is multiplied by.
        total_steps: The length of the run. It need not be a whole number.
        warmup: The share of the run spent warming up; −1 also means none.
        ends: The final factor.

    >>> schedule = xadam_schedule("warmup_linear", 2.0, 8, warmup=0.25)
    >>> [float(schedule(t)) for t in (0, 1, 2, 6)]
    [0.0, 1.0, 1.5, 0.5]
    """
    name, peak = choice("name", name, _NAMES), number("peak_value", peak_value, "[0, inf)")
    total = float(number("total_steps", static("total_steps", total_steps), "(0, inf)"))
    total, ends = int(total) if total.is_integer() else total, number("ends", ends, "[0, 1]")
    w = 0.0 if static("warmup", warmup) == -1 else float(number("warmup", warmup, "[0, 1)"))
    # Decided here, in Python: compiled, t/T is t·(1/T), which can fall on the other side of w.
    warm_steps = bisect.bisect_left(range(math.ceil(total) + 1), w, key=lambda t: t / total)
    cyclic = name == "warmup_cyclic_linear_cosine"
    rest = total - math.floor(total * w)
    if cyclic and rest < 4:
        raise ValueError(
            f"{name} needs at least 4 steps after the warm-up, got total_steps={total} and "
            f"warmup={warmup}"
        )

    def after_warmup(t: jax.Array) -> Scalar:
        left = (total - t).astype(float) / total  # 1 − x
        if name == "warmup_constant":
            return 1.0
        if name == "warmup_cosine":
            return jnp.sin(math.pi / 2 * left) ** 2
        if name == "warmup_linear":
            shape = left
        elif name == "warmup_linear_shift":
            shape = left / (1 - w)
        elif name == "warmup_linear_cosine":
            shape = jnp.sin(math.pi / 2 * left / (1 - w)) ** 2
        else:
            period = int(rest // 4)
            k, r = (x.astype(float) for x in jnp.divmod(t - math.floor(rest * w), period))
            shape = jnp.maximum(0, 1 - k / 4 - (1 - jnp.cos(math.pi * r / period)) / 8)
        return ends + (1 - ends) * shape

    def position(count: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The steps since the schedule last began, and whether it is still warming up."""
        if cyclic or isinstance(total, int):
            t = count if cyclic else count % total
            return t, t < warm_steps
        first = count < math.ceil(total)  # Only a later round begins between two steps.
        t = jnp.where(first, count.astype(float), count.astype(float) % total)
        return t, jnp.where(first, count < warm_steps, t < _end_of_warmup(total, w))

    def schedule(count: ArrayLike) -> jax.Array:
        t, warming = position(jnp.asarray(count))
        rising = t.astype(float) / (total * w or 1)
        return peak * jnp.where(warming, rising, after_warmup(t))

    return schedule


def _end_of_warmup(total: float, w: float) -> float:
    """The least float t for which t/total is not below w."""
    t = total * w
    while t > 0 and t / total >= w:
        t = math.nextafter(t, 0)
    while t / total < w:
        t = math.nextafter(t, math.inf)
    return t
