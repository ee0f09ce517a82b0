"""SOAP, whose step in a rotated basis defeats probes that follow each weight by itself."""

import jax
import numpy as np

from optax_ext import SOAPState
from parity_tests._report import Finding, Kind

from .._stepping import SIDES, Runners
from ._probes import Probes

_NUDGE = 1e-6  # A change of the gradients' scale that float32 can see too.
_FAR = 1e-3  # Well above what that does to a step, or what a QR in float32 does.


def rotates(runners: Runners) -> bool:
    """Whether either side keeps bases, under the names that SOAP's implementations give them."""
    nodes = jax.tree.leaves(runners.optax.state, lambda node: isinstance(node, SOAPState))
    states = [state for state in runners.torch.states if isinstance(state, dict)]
    in_torch = any(state.keys() & {"Q", "Q_0", "Q_1"} for state in states)
    return in_torch or any(isinstance(node, SOAPState) for node in nodes)


def single_weights(runners: Runners) -> Runners:
    """Return runners whose every axis has one entry. Nothing can be rotated, so SOAP is Adam."""
    single = runners.variant({name: (1,) * len(x) for name, x in runners.layout.shapes.items()})
    single.reset(ones := np.ones(len(single.layout.names)))
    for runner in single:  # A step shows its precision.
        runner.step(1, ones, lambda _: ones)
    return single


def bases(probes: Probes) -> list[Finding]:
    """Explain a difference that single weights do not have."""
    plain, nudged = probes("random"), probes("random", 1 + _NUDGE)
    shifts = np.array([probes.leaf_gaps(*each) for each in zip(plain, nudged, strict=True)])
    is_open, differs = shifts.max(0) > _FAR, probes.leaf_gaps(*plain) > _FAR
    found = []
    if (decided := differs & ~is_open).any():
        found += Kind.BASIS.found(
            f"the sides agree on single weights, but rotate {probes.names(decided)} differently. "
            "Compare shampoo_beta, precondition_frequency, max_precond_dim, merge_dims and "
            "precondition_1d.",
            leaves=probes.layout.confined_to(decided),
        )
    if is_open.any():
        found += Kind.ROUNDING.found(
            f"rounding chooses the basis of {probes.names(is_open)}, as where a matrix is not "
            f"square: {SIDES[shifts.max(1).argmax()]}'s own steps change by {shifts.max():.0%} if "
            f"the gradients change by {_NUDGE:g}. No other code can follow such a run. Compare "
            "square leaves, or go on from one state with optax_ext.interop.",
            leaves=probes.layout.confined_to(is_open),
        )
    return found or Kind.UNKNOWN.found(
        "the sides agree on single weights, and closely on random gradients. Gradients of low "
        "rank, or nearly so, leave part of a basis to rounding."
    )
