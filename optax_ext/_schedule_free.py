"""Schedule-free AdamW and SGD: Defazio et al. 2024, arXiv:2405.15682, as the package schedulefree
has them.

The optimizer steps z, and x is a weighted average of z. Gradients are taken at y = βx + (1−β)z,
so the parameters hold y, the state holds z, and x is recovered from the two.
"""

from typing import Any, NamedTuple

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
    bias_correction,
    by_path,
    callers,
    choice,
    counter,
    dotted,
    is_box,
    is_half,
    normalized,
    number,
    optimizer,
    placeholder,
    read,
    restore,
    rounded,
    scalar,
    second_moment,
    state_dtype_for,
    state_like,
    unbox,
    unshared,
    weak,
    widen,
    zeros,
)
from optax_ext._packing import unpacked


class ScheduleFreeState(NamedTuple):
    """The state of `schedule_free_adamw` and `schedule_free_sgd`.

    Attributes:
        count: The steps taken.
        b1: β, which `schedule_free_eval_params` reads.
        scheduled_lr: The rate of the last step, with the warm-up.
        lr_max: The highest rate so far. It is −1 while z may still be taken from the parameters.
        weight_sum: The sum of the weights in the average.
        weight_sum_residual: What rounding has left out of that sum.
        z: The iterate that the gradients move.
        nu: The average of the squared gradients, or None for SGD.
        residual: What rounding has left out of each half-precision parameter, with a scalar
            placeholder for a wider one. It is None if there is nothing to hold.
    """

    count: jax.Array  # type: ignore[assignment]
    b1: jax.Array
    scheduled_lr: jax.Array
    lr_max: jax.Array
    weight_sum: jax.Array
    weight_sum_residual: jax.Array
    z: PyTree
    nu: PyTree | None
    residual: PyTree | None


def _check_it_is_last() -> None:
    """Refuse a later link of a chain, unless it and this one are each masked to some leaves."""
    inside = set[str]()
    for caller in callers():
        is_masked = "masked" in inside and "partition" not in inside
        if not all(is_masked and isinstance(x, optax.MaskedState) for x in caller.after):
            raise ValueError(
                f"a schedule-free optimizer must be last in optax.{caller.name}, since a change to "
                "its updates would spoil the average. Give it any schedule as its rate and any "
                "decay as its weight_decay, and freeze leaves with optax.partition"
            )
        inside.add(caller.name)


def _with_residuals(step: Step, state: ScheduleFreeState) -> Leaves:
    """The weights y, as they were before they were rounded."""
    if state.residual is None:
        return step.params
    leaves = zip(step.params, read(state.residual, step.params), step.param_dtypes, strict=True)
    return [p + residual if dtype.itemsize < 4 else p for p, residual, dtype in leaves]


def _compensated(
    updates: Leaves, y: Leaves, step: Step, state: ScheduleFreeState
) -> tuple[Leaves, Leaves]:
    """The updates that take each weight to y + update, rounded, and the residuals that remain."""
    updates, residuals = list(updates), jax.tree.leaves(state.residual)
    for k, dtype in enumerate(step.param_dtypes if residuals else ()):
        if dtype.itemsize < 4:
            p, target = step.params[k], y[k] + updates[k]
            updates[k] = rounded(rounded(target, dtype) - p, dtype)
            residuals[k] = target - rounded(p + updates[k], dtype)
    return updates, residuals


def _rule(
    b1: Scalar,
    b2: Scalar | None,
    eps: Scalar,
    warmup_steps: Scalar,
    r: Scalar,
    weight_lr_power: Scalar,
    state_dtype: DTypeLike | None,
    rounding: str,
) -> Rule:
    """AdamW's rule, or SGD's if b2 is None."""
    warmup_steps = number("warmup_steps", warmup_steps, "[0, inf)")
    r, power = number("r", r, "[0, inf)"), number("weight_lr_power", weight_lr_power, "[0, inf)")
    compensated = choice("rounding", rounding, ("compensated", "nearest")) == "compensated"
    storage = Storage.of(state_dtype)

    def start(p: jax.Array) -> jax.Array:
        # z holds weights, so it is never coarser than they are. The copy lets both be donated.
        dtype = state_dtype_for(p, storage.dtype)
        return jnp.array(p, dtype if dtype.itemsize > p.dtype.itemsize else p.dtype, copy=True)

    def no_residual(p: jax.Array) -> jax.Array:
        return zeros(p, storage.dtype) if is_half(p) else placeholder()

    def init(params: PyTree) -> ScheduleFreeState:
        has_residual = compensated and any(map(is_half, jax.tree.leaves(params)))
        return ScheduleFreeState(
            count=counter(),
            b1=scalar(params, b1),
            scheduled_lr=scalar(params, 0.0),
            lr_max=scalar(params, -1.0),
            weight_sum=scalar(params, 0.0),
            weight_sum_residual=scalar(params, 0.0),
            z=jax.tree.map(start, params),
            nu=None if b2 is None else storage.unsigned(params),
            residual=state_like(no_residual, params) if has_residual else None,
        )

    def direction(step: Step, nu: Leaves | None) -> Leaves:
        if b2 is None or nu is None:
            return step.decayed(step.grads)
        root = jnp.sqrt(bias_correction(b2, step.n))
        return step.decayed(normalized(step.grads, nu, eps * root, root))

    def update(step: Step, state: ScheduleFreeState) -> tuple[Leaves, ScheduleFreeState]:
        _check_it_is_last()
        rate = step.rate * step.n / jnp.where(step.n - 1 < warmup_steps, warmup_steps, step.n)
        lr_max = jnp.maximum(weak(state.lr_max), rate)
        weight = step.n**r * lr_max**power
        # Kahan's sum, since a plain one in float32 stops growing after 2²⁴ steps.
        added = (weight + weak(state.weight_sum_residual)).astype(state.weight_sum.dtype)
        weight_sum = state.weight_sum + added
        c = weight / jnp.where(weight_sum > 0, weak(weight_sum), 1.0)

        y = _with_residuals(step, state)
        at_y = step._replace(params=y)
        nu = None if b2 is None else second_moment(state.nu, step.grads, b2)
        # z starts at the first step's weights, which may have been loaded after `init`.
        z = [
            jnp.where(state.lr_max < 0, now, old) - rate * u
            for now, old, u in zip(y, read(state.z, y), direction(at_y, nu), strict=True)
        ]
        # From the new z, since XLA would copy a donated buffer whose old value is still needed.
        size, again = rate * (1 - b1) * (1 - c), direction(at_y, unshared(nu))
        updates = [c * (new - now) - size * u for new, now, u in zip(z, y, again, strict=True)]
        updates, residual = _compensated(updates, y, step, state)
        return updates, state._replace(
            b1=jnp.asarray(b1),
            scheduled_lr=rate,
            lr_max=lr_max,
            weight_sum=weight_sum,
            weight_sum_residual=added - (weight_sum - state.weight_sum),
            z=z,
            nu=nu,
            residual=residual,
        )

    return Rule(init, update)


def schedule_free_adamw(
    learning_rate: optax.ScalarOrSchedule = 0.0025,
    *,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    weight_decay_mask: Mask = None,
    mask: Mask = None,
    warmup_steps: Scalar = 0,
    r: Scalar = 0.0,
    weight_lr_power: Scalar = 2.0,
    state_dtype: DTypeLike | None = None,
    pack: bool = False,
    rounding: str = "compensated",
) -> optax.GradientTransformationExtraArgs:
    """Schedule-free AdamW (arXiv:2405.15682), which averages its weights in place of a decay.

        v ← β₂v + (1−β₂)g²;   z ← z − γ·(g / (√(v / (1−β₂ⁿ)) + eps) + λy)
        w = n^r·(the highest γ so far)^weight_lr_power;   c = w / Σw
        x ← (1−c)·x + c·z;   y = β₁x + (1−β₁)·z

    The parameters are y, where gradients are taken. Evaluate and export x, which
    `schedule_free_eval_params` gives. It must be the last link of a chain.

    Args:
        learning_rate: γ, a number or a schedule. It needs no decay.
        b1: β₁, the share of x in y.
        b2: β₂.
        eps: Added to the root.
        weight_decay: λ, a number or a schedule.
        warmup_steps: Until this step, γ is multiplied by n / warmup_steps.
        r: The power of the step's number in its weight.
        weight_lr_power: The power of the rate in a step's weight.
        state_dtype: The dtype of the state, or "8bit" for v. By default float32, or float64 for
            float64 parameters. z is never narrower than its parameter.
        rounding: "compensated" keeps what rounding leaves out of a bfloat16 or float16 weight in
            the state, so that x is as exact as in float32. "nearest" drops it, as the source does.
        weight_decay_mask, mask, pack: As for `lion`.

    >>> tx, params = schedule_free_adamw(0.5, warmup_steps=2), jnp.ones(())
    >>> round(float(tx.update(3 * params, tx.init(params), params)[0]), 5)
    -0.25
    """
    b1, b2 = number("b1", b1, "(0, 1)"), number("b2", b2, "[0, 1)")
    eps = number("eps", eps, "[0, inf)")
    rule = _rule(b1, b2, eps, warmup_steps, r, weight_lr_power, state_dtype, rounding)
    return optimizer(rule, learning_rate, weight_decay, weight_decay_mask, mask, pack=pack)


def schedule_free_sgd(
    learning_rate: optax.ScalarOrSchedule = 1.0,
    *,
    momentum: Scalar = 0.9,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    weight_decay_mask: Mask = None,
    mask: Mask = None,
    warmup_steps: Scalar = 0,
    r: Scalar = 0.0,
    weight_lr_power: Scalar = 2.0,
    state_dtype: DTypeLike | None = None,
    pack: bool = False,
    rounding: str = "compensated",
) -> optax.GradientTransformationExtraArgs:
    """Schedule-free SGD (arXiv:2405.15682).

        z ← z − γ·(g + λy)

    All else is as in `schedule_free_adamw`, whose `b1` is `momentum` here.

    >>> tx, params = schedule_free_sgd(0.5), jnp.ones(())
    >>> float(tx.update(3 * params, tx.init(params), params)[0])
    -1.5
    """
    b1 = number("momentum", momentum, "(0, 1)")
    rule = _rule(b1, None, 0.0, warmup_steps, r, weight_lr_power, state_dtype, rounding)
    return optimizer(rule, learning_rate, weight_decay, weight_decay_mask, mask, pack=pack)


def schedule_free_eval_params(opt_state: PyTree, params: PyTree) -> PyTree:
    """The weights to evaluate and export: x, where the parameters are y. Works under jit.

    Args:
        opt_state: Any tree that holds the state of `schedule_free_adamw` or `schedule_free_sgd`,
            however deeply, such as an `nnx.Optimizer`.
        params: The parameters, or an NNX module. Leaves that no such state trains are kept.

    Returns:
        A new tree or module like `params`.

    >>> tx, params = schedule_free_sgd(1.0, momentum=0.5), jnp.zeros(())
    >>> state = tx.init(params)
    >>> for _ in range(2):  # z goes to -1 and then to -2.
    ...     updates, state = tx.update(jnp.ones(()), state, params)
    ...     params = optax.apply_updates(params, updates)
    >>> float(params), float(schedule_free_eval_params(state, params))
    (-1.75, -1.5)
    """
    nodes = jax.tree.leaves(opt_state, lambda x: isinstance(x, ScheduleFreeState))
    if not (states := [unpacked(unbox(x)) for x in nodes if isinstance(x, ScheduleFreeState)]):
        raise ValueError(
            "opt_state must hold the state of schedule_free_adamw or schedule_free_sgd, got "
            f"{type(opt_state).__name__} with neither inside. It is the first argument"
        )
    leaves, averages = by_path(params), {}
    for state in states:
        residuals = by_path(state.residual)
        for path, z in by_path(state.z).items():
            if (shape := jnp.shape(leaves[path]) if path in leaves else None) != jnp.shape(z):
                raise ValueError(
                    f"params must hold {path!r} with shape {jnp.shape(z)}, as opt_state does, got "
                    f"{shape}. Pass the tree that is trained, or one with more leaves"
                )
            y, b1 = widen(jnp.asarray(leaves[path])), weak(state.b1)
            y += jnp.astype(residuals.get(path, 0.0), y.dtype)
            x = y + (1 - b1) / b1 * (y - jnp.astype(z, y.dtype))
            averages[path] = jnp.where(state.lr_max < 0, y, x)

    # A module lists a tied variable under each of its names, and its optimizer under only one.
    nodes = jax.tree.leaves_with_path(params, is_box)
    tied = {id(x): dotted(path) for path, x in nodes if is_box(x) and dotted(path) in averages}

    def averaged(path: jax.tree_util.KeyPath, node: Any) -> Any:
        name = tied.get(id(node), dotted(path))
        return restore(averages[name], node) if name in averages else node

    return jax.tree.map_with_path(averaged, params, is_leaf=is_box)
