"""The optimizers that are measured, each beside its counterpart in stock Optax."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import numpy as np
import optax

import optax_ext
from benchmarks.optimizer_table import ADAMW, TABLE, Bounds, Row

PyTree = Any


@dataclass(frozen=True)
class Match:
    """One of our optimizers and its peer, with the same options wherever both have them."""

    ours: optax.GradientTransformation
    stock: optax.GradientTransformation
    stock_name: str
    ratio: float | None = None  # The target: our step time over the peer's, at most.
    traffic: int | None = None  # The fewest bytes that a step can move, per float32 parameter.
    dtype: str = "float32"
    matrices_only: bool = False
    bounds: Bounds = field(default_factory=Bounds)
    reference: Callable[[Any], Any] | None = None  # Builds the same optimizer in torch_ref.
    with_options: Any = None  # Builds ours again, with more options. A wrapper has none.


def step(tx: optax.GradientTransformation, params: PyTree, state: Any, grads: PyTree) -> Any:
    """One update, applied. Results are in the order of the arguments whose buffers they take."""
    updates, state = tx.update(grads, state, params)
    return optax.apply_updates(params, updates), state


def jit_step(tx: optax.GradientTransformation, **options: Any) -> Any:
    """`step` under jit, with parameters and state donated. No trace is shared between calls."""
    return jax.jit(partial(step, tx), donate_argnums=(0, 1), **options)


def _with_model(tx: optax.GradientTransformationExtraArgs) -> optax.GradientTransformation:
    """Give SAM a stand-in for a model, which the compiler cannot fuse into the update."""

    def grad_fn(point: PyTree, *_: Any) -> PyTree:
        return jax.lax.optimization_barrier(point)

    return optax.GradientTransformation(tx.init, partial(tx.update, grad_fn=grad_fn))


def _match(row: Row) -> Match:
    peer = row.peer

    def reference(params: Any) -> Any:
        return row.torch_class(params, lr=peer.rate, **peer.options)

    return Match(
        row.factory(peer.rate, **peer.options),
        peer.tx,
        peer.name,
        peer.ratio,
        peer.traffic,
        matrices_only=row.matrices_only,
        bounds=row.bounds,
        with_options=partial(row.factory, peer.rate, **peer.options),
        reference=None if row.is_twin else reference,
    )


def _sliced(prodigy: Row) -> Row:
    # Every eleventh float still touches every cache line of the gradients and parameters.
    peer = replace(prodigy.peer, ratio=0.7, traffic=37, options={"slice_p": 11})
    reason = (
        "As for prodigy. Its flat slices are replicated, so every eleventh entry travels. "
        "A TPU stores a matrix in tiles, and must copy it into row-major order to slice it."
    )
    bounds = replace(prodigy.bounds, tpu_temporaries=1.5, exchange=0.1, reason=reason)
    return replace(prodigy, peer=peer, bounds=bounds)


_ASCENT = optax.chain(optax.contrib.normalize(), optax.sgd(0.05))

MATCHES = {
    **{name: _match(row) for name, row in TABLE.items() if not row.is_twin},
    "prodigy_slice_11": _match(_sliced(TABLE["prodigy"])),
    # The wrappers are compiled but not timed. Their cost is the model's and the base's.
    "sam": Match(
        _with_model(optax_ext.sam(ADAMW)),
        _with_model(optax.contrib.sam(ADAMW, _ASCENT, opaque_mode=True)),
        "contrib.sam",
        bounds=Bounds(temporaries=2.05, reason="The second point is a copy of both matrices."),
    ),
    "master_weights": Match(optax_ext.master_weights(ADAMW), ADAMW, "adamw", dtype="bfloat16"),
    # Stock AdamW's state has the parameters' dtype, so all three arrays are rounded at random.
    "stochastic_rounding": Match(
        optax_ext.stochastic_rounding(ADAMW, np.zeros(2, np.uint32)),
        ADAMW,
        "adamw",
        dtype="bfloat16",
        bounds=Bounds(
            gpu_fusions=4,
            tpu_fusions=5,
            reason="Each shape of matrix has a vector of row offsets for its noise. On a GPU "
            "each word of the next key has a kernel. A TPU stores bfloat16 state in a second pass "
            "over each leaf, as it does whenever that state is computed in float32.",
        ),
    ),
    **{name: _match(row) for name, row in TABLE.items() if row.is_twin},
}
