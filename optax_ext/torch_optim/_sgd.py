"""The twin of `torch.optim.SGD`."""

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
    accumulate,
    counter,
    flag,
    is_zero,
    number,
    optimizer,
    scheduled,
)
from optax_ext.torch_optim._momentum import Momentum, heavy_ball, paused


class SGDState(NamedTuple):
    """The state of `sgd`.

    Attributes:
        count: The steps taken.
        mu: PyTorch's `momentum_buffer`, or None without `momentum`.
        started: Whether PyTorch would have made that buffer by now.
    """

    count: jax.Array  # type: ignore[assignment]
    mu: PyTree | None
    started: jax.Array


def sgd(
    learning_rate: optax.ScalarOrSchedule = 1e-3,
    *,
    momentum: Momentum | None = None,
    dampening: Scalar = 0.0,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    weight_decay_mask: Mask = None,
    mask: Mask = None,
    nesterov: bool = False,
    maximize: bool = False,
    state_dtype: DTypeLike | None = None,
    pack: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """`torch.optim.SGD`.

        g ← g + λθ
        m ← μm + (1−τ)g,   but m ← g on the first step
        θ ← θ − γ·(g + μm if nesterov else m)

    Args:
        learning_rate: γ, a number or a schedule.
        momentum: μ, a number or a schedule. None takes the same steps as 0, and stores no m.
        dampening: τ.
        weight_decay: λ, a number or a schedule.
        nesterov: Look ahead. It needs momentum and no dampening.
        state_dtype: The dtype of m, or "8bit". By default float32, or float64 for float64
            parameters.
        weight_decay_mask, mask, maximize, pack: As for `adam`.

    >>> tx, params = sgd(0.5, momentum=0.9, dampening=0.9), jnp.ones(1)
    >>> tx.update(jnp.array([4.0]), tx.init(params), params)[0].tolist()
    [-2.0]
    """
    momentum_at = scheduled("momentum", 0.0 if momentum is None else momentum, "[0, inf)")
    dampening, nesterov = number("dampening", dampening, "[0, 1]"), flag("nesterov", nesterov)
    storage = Storage.of(state_dtype)
    faults = (momentum is None, not callable(momentum) and momentum == 0, dampening != 0)
    if nesterov and any(not isinstance(fault, jax.core.Tracer) and fault for fault in faults):
        raise ValueError(
            f"nesterov needs momentum above 0 and dampening of 0, got momentum={momentum} and "
            f"dampening={dampening}"
        )

    def init(params: PyTree) -> SGDState:
        mu = None if momentum is None else storage.signed(params)
        return SGDState(counter(), mu, started=jnp.array(False))

    def update(step: Step, state: SGDState) -> tuple[Leaves, SGDState]:
        grads = step.decayed(step.grads)
        if momentum is None:
            return step.descend(grads), state
        decay = momentum_at(state.count)
        gain = 1.0 if is_zero(dampening) else jnp.where(state.started, 1 - dampening, 1.0)
        mu = heavy_ball(state.mu, grads, decay, gain)
        state = state._replace(mu=mu, started=state.started | (decay != 0))
        of_mu, of_grads = (decay, 1.0) if nesterov else (1 - paused(decay), paused(decay))
        if is_zero(of_grads):
            return step.descend(mu), state
        # For speed, λθ is added again: XLA would write g + λθ to memory if it had two uses.
        updates = step.descend(accumulate(mu, of_mu, of_grads, step.grads))
        return step.decayed(updates, -step.rate * of_grads), state

    rule = Rule(init, update)
    return optimizer(
        rule, learning_rate, weight_decay, weight_decay_mask, mask, maximize, pack=pack
    )
