"""AdamWScale: PyTorch's AdamW, slowed down by the norm of the parameters."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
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
    adam_step,
    counter,
    flag,
    norm,
    number,
    optimizer,
    scalar,
    weak,
)


class AdamWScaleState(NamedTuple):
    """The state of `adamw_scale`.

    Attributes:
        count: The steps taken.
        mu: The average of the gradients.
        nu: The average of the squared gradients.
        nu_max: The largest `nu` so far, or None without `amsgrad`.
        factor: What multiplied the learning rate in the last step.
    """

    count: jax.Array  # type: ignore[assignment]
    mu: PyTree
    nu: PyTree
    nu_max: PyTree | None
    factor: jax.Array


def adamw_scale(
    learning_rate: optax.ScalarOrSchedule = 1e-3,
    *,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    weight_decay: optax.ScalarOrSchedule = 0.01,
    weight_decay_mask: Mask = None,
    mask: Mask = None,
    amsgrad: bool = False,
    maximize: bool = False,
    scale_lr: bool = True,
    compound: bool = False,
    state_dtype: DTypeLike | None = None,
    axis_name: AxisName = None,
    pack: bool = False,
    rounding: str = "stochastic",
) -> optax.GradientTransformationExtraArgs:
    """PyTorch's AdamW, with its learning rate multiplied by min(1, 1/‖θ‖).

    The norm covers the whole tree, so `optax.partition` gives each group its own.

    Args:
        learning_rate: A number or a schedule.
        b1: The decay of the first moment.
        b2: The decay of the second moment.
        eps: Added to the root.
        weight_decay: A number or a schedule. It is decoupled, and scaled like the step.
        amsgrad: Divide by the largest second moment so far.
        scale_lr: If False, this is plain AdamW.
        compound: Multiply by the product of all factors so far, as the source does. That soon
            stops training; it is here so that an old run can be repeated.
        state_dtype: The dtype of the moments, or "8bit". By default float32, or float64 for float64
            parameters.
        axis_name: Under `shard_map`, the axes over which the parameters are sharded.
        weight_decay_mask, mask, maximize, pack, rounding: As for `lion`.

    >>> tx, params = adamw_scale(), jnp.full(4, 2.0)
    >>> float(tx.update(params, tx.init(params), params)[1].factor)
    0.25
    """
    b1, b2 = number("b1", b1, "[0, 1)"), number("b2", b2, "[0, 1)")
    eps, storage = number("eps", eps, "[0, inf)"), Storage.of(state_dtype)
    amsgrad, scale_lr = flag("amsgrad", amsgrad), flag("scale_lr", scale_lr)
    compound = flag("compound", compound)

    def init(params: PyTree) -> AdamWScaleState:
        return AdamWScaleState(
            count=counter(),
            mu=storage.signed(params),
            nu=storage.unsigned(params),
            nu_max=storage.unsigned(params) if amsgrad else None,
            factor=scalar(params, 1.0),
        )

    def update(step: Step, state: AdamWScaleState) -> tuple[Leaves, AdamWScaleState]:
        directions, state = adam_step(state, step.grads, step.n, b1, b2, eps)
        factor = 1 / jnp.maximum(1, norm(step.params, axis_name)) if scale_lr else weak(1.0)
        if compound:
            factor = factor * weak(state.factor)
        return step.descend(step.decayed(directions), factor), state._replace(factor=factor)

    rule = Rule(init, update)
    return optimizer(
        rule, learning_rate, weight_decay, weight_decay_mask, mask, maximize,
        pack=pack, rounding=rounding,
    )  # fmt: skip
