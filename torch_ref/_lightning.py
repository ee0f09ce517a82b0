"""Recognizing the closure that Lightning gives to ``step``, without importing Lightning."""

from functools import partial
from typing import Any


def accumulated_batches(closure: Any) -> int | None:
    """``accumulate_grad_batches``, if this closure comes from automatic optimization.

    Nothing in the gradients shows whether they are a whole first pass or the earlier part of an
    accumulation. But Lightning binds the module to its closure, and the module knows.
    """
    for bound in closure.args if isinstance(closure, partial) else ():
        if getattr(bound, "automatic_optimization", False):
            try:
                return bound.trainer.accumulate_grad_batches
            except (AttributeError, RuntimeError):  # The module is used without a Trainer.
                return None
    return None
