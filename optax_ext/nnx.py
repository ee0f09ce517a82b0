"""Helpers for Flax NNX modules."""

from collections.abc import Callable
from typing import Any

from _optax_ext_common import require
from optax_ext._core import AxisName, Mask, Scalar
from optax_ext._sam import ascent

require("optax_ext.nnx", "flax")

from flax import nnx

__all__ = ["sam_value_and_grad"]


def sam_value_and_grad(
    loss_fn: Callable[..., Any],
    *,
    rho: Scalar = 0.05,
    adaptive: bool = False,
    mask: Mask = None,
    has_aux: bool = False,
    wrt: nnx.filterlib.Filter = nnx.Param,
    axis_name: AxisName = None,
) -> Callable[..., tuple[Any, nnx.State]]:
    """`nnx.value_and_grad` with SAM's gradient, to be given to an ordinary `nnx.Optimizer`.

    The second pass runs on a copy of the model and of the other arguments as they were before the
    first. So dropout draws the same mask twice, and BatchNorm and the random streams advance once.

    Args:
        loss_fn: Called as `loss_fn(model, *args, **kwargs)`.
        rho: As in `optax_ext.sam`.
        adaptive: As in `optax_ext.sam`.
        mask: As in `optax_ext.sam`, over `nnx.state(model, wrt)`.
        has_aux: Whether `loss_fn` returns (loss, aux).
        wrt: The variables to differentiate, as given to `nnx.Optimizer`.
        axis_name: As in `optax_ext.sam`.

    >>> model = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
    >>> loss, grads = sam_value_and_grad(lambda m: (m.kernel[...] ** 2).sum())(model)
    >>> grads["kernel"].shape
    (2, 1)
    """
    ascend = ascent(rho, adaptive, mask, axis_name)
    value_and_grad = nnx.value_and_grad(
        lambda model, args, kwargs: loss_fn(model, *args, **kwargs),
        argnums=nnx.DiffState(0, wrt),
        has_aux=has_aux,
    )

    def both_passes(model: nnx.Module, *args: Any, **kwargs: Any) -> tuple[Any, nnx.State]:
        twin, twin_args, twin_kwargs = nnx.clone((model, args, kwargs))
        value, grads = value_and_grad(model, args, kwargs)
        nnx.update(twin, ascend(grads, nnx.state(twin, wrt)))
        return value, value_and_grad(twin, twin_args, twin_kwargs)[1]

    return both_passes
