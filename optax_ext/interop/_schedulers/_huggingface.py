"""The schedules of transformers, which are `LambdaLR`s over partials of its private functions."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from optax_ext import huggingface
from optax_ext._runs import Call

from .._recognition import NoTwinError

_NAMES = {
    "_get_constant_lambda": "constant",
    "_get_constant_schedule_with_warmup_lr_lambda": "constant_with_warmup",
    "_get_linear_schedule_with_warmup_lr_lambda": "linear",
    "_get_cosine_schedule_with_warmup_lr_lambda": "cosine",
    "_get_cosine_with_hard_restarts_schedule_with_warmup_lr_lambda": "cosine_with_restarts",
    "_get_polynomial_decay_schedule_with_warmup_lr_lambda": "polynomial",
    "_get_inverse_sqrt_schedule_lr_lambda": "inverse_sqrt",
    "_get_cosine_with_min_lr_schedule_with_warmup_lr_rate_lambda": "cosine_warmup_with_min_lr",
    "_get_wsd_scheduler_lambda": "warmup_stable_decay",
}


def schedule_name(factor: Callable[[int], float]) -> str | None:
    """The name under which `get_scheduler` makes this function, if it is one of transformers'."""
    function = factor.func if type(factor) is partial else factor
    if getattr(function, "__module__", None) != "transformers.optimization":
        return None
    return _NAMES.get(getattr(function, "__name__", ""))


def twin(factor: Callable[[int], float], rate: float) -> Call:
    """The twin of `rate * factor(step)`, checked against this release of transformers."""
    if (name := schedule_name(factor)) is None:
        raise NoTwinError("this LambdaLR has no Optax equivalent")
    try:
        given = {k: np.asarray(x).item() for k, x in getattr(factor, "keywords", {}).items()}
        call = _call(name, rate, dict(given))
        steps = _probe_steps([value for key, value in given.items() if key.endswith("_steps")])
        with jax.enable_x64(True):
            values = np.asarray(call.build()(np.array(steps)))
        for step, value in zip(steps, values, strict=True):
            real = rate * factor(step)
            if not math.isclose(value, real, rel_tol=1e-9, abs_tol=1e-12 * rate):
                raise ValueError(f"it gives {real:.10g} at step {step}, and the twin {value:.10g}")
    except (ArithmeticError, TypeError, ValueError) as why:
        raise NoTwinError(f"transformers' {name} schedule does not fit its twin ({why})") from None
    return call


def _call(name: str, rate: float, options: dict[str, Any]) -> Call:
    if not rate:
        return Call(huggingface.get_scheduler, ("constant", rate))
    keys = [key for key in ("num_warmup_steps", "num_training_steps") if key in options]
    lengths = {key: options.pop(key) for key in keys}
    if name == "cosine" and "min_lr_rate" in options:
        name = "cosine_with_min_lr"
    if (usual_rate := options.pop("lr_init", rate)) != rate:  # All groups fall by the same share.
        options["lr_end"] *= rate / usual_rate
    own = {"scheduler_specific_kwargs": options or None}
    return Call(huggingface.get_scheduler, (name, rate), lengths | own)


def _probe_steps(lengths: list[float]) -> list[int]:
    """Steps around the end of each phase, within each, and far past the last.

    Their number is always the same, so that JAX compiles the twin's operations once.
    """
    ends = np.resize([*lengths, *np.cumsum(lengths), 0], 7)
    around = np.add.outer(ends, np.arange(-2, 3))
    within = np.outer(ends, np.linspace(0.03, 1.97, 16))
    steps = np.concatenate([around, within, 7 ** np.arange(9)], axis=None)
    return np.clip(steps, 0, 2**31 - 1).astype(int).tolist()
