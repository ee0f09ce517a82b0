"""The part of PyTorch's run in which to look for a fault, given its first suspect."""

import functools
import itertools
import math
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from .._runs import WHOLE_RUN, Operation, Value
from ._fault import call_site, is_in_caller
from ._matching import Matching, ancestors, first_arithmetic, is_layer_result

MAX_SUSPECTS, _MAX_EARLIER, _MAX_UPSTREAM = 24, 6, 120
_LAYERS_RUN = 3  # To save time, a variant's run stops this many layers after the suspects.


class Region(NamedTuple):
    """The part of PyTorch's run in which a difference begins.

    Attributes:
        suspects: The operations that give the first few suspects.
        upstream: What those are computed from, back to the last layers. A wrong reshape or table
            lies here, since it is no suspect itself.
        jax_scalars: The scalars that JAX uses near that place.
        operations: The whole run.
        block: Operations that are judged only as a whole, such as a mixture of experts. A variant
            is repeated at each of them that has the same call site.
        detaches: For a fault in the gradients, the nearest calls of `detach`.
    """

    suspects: list[Operation]
    upstream: list[Operation]
    jax_scalars: list[float]
    operations: Sequence[Operation] = ()
    block: Sequence[Operation] = ()
    detaches: Sequence[Operation] = ()

    def find(self, pattern: str, *, upstream: bool = False) -> Iterator[Operation]:
        """Yield the suspects, and if asked what is upstream, whose names begin with a pattern."""
        operations = self.suspects + self.upstream if upstream else self.suspects
        return (operation for operation in operations if re.match(pattern, operation.name))

    def alternatives(self, value: float, low: float, high: float, *usual: float) -> list[float]:
        """Return JAX's scalars and the `usual` ones that lie in a range, but not `value`."""
        numbers = {f"{x:.7g}": x for x in (*self.jax_scalars, *usual) if low <= x <= high}
        return [x for x in numbers.values() if not math.isclose(x, value, rel_tol=1e-5)]

    def factors(self, value: float, low: float, high: float, *usual: float) -> list[float]:
        """Likewise with the scalars' reciprocals, since JAX may divide where PyTorch multiplies."""
        return self.alternatives(value, low, high, *(1 / x for x in self.jax_scalars if x), *usual)


def _one_per_site(operations: Iterable[Operation]) -> list[Operation]:
    found: dict[str, Operation] = {}
    for operation in operations:
        found.setdefault(call_site(operation), operation)
    return list(found.values())


def _outer_names(count: int, operation: Operation) -> list[str]:
    return operation.module.split(".")[:count]


def routed_block(operations: list[Operation], position: int) -> list[Operation]:
    """Return the operations of the mixture of experts that a position lies in, if there is one.

    That is the smallest module that holds both a `topk` and the next layer.
    """
    for topk in (each for each in operations if each.name == "topk"):
        if layer := next((x for x in operations[topk.position :] if x.applies_weights), None):
            names = zip(topk.module.split("."), layer.module.split("."), strict=False)
            depth = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], names)))
            calls = itertools.groupby(operations, functools.partial(_outer_names, depth))
            block = next(call for call in (list(x) for _, x in calls) if topk in call)
            if block[0].position <= position <= block[-1].position:
                return block
    return []


def _suspect_operations(
    matching: Matching, first: Value, block: list[Operation]
) -> list[Operation]:
    """Return the operations that give this suspect and the later ones, up to the next layer.

    Any of them may hold the fault. If the port takes another route, the values on the way have no
    match though they are right, and the fault spoils the later match that would have cleared them.
    Ports arrange their experts in so many ways that this goes for a whole mixture of experts.
    """
    values = first, *(x for x in matching.suspects() if x.position >= first.position)
    later = list(dict.fromkeys(matching.operations[value.position] for value in values))
    if block:
        inside = _one_per_site(each for each in later if each.position <= block[-1].position)
        return inside[: 2 * MAX_SUSPECTS]
    if layer := next((each for each in later[1:] if each.applies_weights), None):
        return later[: min(later.index(layer) + 1, MAX_SUSPECTS)]
    # The terms of a loss are weighted and summed at its very end.
    return list(dict.fromkeys(later[:MAX_SUSPECTS] + later[-MAX_SUSPECTS // 2 :]))


def unmatched_ancestors(matching: Matching, values: Iterable[Value]) -> list[Operation]:
    """Return the operations from the last matches to these values, in the order of the run."""
    found = ancestors(values, lambda x: x in matching.matches or not x.uses_params)
    unmatched = (x for x in found if x.uses_params and x in matching.nearest)
    positions = {x.position for x in unmatched if x not in matching.matches}
    return [matching.operations[position] for position in sorted(positions)]


def region_of(matching: Matching, first: Value) -> Region:
    """Return the operations at which to try variants."""
    operations = matching.operations
    block = routed_block(operations, first.position)
    later = operations[first.position :]
    if first not in matching.feeds_layers and any(each.applies_weights for each in later):
        # Each block may add such a term to the loss, and only their sum can be seen.
        block = operations[(block or later)[0].position :]
    suspects = _suspect_operations(matching, first, block)
    # A wrong value can be cleared by a result that does not depend on what is wrong with it, as a
    # norm's does not on a factor. It shows only where it is used again.
    inputs = [value for operation in suspects for value in operation.inputs]
    earlier = [x for x in unmatched_ancestors(matching, inputs) if x.position < first.position]
    suspects += earlier[-_MAX_EARLIER:]
    sources = dict.fromkeys(value.operation for value in ancestors(inputs, is_layer_result))
    upstream = [each for each in sources if each and each not in suspects]
    if block:
        upstream = _one_per_site(suspects + upstream)[len(_one_per_site(suspects)) :]
    upstream = sorted(upstream[:_MAX_UPSTREAM], key=lambda operation: -operation.position)
    return Region(suspects, upstream, matching.jax_scalars(suspects[0]), operations, block)


def window_of(region: Region) -> range:
    """Return the positions from the region's first suspect to a few layers after its last."""
    positions = [each.position for each in region.suspects]
    last = max(positions + [each.position for each in region.block])
    ends = [x.position + 1 for x in region.operations[last + 1 :] if x.applies_weights]
    return WHOLE_RUN[min(positions) : ends[_LAYERS_RUN - 1] if len(ends) >= _LAYERS_RUN else None]


def place_of(region: Region, edited: Collection[Operation]) -> Operation:
    """Return the operation to report, given those that a proven cause has changed."""
    inside = (each for each in (*region.suspects, *region.block) if each in edited)
    shows_at = first_arithmetic(region.suspects)
    # A wrong reshape is no suspect, and shows only in the layer that gets its result.
    in_caller = (x for x in edited if shows_at.applies_weights and is_in_caller(x, shows_at))
    return next(itertools.chain(inside, in_caller), shows_at)
