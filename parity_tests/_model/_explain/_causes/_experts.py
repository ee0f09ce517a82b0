"""Variants of a mixture of experts' router: which experts it picks, and how it weights them."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from parity_tests._report import Kind

from ..._locate import Region
from ..._runs import Edit, Operation, Value
from ._variant import Variant, changed, first_shape, on_argument, on_input, on_result


def _on_nth(result: Any, nth: int, function: Callable[[Tensor], Tensor]) -> Any:
    """Apply a function to a tensor, or to the values or the indices that `topk` returns."""
    if isinstance(result, Tensor):
        return function(result)
    return type(result)([function(x) if i == nth else x for i, x in enumerate(result)])


_OTHER_WEIGHTS: dict[str, Callable[[Tensor], Tensor]] = {
    "renormalised to sum to 1": lambda x: x / x.sum(-1, keepdim=True),
    "put through a softmax": lambda x: x.softmax(-1),
    "all 1": lambda x: x * 0 + 1,
    "all equal": lambda x: x * 0 + 1 / x.shape[-1],
    "in the reverse order": lambda x: x.flip(-1),
}


def _weights(block: Sequence[Operation], topk: Operation) -> list[Operation]:
    """Return the operations that turn the chosen scores into the experts' weights, in order."""
    shape, found = topk.outputs[0].shape, [topk]
    known: set[Value] = set(topk.outputs)
    for operation in (each for each in block if each.position > topk.position):
        if known.intersection(operation.inputs) and not operation.applies_weights:
            known.update(operation.outputs)
            result = operation.outputs[0]
            if result.shape == shape and result.fingerprint is not None:
                found.append(operation)
    return found


def _choices(topk: Operation) -> Iterator[tuple[str, dict[Operation, Edit]]]:
    """Yield other choices of experts."""
    count, k = first_shape(topk)[-1], topk.outputs[0].shape[-1]
    for other in dict.fromkeys((1, k - 1, k + 1, 2 * k, count)):
        if other != k and 0 < other <= count:
            yield f"with the top {other} experts in place of the top {k}", changed(topk, k=other)
    yield "with the experts that have the lowest scores", changed(topk, largest=False)
    for shift in (1, -1):
        edit = on_result(_on_nth, 1, lambda x, n=shift: (x + n) % count)
        yield f"with the chosen experts' indices moved by {shift:+}", {topk: edit}


def _routers(region: Region) -> Iterator[Variant]:
    def variant(tried: str, edits: dict[Operation, Edit]) -> Variant:
        return Variant(Kind.ROUTING, tried, edits, layers=1, place=next(iter(edits)))

    for topk in (each for each in region.block if each.name == "topk" and each.inputs):
        weights = _weights(region.block, topk)
        for each in weights:
            if "div" in each.name and len(each.inputs) == 2:
                tried = "without renormalising the weights of the chosen experts"
                yield variant(tried, {each: on_input(Tensor.clone)})
                tried = "with a softmax of the chosen scores in place of renormalising them"
                yield variant(tried, {each: on_input(lambda x: x.softmax(-1))})
            if each.name == "mul" and len(each.inputs) == 1:
                tried = "without this scaling of the chosen experts' weights"
                yield variant(tried, {each: on_input(Tensor.clone)})
            if each.name == "softmax":
                tried = "with the softmax over all experts, not over the chosen ones,"
                edit = on_argument(0, Tensor.softmax, -1)
                yield variant(tried, {each: on_input(Tensor.clone), topk: edit})
        unscaled = [x for x in weights if x.name != "mul" or len(x.inputs) > 1][-1]
        for how, function in _OTHER_WEIGHTS.items():
            edit = on_result(_on_nth, 0, function)
            tried = f"with the weights of the chosen experts {how}"
            yield variant(tried, {unscaled: edit})._replace(adds_a_step=True)
        yield from (variant(*each) for each in _choices(topk))
        for each in (x for x in region.block if x.position < topk.position):
            if each.name in ("softmax", "sigmoid"):
                other = "sigmoid" if each.name == "softmax" else "softmax"
                function = torch.sigmoid if other == "sigmoid" else lambda x: x.softmax(-1)
                tried = f"with a {other} of the router's logits in place of a {each.name}"
                yield variant(tried, {each: on_input(function)})


def stopped_weights(region: Region) -> Iterator[Variant]:
    """A variant of the gradient: the router learns nothing from the experts' outputs."""
    for topk in (each for each in region.block if each.name == "topk" and each.inputs):
        edits = {_weights(region.block, topk)[-1]: on_result(_on_nth, 0, Tensor.detach)}
        yield Variant(
            Kind.ROUTING, "with the gradient to the chosen experts' weights stopped", edits
        )


CAUSES = (_routers,)
