"""Reading and checking the options that the entry points share."""

import itertools
import math
from collections.abc import Sequence, Sized
from typing import Any

from parity_tests._optimizer import check_number

DEFAULT_STEPS = 5


def check_functions(**losses: Any) -> None:
    """Refuse a loss that is no function."""
    for name, loss in losses.items():
        if not callable(loss):
            raise TypeError(f"{name} must be a function of (model, batch), got {loss!r}")


def check_update(optimizer: Any, *, float64: bool) -> None:
    """Refuse an optimizer if there is no float64 to compare it in."""
    if optimizer is not None and not float64:
        raise ValueError(
            "the update stage needs float64. With float64=False give no optimizer, and check that "
            "by itself with parity_tests.compare"
        )


def check_tx(tx: Any) -> None:
    """Refuse what is no Optax transformation."""
    if tx is not None and not hasattr(tx, "init"):
        raise TypeError(f"tx must be an Optax transformation, got {tx!r}")


def checked_steps(
    batches: Any,
    steps: int | None,
    horizon: int | None,
    make_torch: Any,
    named: bool,
    accumulate: int,
    max_grad_norm: float | None,
    torch_hook: Any,
) -> int:
    """Refuse bad options for PyTorch's loop, and return `steps` or its default."""
    check_number("horizon", 0 if horizon is None else horizon, 0)
    check_number("accumulate", accumulate, 1)
    if steps is None:
        listed = len(batches) if isinstance(batches, Sequence) else 0
        steps = max(DEFAULT_STEPS * accumulate, listed)
    check_number("steps", steps, accumulate)
    is_loop = named or accumulate > 1 or horizon or torch_hook or max_grad_norm is not None
    if make_torch is None and is_loop:
        raise ValueError("horizon, named, torch_hook, accumulate and max_grad_norm need make_torch")
    if torch_hook is not None and not callable(torch_hook):
        raise TypeError(f"torch_hook must be a function of (step, optimizer), got {torch_hook!r}")
    if make_torch is not None and not callable(make_torch):
        raise TypeError(f"make_torch must be a function of the parameters, got {make_torch!r}")
    if max_grad_norm is not None and not 0 < max_grad_norm < math.inf:
        raise ValueError(f"max_grad_norm must be a positive number, got {max_grad_norm!r}")
    return steps


def each_step(batches: list[Any], steps: int) -> list[Any]:
    """Return the batch for each step, going round if there are fewer."""
    return list(itertools.islice(itertools.cycle(batches), steps))


def has_more(batches: Any, chosen: list[Any], steps: int) -> bool:
    """Whether some of the batches may have been left unread."""
    return len(chosen) == steps and not (isinstance(batches, Sized) and len(batches) <= steps)
