"""Cautious updates (Liang et al. 2024, arXiv:2411.16085) and cautious weight decay (Chen et al.
2025, arXiv:2510.12402), as pieces for any direction."""

import contextlib
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_ext._core import (
    AxisName,
    Leaves,
    Mask,
    PyTree,
    Rule,
    Step,
    callers,
    check_whole,
    counter,
    float_leaves,
    optimizer,
    read,
    restore,
    transformation,
    wide_leaves,
    with_caution,
    with_cautious_decay,
)


class CautiousDecayState(NamedTuple):
    """The state of `add_cautious_weight_decay`.

    Attributes:
        count: The steps taken.
    """

    count: jax.Array  # type: ignore[assignment]


def cautious(
    direction: optax.GradientTransformation, *, axis_name: AxisName = None
) -> optax.GradientTransformationExtraArgs:
    """Drop the entries of a direction u whose sign is not the gradient's (arXiv:2411.16085).

        c = [u·g > 0];   u ← u·c / max(mean c, 0.001)

    The mean is over each leaf, as it is over each tensor in timm. For stacked layers, see
    `per_layer`. Chain the decay and the rate after it. The state is that of `direction`.

    Args:
        direction: A transformation that has no rate or sign, such as `scale_by_lion` or
            `optax.scale_by_adam`.
        axis_name: As for `adafactor_bv`.

    >>> tx, params = cautious(optax.trace(0.5)), jnp.zeros(2)
    >>> _, state = tx.update(jnp.array([4.0, 4.0]), tx.init(params))
    >>> tx.update(jnp.array([1.0, -1.0]), state)[0].tolist()  # The momentum is 3 and 1.
    [6.0, 0.0]
    """
    inner = transformation("direction", direction)

    def init(params: PyTree) -> Any:
        float_leaves("params", params)
        if _negates(inner, params):
            raise ValueError(
                "direction must not hold the learning rate, whose sign would turn the mask around. "
                "Chain them, as in optax.chain(cautious(optax.scale_by_adam()), "
                "optax.add_decayed_weights(0.1), optax.scale_by_learning_rate(1e-3))"
            )
        return inner.init(params)

    def update(grads: PyTree, state: Any, params: PyTree = None, **extra: Any) -> Any:
        check_whole(float_leaves("grads", grads), axis_name)
        directions, state = inner.update(grads, state, params, **extra)
        wide = wide_leaves(directions)
        return restore(list(map(with_caution, wide, read(grads, wide))), directions), state

    return optax.GradientTransformationExtraArgs(init, update)


def _negates(tx: optax.GradientTransformation, params: PyTree) -> bool:
    """Whether a first gradient of 1 comes out negative, or as −0 at the start of a warm-up.

    It is tried on a 1 by 1 matrix for each leaf. What cannot run on those passes.
    """
    with contextlib.suppress(Exception), jax.ensure_compile_time_eval():
        ones = jax.tree.map(lambda _: jnp.ones((1, 1)), params)
        updates, _ = tx.update(ones, tx.init(ones), ones)
        return any(np.signbit(np.asarray(u)).any() for u in jax.tree.leaves(updates))
    return False


def add_cautious_weight_decay(
    weight_decay: optax.ScalarOrSchedule = 0.0, mask: Mask = None
) -> optax.GradientTransformationExtraArgs:
    """`optax.add_decayed_weights`, for only the weights that the direction u does not make grow.

        u ← u + λθ·[u·θ ≥ 0]

    This is cautious weight decay (arXiv:2510.12402). Chain it between a direction and the rate.

    Args:
        weight_decay: λ, a number or a schedule.
        mask: The leaves that decay: a tree of booleans, or a function of params.

    >>> tx, params = add_cautious_weight_decay(0.5), jnp.ones(2)
    >>> tx.update(jnp.array([1.0, -1.0]), tx.init(params), params)[0].tolist()
    [1.5, -1.0]
    """

    def update(step: Step, state: CautiousDecayState) -> tuple[Leaves, CautiousDecayState]:
        around = list(callers())
        if any(x.before for x in around) and not any(x.after for x in around):
            raise ValueError(
                "add_cautious_weight_decay cannot end a chain, since after the rate it would grow "
                "the weights. Put the rate last, as in optax.chain(optax.scale_by_adam(), "
                "add_cautious_weight_decay(0.1), optax.scale_by_learning_rate(1e-3))"
            )
        return list(map(with_cautious_decay, step.grads, step.params, step.decays)), state

    rule = Rule(lambda _: CautiousDecayState(counter()), update)
    return optimizer(rule, 1.0, weight_decay, None, mask, pack=False)
