"""The twin of `torch.optim.Muon`."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.typing import DTypeLike

from optax_ext._core import (
    AxisName,
    Leaves,
    Mask,
    PyTree,
    Rule,
    Scalar,
    Step,
    Storage,
    batched,
    counter,
    ema,
    flag,
    integer,
    newton_schulz_in_bfloat16,
    number,
    optimizer,
    rate_adjustment,
    scheduled,
    sqrt,
)
from optax_ext.torch_optim._momentum import Momentum


class MuonState(NamedTuple):
    """The state of `muon`.

    Attributes:
        count: The steps taken.
        mu: The average of the gradients, PyTorch's `momentum_buffer`.
    """

    count: jax.Array  # type: ignore[assignment]
    mu: PyTree


def _narrow(x: jax.Array) -> jax.Array:
    """x rounded to bfloat16, by way of float32 as in PyTorch, and left in float32."""
    return lax.reduce_precision(x.astype(jnp.float32), exponent_bits=8, mantissa_bits=7)


def muon(
    learning_rate: optax.ScalarOrSchedule = 1e-3,
    *,
    weight_decay: optax.ScalarOrSchedule = 0.1,
    weight_decay_mask: Mask = None,
    mask: Mask = None,
    momentum: Momentum = 0.95,
    nesterov: bool = True,
    ns_coefficients: Sequence[Scalar] = (3.4445, -4.775, 2.0315),
    eps: Scalar = 1e-7,
    ns_steps: int = 5,
    adjust_lr_fn: str | None = None,
    state_dtype: DTypeLike | None = None,
    axis_name: AxisName = None,
    pack: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """`torch.optim.Muon`, for matrices only. Give the other leaves to `optax.partition`.

        m ← μm + (1−μ)g;   X = μm + (1−μ)g if nesterov else m;   X ← X / max(‖X‖, eps)
        ns_steps times:   X ← aX + (bXXᵀ + c(XXᵀ)²)X
        θ ← θ − γ·(sX + λθ)

    As in PyTorch, X is rounded to bfloat16 whatever the dtype of the parameters, and the rows of a
    matrix are its outputs. A Flax kernel is the transpose: use `optax_ext.in_layout`.

    Args:
        learning_rate: γ, a number or a schedule.
        weight_decay: λ, a number or a schedule.
        momentum: μ, a number or a schedule.
        nesterov: Look ahead.
        ns_coefficients: a, b and c.
        eps: The least that X is divided by.
        ns_steps: The number of iterations, below 100.
        adjust_lr_fn: "original", the default, for s = √max(1, rows/columns),
            "match_rms_adamw" for s = 0.2·√max(rows, columns), or PyTorch 2.14's
            "spectral_unclamped" for s = √(rows/columns).
        state_dtype: The dtype of m, or "8bit". By default float32, or float64 for float64
            parameters.
        axis_name: Under `shard_map`, pass () if each device has a model of its own. A shard of a
            leaf is refused, since the step needs all of it.
        weight_decay_mask, mask, pack: As for `adam`.

    >>> def labels(params):
    ...     return jax.tree.map(lambda p: "matrix" if p.ndim == 2 else "other", params)
    >>> tx = optax.partition({"matrix": muon(0.02), "other": optax.adam(3e-4)}, labels)
    >>> state = tx.init({"weight": jnp.ones((4, 3)), "bias": jnp.ones(4)})
    """
    momentum_at, nesterov = scheduled("momentum", momentum, "[0, 1]"), flag("nesterov", nesterov)
    if not isinstance(ns_coefficients, tuple | list) or len(ns_coefficients) != 3:
        raise ValueError(f"ns_coefficients must be three numbers, got {ns_coefficients!r}")
    coefficients = [number("ns_coefficients", x, "(-inf, inf)") for x in ns_coefficients]
    if not isinstance(ns_steps, jax.core.Tracer):
        ns_steps = integer("ns_steps", ns_steps, 0)
        number("ns_steps", ns_steps, "[0, 100)")
    adjustment = rate_adjustment("original" if adjust_lr_fn is None else adjust_lr_fn)
    eps, storage = number("eps", eps, "[0, inf)"), Storage.of(state_dtype)

    def init(params: PyTree) -> MuonState:
        for path, p in jax.tree.leaves_with_path(params):
            if p.ndim != 2:
                raise ValueError(
                    f"params{jax.tree_util.keystr(path)} has shape {p.shape}; muon takes only "
                    "matrices. Give it another optimizer with optax.partition."
                )
        return MuonState(counter(), storage.signed(params))

    def orthogonalized(_: str, matrix: jax.Array) -> Leaves:
        if not matrix.size:
            return [matrix]
        x = _narrow(matrix)
        x = x / _narrow(jnp.maximum(sqrt(jnp.sum(x * x)), eps))
        x = newton_schulz_in_bfloat16(x, [coefficients], ns_steps)
        return [adjustment(*matrix.shape) * x.astype(matrix.dtype)]

    def update(step: Step, state: MuonState) -> tuple[Leaves, MuonState]:
        decay = momentum_at(state.count)
        mu = ema(state.mu, step.grads, decay)
        matrices = [[x] for x in (ema(mu, step.grads, decay) if nesterov else mu)]
        directions = [x for (x,) in batched(orthogonalized, matrices, ["oi"] * len(mu))]
        return step.descend(step.decayed(directions)), state._replace(mu=mu)

    rule = Rule(init, update, per_leaf=True, axis_name=axis_name)
    return optimizer(rule, learning_rate, weight_decay, weight_decay_mask, mask, pack=pack)
