"""The twins of the clipping functions in `torch.nn.utils`."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

from optax_ext._core import (
    AxisName,
    Leaves,
    PyTree,
    Scalar,
    check_axis_name,
    float_leaves,
    norm,
    number,
    restore,
    stored,
    total,
    weak,
    widen,
)


def _stateless(clip: Callable[[Leaves], Leaves]) -> optax.GradientTransformationExtraArgs:
    def init(params: PyTree) -> optax.EmptyState:
        float_leaves("params", params)
        return optax.EmptyState()

    def update(grads: PyTree, state: Any, params: PyTree = None, **extra: Any) -> Any:
        return restore(clip([widen(g) for g in float_leaves("grads", grads)]), grads), state

    return optax.GradientTransformationExtraArgs(init, update)


def _p_norm(leaves: Leaves, p: Scalar, axis_name: AxisName) -> jax.Array:
    if isinstance(p, float) and p == 2:
        return norm(leaves, axis_name)
    peaks = [weak(jnp.max(jnp.abs(x), initial=0)) for x in leaves]
    largest = weak(jnp.max(stored(jnp.stack([weak(0.0), *peaks]))))
    check_axis_name(leaves, axis_name)
    if axis_name:
        largest = lax.pmax(largest, axis_name)
    if isinstance(p, float) and p == math.inf:
        return largest
    # In units of the largest entry no power overflows.
    unit = jnp.where((largest > 0) & (largest < math.inf), largest, 1.0)
    power = p if isinstance(p, float) else jnp.where(p < math.inf, p, 1.0)
    powers = total((jnp.sum(jnp.abs(x / unit) ** power) for x in leaves), axis_name)
    # A root of 0, or an infinite power, would make the derivative NaN.
    return largest * jnp.where(largest > 0, powers, 1.0) ** (1 / p)


def clip_grad_norm(
    max_norm: Scalar, *, norm_type: Scalar | str = 2.0, axis_name: AxisName = None
) -> optax.GradientTransformationExtraArgs:
    """`torch.nn.utils.clip_grad_norm_`, to put before an optimizer in `optax.chain`.

        g ← g·min(1, max_norm / (‖g‖ + 1e-6))

    A compiled step cannot raise, so in place of `error_if_nonfinite` use `optax.apply_if_finite`.

    Args:
        max_norm: The largest norm of the whole gradient.
        norm_type: The p of the norm: above 0, and possibly `math.inf` or "inf".
        axis_name: Under `shard_map`, the axes over which the gradients are sharded.

    >>> tx = clip_grad_norm(1.0, norm_type="inf")
    >>> [round(float(g), 5) for g in tx.update([-4.0, 1.0], optax.EmptyState())[0]]
    [-1.0, 0.25]
    """
    limit = number("max_norm", max_norm, "[0, inf]")
    infinite = isinstance(norm_type, str) and norm_type.lower() == "inf"
    p = math.inf if infinite else number("norm_type", norm_type, "(0, inf]")

    def clip(grads: Leaves) -> Leaves:
        size = _p_norm(grads, p, axis_name) + 1e-6
        # An infinite limit is never divided, which would make the derivative NaN.
        scale = jnp.where(size < limit, 1.0, jnp.minimum(limit, size) / size)
        return [scale * g for g in grads]

    return _stateless(clip)


def clip_grad_value(clip_value: Scalar) -> optax.GradientTransformationExtraArgs:
    """`torch.nn.utils.clip_grad_value_`, to put before an optimizer in `optax.chain`.

    Args:
        clip_value: The largest size of any entry of the gradient.

    >>> clip_grad_value(2.0).update(jnp.array([-4.0, 1.0]), optax.EmptyState())[0].tolist()
    [-2.0, 1.0]
    """
    limit = number("clip_value", clip_value, "[0, inf]")
    return _stateless(lambda grads: optax.tree.clip(grads, -limit, limit))
