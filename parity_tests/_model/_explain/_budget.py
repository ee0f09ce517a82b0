"""How many variants a large model has time for, and which to try first.

Work is counted in entries read and written, not in seconds, so a report is the same on any machine.
"""

import itertools
import math
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._locate import Matching
from .._runs import Edit, Operation, fingerprint, without_last
from .._torch import map_tensors, tensors_in
from ._causes import Variant

_LEAST_WORK, _WHOLE_RUNS = 4e8, 12  # What one search for a cause may spend: the larger of the two.
_PLENTY = 60  # With fewer runs than this, only the promising variants are sure to get one.
_NEAR = 1e-5


def work(operations: list[Operation]) -> int:
    """Return the number of entries that these operations read and write."""
    values = (x for each in operations if not each.rearranges for x in each.inputs + each.outputs)
    return 1 + sum(math.prod(value.shape) for value in values)


def runs_allowed(matching: Matching, window: range) -> int:
    """Return how often PyTorch may run to the end of a window, in search of one cause."""
    allowed = max(_LEAST_WORK, _WHOLE_RUNS * work(matching.operations))
    return int(allowed // work(matching.operations[: window.stop]))


def _copy(x: Tensor) -> Tensor:
    return x if isinstance(x, torch.nn.Parameter) else x.detach().clone()


def calls_of(matching: Matching, operations: list[Operation]) -> dict[Operation, Any]:
    """Run PyTorch, and return the function, the `args` and the `kwargs` of some operations."""
    calls: dict[Operation, Any] = {}

    def keep(operation: Operation) -> Any:
        def edit(call: Any, /, *args: Any, **kwargs: Any) -> Any:
            calls[operation] = call, *map_tensors(_copy, (args, kwargs))
            return call(*args, **kwargs)

        return edit

    last = max(each.position for each in operations)
    matching.rerun([{each: keep(each) for each in operations}], range(last, last + 1))
    return calls


def alone(edit: Edit, call: Any, args: Any, kwargs: Any) -> np.ndarray | None:
    """Return the first result of one edited operation, or None if the edit does not fit it."""
    try:
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            result = tensors_in(edit(call, *map_tensors(_copy, args), **kwargs))[0]
    except (RuntimeError, TypeError, ValueError, LookupError):
        return None
    return result.to_dense().numpy(force=True).real


def affordable(
    matching: Matching, suspects: list[Operation], variants: Iterable[Variant], window: range
) -> Iterable[Variant]:
    """Return as many variants as there is time to run, with the unpromising ones last.

    A variant of one suspect is first done by itself, and is promising if JAX has its result. The
    others may still be right, since the port may never compute that very value.
    """
    count, trim = runs_allowed(matching, window), matching.comparison.trial.torch_trim

    def has_match(result: np.ndarray) -> bool:
        found = fingerprint(result[without_last(result.shape, trim)].astype(float, copy=False))
        return found is not None and matching.jax_run.forward.nearest(found, 0)[1] < _NEAR

    def in_order() -> Iterator[Variant]:
        calls, untested, unpromising = calls_of(matching, suspects), [], []
        for variant in variants:
            (operation, edit), *more = variant.edits.items()
            is_one_result = not more and len(operation.outputs) == 1 and not variant.is_split
            if is_one_result and operation in calls:
                if (result := alone(edit, *calls[operation])) is not None and has_match(result):
                    yield variant
                elif result is not None:
                    unpromising.append(variant)
            elif count < _PLENTY:
                untested.append(variant)
            else:
                yield variant
        yield from untested + unpromising

    return itertools.islice(in_order(), count)
