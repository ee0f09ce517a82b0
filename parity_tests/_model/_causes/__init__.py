"""The ways in which a port commonly differs, each as an edit to PyTorch's run.

A variant is only a guess. It is run, and named as the cause only if the twins come back. To
teach the checker a new cause, add a function that yields variants to one of these lists.
"""

from collections.abc import Iterator

from parity_tests._report import Kind

from . import _attention, _gradients, _layers, _losses, _positions, _structure
from ._variant import Scene, Variant

__all__ = ["Scene", "Variant", "backward_variants", "eps_variants", "forward_variants"]

_FORWARD = (
    *_layers.CAUSES,
    *_attention.CAUSES,
    *_positions.CAUSES,
    *_losses.CAUSES,
    *_structure.CAUSES,
)


def forward_variants(scene: Scene) -> list[Variant]:
    """Return what may explain a forward difference, the most specific first."""
    variants = (variant for cause in _FORWARD for variant in cause(scene))
    return sorted(variants, key=lambda variant: variant.layers > 0)


def eps_variants(scene: Scene) -> list[Variant]:
    """Return the other values of an eps, in a norm or written out."""
    variants = (*_layers.other_eps(scene), *_structure.other_constants(scene))
    return [variant for variant in variants if variant.kind is Kind.EPS]


def backward_variants(scene: Scene) -> Iterator[Variant]:
    """Yield what may explain a difference in the gradients alone."""
    for cause in _gradients.CAUSES:
        yield from cause(scene)
