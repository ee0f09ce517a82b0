"""The twin of `ReduceLROnPlateau`, the one scheduler that is no function of the step."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from optax_ext._core import (
    PyTree,
    Scalar,
    check_state,
    choice,
    counter,
    number,
    real,
    restore,
    steps,
    transformation,
    unbox,
    weak,
)


class PlateauOptions(NamedTuple):
    """They are part of the state, as in PyTorch, so that `report_metric` needs nothing else."""

    is_max: jax.Array
    is_relative: jax.Array
    factor: jax.Array
    patience: jax.Array
    threshold: jax.Array
    cooldown: jax.Array
    min_lr: jax.Array
    eps: jax.Array


class PlateauState(NamedTuple):
    """The state of `reduce_lr_on_plateau`.

    The four fields after the rate are named like the attributes of PyTorch's scheduler.

    Attributes:
        learning_rate: The rate of the next step.
        best: The best metric so far.
        num_bad_epochs: The reports without improvement that count towards `patience`.
        cooldown_counter: The reports that are left of the cooldown.
        last_epoch: The reports so far.
        options: The scheduler's options, which `report_metric` reads.
        inner_state: The state of the wrapped optimizer.
    """

    learning_rate: jax.Array
    best: jax.Array
    num_bad_epochs: jax.Array
    cooldown_counter: jax.Array
    last_epoch: jax.Array
    options: PlateauOptions
    inner_state: Any


def reduce_lr_on_plateau(
    optimizer: Callable[[Scalar], optax.GradientTransformation],
    learning_rate: Scalar,
    *,
    mode: str = "min",
    factor: Scalar = 0.1,
    patience: int = 10,
    threshold: Scalar = 1e-4,
    threshold_mode: str = "rel",
    cooldown: int = 0,
    min_lr: Scalar = 0.0,
    eps: Scalar = 1e-8,
) -> optax.GradientTransformationExtraArgs:
    """`ReduceLROnPlateau`: cut an optimizer's rate when a metric has stopped improving.

    Call `report_metric` wherever PyTorch calls `scheduler.step(metric)`. If that is after every
    step, `update(grads, state, params, value=metric)` does both. The optimizer is given the rate
    itself, so it need not be linear in it. For groups with a rate or a `min_lr` of their own, put
    one of these for each under `optax.partition`.

    As in PyTorch, the rate and the options are part of the state. Only `init` reads them from
    here, so a restored checkpoint goes on with its own.

    Args:
        optimizer: Makes the optimizer from a rate, as `partial(adamw, b2=0.95)` does.
        learning_rate: The first rate.
        mode: "min" if a lower metric is better, or "max".
        factor: What a cut multiplies the rate by.
        patience: How many reports in a row may fail to improve. The next one cuts the rate.
        threshold: By how much a metric must beat the best so far.
        threshold_mode: "rel" if the threshold is a share of the best, or "abs".
        cooldown: How many reports after a cut are not counted as failures.
        min_lr: No cut goes below this rate.
        eps: A cut that would lower the rate by no more than this is not made.

    >>> from optax_ext.torch_optim import sgd
    >>> tx = reduce_lr_on_plateau(sgd, 1.0, factor=0.5, patience=1)
    >>> state = tx.init(0.0)
    >>> for loss in (3.0, 2.0, 2.0, 2.0):
    ...     state = report_metric(state, loss)
    >>> float(tx.update(1.0, state, 0.0)[0])
    -0.5
    """
    if not callable(optimizer):
        raise TypeError(
            "optimizer must be a function of the rate, such as torch_optim.adamw or "
            f"lambda rate: torch_optim.sgd(rate, momentum=0.9), got a {type(optimizer).__name__}"
        )
    first_rate = number("learning_rate", learning_rate, "[0, inf)")
    is_max = choice("mode", mode, ("min", "max")) == "max"
    is_relative = choice("threshold_mode", threshold_mode, ("rel", "abs")) == "rel"
    lengths = dict(patience=steps("patience", patience, 0), cooldown=steps("cooldown", cooldown, 0))
    numbers = dict(
        factor=number("factor", factor, "[0, 1)"),
        threshold=number("threshold", threshold, "(-inf, inf)"),
        min_lr=number("min_lr", min_lr, "[0, inf)"),
        eps=number("eps", eps, "[0, inf)"),
    )

    def at(rate: Scalar) -> optax.GradientTransformationExtraArgs:
        return transformation("the result of optimizer", optimizer(rate))

    first = at(first_rate)

    def init(params: PyTree) -> PlateauState:
        options = PlateauOptions(
            jnp.array(is_max),
            jnp.array(is_relative),
            **{name: jnp.array(value, jnp.int32) for name, value in lengths.items()},
            **{name: real(value) for name, value in numbers.items()},
        )
        worst = real(-math.inf if is_max else math.inf)
        counts = counter(), counter(), counter()
        return PlateauState(real(first_rate), worst, *counts, options, first.init(params))

    def update(grads: PyTree, state: PlateauState, params: PyTree = None, **extra: Any) -> Any:
        check_state(state, *PlateauState._fields)
        tx = at(weak(unbox(state.learning_rate)))
        updates, inner_state = tx.update(grads, state.inner_state, params, **extra)
        if extra.get("value") is not None:
            state = _reported(state, _metric(extra["value"]))
        return updates, state._replace(inner_state=inner_state)

    return optax.GradientTransformationExtraArgs(init, update)


def report_metric(opt_state: PyTree, value: ArrayLike) -> PyTree:
    """`ReduceLROnPlateau.step(value)`, as at the end of an epoch. It also works under jit.

    Args:
        opt_state: Any tree that holds states of `reduce_lr_on_plateau`, however deeply. Each of
            them is told.
        value: The metric, such as the validation loss. NaN is no improvement.

    Returns:
        `opt_state`, with the rate cut if it is time.

    >>> state = reduce_lr_on_plateau(optax.sgd, 1.0, factor=0.5, patience=0).init(0.0)
    >>> float(report_metric(report_metric(state, 2.0), 2.0).learning_rate)
    0.5
    """

    def is_plateau(node: Any) -> bool:
        return isinstance(node, PlateauState)

    if not any(map(is_plateau, jax.tree.leaves(opt_state, is_plateau))):
        raise ValueError(
            "opt_state must hold the state of reduce_lr_on_plateau, got "
            f"{type(opt_state).__name__} with none inside"
        )
    metric = _metric(value)
    return jax.tree.map(
        lambda node: _reported(node, metric) if is_plateau(node) else node,
        opt_state,
        is_leaf=is_plateau,
    )


def _metric(value: Any) -> jax.Array:
    is_number = isinstance(value, int | float) or getattr(value, "shape", None) == ()
    if not is_number or jnp.iscomplexobj(value):
        raise TypeError(f"value must be one real number, got {value!r}")
    return real(value)


def _reported(state: PlateauState, metric: jax.Array) -> PlateauState:
    own = state._replace(inner_state=None)
    rate, best, bad, cooling, epoch, options, _ = unbox(own)
    margin = jnp.where(options.is_max, options.threshold, -options.threshold)
    bar = jnp.where(options.is_relative, best * (1 + margin), best + margin)
    is_better = jnp.where(options.is_max, metric > bar, metric < bar)
    bad = jnp.where(is_better | (cooling > 0), 0, bad + 1)
    is_due = bad > options.patience
    lower = jnp.maximum(rate * options.factor, options.min_lr)
    new = PlateauState(
        learning_rate=jnp.where(is_due & (rate - lower > options.eps), lower, rate),
        best=jnp.where(is_better, metric, best),
        num_bad_epochs=jnp.where(is_due, 0, bad),
        cooldown_counter=jnp.where(is_due, options.cooldown, jnp.maximum(cooling - 1, 0)),
        last_epoch=optax.safe_increment(epoch),
        options=options,
        inner_state=None,
    )
    return restore(new, own)._replace(inner_state=state.inner_state)
