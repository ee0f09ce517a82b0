"""PyTorch's side of looking ahead, taken by itself so that a recording can keep it."""

import warnings
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from ._problem import Arrays

_SAMPLES = 60


@np.errstate(all="ignore")  # The inputs are extreme on purpose.
def steps_alone(
    make_torch: Callable[[Any], Any],
    torch_hook: Callable[[int, Any], Any] | None,
    start: Arrays,
    gradient: Callable[[int, float], Arrays],
    keep: Callable[[Arrays], Any],
    horizon: int | None,
    device: Any,
) -> tuple[dict[str, list[tuple[int, float, Any]]], list[str]]:
    """Step the lifted optimizers, each time from `start`, on `gradient(step, norm)`.

    Returns:
        Up to two runs, each as `(step, norm, keep(update))`, and what was not reached. The run
        "late" takes the first steps and then skips, and in "huge" the gradient keeps growing.
    """
    import optax

    from parity_tests._float64 import Lifting

    from ._ahead import GROWTH, GROWTH_STEPS, around_corners
    from ._stepping import FIRST_STEPS, GRADIENT_NORM, OptimizerError, Runners, Sides, Skipper

    sides = Sides(
        make_torch, optax.identity(), None, True, torch_hook=torch_hook, lifting=Lifting()
    )
    runners = Runners.create(sides, {name: x.shape for name, x in start.items()}, "float64", device)
    runners.torch.is_probing, layout = True, runners.layout
    weights = layout.flatten(start)

    def step(number: int, scale: float) -> tuple[int, float, Any]:
        flat = layout.flatten(gradient(number, norm := GRADIENT_NORM * scale))
        update = runners.torch.update_at(weights, number, flat, lambda _: flat)
        return number, norm, keep(layout.split(update))

    check: Any = SimpleNamespace(runners=runners, reset=lambda: runners.reset(weights), step=step)
    runs, not_reached = dict[str, Any](), []
    try:
        with warnings.catch_warnings(action="ignore"):  # The schedulers step by themselves.
            skipper = Skipper(check, FIRST_STEPS if horizon == 0 else horizon)
            later = (
                {*skipper.sample(_SAMPLES), *around_corners(skipper)} if skipper.can_skip else ()
            )
            runs["late"] = list(skipper.take(sorted(later)))
            if not later and skipper.end > FIRST_STEPS:
                not_reached.append(f"steps after {FIRST_STEPS}, since PyTorch's cannot be skipped")
            elif skipper.own_length:
                not_reached.append(f"steps after {skipper.end:,}, where PyTorch's schedule ends")
            if horizon != 0:
                check.reset()
                runs["huge"] = [
                    step(i + 1, GROWTH**i) for i in range(min(GROWTH_STEPS, skipper.end))
                ]
    except OptimizerError as error:
        not_reached.append(
            f"{'huge gradients' if runs else 'later steps'} ({type(error.__cause__).__name__})"
        )
    return runs, not_reached
