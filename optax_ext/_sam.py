"""SAM: Foret et al. 2020, arXiv:2010.01412. ASAM: Kwon et al. 2021, arXiv:2102.11600."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optax_ext._core import (
    AxisName,
    Mask,
    PyTree,
    Scalar,
    callers,
    flag,
    float_leaves,
    norm,
    number,
    paired_leaves,
    read,
    restore,
    selected,
    transformation,
    tree_of,
    widen,
)


def ascent(
    rho: Scalar, adaptive: bool, mask: Mask, axis_name: AxisName
) -> Callable[[PyTree, PyTree], PyTree]:
    """The function (grads, params) → the point at which SAM takes its second gradient."""
    rho, adaptive = number("rho", rho, "[0, inf)"), flag("adaptive", adaptive)

    def ascend(grads: PyTree, params: PyTree) -> PyTree:
        gs, ps = paired_leaves(grads, params)
        ps = [widen(p) for p in ps]
        gs = read(gs, ps)
        chosen = [k for k, on in enumerate(selected("mask", mask, params)) if on]
        weights = {k: jnp.abs(ps[k]) if adaptive else 1.0 for k in chosen}
        scale = rho / (norm((w * gs[k] for k, w in weights.items()), axis_name) + 1e-12)
        for k, w in weights.items():
            ps[k] = ps[k] + scale * (w * w * gs[k])
        return restore(ps, params)

    return ascend


_WRONG_WRAPPERS = {
    "MultiSteps": "only the last micro-batch would count. Use sam_value_and_grad instead of sam",
    "apply_if_finite": "the second gradient would not be checked. Put it inside: "
    "sam(optax.apply_if_finite(base, ...))",
    **dict.fromkeys(
        ("chain", "named_chain"),
        "what comes before it, such as clipping, would miss the gradient that is applied. Put it "
        "inside: sam(optax.chain(..., base))",
    ),
}


def _check_callers() -> None:
    """Refuse the wrappers that act on the first gradient as if it were the one that is applied."""
    for name, before, _ in callers():
        if name in _WRONG_WRAPPERS and (before or "chain" not in name):
            raise ValueError(f"sam cannot be inside optax.{name}: {_WRONG_WRAPPERS[name]}")


def sam(
    base: optax.GradientTransformation,
    *,
    rho: Scalar = 0.05,
    adaptive: bool = False,
    mask: Mask = None,
    axis_name: AxisName = None,
) -> optax.GradientTransformationExtraArgs:
    """Sharpness-aware minimization (arXiv:2010.01412) around any transformation.

    `base` is given the gradient at θ + ρ·w²·g / (‖w·g‖ + 1e-12), where w is |θ| if `adaptive`
    and 1 otherwise. `update` needs the extra argument `grad_fn`, which maps parameters to
    gradients on the same batch with the same random numbers. The state is that of `base`.

    Keep SAM outermost: clipping, `apply_if_finite` and `partition` go inside `base`, and are
    refused around it. So is `optax.MultiSteps`: to accumulate gradients, use `sam_value_and_grad`.

    Args:
        base: The transformation that takes the step.
        rho: ρ, the size of the perturbation.
        adaptive: ASAM (arXiv:2102.11600), which wants a larger ρ.
        mask: The leaves that are perturbed: a tree of booleans, or a function of params.
        axis_name: Under `shard_map`, the axes over which the parameters are sharded.

    >>> tx, params = sam(optax.sgd(1.0), rho=0.5), jnp.array([2.0])
    >>> grad_fn = jax.grad(lambda p: jnp.sum(p**2))
    >>> tx.update(grad_fn(params), tx.init(params), params, grad_fn=grad_fn)[0].tolist()
    [-5.0]
    """
    inner, ascend = transformation("base", base), ascent(rho, adaptive, mask, axis_name)

    def init(params: PyTree) -> Any:
        float_leaves("params", params)
        nodes = jax.tree.leaves(params, is_leaf=lambda x: isinstance(x, optax.MaskedNode))
        if any(isinstance(x, optax.MaskedNode) for x in nodes):
            raise ValueError(
                "sam needs all the parameters, but optax.partition or optax.masked hid some. Put "
                "it outermost, and choose the perturbed leaves by its mask: "
                "sam(optax.partition(...), mask=...)"
            )
        selected("mask", mask, params)
        return inner.init(params)

    def update(
        grads: PyTree,
        state: Any,
        params: PyTree = None,
        *,
        grad_fn: Callable[[PyTree], PyTree] | None = None,
        **extra: Any,
    ) -> Any:
        if not callable(grad_fn):
            raise ValueError(
                f"grad_fn must be a function from parameters to gradients, got {grad_fn!r}: call "
                "update(grads, state, params, grad_fn=...). If your loop cannot pass it, use "
                "sam_value_and_grad with the base optimizer."
            )
        _check_callers()
        second = grad_fn(ascend(grads, params))
        leaves, _ = paired_leaves(second, params)
        return inner.update(tree_of(leaves, grads), state, params, **extra)

    return optax.GradientTransformationExtraArgs(init, update)


def sam_value_and_grad(
    loss_fn: Callable[..., Any],
    *,
    rho: Scalar = 0.05,
    adaptive: bool = False,
    mask: Mask = None,
    has_aux: bool = False,
    axis_name: AxisName = None,
) -> Callable[..., tuple[Any, PyTree]]:
    """`jax.value_and_grad` with SAM's gradient, to be given to an ordinary optimizer.

    Both passes get the same arguments, so the same batch and keys. The value and aux are the
    first pass's, so BatchNorm statistics returned in aux are updated once, at the true θ.

    Args:
        loss_fn: Called as `loss_fn(params, *args, **kwargs)`.
        rho: As in `sam`.
        adaptive: As in `sam`.
        mask: As in `sam`.
        has_aux: Whether `loss_fn` returns (loss, aux).
        axis_name: As in `sam`.

    >>> value, grad = sam_value_and_grad(jnp.square, rho=0.5)(jnp.array(2.0))
    >>> float(value), float(grad)
    (4.0, 5.0)
    """
    ascend = ascent(rho, adaptive, mask, axis_name)
    value_and_grad = jax.value_and_grad(loss_fn, has_aux=has_aux)

    def both_passes(params: PyTree, *args: Any, **kwargs: Any) -> tuple[Any, PyTree]:
        value, grads = value_and_grad(params, *args, **kwargs)
        return value, value_and_grad(ascend(grads, params), *args, **kwargs)[1]

    return both_passes
