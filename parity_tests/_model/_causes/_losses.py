"""Variants of the loss: smoothing, what the mean counts, and which labels go with which logits."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from parity_tests._report import Kind

from .._torch_tape import Edit, Operation, named, replaced
from ._variant import Scene, Variant, constants, on_argument, on_input, on_result

_LOSSES = (
    "cross_entropy",
    "nll_loss",
    "mse_loss",
    "l1_loss",
    "smooth_l1",
    "huber",
    "kl_div",
    "binary_cross_entropy",
)


def _reduced(
    operation: Operation, changes: Any, how: str, call: Any, *args: Any, **kwargs: Any
) -> Any:
    if how:
        changes = changes | {"reduction": "none"}
    target = named(operation.function, args, kwargs)["target"]
    args, kwargs = replaced(operation.function, args, kwargs, **changes)
    terms = call(*args, **kwargs)
    if how == "rows":
        return terms.flatten(1).sum(1).mean()
    if how == "counted":
        ignored = named(operation.function, args, kwargs)["ignore_index"]
        return terms.sum() / (target != ignored).sum()
    return getattr(terms, how)() if how else terms


def _option_changes(scene: Scene, options: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    yield "", {}
    if (ours := options.get("label_smoothing")) is not None:
        for amount in scene.others(ours, 0, 0.3, 0, 0.1):
            text = f"label smoothing is {ours:g} in PyTorch, and {amount:g} in JAX"
            yield text, {"label_smoothing": amount}
    if options.get("ignore_index", -1) >= 0:
        text = f"JAX counts the label {options['ignore_index']}, which PyTorch ignores as padding"
        yield text, {"ignore_index": -100}
    for name in ("weight", "pos_weight"):
        if options.get(name) is not None:
            yield f"JAX leaves out PyTorch's {name} for each class", {name: None}


def _options(scene: Scene) -> Iterator[Variant]:
    for operation in scene.among(*_LOSSES):
        options = operation.options
        ours = options.get("reduction", "mean")
        reductions = {"": ""}
        if ours != "none":
            reductions["mean"] = (
                "JAX's mean counts every position, padding included, and PyTorch's does not"
                if ours == "mean" and "ignore_index" in options
                else "JAX takes the mean of all terms, and PyTorch does not"
            )
            reductions["sum"] = f"JAX sums the terms, and PyTorch takes their {ours}"
            reductions["rows"] = "JAX sums over the features, and PyTorch takes their mean"
            if options.get("weight") is not None:
                del reductions["mean"]
                reductions["counted"] = "JAX divides by the number of labels, not by their weights"
        both = itertools.product(reductions.items(), _option_changes(scene, options))
        for (how, one), (other, changes) in list(both)[1:]:
            edit: Edit = functools.partial(_reduced, operation, changes, how)
            text = "; ".join(filter(None, (other, one)))
            yield Variant(Kind.LOSS, f"{text}.", {operation: edit}, layers=1)
        for factor, hint in ((0.5, ", as optax.l2_loss is"), (2, "")):
            text = f"JAX's is {factor:g} times PyTorch's{hint * ('mse' in operation.name)}."
            edit = on_result(functools.partial(torch.mul, other=factor))
            yield Variant(Kind.LOSS, text, {operation: edit}, layers=1)
        for name, function in (("softmax", Tensor.softmax), ("sigmoid", lambda x, _: x.sigmoid())):
            edit = on_argument(0, lambda x, f=function: f(x, 1))  # type: ignore[misc]
            text = f"JAX applies a {name} before a loss that expects logits."
            yield Variant(Kind.LOSS, text, {operation: edit}, layers=1)


def _denominator(scene: Scene) -> Iterator[Variant]:
    """A mean that is written out as a sum over a count."""
    for operation in scene.sources:
        if (
            operation.name == "sum"
            and not operation.outputs[0].depends
            and any(constants(operation))
        ):
            edit = on_argument(0, torch.ones_like)
            text = "JAX's mean counts every position, padding included, and PyTorch's does not."
            yield Variant(Kind.LOSS, text, {operation: edit}, layers=1)
            products = [each for each in scene.among("mul") if any(constants(each))]
            unmasked = {x: on_argument(next(constants(x))[0], torch.ones_like) for x in products}
            text = "JAX does not mask the padding."
            yield Variant(Kind.LOSS, text, {operation: edit, **unmasked}, layers=1)


def _has_slice(operation: Operation, wanted: slice) -> bool:
    index = operation.args[1]
    parts = index if isinstance(index, tuple) else (index,)
    return any(isinstance(part, slice) and part == wanted for part in parts)


def _as_inputs(index: Any) -> Any:
    if isinstance(index, tuple):
        return tuple(map(_as_inputs, index))
    return slice(None, -1) if isinstance(index, slice) and index == slice(1, None) else index


def _shift(scene: Scene) -> Iterator[Variant]:
    cuts = list(scene.among("getitem", sources=True))
    labels = [x for x in cuts if _has_slice(x, slice(1, None)) and not x.outputs[0].depends]
    logits = [x for x in cuts if _has_slice(x, slice(None, -1))]
    text = "JAX does not shift the labels, so each position predicts its own token."
    if labels:
        yield Variant(Kind.LOSS, text, dict.fromkeys(labels, on_argument(1, _as_inputs)), layers=1)
        yield Variant(
            Kind.LOSS, text, dict.fromkeys(labels + logits, on_input(lambda x: x)), layers=1
        )


CAUSES = (_options, _denominator, _shift)
