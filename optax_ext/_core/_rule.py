"""What every optimizer shares, so that its own file holds only its maths.

A `Rule` works on flat lists of leaves that are already checked and at least float32. `optimizer`
and `direction` turn it into an Optax transformation: they count the steps, and put updates and
state back into their trees and dtypes. If the state is packed, a rule gets each pack as one leaf.
If it is quantised, a rule gets its values.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from ._callers import check_nothing_follows
from ._leaves import (
    Leaves,
    PyTree,
    float_leaves,
    is_half,
    paired_leaves,
    read,
    restore,
    tree_of,
    widen,
)
from ._masks import Mask, selected
from ._noise import noise_from_values, step_coefficients
from ._options import check_state, choice, flag, scheduled
from ._packing import Packing, is_packed
from ._quantization import dequantize, is_quantized, quantize
from ._rounding import random_update
from ._scalars import AxisName, Scalar, check_whole, is_zero, weak

_DecaysAt = Callable[[jax.Array | None, PyTree], list[Scalar]]  # At a count, for each leaf.


class Step(NamedTuple):
    """All that a rule is told about one step."""

    grads: Leaves
    params: Leaves
    n: jax.Array  # The step number, from 1, as a float.
    rate: Scalar
    decays: list[Scalar]  # The weight decay of each leaf.
    grad_dtypes: list[np.dtype]  # As the gradients arrived.
    param_dtypes: list[np.dtype]
    extra: Mapping[str, Any]  # The extra arguments of `update`.
    packs: int = 0  # How many of the leaves, at the end, are stacks of parameters.

    def each(self, function: Callable[[jax.Array], jax.Array], leaves: Leaves) -> Leaves:
        """A function of a whole parameter, which a pack takes row by row."""
        first = len(leaves) - self.packs
        return [*map(function, leaves[:first]), *map(jax.vmap(function), leaves[first:])]

    def decayed(self, leaves: Leaves, factor: Scalar = 1.0) -> Leaves:
        """leaves + factor·λθ."""
        return [
            x if is_zero(decay) else x + (factor * decay) * p
            for x, p, decay in zip(leaves, self.params, self.decays, strict=True)
        ]

    def descend(self, directions: Leaves, factor: Scalar = 1.0) -> Leaves:
        """The updates −γ·factor·u."""
        scale = -self.rate * factor
        return [scale * u for u in directions]


class Rule(NamedTuple):
    """An optimizer's maths. The state is a NamedTuple with a field `count`, advanced for it.

    `update` may return a list of leaves, of any dtype, in place of each tree in the state.
    """

    init: Callable[[PyTree], Any]
    update: Callable[[Step, Any], tuple[Leaves, Any]]
    # It takes statistics of each leaf and none across them, and keeps no scalar but the count.
    per_leaf: bool = False
    axis_name: AxisName = None  # With `per_leaf`, the axes along which leaves must be whole.
    like_torchao: bool = False  # Its 8-bit state is rounded exactly as torchao rounds it.


class LeafDecays(NamedTuple):
    """A `weight_decay` that differs from leaf to leaf, for an optimizer that cannot be divided."""

    tree_for: Callable[[PyTree], PyTree]


def optimizer(
    rule: Rule,
    learning_rate: optax.ScalarOrSchedule,
    weight_decay: optax.ScalarOrSchedule,
    weight_decay_mask: Mask,
    mask: Mask,
    maximize: bool = False,
    *,
    pack: bool,
    rounding: str = "nearest",
) -> optax.GradientTransformationExtraArgs:
    """The full optimizer of a rule. Its state is the rule's, whatever the options."""
    if mask is not None and weight_decay_mask is not None:
        raise ValueError("mask and weight_decay_mask are two names for one option, got both")
    named = ("weight_decay_mask", weight_decay_mask) if mask is None else ("mask", mask)
    rate_at = scheduled("learning_rate", learning_rate, "[0, inf)")
    decays_at = _decays(weight_decay, *named)
    stochastic = choice("rounding", rounding, ("stochastic", "nearest")) == "stochastic"
    return _transformation(rule, rate_at, decays_at, flag("maximize", maximize), pack, stochastic)


def _decays(weight_decay: Any, mask_name: str, mask: Mask) -> _DecaysAt:
    if isinstance(weight_decay, LeafDecays):
        return lambda _, params: jax.tree.leaves(weight_decay.tree_for(params))
    decay_at = scheduled("weight_decay", weight_decay, "[0, inf)")

    def decays_at(count: jax.Array | None, params: PyTree) -> list[Scalar]:
        decay = 0.0 if count is None else decay_at(count)
        return [decay if on else 0.0 for on in selected(mask_name, mask, params)]

    return decays_at


def direction(rule: Rule, pack: bool) -> optax.GradientTransformationExtraArgs:
    """The `scale_by_` form of a rule: a rate of −1 cancels the sign, and nothing decays."""
    tx = _transformation(rule, lambda _: -1.0, _decays(0.0, "", None), False, pack, False)

    def update(grads: PyTree, state: Any, params: PyTree = None, **extra: Any) -> Any:
        return tx.update(grads, state, grads if params is None else params, **extra)

    return optax.GradientTransformationExtraArgs(tx.init, update)


def _transformation(
    rule: Rule,
    rate_at: Callable[[jax.Array], Scalar],
    decays_at: _DecaysAt,
    maximize: bool,
    pack: bool,
    stochastic: bool,
) -> optax.GradientTransformationExtraArgs:
    if not isinstance(pack, jax.core.Tracer):  # Only `init` reads it, so `update` may trace it.
        flag("pack", pack)

    def init(params: PyTree) -> Any:
        leaves = float_leaves("params", params)
        decays_at(None, params)  # Checks the mask.
        params = tree_of(leaves, params)
        state = rule.init(params)
        if flag("pack", pack) and (packing := Packing.choose(params)).packs:
            return state._make(_packed(slot, packing) for slot in state)
        return state

    def update(grads: PyTree, state: Any, params: PyTree = None, **extra: Any) -> Any:
        gs, ps = paired_leaves(grads, params)
        check_state(state, "count")
        if rule.per_leaf:
            check_whole([*gs, *ps], rule.axis_name)
        old = state._make(map(dequantize, state))
        packing = next((Packing.recorded(x, params) for x in old if is_packed(x)), None)
        if packing:
            ps, gs = packing.gather("params", ps), packing.gather("grads", gs)
        wide, decays = [widen(p) for p in ps], decays_at(state.count, params)
        count = optax.safe_increment(state.count)
        step = Step(
            grads=[-g if maximize else g for g in read(gs, wide)],
            params=wide,
            n=weak(count),
            rate=rate_at(state.count),
            decays=packing.gather_scalars(decays, wide) if packing else decays,
            grad_dtypes=[g.dtype for g in gs],
            param_dtypes=[p.dtype for p in ps],
            extra=extra,
            packs=len(packing.packs) if packing else 0,
        )
        if packing and rule.per_leaf:
            updates, new_state = _row_by_row(rule, step, old)
        else:
            updates, new_state = rule.update(step, old)
        if stochastic and any(map(is_half, ps)):
            check_nothing_follows(
                "Give a schedule as this optimizer's rate, or put the whole chain inside "
                "optax_ext.stochastic_rounding, or for float16 inside optax_ext.master_weights"
            )
            coefficients = step_coefficients(count)
            updates = [
                _rounded_at_random(u, g, p, coefficients) if is_half(p) else u
                for u, g, p in zip(updates, gs, ps, strict=True)
            ]
        if packing:
            updates = packing.scatter(restore(updates, ps))
        _check_shapes(new_state, old)
        # Quantising twice is not quantising once, so a slot that the rule passed on is kept.
        slots = zip(new_state._replace(count=count), old, state, strict=True)
        return restore(updates, params), state._make(
            restore(like, like) if new is same else quantize(new, like, rule.like_torchao)
            for new, same, like in slots
        )

    return optax.GradientTransformationExtraArgs(init, update)


@jax.jit  # It is then traced once for all the leaves of a shape.
def _rounded_at_random(u: jax.Array, g: jax.Array, p: jax.Array, coefficients: Leaves) -> jax.Array:
    return random_update(u.astype(np.float32), p, noise_from_values(coefficients, g, p))


def _check_shapes(new: Any, old: Any) -> None:
    """A state that was made for other parameters may have been broadcast against these."""
    for (path, before), after in zip(
        jax.tree.leaves_with_path(old), jax.tree.leaves(new), strict=True
    ):
        if np.shape(before) != np.shape(after):
            raise ValueError(
                f"state{jax.tree_util.keystr(path)} must have shape {np.shape(after)}, got "
                f"{np.shape(before)}: it was made for other parameters"
            )


def _packed(slot: PyTree, packing: Packing) -> PyTree:
    if is_quantized(slot):
        return slot._make(map(packing.tree, slot))
    return packing.tree(slot) if len(jax.tree.leaves(slot)) > 1 else slot


def _row_by_row(rule: Rule, step: Step, state: Any) -> tuple[Leaves, Any]:
    """`rule.update` on the leaves that are in no pack, and under `vmap` on each pack."""
    trees = {name: jax.tree.leaves(x) for name, x in state._asdict().items() if is_packed(x)}
    names = ("grads", "params", "decays", "grad_dtypes", "param_dtypes")

    def update(part: slice, given: dict[str, Any], own: dict[str, Leaves]) -> Any:
        fields = {name: getattr(step, name)[part] for name in names} | given
        updates, new = rule.update(step._replace(**fields, packs=0), state._replace(**own))
        return updates, {name: jax.tree.leaves(getattr(new, name)) for name in own}

    first = len(step.grads) - step.packs
    updates, new = update(slice(first), {}, {name: x[:first] for name, x in trees.items()})
    for k in range(first, len(step.grads)):
        part = slice(k, k + 1)
        mapped = ["grads", "params", *(["decays"] if np.ndim(step.decays[k]) else [])]
        stacks, own = jax.vmap(partial(update, part))(
            {name: getattr(step, name)[part] for name in mapped},
            {name: x[part] for name, x in trees.items()},
        )
        updates, new = updates + stacks, {name: new[name] + own[name] for name in new}
    return updates, state._replace(**new)
