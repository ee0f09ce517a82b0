"""Lion: Chen et al. 2023, "Symbolic Discovery of Optimization Algorithms", arXiv:2302.06675."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from optax_ext._core import (
    Leaves,
    Mask,
    PyTree,
    Rule,
    Scalar,
    Step,
    Storage,
    counter,
    direction,
    ema,
    number,
    optimizer,
)


class LionState(NamedTuple):
    """The state of `lion` and `scale_by_lion`.

    Attributes:
        count: The steps taken.
        mu: The average of the gradients.
    """

    count: jax.Array  # type: ignore[assignment]
    mu: PyTree


def lion_rule(b1: Scalar, b2: Scalar, state_dtype: DTypeLike | None) -> Rule:
    b1, b2 = number("b1", b1, "[0, 1)"), number("b2", b2, "[0, 1)")
    storage = Storage.of(state_dtype)

    def update(step: Step, state: LionState) -> tuple[Leaves, LionState]:
        mu = ema(state.mu, step.grads, b2)
        if isinstance(b1, float) and isinstance(b2, float) and b1 < b2:
            # For speed, the same blend from the new momentum: XLA would copy a donated buffer
            # whose old value is still needed. With b1 < b2 it is as well conditioned.
            blend = ema(mu, step.grads, b1 / b2)
        else:
            blend = ema(state.mu, step.grads, b1)
        return step.descend(step.decayed([jnp.sign(c) for c in blend])), state._replace(mu=mu)

    return Rule(lambda params: LionState(counter(), storage.signed(params)), update)


def lion(
    learning_rate: optax.ScalarOrSchedule = 1e-4,
    *,
    b1: Scalar = 0.9,
    b2: Scalar = 0.99,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    weight_decay_mask: Mask = None,
    mask: Mask = None,
    maximize: bool = False,
    state_dtype: DTypeLike | None = None,
    pack: bool = False,
    rounding: str = "stochastic",
) -> optax.GradientTransformationExtraArgs:
    """Lion (arXiv:2302.06675), which moves every weight by the learning rate.

        θ ← θ − γ·(sign(β₁m + (1−β₁)g) + λθ),   then   m ← β₂m + (1−β₂)g

    Args:
        learning_rate: γ, a number or a schedule.
        b1: β₁, the share of the momentum in the direction.
        b2: β₂, the decay of the momentum.
        weight_decay: λ, a number or a schedule.
        weight_decay_mask: The leaves that decay: a tree of booleans, or a function of params.
        mask: Optax's name for `weight_decay_mask`.
        maximize: Climb the gradient.
        state_dtype: The dtype of m, or "8bit". By default float32, or float64 for float64
            parameters.
        pack: Stack small leaves of one shape, in the state too, for a model that has many.
        rounding: "stochastic" rounds a new bfloat16 or float16 weight up or down at random, so
            that small steps add up. "nearest" rounds it as the source does.

    >>> tx, params = lion(0.5), jnp.ones(2)
    >>> tx.update(jnp.array([3.0, -0.1]), tx.init(params), params)[0].tolist()
    [-0.5, 0.5]
    """
    rule = lion_rule(b1, b2, state_dtype)
    return optimizer(
        rule, learning_rate, weight_decay, weight_decay_mask, mask, maximize,
        pack=pack, rounding=rounding,
    )  # fmt: skip


def scale_by_lion(
    *,
    b1: Scalar = 0.9,
    b2: Scalar = 0.99,
    state_dtype: DTypeLike | None = None,
    pack: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """The direction of `lion`, with no learning rate, sign or decay."""
    return direction(lion_rule(b1, b2, state_dtype), pack)
