"""The optimizers that are measured, each beside its counterpart in stock Optax."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import optax

import optax_ext
from optax_ext import torch_optim

PyTree = Any
RATE = 1e-4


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


def _own() -> dict[str, Match]:
    adamw = optax.adamw(RATE, weight_decay=0.01)
    clipped = optax.chain(optax.clip_by_global_norm(1.0), adamw), "clip_by_global_norm + adamw"
    prodigy = optax.contrib.prodigy(1.0), "contrib.prodigy"
    adafactor = optax.chain(
        optax.scale_by_factored_rms(min_dim_size_to_factor=16),
        optax.ema(0.9, debias=False, accumulator_dtype="bfloat16"),
        optax.scale(-RATE),
    )
    ascent = optax.chain(optax.contrib.normalize(), optax.sgd(0.05))
    return {
        "lion": Match(
            optax_ext.lion(RATE, weight_decay=0.01),
            optax.lion(RATE, weight_decay=0.01),
            "lion",
            0.6,
            20,
        ),
        "adafactor_bv": Match(
            optax_ext.adafactor_bv(RATE), adafactor, "scale_by_factored_rms + ema + scale", 0.6, 20
        ),
        "prodigy": Match(optax_ext.prodigy(), *prodigy, 0.9, 48),
        # Every eleventh float still touches every cache line of the gradients and parameters.
        "prodigy_slice_11": Match(optax_ext.prodigy(slice_p=11), *prodigy, 0.7, 37),
        "sophia": Match(optax_ext.sophia(RATE), adamw, "adamw", 1.0, 24),
        "sophia_g": Match(optax_ext.sophia_g(RATE), adamw, "adamw", 1.0, 24),
        "xadam": Match(optax_ext.xadam(RATE), *clipped, 1.0, 32),
        "adamw_scale": Match(optax_ext.adamw_scale(RATE), *clipped, 1.0, 32),
        # The wrappers are compiled but not timed. Their cost is the model's and the base's.
        "sam": Match(
            _with_model(optax_ext.sam(adamw)),
            _with_model(optax.contrib.sam(adamw, ascent, opaque_mode=True)),
            "contrib.sam",
        ),
        "master_weights": Match(optax_ext.master_weights(adamw), adamw, "adamw", dtype="bfloat16"),
    }


def _twins() -> dict[str, Match]:
    def twin(name: str, traffic: int, **options: float) -> Match:
        ours, stock = (getattr(module, name)(RATE, **options) for module in (torch_optim, optax))
        return Match(ours, stock, name, 1.1, traffic)

    muon = torch_optim.muon(RATE, weight_decay=0.1), optax.contrib.muon(RATE, weight_decay=0.1)
    return {
        "torch_optim.sgd": twin("sgd", 20, momentum=0.9),
        "torch_optim.adam": twin("adam", 28),
        "torch_optim.adamw": twin("adamw", 28, weight_decay=0.01),
        "torch_optim.adamax": twin("adamax", 28),
        "torch_optim.nadam": twin("nadam", 28),
        "torch_optim.radam": twin("radam", 28),
        "torch_optim.rmsprop": twin("rmsprop", 20),
        "torch_optim.adagrad": twin("adagrad", 20),
        "torch_optim.adadelta": twin("adadelta", 28),
        # Gradients are read for the statistics, the update's norm and the step; parameters for
        # their norm and the step.
        "torch_optim.adafactor": twin("adafactor", 24),
        # Bound by arithmetic, so it has no floor.
        "torch_optim.muon": Match(*muon, "contrib.muon", 1.1, matrices_only=True),
    }


MATCHES = _own() | _twins()
