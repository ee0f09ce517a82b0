"""The ways in which a port commonly differs, each as an edit to PyTorch's run.

A variant is only a guess. It is run, and named as the cause only if the twins come back. To
teach the checker a new cause, add a function that yields variants to one of these lists.
"""

import contextlib
from collections.abc import Callable, Iterable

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


def _gathered(
    causes: Iterable[Callable[[Scene], Iterable[Variant]]], scene: Scene
) -> list[Variant]:
    variants: list[Variant] = []
    for cause in causes:
        with contextlib.suppress(Exception):  # An operation may be called in a form it cannot read.
            variants.extend(cause(scene))
    return variants


def forward_variants(scene: Scene) -> list[Variant]:
    """Return what may explain a forward difference, the most specific first."""
    return sorted(_gathered(_FORWARD, scene), key=lambda variant: variant.layers > 0)


def eps_variants(scene: Scene) -> list[Variant]:
    """Return the other values of an eps, in a norm or written out."""
    variants = _gathered((_layers.other_eps, _structure.other_constants), scene)
    return [variant for variant in variants if variant.kind is Kind.EPS]


def backward_variants(scene: Scene) -> list[Variant]:
    """Return what may explain a difference in the gradients alone."""
    return _gathered(_gradients.CAUSES, scene)
