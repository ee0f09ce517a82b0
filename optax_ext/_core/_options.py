"""Checks on arguments. Those of a factory's options return them in the form that the maths uses."""

import numbers
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import DTypeLike

from ._scalars import Scalar, weak

_FLOAT_DTYPES = ("float16", "bfloat16", "float32", "float64")


def static_args_hint(name: str) -> str:
    """The remedy for an option that `optax.inject_hyperparams` took for a hyperparameter."""
    return f"Under optax.inject_hyperparams, pass static_args=({name!r},)."


def static(name: str, value: Any) -> Any:
    """An option that decides the shape of the computation, and so cannot be traced."""
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"{name} must be known when the step is compiled, got the traced value {value}. "
            + static_args_hint(name)
        )
    return value


def number(name: str, value: Any, interval: str) -> Scalar:
    """A real number in an interval such as "[0, 1)". A traced value is not range-checked."""
    if isinstance(value, jax.Array | np.ndarray):
        real = any(jnp.issubdtype(value.dtype, kind) for kind in (jnp.floating, jnp.integer))
        real = real and value.ndim == 0
    else:
        real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not real:
        raise TypeError(f"{name} must be a number in {interval}, got {value!r}")
    if not isinstance(value, jax.core.Tracer) and not _within(float(value), interval):
        message = f"{name} must be in {interval}, got {value}"
        if isinstance(value, jax.Array) and value.dtype.itemsize < 4:
            message += (
                f" in {value.dtype}. Under optax.inject_hyperparams, pass "
                "hyperparam_dtype=jnp.float32."
            )
        raise ValueError(message)
    return weak(value) if isinstance(value, jax.Array) else float(value)


def scheduled(
    name: str, value: optax.ScalarOrSchedule, interval: str
) -> Callable[[jax.Array], Scalar]:
    """An option that is a number or a schedule, as a function of the step count."""
    if callable(value):
        return lambda count: weak(value(count))
    constant = number(name, value, interval)
    return lambda _: constant


def _within(x: float, interval: str) -> bool:
    low, high = map(float, interval[1:-1].split(","))
    above = x >= low if interval[0] == "[" else x > low
    below = x <= high if interval[-1] == "]" else x < high
    return above and below


def integer(name: str, value: Any, least: int) -> int:
    """A whole number that is known before compiling."""
    array = np.asarray(static(name, value))
    if array.ndim or array.dtype.kind not in "iu":
        raise TypeError(f"{name} must be an integer of at least {least}, got {value!r}")
    if array < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")
    return int(array)


def flag(name: str, value: Any) -> bool:
    """True or False, known before compiling."""
    array = np.asarray(static(name, value))
    if array.ndim or array.dtype.kind not in "biu" or array not in (0, 1):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(array)


def choice(name: str, value: Any, allowed: Collection[str]) -> str:
    """One of some names, in any letter case."""
    if not isinstance(static(name, value), str) or value.lower() not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(allowed)}, got {value!r}")
    return str(value.lower())


def float_dtype(name: str, value: DTypeLike | None, also: str) -> np.dtype | None:
    """A floating dtype or its name. An error also names a choice that the caller has handled."""
    if value is None:
        return None
    message = f"{name} must be one of {', '.join(_FLOAT_DTYPES)}, {also}, got {value!r}"
    if isinstance(value, jax.Array):  # `jnp.bfloat16` is callable, so it is taken for a schedule.
        raise TypeError(f"{message}. {static_args_hint(name)}")
    try:
        dtype = jnp.dtype(value)
    except (TypeError, ValueError, SyntaxError):  # NumPy parses a name such as "8-bit".
        raise ValueError(message) from None
    if dtype.name not in _FLOAT_DTYPES:
        raise ValueError(message)
    return dtype


def transformation(name: str, value: Any) -> optax.GradientTransformationExtraArgs:
    """A transformation to wrap, as one whose `update` accepts extra arguments."""
    if not (hasattr(value, "init") and hasattr(value, "update")):
        raise TypeError(
            f"{name} must be an Optax transformation such as optax.adam(1e-3), got {value!r}"
        )
    if isinstance(value, optax.MultiSteps):  # It forwards extra arguments without saying so.
        return optax.GradientTransformationExtraArgs(value.init, value.update)
    return optax.with_extra_args_support(value)


def check_state(state: Any, *fields: str) -> None:
    """Refuse a state that lacks these fields, and so belongs to another transformation."""
    if not set(fields) <= set(getattr(state, "_fields", ())):
        raise TypeError(
            f"state must come from this optimizer's init, got {type(state).__name__}. The "
            "opt_state of a moved run goes with run.tx."
        )
