"""The twin of `transformers.get_scheduler`.

Each function here takes the arguments of one schedule and returns the factor of the rate. Lengths
need not be whole, since programs pass such things as `0.1 * total`.
"""

import bisect
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from optax_ext._core import LAST_STEP, Scalar, choice, number, real, since, static

Curve = Callable[[jax.Array], Scalar]

BY_METRIC = ("reduce_lr_on_plateau", "greedy")
_SHAPES = ("linear", "cosine", "1-sqrt")


def _known(name: str, value: Any, interval: str = "[0, inf)") -> float:
    return float(number(name, static(name, value), interval))


def _length(name: str, value: Any) -> float:
    return _known(name, value, f"[0, {LAST_STEP}]")


def _switch(before: Curve, step: float, after: Curve) -> Curve:
    return lambda t: jnp.where(since(t, step) < 0, before(t), after(t))


def _warmed(warmup: float, after: Curve) -> Curve:
    return _switch(lambda t: real(t) / max(1, warmup), warmup, after)


def _lifted(curve: Curve, floor: Scalar) -> Curve:
    return lambda t: curve(t) * (1 - floor) + floor


def _wave(start: float, length: float, num_cycles: float) -> Curve:
    """(1 + cos(2π·num_cycles·(t − start)/length))/2, as a sine that is measured from its zero."""
    cycles = abs(_known("num_cycles", num_cycles, "(-inf, inf)"))
    if not cycles:
        return lambda t: 1.0
    period = max(1, length) / cycles
    return lambda t: jnp.sin(math.pi / period * since(t, start + period / 2)) ** 2


def _floor(rate: Scalar, min_lr: float | None, min_lr_rate: float | None) -> Scalar:
    if (min_lr is None) == (min_lr_rate is None):
        raise ValueError(
            "this schedule needs exactly one of min_lr and min_lr_rate, "
            f"got {min_lr} and {min_lr_rate}"
        )
    if min_lr is None:
        return _known("min_lr_rate", min_lr_rate)
    return _known("min_lr", min_lr) / number("learning_rate", rate, "(0, inf)")


def _constant() -> Curve:
    return lambda t: jnp.ones_like(real(t))


def _constant_with_warmup(warmup: float) -> Curve:
    return _warmed(warmup, _constant())


def _linear(warmup: float, total: float) -> Curve:
    return _warmed(warmup, lambda t: jnp.maximum(-since(t, total), 0) / max(1, total - warmup))


def _cosine(warmup: float, total: float, *, num_cycles: float = 0.5) -> Curve:
    return _warmed(warmup, _wave(warmup, total - warmup, num_cycles))


def _cosine_with_restarts(warmup: float, total: float, *, num_cycles: float = 1) -> Curve:
    cycles, length = _known("num_cycles", num_cycles), max(1, total - warmup)

    # The source restarts where this product reaches a whole number in double precision, which can
    # be a step late: 49·(1/49) is below 1. So the restarts are found here, by the same product.
    def phase(t: int) -> float:
        return cycles * ((t - warmup) / length)

    end = min(math.ceil(warmup + length), LAST_STEP)
    starts = [math.ceil(warmup)]
    while starts[-1] < end:
        next_cycle = phase(starts[-1]) // 1 + 1
        starts.append(bisect.bisect_left(range(end), next_cycle, starts[-1], key=phase))
    lasts = np.array(starts[1:] or [end], np.int32) - 1
    shares_left = [1 - phase(int(t)) % 1 for t in lasts]

    def descents(t: jax.Array) -> jax.Array:
        steps = jnp.asarray(lasts, t.dtype)
        k = jnp.minimum(jnp.searchsorted(steps, t), len(lasts) - 1)
        left = real(steps[k] - t) * (cycles / length)
        return jnp.sin(math.pi / 2 * (left + jnp.asarray(shares_left, float)[k])) ** 2

    return _warmed(warmup, _switch(descents, end, lambda t: 0.0))


def _polynomial(
    rate: Scalar, warmup: float, total: float, *, lr_end: float = 1e-7, power: float = 1.0
) -> Curve:
    lr_end, power = _known("lr_end", lr_end), _known("power", power)
    if not isinstance(rate, jax.core.Tracer) and lr_end >= rate:
        raise ValueError(f"lr_end must be below the learning rate of {rate}, got {lr_end}")

    def fall(t: jax.Array) -> jax.Array:
        left = -since(t, total)
        share = jnp.maximum(left, 0) / (abs(total - warmup) or 1)
        return jnp.where(left < 0, 0.0, share**power)

    return _warmed(warmup, _lifted(fall, lr_end / rate))


def _inverse_sqrt(warmup: float, *, timescale: float | None = None) -> Curve:
    scale = (warmup or 10_000) if timescale is None else _known("timescale", timescale, "(0, inf)")
    return _warmed(warmup, lambda t: (1 + jnp.maximum(since(t, warmup), 0) / scale) ** -0.5)


def _cosine_with_min_lr(
    rate: Scalar,
    warmup: float,
    total: float,
    *,
    num_cycles: float = 0.5,
    min_lr: float | None = None,
    min_lr_rate: float | None = None,
) -> Curve:
    wave = _wave(warmup, total - warmup, num_cycles)
    return _warmed(warmup, _lifted(wave, _floor(rate, min_lr, min_lr_rate)))


def _cosine_warmup_with_min_lr(
    rate: Scalar,
    warmup: float,
    total: float,
    *,
    num_cycles: float = 0.5,
    min_lr: float | None = None,
    min_lr_rate: float | None = None,
    warmup_lr_rate: float | None = None,
) -> Curve:
    """Unlike the others, this one is a step ahead: its first rate is not 0."""
    if warmup_lr_rate is None:
        first, slope = 1 / max(1, warmup), 1 / max(1, warmup)
    else:
        first = _known("warmup_lr_rate", warmup_lr_rate)
        slope = (1 - first) / max(1, warmup - 1)
    fall = _lifted(_wave(warmup - 1, total - warmup, num_cycles), _floor(rate, min_lr, min_lr_rate))
    return _switch(lambda t: first + slope * real(t), warmup, fall)


def _ramp(shape: str, done: jax.Array, left: jax.Array) -> jax.Array:
    """From 0 to 1, by the shares of the way that are done and left."""
    if shape == "cosine":
        return jnp.sin(math.pi / 2 * done) ** 2
    return done if shape == "linear" else done / (1 + jnp.sqrt(jnp.maximum(left, 0)))  # 1 − √left


def _warmup_stable_decay(
    warmup: float,
    total: float | None = None,
    *,
    num_decay_steps: float,
    num_stable_steps: float | None = None,
    warmup_type: str = "linear",
    decay_type: str = "cosine",
    min_lr_ratio: float = 0,
    num_cycles: float = 0.5,
) -> Curve:
    decay, floor = _length("num_decay_steps", num_decay_steps), _known("min_lr_ratio", min_lr_ratio)
    up, down = (
        choice("warmup_type", warmup_type, _SHAPES),
        choice("decay_type", decay_type, _SHAPES),
    )
    if num_stable_steps is not None:
        stable = _known("num_stable_steps", num_stable_steps, "(-inf, inf)")
    elif total is not None:
        stable = total - warmup - decay
    else:
        raise ValueError("warmup_stable_decay needs num_training_steps or num_stable_steps")
    start, rising, falling = warmup + stable, max(1, warmup), max(1, decay)

    def rise(t: jax.Array) -> jax.Array:
        return _ramp(up, real(t) / rising, -since(t, rising) / rising)

    def ramp_down(t: jax.Array) -> jax.Array:
        return _ramp(down, -since(t, start + falling) / falling, since(t, start) / falling)

    fall = _wave(start, decay, num_cycles) if down == "cosine" else ramp_down
    tail = _switch(_constant(), start, _switch(fall, start + decay, lambda t: 0.0))
    return _lifted(_switch(rise, warmup, tail), floor)


CURVES: Mapping[str, Callable[..., Curve]] = {
    "linear": _linear,
    "cosine": _cosine,
    "cosine_with_restarts": _cosine_with_restarts,
    "polynomial": _polynomial,
    "constant": _constant,
    "constant_with_warmup": _constant_with_warmup,
    "inverse_sqrt": _inverse_sqrt,
    "cosine_with_min_lr": _cosine_with_min_lr,
    "cosine_warmup_with_min_lr": _cosine_warmup_with_min_lr,
    "warmup_stable_decay": _warmup_stable_decay,
}


def needs_length(name: str, options: Any) -> bool:
    """Whether a schedule depends on `num_training_steps`."""
    if name == "warmup_stable_decay":
        return not isinstance(options, Mapping) or options.get("num_stable_steps") is None
    return name in CURVES and "total" in inspect.signature(CURVES[name]).parameters


def _options(name: str, given: Any) -> dict[str, Any]:
    """The schedule's own options, checked against those that it takes."""
    if not isinstance(given, Mapping | None):
        raise TypeError(f"the options of the schedule {name} must be a dict, got {given!r}")
    parameters = inspect.signature(CURVES[name]).parameters
    takes = {key: p.default for key, p in parameters.items() if p.kind is p.KEYWORD_ONLY}
    if name.startswith("constant"):  # The source does not hand them on.
        return {}
    options = {k: v for k, v in (given or {}).items() if (k, v) != ("last_epoch", -1)}
    if unknown := [key for key in options if key not in takes]:
        raise TypeError(
            f"the schedule {name} has no option {unknown[0]!r}. "
            f"It takes {', '.join(takes) or 'none'}."
        )
    for key, default in takes.items():
        if default is inspect.Parameter.empty and key not in options:
            raise TypeError(f"the schedule {name} needs the option {key!r}")
    return options


def get_scheduler(
    name: str,
    learning_rate: Scalar,
    num_warmup_steps: float | None = None,
    num_training_steps: float | None = None,
    scheduler_specific_kwargs: Mapping[str, Any] | None = None,
) -> optax.Schedule:
    """`transformers.get_scheduler`, as a function of the step count, which starts at 0.

    It follows the source past the end too, where the cosines without restarts rise again.

    Args:
        name: A `SchedulerType` or its value: "linear", "cosine", "cosine_with_restarts",
            "polynomial", "constant", "constant_with_warmup", "inverse_sqrt",
            "cosine_with_min_lr", "cosine_warmup_with_min_lr" or "warmup_stable_decay".
        learning_rate: The rate after the warm-up, which the source reads from its optimizer.
        num_warmup_steps: The length of the warm-up. All but "constant" need it.
        num_training_steps: The length of the run, warm-up included, for those that end.
        scheduler_specific_kwargs: The schedule's own options, such as `min_lr` or `num_cycles`,
            with the source's names and defaults.

    >>> schedule = get_scheduler("cosine", 1.0, num_warmup_steps=2, num_training_steps=4)
    >>> [round(float(schedule(t)), 5) for t in range(6)]
    [0.0, 0.5, 1.0, 0.5, 0.0, 0.5]
    """
    name = getattr(name, "value", name)
    if name in BY_METRIC:
        raise ValueError(
            f"the schedule {name} follows a metric, so it is no function of the step. Use "
            "optax_ext.torch_optim.reduce_lr_on_plateau, which is the twin of PyTorch's."
        )
    name = choice("the schedule's name", name, CURVES)
    rate = number("learning_rate", learning_rate, "[0, inf)")
    parameters = inspect.signature(CURVES[name]).parameters
    shared: dict[str, Any] = {"rate": rate} if "rate" in parameters else {}
    for key, spelling, value in (
        ("warmup", "num_warmup_steps", num_warmup_steps),
        ("total", "num_training_steps", num_training_steps),
    ):
        if key in parameters and value is not None:
            shared[key] = _length(spelling, value)
        elif key in parameters and parameters[key].default is not None:
            raise ValueError(f"the schedule {name} needs {spelling}")
    curve = CURVES[name](**shared, **_options(name, scheduler_specific_kwargs))

    def schedule(count: ArrayLike) -> jax.Array:
        return rate * real(curve(jnp.asarray(count)))

    return schedule
