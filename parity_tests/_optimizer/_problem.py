"""The built-in problem: a noisy quadratic bowl over leaves that are easy to get wrong."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

Arrays = dict[str, np.ndarray]
Gradients = Callable[[Arrays, int], Mapping[str, Any]]

LEAVES: dict[str, tuple[int, ...]] = {
    "tall": (24, 17),
    "wide": (16, 21),
    "square": (16, 16),
    "conv": (17, 2, 1, 17),  # Four axes, and a tie for the largest.
    "bias": (7,),
    "scalar": (),
    "zero": (5, 3),
    "tiny": (3, 4),
}
# These replace their namesakes if there is 8-bit state, so that some leaves are quantised. A block
# of 256 entries then spans rows, and "tiny" reaches the least scale that torchao gives a block.
LARGE_LEAVES = {"tall": (80, 64), "tiny": (128, 32)}
_TINY_GRADIENT = 1e-7


def starting_point(leaves: Mapping[str, Any], rng: np.random.Generator) -> Arrays:
    """Return float64 values for `leaves`, each of which is a shape (a tuple) or an array."""
    if not isinstance(leaves, Mapping) or not leaves:
        raise ValueError(f"leaves must map at least one name to a shape or array, got {leaves!r}")
    start = {}
    for name, leaf in leaves.items():
        if not isinstance(name, str):
            raise TypeError(f"the names of leaves must be strings, got {name!r}")
        if isinstance(leaf, tuple):
            value = np.zeros(leaf) if "zero" in name else rng.normal(0, 0.3, leaf)
        elif isinstance(leaf, list) or np.iscomplexobj(leaf):
            raise TypeError(f"leaf {name!r} must be a shape (a tuple) or a real array")
        else:
            value = np.array(leaf, np.float64)
        if not value.size:
            raise ValueError(f"leaf {name!r} is empty: its shape is {value.shape}")
        start[name] = value
    return start


def axis_scales(shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """Return sizes in (0, 1] that vary along every axis, so that a mix-up of axes shows."""
    scales = np.ones(shape)
    for index in np.indices(shape, sparse=True):
        scales *= 10 ** rng.uniform(-1.5 / len(shape), 0, index.shape)
    return scales


def away_from_zero(rng: np.random.Generator, size: int) -> np.ndarray:
    """Return numbers of either sign whose magnitudes are between 0.5 and 1.5."""
    uniform = rng.uniform(-1, 1, size)
    return uniform + np.copysign(0.5, uniform)


def bowl(start: Arrays, rng: np.random.Generator) -> Gradients:
    """Return gradients that depend on the parameters, with a stand-in for minibatch noise."""
    terms = {
        name: (
            axis_scales(value.shape, rng) * (_TINY_GRADIENT if "tiny" in name else 1),
            rng.normal(0, 0.5, value.shape),
            rng.uniform(0.3, 3, value.shape),
            rng.uniform(0, 2 * np.pi, value.shape),
        )
        for name, value in start.items()
    }

    def gradients(params: Arrays, step: int) -> Arrays:
        return {
            name: scale * (params[name] - target + 0.5 * np.sin(frequency * step + phase))
            for name, (scale, target, frequency, phase) in terms.items()
        }

    return gradients
