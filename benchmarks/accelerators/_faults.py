"""For each check, a transformation with the fault that it looks for. The check must fail on it."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from benchmarks._optimizers import Match

_SGD = optax.sgd(0.1, momentum=0.9)


def _planted(fault: Callable[[jax.Array], jax.Array]) -> Match:
    return Match(optax.chain(_SGD, optax.stateless_with_tree_map(lambda u, _: fault(u))), _SGD, "")


def _printing(u: jax.Array) -> jax.Array:
    jax.debug.print("{}", u.sum())
    return u


# Its state starts in bfloat16 and comes back in float32, too wide for the donated buffer.
_DRIFTING = optax.GradientTransformation(
    lambda params: _SGD.init(optax.tree.cast(params, jnp.bfloat16)), _SGD.update
)
_SPLIT = _planted(lambda u: jax.lax.optimization_barrier(jnp.sin(u).astype(jnp.bfloat16)) * u.sum())

# For the checks of 8-bit state: it holds every leaf in float32 at once, and sends each whole.
WHOLE_COPY = optax.stateless(
    lambda updates, _: jax.lax.optimization_barrier([jnp.flip(u) for u in updates])
)

FAULTS = {
    "undonated": Match(_DRIFTING, _SGD, ""),
    "host calls": _planted(_printing),
    "temporaries": _SPLIT,
    "lost roundings": _planted(lambda u: u.astype(jnp.bfloat16).astype(u.dtype)),
    "fusions": _SPLIT,
    "exchange": _planted(lambda u: u + jnp.flip(u)),
}
