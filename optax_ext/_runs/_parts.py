"""The wrappers that join our public factories into a run. Saved runs name them, so they stay."""

import functools
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax

from _optax_ext_common import some
from optax_ext._core import (
    LeafDecays,
    PyTree,
    by_path,
    callers,
    check_state,
    counter,
    from_paths,
    norm,
    tree_of,
    widen,
)
from optax_ext._layout import in_layout
from optax_ext._per_layer import layers_apart
from optax_ext._xadam import xadam
from optax_ext.torch_optim import clip_grad_norm, clip_grad_value, reduce_lr_on_plateau

from ._arrangement import Arrangement
from ._labels import FROZEN, is_label

Transformation: TypeAlias = optax.GradientTransformationExtraArgs


class ScheduledState(NamedTuple):
    position: jax.Array  # The steps that the schedule has run.
    inner_state: Any


def every(period: int, schedule: optax.Schedule) -> optax.Schedule:
    """A schedule that advances once in so many steps."""
    # Given an int32, Optax's own schedules would be float32 even under x64.
    return lambda count: schedule(jnp.asarray(count).astype(int) // period)


def on_own_clock(
    factory: Callable[..., Transformation],
    rate: optax.Schedule,
    options: Mapping[str, Any],
    cycled: Mapping[str, optax.Schedule],
) -> Transformation:
    """An optimizer whose rate and cycled options follow a count of their own, as a scheduler's."""

    def at(position: Any) -> Transformation:
        now = {key: schedule(position) for key, schedule in cycled.items()}
        return factory(lambda _: rate(position), **options, **now)

    def init(params: PyTree) -> ScheduledState:
        return ScheduledState(counter(), at(counter()).init(params))

    def update(grads: PyTree, state: ScheduledState, params: PyTree = None, **extra: Any) -> Any:
        check_state(state, *ScheduledState._fields)
        updates, inner = at(state.position).update(grads, state.inner_state, params, **extra)
        return updates, ScheduledState(optax.safe_increment(state.position), inner)

    at(0)  # Checks the options.
    return Transformation(init, update)


def on_plateau(
    factory: Callable[..., Transformation],
    rate: float,
    options: Mapping[str, Any],
    plateau: Mapping[str, Any],
) -> Transformation:
    """An optimizer whose rate is cut by `reduce_lr_on_plateau`, which has options of its own."""
    return reduce_lr_on_plateau(functools.partial(factory, **options), rate, **plateau)


def scheduled_xadam(
    learning_rate: optax.ScalarOrSchedule, *, schedule: optax.Schedule, **options: Any
) -> Transformation:
    """XAdam with its built-in schedule, which multiplies whatever rate it is given."""
    base = learning_rate if callable(learning_rate) else lambda _: learning_rate
    return xadam(lambda count: base(count) * schedule(count), **options)


def for_each_leaf(values: Mapping[str, Any]) -> Callable[[PyTree], PyTree]:
    """A mask or a tree of labels, as a function of any tree that has these paths."""
    return functools.partial(from_paths, values)


def decay_of_each_leaf(decays: Mapping[str, float]) -> LeafDecays:
    return LeafDecays(for_each_leaf(decays))


def partitioned(
    transforms: Mapping[str, Transformation], labels: Mapping[str, str]
) -> Transformation:
    """Each leaf goes to the transformation of its label, or is `FROZEN`."""
    transforms = dict(transforms)
    if FROZEN in labels.values():
        transforms[FROZEN] = optax.with_extra_args_support(optax.set_to_zero())
    if len(transforms) == 1:
        return transforms.popitem()[1]
    return optax.partition(transforms, for_each_leaf(labels))


def in_torch_layout(tx: Transformation, tensors: Sequence[Arrangement]) -> Transformation:
    def view(tree: PyTree) -> dict[str, Any]:
        leaves, shown = by_path(tree), {}
        for tensor in tensors:
            arrays = [leaves[path] for path in tensor.leaves]
            # The leaves may be shrunk, since `to_torch` tries `tx` on a miniature of the run.
            shapes, options = [x.shape for x in arrays], chain([tensor], tensor.stand_ins())
            fitting = next((x for x in options if [*x.leaves.values()] == shapes), tensor)
            shown[tensor.name] = fitting.join(arrays, jnp)
        return shown

    return in_layout(tx, view)


def with_layers_apart(tx: Transformation, axes: Mapping[str, int]) -> Transformation:
    return layers_apart(tx, lambda _: axes)


def sharing_norm(tx: Transformation, paths: Sequence[str]) -> Transformation:
    """Pass the norm of these leaves' gradients down to each `clipped` inside."""
    chosen = set(paths)

    def update(grads: PyTree, state: Any, params: PyTree = None, **extra: Any) -> Any:
        size = norm(widen(jnp.asarray(g)) for path, g in by_path(grads).items() if path in chosen)
        return tx.update(grads, state, params, **extra, shared_norm=size)

    return Transformation(tx.init, update)


def clipped(tx: Transformation, limit: float) -> Transformation:
    """XAdam's clipping for one group, by the norm of all groups."""

    def update(grads: PyTree, state: Any, params: PyTree = None, **extra: Any) -> Any:
        # The gradients are passed as they came, since their bits seed stochastic rounding.
        divisor = jnp.maximum(extra.pop("grad_scale", 1.0), extra.pop("shared_norm") / limit)
        return tx.update(grads, state, params, **extra, grad_scale=divisor)

    return Transformation(tx.init, update)


def after_clipping(
    tx: Transformation, max_norm: float, paths: Sequence[str], by_value: bool = False
) -> Transformation:
    """`clip_grad_norm_` or `clip_grad_value_`, over the leaves that have gradients in PyTorch."""
    clip = (clip_grad_value if by_value else clip_grad_norm)(max_norm)

    def update(grads: PyTree, state: Any, params: PyTree = None, **extra: Any) -> Any:
        leaves = by_path(grads)
        leaves |= clip.update({path: leaves[path] for path in paths}, optax.EmptyState())[0]
        return tx.update(tree_of(leaves.values(), grads), state, params, **extra)

    return Transformation(tx.init, update)


def skipping_unused(
    tx: Transformation, tensors: Sequence[Sequence[str]], waits: bool
) -> Transformation:
    """Skip a tensor whose leaves' gradients are all zero, as PyTorch skips a gradient of None.

    With `waits`, a step that skips every tensor leaves the optimizer's state and count unchanged.
    """

    def held(is_used: jax.Array, new: Any, old: Any) -> Any:
        if hasattr(new, "inner_state"):  # The schedule or plateau around it still advances.
            return new._replace(inner_state=held(is_used, new.inner_state, old.inner_state))
        return jax.tree.map(functools.partial(jnp.where, is_used), new, old)

    def update(grads: PyTree, state: Any, params: PyTree = None, **extra: Any) -> Any:
        leaves, used = by_path(grads), dict[str, jax.Array]()
        for paths in tensors:
            used |= dict.fromkeys(paths, jnp.array([jnp.any(leaves[x]) for x in paths]).any())

        def masked(tree: PyTree) -> PyTree:
            pairs = by_path(tree).items()
            return tree_of([jnp.where(used[k], x, 0) if k in used else x for k, x in pairs], tree)

        # With the weights at zero, no weight decay reaches the state.
        updates, new = tx.update(grads, state, masked(params), **extra)
        is_any_used = jnp.array([*used.values()]).any()
        return masked(updates), held(is_any_used, new, state) if waits else new

    return Transformation(tx.init, update)


def _freezes_leaves(state: PyTree) -> bool:
    """Whether this is the state of a run that gives zeros for some leaves."""
    nodes = jax.tree.leaves(state, lambda x: isinstance(x, optax.PartitionState))
    labels = [set(x.inner_states) for x in nodes if isinstance(x, optax.PartitionState)]
    return any(FROZEN in own and all(map(is_label, own)) for own in labels)


def not_chained(tx: Transformation, frozen: Sequence[str]) -> Transformation:
    """Refuse to follow another run in `optax.chain`, where each would zero the other's leaves."""

    def update(grads: PyTree, state: Any, params: PyTree = None, **extra: Any) -> Any:
        if any(_freezes_leaves(caller.before) for caller in callers()):
            raise ValueError(
                f"this run gives zeros for {some(frozen)}, and follows a run that gives zeros for "
                "other leaves. Runs cannot be chained: move both optimizers in one call, as in "
                "to_optax(model, [muon, adamw])"
            )
        return tx.update(grads, state, params, **extra)

    return Transformation(tx.init, update)
