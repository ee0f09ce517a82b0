"""Variants of the loss: smoothing, what the mean counts, and which labels go with which logits."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from parity_tests._calls import map_instances
from parity_tests._report import Kind

from ..._locate import Region
from ..._runs import Edit, Operand, Operation, by_name, replaced
from ..._torch import tensors_in
from ._variant import Variant, constants, on_argument, on_input, on_result

_COUNTS_PADDING = "with a mean that counts every position, padding included,"
_MAX_BROADCAST = 4096


def _reduced(changes: Any, how: str, function: Any, call: Any, *args: Any, **kwargs: Any) -> Any:
    """Call a loss with some options changed, and reduce its terms as `how` says, if it says."""
    if how:
        changes = changes | {"reduction": "none"}
    options = by_name(function, args, kwargs)
    args, kwargs = replaced(function, args, kwargs, **changes)
    terms = call(*args, **kwargs)
    if how == "rows":
        return terms.flatten(1).sum(1).mean()
    if how == "counted":
        return terms.sum() / (options["target"] != options["ignore_index"]).sum()
    return getattr(terms, how)() if how else terms


def _option_changes(
    region: Region, options: dict[str, Any]
) -> Iterator[tuple[str, dict[str, Any]]]:
    yield "", {}
    if (in_torch := options.get("label_smoothing")) is not None:
        for amount in region.alternatives(in_torch, 0, 0.3, 0, 0.1):
            text = f"with label_smoothing={amount:g} in place of {in_torch:g}"
            yield text, {"label_smoothing": amount}
    if options.get("ignore_index", -1) >= 0:
        text = f"counting the label {options['ignore_index']}, which it ignores as padding,"
        yield text, {"ignore_index": -100}
    for name in ("weight", "pos_weight"):
        if options.get(name) is not None:
            yield f"without its {name} for each class", {name: None}


def _options(region: Region) -> Iterator[Variant]:
    for operation in region.find(".*(_loss|cross_entropy|kl_div)"):
        options = operation.options
        in_torch = options.get("reduction", "mean")
        reductions = {"": ""}
        if in_torch != "none":
            reductions["mean"] = (
                _COUNTS_PADDING
                if in_torch == "mean" and "ignore_index" in options
                else "taking the mean of all terms"
            )
            reductions["sum"] = f"with the sum of the terms in place of their {in_torch}"
            reductions["rows"] = "with the sum over the features in place of their mean"
            if options.get("weight") is not None:
                del reductions["mean"]
                reductions["counted"] = "dividing by the number of labels, not by their weights,"
        both = itertools.product(reductions.items(), _option_changes(region, options))
        for (how, one), (other, changes) in list(both)[1:]:  # The first changes nothing.
            edit: Edit = functools.partial(_reduced, changes, how, operation.function)
            text = " and ".join(filter(None, (other, one)))
            yield Variant(Kind.LOSS, text, {operation: edit}, layers=1)
        for factor in (0.5, 2):
            advice = (
                "optax.l2_loss has that factor."
                if factor == 0.5 and "mse" in operation.name
                else ""
            )
            edits = {operation: on_result(torch.mul, factor)}
            yield Variant(Kind.LOSS, f"with this loss times {factor:g}", edits, 1, advice)
        text = "with a softmax before this loss, which expects logits,"
        yield Variant(Kind.LOSS, text, {operation: on_argument(0, Tensor.softmax, 1)}, layers=1)


def _padding(region: Region) -> Iterator[Variant]:
    """A masked mean that is written out, as `(terms * mask).sum() / mask.sum()`."""
    uses: dict[Any, dict[Operation, Edit]] = {}  # By the mask, however it has been reshaped.
    for operation in region.suspects + region.upstream:
        for place, x in constants(operation):
            if x.numel() > 1 and not x.is_complex() and x.unique().tolist() == [0, 1]:
                edits = {operation: on_argument(place, torch.ones_like)}
                if operation.name == "sum":
                    yield Variant(Kind.LOSS, _COUNTS_PADDING, edits, layers=1)
                uses.setdefault(x.flatten().bool().numpy(force=True).tobytes(), {}).update(edits)
    if not any(each.applies_weights for each in region.suspects):
        for edits in uses.values():
            yield Variant(Kind.LOSS, "with the padding counted, and not masked out,", edits, 1)


def _outer(call: Any, a: Tensor, b: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    return call(*torch.broadcast_tensors(a.reshape(-1, 1), b.reshape(-1)), *args, **kwargs)


def _elementwise(call: Any, a: Tensor, b: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    return call(a, b.reshape(a.shape), *args, **kwargs)


def _broadcasts(region: Region) -> Iterator[Variant]:
    """One side combines a column with a row, and gets a matrix where the other gets a vector."""
    for operation in region.find("[ir]?(add|sub|mul|div|truediv)$|.*_loss|binary_cross_entropy"):
        shapes = [x.shape for x in operation.args[:2] if isinstance(x, Operand)]
        sizes = {n for shape in shapes for n in (max(shape, default=1), math.prod(shape))}
        if len(shapes) < 2 or len(sizes) > 1 or not 1 < (n := sizes.pop()) <= _MAX_BROADCAST:
            continue
        if math.prod(torch.broadcast_shapes(*shapes)) == n:
            text = f"with the arguments broadcast to ({n}, {n})"
            advice = f"In JAX, give both the same shape: ({n}, 1) and ({n},) make a matrix."
            yield Variant(Kind.BROADCAST, text, {operation: _outer}, 1, advice)
        else:
            text = f"without broadcasting {shapes[0]} and {shapes[1]} to a matrix"
            yield Variant(Kind.BROADCAST, text, {operation: _elementwise}, layers=1)


def _label_shift(region: Region) -> Iterator[Variant]:
    later, earlier = slice(1, None), slice(None, -1)
    slices = {x: tensors_in(x.args[1], slice) for x in region.find("getitem", upstream=True)}
    labels = [x for x in slices if later in slices[x] and not x.outputs[0].uses_params]
    logits = [x for x in slices if earlier in slices[x]]

    def unshifted(index: Any) -> Any:
        return map_instances(lambda x: earlier if x == later else x, index, slice)

    text = "without shifting the labels, so that each position predicts its own token,"
    if labels:
        yield Variant(Kind.LOSS, text, dict.fromkeys(labels, on_argument(1, unshifted)), layers=1)
        edits = dict.fromkeys(labels + logits, on_input(Tensor.clone))
        yield Variant(Kind.LOSS, text, edits, layers=1)


CAUSES = (_options, _padding, _broadcasts, _label_shift)
