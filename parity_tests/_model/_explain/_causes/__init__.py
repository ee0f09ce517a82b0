"""The ways in which ports commonly differ, each as edits to PyTorch's run.

A variant is only a guess. It is run, and reported as the cause only if it is proven. To
teach the checker a new cause, add a function that yields variants to one of the `CAUSES`. Its edits
may raise on tensors that they do not fit. The function itself must not, so it has to skip a call
whose arguments it cannot read.
"""

from parity_tests._report import Kind

from ..._locate import Region
from . import (
    _attention,
    _experts,
    _gradients,
    _layers,
    _losses,
    _options,
    _positions,
    _resampling,
    _structure,
)
from ._variant import Variant, arguments, constants, on_result, rounding_advice


def forward_variants(region: Region) -> list[Variant]:
    """Return what may explain a forward difference, the most specific first."""
    topics = _options, _layers, _resampling, _attention, _positions, _experts, _losses, _structure
    variants = (each for topic in topics for cause in topic.CAUSES for each in cause(region))
    in_order = sorted(variants, key=lambda x: (x.layers > 0, x.adds_a_step))
    return [*in_order, *_layers.activation_modules(region)]


def eps_variants(region: Region) -> list[Variant]:
    """Return the other values of an eps, in a norm or in a sum that is written out."""
    variants = *_options.other_eps(region), *_structure.other_constants(region)
    return [variant for variant in variants if variant.kind is Kind.EPS]


def backward_variants(region: Region) -> list[Variant]:
    """Return what may explain a difference in the gradients alone."""
    causes = _experts.stopped_weights, *_gradients.CAUSES
    return [variant for cause in causes for variant in cause(region)]
