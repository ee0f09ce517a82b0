"""Variants that leave every value as it is, and change a gradient."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from parity_tests._report import Kind

from ..._locate import Region
from ..._runs import Operand
from ._variant import Variant, argument_name, arguments, changed, on_argument, on_input


def _mixed_slopes(right: float, call: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Keep the value. At a kink, mix the slopes of both sides, with a weight for the `right`."""
    step = 1e-15 * x.detach().abs() + 1e-200
    mixed = right * call(x + step, *args, **kwargs) + (1 - right) * call(x - step, *args, **kwargs)
    return call(x.detach().clone(), *args, **kwargs).detach() + (mixed - mixed.detach())


def _kinks(region: Region) -> Iterator[Variant]:
    slopes = {
        0.5: "the mean of the slopes on both sides",
        1.0: "the slope on the right",
        0.0: "the slope on the left",
    }
    for operation in region.find(".*relu|abs|clamp|clip|hard|maximum|minimum|l1_loss|threshold"):
        for right, slope in slopes.items():
            text = f"taking {slope} at the kink of {operation.name}"
            advice = "Some inputs lie exactly there."
            if right == 0.5:
                advice += " jnp.maximum and jnp.clip do so, but not jax.nn.relu."
            edits = {operation: functools.partial(_mixed_slopes, right)}
            yield Variant(Kind.GRADIENT, text, edits, advice=advice)


def _shared_maximum(call: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    result = call(x, *args, **kwargs)
    return type(result)((torch.amax(x, *args, **kwargs), result[1]))


def _special_cases(region: Region) -> Iterator[Variant]:
    for operation in region.find("embedding"):
        if (row := operation.options.get("padding_idx")) is not None:
            text = f"without padding_idx={row}, which gives that row no gradient,"
            yield Variant(Kind.GRADIENT, text, changed(operation, padding_idx=None))
    for operation in region.find("max"):
        text = "with the gradient shared among tied maxima"
        yield Variant(Kind.GRADIENT, text, {operation: _shared_maximum})


def _stop_gradients(region: Region) -> Iterator[Variant]:
    for operation in region.suspects:
        for place, x in arguments(operation):
            if isinstance(x, Operand) and x.value and x.value.uses_params:
                text = (
                    f"with the gradient to {argument_name(place)} of this {operation.name} stopped"
                )
                yield Variant(Kind.GRADIENT, text, {operation: on_argument(place, Tensor.detach)})
    for operation in region.detaches:
        text, advice = "without this detach", "JAX needs a stop_gradient for it."
        yield Variant(Kind.GRADIENT, text, {operation: on_input(Tensor.clone)}, advice=advice)


CAUSES = (_kinks, _special_cases, _stop_gradients)
