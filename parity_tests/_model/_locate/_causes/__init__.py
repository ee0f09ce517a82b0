"""The ways in which ports commonly differ, each as edits to PyTorch's run.

A variant is only a guess. It is run, and reported as the cause only if it restores the matches. To
teach the checker a new cause, add a function that yields variants to one of the `CAUSES`. Its edits
may raise on tensors that they do not fit. The function itself must not, so it has to skip a call
whose arguments it cannot read.
"""

from parity_tests._report import Kind

from . import _attention, _gradients, _layers, _losses, _options, _positions, _structure
from ._variant import Region, Variant


def forward_variants(region: Region) -> list[Variant]:
    """Return what may explain a forward difference, the most specific first."""
    topics = _options, _layers, _attention, _positions, _losses, _structure
    variants = (each for topic in topics for cause in topic.CAUSES for each in cause(region))
    return sorted(variants, key=lambda variant: variant.layers > 0)


def eps_variants(region: Region) -> list[Variant]:
    """Return the other values of an eps, in a norm or in a sum that is written out."""
    variants = *_options.other_eps(region), *_structure.other_constants(region)
    return [variant for variant in variants if variant.kind is Kind.EPS]


def backward_variants(region: Region) -> list[Variant]:
    """Return what may explain a difference in the gradients alone."""
    return [variant for cause in _gradients.CAUSES for variant in cause(region)]
