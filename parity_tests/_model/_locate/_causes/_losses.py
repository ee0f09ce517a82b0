"""Variants of the loss: smoothing, what the mean counts, and which labels go with which logits."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from parity_tests._report import Kind

from ..._record import Edit, by_name, map_tensors, replaced, tensors_in
from ._variant import Region, Variant, constants, on_argument, on_input, on_result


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
            text = f"label smoothing is {in_torch:g} in PyTorch, and {amount:g} in JAX"
            yield text, {"label_smoothing": amount}
    if options.get("ignore_index", -1) >= 0:
        text = f"JAX counts the label {options['ignore_index']}, which PyTorch ignores as padding"
        yield text, {"ignore_index": -100}
    for name in ("weight", "pos_weight"):
        if options.get(name) is not None:
            yield f"JAX leaves out PyTorch's {name} for each class", {name: None}


def _options(region: Region) -> Iterator[Variant]:
    for operation in region.find(".*(_loss|cross_entropy|kl_div)"):
        options = operation.options
        in_torch = options.get("reduction", "mean")
        reductions = {"": ""}
        if in_torch != "none":
            reductions["mean"] = (
                "JAX's mean counts every position, padding included, and PyTorch's does not"
                if in_torch == "mean" and "ignore_index" in options
                else "JAX takes the mean of all terms, and PyTorch does not"
            )
            reductions["sum"] = f"JAX sums the terms, and PyTorch takes their {in_torch}"
            reductions["rows"] = "JAX sums over the features, and PyTorch takes their mean"
            if options.get("weight") is not None:
                del reductions["mean"]
                reductions["counted"] = "JAX divides by the number of labels, not by their weights"
        both = itertools.product(reductions.items(), _option_changes(region, options))
        for (how, one), (other, changes) in list(both)[1:]:  # The first changes nothing.
            edit: Edit = functools.partial(_reduced, changes, how, operation.function)
            text = "; ".join(filter(None, (other, one)))
            yield Variant(Kind.LOSS, f"{text}.", {operation: edit}, layers=1)
        for factor in (0.5, 2):
            hint = ", as optax.l2_loss is" if factor == 0.5 and "mse" in operation.name else ""
            text = f"JAX's is {factor:g} times PyTorch's{hint}."
            yield Variant(Kind.LOSS, text, {operation: on_result(torch.mul, factor)}, layers=1)
        text = "JAX applies a softmax before a loss that expects logits."
        yield Variant(Kind.LOSS, text, {operation: on_argument(0, Tensor.softmax, 1)}, layers=1)


def _denominator(region: Region) -> Iterator[Variant]:
    """A masked mean that is written out, as `(terms * mask).sum() / mask.sum()`."""
    for operation in region.upstream:
        if operation.name == "sum" and any(constants(operation)):
            edit = on_argument(0, torch.ones_like)
            text = "JAX's mean counts every position, padding included, and PyTorch's does not."
            yield Variant(Kind.LOSS, text, {operation: edit}, layers=1)
            products = [each for each in region.find("mul") if any(constants(each))]
            unmasked = {x: on_argument(next(constants(x))[0], torch.ones_like) for x in products}
            text = "JAX does not mask the padding."
            yield Variant(Kind.LOSS, text, {operation: edit, **unmasked}, layers=1)


def _label_shift(region: Region) -> Iterator[Variant]:
    later, earlier = slice(1, None), slice(None, -1)
    slices = {x: tensors_in(x.args[1], slice) for x in region.find("getitem", upstream=True)}
    labels = [x for x in slices if later in slices[x] and not x.outputs[0].uses_params]
    logits = [x for x in slices if earlier in slices[x]]

    def unshifted(index: Any) -> Any:
        return map_tensors(lambda x: earlier if x == later else x, index, slice)

    text = "JAX does not shift the labels, so each position predicts its own token."
    if labels:
        yield Variant(Kind.LOSS, text, dict.fromkeys(labels, on_argument(1, unshifted)), layers=1)
        edits = dict.fromkeys(labels + logits, on_input(Tensor.clone))
        yield Variant(Kind.LOSS, text, edits, layers=1)


CAUSES = (_options, _denominator, _label_shift)
