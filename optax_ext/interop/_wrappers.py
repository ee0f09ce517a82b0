"""What PyTorch keeps outside an optimizer's groups: the scheduler's clock and a common norm."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax

from optax_ext._leaves import PyTree, counter, widen
from optax_ext._scalars import Scalar, norm

from ._paths import by_path

Transformation: TypeAlias = optax.GradientTransformationExtraArgs


class ScheduledState(NamedTuple):
    """A pickled `Run.opt_state` names this class by its module, so it stays in this file."""

    position: jax.Array  # The steps that the schedule has run.
    inner_state: Any


def scheduled(make: Callable[[jax.Array], Transformation]) -> Transformation:
    """A transformation whose options follow a count of their own."""

    def init(params: PyTree) -> ScheduledState:
        return ScheduledState(counter(), make(counter()).init(params))

    def update(grads: PyTree, state: ScheduledState, params: PyTree = None, **extra: Any) -> Any:
        updates, inner = make(state.position).update(grads, state.inner_state, params, **extra)
        return updates, ScheduledState(optax.safe_increment(state.position), inner)

    return Transformation(init, update)


def sharing_norm(tx: Transformation, paths: Collection[str]) -> Transformation:
    """Pass the norm of these leaves' gradients down to each `clipped` inside."""

    def update(grads: PyTree, state: Any, params: PyTree = None, **extra: Any) -> Any:
        size = norm(widen(jnp.asarray(g)) for path, g in by_path(grads).items() if path in paths)
        return tx.update(grads, state, params, **extra, shared_norm=size)

    return Transformation(tx.init, update)


def clipped(tx: Transformation, limit: float) -> Transformation:
    """XAdam's clipping for one group, by the norm of all groups."""

    def update(
        grads: PyTree,
        state: Any,
        params: PyTree = None,
        *,
        shared_norm: jax.Array,
        grad_scale: Scalar = 1.0,
        **extra: Any,
    ) -> Any:
        scale = 1 / jnp.maximum(1.0, shared_norm / grad_scale / limit)
        grads = jax.tree.map(lambda g: scale * widen(jnp.asarray(g)), grads)
        return tx.update(grads, state, params, **extra, grad_scale=grad_scale)

    return Transformation(tx.init, update)
