"""Muon: Jordan et al. 2024, "Muon: An optimizer for hidden layers in neural networks"."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import DTypeLike

from _optax_ext_common.layouts import ADAMW, Layouts, checked_layouts, size_of
from optax_ext._core import (
    AnyMesh,
    AxisName,
    Leaves,
    Mask,
    PyTree,
    Rule,
    Scalar,
    Stack,
    Step,
    Storage,
    batched,
    bias_correction,
    checked_mesh,
    checked_stack,
    choice,
    counter,
    ema,
    flag,
    integer,
    is_zero,
    newton_schulz,
    newton_schulz_in_bfloat16,
    normalized,
    number,
    optimizer,
    placeholder,
    rate_adjustment,
    read,
    rsqrt,
    scheduled,
    second_moment,
    sqrt,
    state_like,
    tree_of,
    with_cautious_decay,
)
from optax_ext._matrix_layouts import muon_layouts

_COEFFICIENTS = {
    "original": [(3.4445, -4.775, 2.0315)],
    "quintic": [
        (4.0848, -6.8946, 2.927),
        (3.9505, -6.3029, 2.6377),
        (3.7418, -5.5913, 2.3037),
        (2.8769, -3.1427, 1.2046),
        (2.8366, -3.0525, 1.2012),
    ],
    "polar_express": [
        (8.156554524902461, -22.48329292557795, 15.878769915207462),
        (4.042929935166739, -2.808917465908714, 0.5000178451051316),
        (3.8916678022926607, -2.772484153217685, 0.5060648178503393),
        (3.285753657755655, -2.3681294933425376, 0.46449024233003106),
        (2.3465413258596377, -1.7097828382687081, 0.42323551169305323),
    ],
}


class MuonState(NamedTuple):
    """The state of `muon`.

    Attributes:
        count: The steps taken.
        mu: The average of the gradients, for Muon's leaves and AdamW's.
        nu: AdamW's average of squares. A leaf of Muon's has NorMuon's, or a scalar placeholder.
    """

    count: jax.Array  # type: ignore[assignment]
    mu: PyTree
    nu: PyTree


def _coefficients(value: Any) -> list[list[Scalar]]:
    if isinstance(value, str):
        value = _COEFFICIENTS[choice("ns_coefficients", value, _COEFFICIENTS)]
    is_nested = isinstance(value, tuple | list) and value and isinstance(value[0], tuple | list)
    rows = value if is_nested else [value]
    if not all(isinstance(row, tuple | list) and len(row) == 3 for row in rows):
        raise ValueError(
            f"ns_coefficients must be a name, three numbers or a list of such, got {value!r}"
        )
    return [[number("ns_coefficients", x, "(-inf, inf)") for x in row] for row in rows]


def shorter_side(shape: Sequence[int], layout: str) -> str:
    """NorMuon's mean is over the inputs, unless there are more of those than outputs."""
    return "i" if size_of(shape, layout, "o") >= size_of(shape, layout, "i") else "o"


def _averaged_axes(shape: Sequence[int], layout: str) -> list[int]:
    return [axis for axis, letter in enumerate(layout) if letter == shorter_side(shape, layout)]


def _norm(x: jax.Array, axis: int | None = None) -> jax.Array:
    return sqrt(jnp.sum(x * x, axis, keepdims=True))


def muon(
    learning_rate: optax.ScalarOrSchedule = 0.02,
    *,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    momentum: optax.ScalarOrSchedule = 0.95,
    nesterov: bool = True,
    adjust_lr_fn: str | None = "original",
    ns_coefficients: str | Sequence[Scalar] | Sequence[Sequence[Scalar]] = "original",
    ns_steps: int | None = None,
    ns_dtype: str = "bfloat16",
    ns_eps: Scalar = 1e-7,
    safety_factor: Scalar = 1.0,
    clamp_norm: bool = False,
    equal_rows: bool = False,
    exact_norm: bool = False,
    normuon_beta: Scalar | None = None,
    cautious_decay: bool = False,
    adjust_decay: bool = False,
    adam_lr_scale: Scalar | None = None,
    b1: Scalar = 0.9,
    b2: Scalar = 0.95,
    eps: Scalar = 1e-10,
    layouts: Layouts = None,
    stack: Stack | None = None,
    mesh: AnyMesh = None,
    weight_decay_mask: Mask = None,
    mask: Mask = None,
    state_dtype: DTypeLike | None = None,
    axis_name: AxisName = None,
    rounding: str = "stochastic",
) -> optax.GradientTransformationExtraArgs:
    """Muon for a model's hidden matrices, and AdamW for its embeddings, its head and its vectors.

    For a matrix with m outputs along its rows and n inputs:

        M ← μM + (1−μ)g;   X = (1−μ)g + μM;   X ← X / (safety_factor·‖X‖ + ns_eps)
        ns_steps times:   A = XXᵀ;   X ← aX + (bA + cA²)X
        θ ← θ − γ·(sX + λθ)

    `muon_layouts` shows which leaves are such matrices. The defaults are muon-optimizer's.

    Args:
        learning_rate: γ, a number or a schedule.
        weight_decay: λ, a number or a schedule. It is AdamW's too.
        momentum: μ, a number or a schedule.
        nesterov: If False, X = M.
        adjust_lr_fn: "original" for s = √max(1, m/n), "match_rms_adamw" for s = 0.2·√max(m, n),
            "spectral_unclamped" for s = √(m/n), or None for s = 1.
        ns_coefficients: (a, b, c), or a list with those of each iteration, whose last repeats.
            The names are "original", "quintic" for timm's, and "polar_express" for nanochat's.
        ns_steps: The number of iterations. None means 5.
        ns_dtype: "bfloat16" to round the iteration's matrices to that, or "float32" not to.
        ns_eps: It keeps X finite where the gradient is zero.
        safety_factor: A margin for the rounding of ‖X‖.
        clamp_norm: Divide by max(safety_factor·‖X‖, ns_eps), as timm does.
        equal_rows: First give every row of X the same norm, ‖X‖/√m.
        exact_norm: After the iteration, scale X to the norm √min(m, n).
        normuon_beta: β of NorMuon, which is off by default. It averages v ← βv + (1−β)·mean(X²)
            for each row, or each column if m < n, divides X by √v, and restores its norm.
        cautious_decay: Decay a matrix's entry only where X has its sign.
        adjust_decay: Multiply a matrix's λ by s too.
        adam_lr_scale: AdamW's rate over γ. None means 1 with "match_rms_adamw", and otherwise
            0.015, which gives 3e-4 at the default γ.
        b1, b2, eps: AdamW's.
        layouts: Overrides the choice of `muon_layouts`. It maps leaves' dotted paths or glob
            patterns to "adamw" or a layout, and the first match holds. One layout alone is for
            every leaf but the vectors. In a layout, the letter before "..." repeats as needed.
        stack: As for `per_layer`. By default, layers are taken to be stacked on the first axis
            around any norm whose scale is a matrix.
        mesh: Each of its devices iterates on its own share of the matrices. Without it, that is
            done over the explicit axes that a leaf is sharded on.
        weight_decay_mask, mask, rounding: As for `lion`.
        state_dtype: The dtype of the state, or "8bit". By default float32, or float64 for float64
            parameters.
        axis_name: Under `shard_map`, pass () if each device has a model of its own. A shard of a
            leaf is refused, since the step needs all of it.

    >>> params = {"hidden": {"kernel": jnp.ones((4, 8))}, "head": {"kernel": jnp.ones((8, 2))}}
    >>> jax.tree.map(jnp.shape, muon().init(params).nu)
    {'head': {'kernel': (8, 2)}, 'hidden': {'kernel': ()}}
    """
    momentum_at, nesterov = scheduled("momentum", momentum, "[0, 1)"), flag("nesterov", nesterov)
    adjustment = (lambda *_: 1.0) if adjust_lr_fn is None else rate_adjustment(adjust_lr_fn)
    coefficients = _coefficients(ns_coefficients)
    steps = 5 if ns_steps is None else integer("ns_steps", ns_steps, 0)
    number("ns_steps", steps, "[0, 100)")
    is_rounded = choice("ns_dtype", ns_dtype, ("bfloat16", "float32")) == "bfloat16"
    ns_eps = number("ns_eps", ns_eps, "(0, inf)")
    safety_factor = number("safety_factor", safety_factor, "[1, inf)")
    clamp_norm, equal_rows = flag("clamp_norm", clamp_norm), flag("equal_rows", equal_rows)
    exact_norm, adjust_decay = flag("exact_norm", exact_norm), flag("adjust_decay", adjust_decay)
    cautious_decay = flag("cautious_decay", cautious_decay)
    beta = None if normuon_beta is None else number("normuon_beta", normuon_beta, "[0, 1)")
    if adam_lr_scale is None:
        adam_lr_scale = 1.0 if str(adjust_lr_fn).lower() == "match_rms_adamw" else 0.015
    adam_lr_scale = number("adam_lr_scale", adam_lr_scale, "[0, inf)")
    b1, b2 = number("b1", b1, "[0, 1)"), number("b2", b2, "[0, 1)")
    eps, storage = number("eps", eps, "[0, inf)"), Storage.of(state_dtype)
    layouts, mesh = checked_layouts(layouts), checked_mesh(mesh)
    stack = None if stack is None else checked_stack(stack)

    def orthogonalized(x: jax.Array, inputs: int) -> jax.Array:
        if equal_rows:
            wanted = _norm(x) / math.sqrt(x.shape[1 - inputs])
            x = x * (wanted / jnp.maximum(_norm(x, inputs), 1e-6))
        size = safety_factor * _norm(x)
        x = x / (jnp.maximum(size, ns_eps) if clamp_norm else size + ns_eps)
        x = (newton_schulz_in_bfloat16 if is_rounded else newton_schulz)(x, coefficients, steps)
        return x * (math.sqrt(min(x.shape)) / jnp.maximum(_norm(x), 1e-6)) if exact_norm else x

    def direction(layout: str, x: jax.Array, *nu: jax.Array) -> Leaves:
        """X, and the new v if there is one, for one matrix in a leaf's own layout."""
        order = sorted(range(x.ndim), key=lambda axis: layout[axis] != layout[0])
        arranged = x.transpose(order)
        matrix = arranged.reshape(size_of(x.shape, layout, layout[0]), -1)
        matrix = orthogonalized(matrix, inputs=0 if layout[0] == "i" else 1)
        x = matrix.reshape(arranged.shape).transpose(np.argsort(order))
        if beta is None:
            return [x]
        (v,) = ema(nu, [jnp.mean(x * x, _averaged_axes(x.shape, layout), keepdims=True)], beta)
        y = x * rsqrt(jnp.maximum(v, 1e-10))
        return [y * (_norm(x) / jnp.maximum(_norm(y), 1e-10)), v]

    def init(params: PyTree) -> MuonState:
        chosen = iter(muon_layouts(params, layouts, stack=stack).values())

        def like_nu(p: jax.Array) -> jax.Array:
            if (layout := next(chosen)) == ADAMW:
                return p
            if beta is None or not p.size:
                return placeholder()
            # It is small, so it is sharded only along "b", and each device has what it needs.
            each = jnp.sum(p, [k for k in range(p.ndim) if layout[k] != "b"], keepdims=True)
            averaged = _averaged_axes(p.shape, layout)
            shape = [1 if k in averaged else n for k, n in enumerate(p.shape)]
            return jnp.broadcast_to(each, shape)

        nu = storage.unsigned(state_like(like_nu, params))
        return MuonState(counter(), storage.signed(params), nu)

    def update(step: Step, state: MuonState) -> tuple[Leaves, MuonState]:
        chosen = list(muon_layouts(tree_of(step.params, state.mu), layouts, stack=stack).values())
        mu, nu = read(state.mu, step.params), read(state.nu, step.params)
        updates, decay, inputs = list(step.grads), momentum_at(state.count), {}
        root = jnp.sqrt(bias_correction(b2, step.n))
        scale = root / bias_correction(b1, step.n)
        for k, (layout, g) in enumerate(zip(chosen, step.grads, strict=True)):
            if layout == ADAMW:
                (mu[k],), (nu[k],) = ema(mu[k], [g], b1), second_moment(nu[k], [g], b2)
                (u,) = normalized([mu[k]], [nu[k]], eps * root, scale)
                updates[k] = adam_lr_scale * _decayed(u, step.params[k], step.decays[k])
            elif g.size:
                (mu[k],) = ema(mu[k], [g], decay)
                (x,) = ema(mu[k], [g], decay) if nesterov else [mu[k]]
                inputs[k] = [x] if beta is None else [x, nu[k]]

        results = batched(direction, [*inputs.values()], [chosen[k] for k in inputs], mesh)
        decayed = with_cautious_decay if cautious_decay else _decayed
        for k, (x, *v) in zip(inputs, results, strict=True):
            s = adjustment(size_of(x.shape, chosen[k], "o"), size_of(x.shape, chosen[k], "i"))
            own_decay = s * step.decays[k] if adjust_decay else step.decays[k]
            updates[k], (nu[k],) = decayed(s * x, step.params[k], own_decay), v or (nu[k],)
        return step.descend(updates), state._replace(mu=mu, nu=nu)

    rule = Rule(init, update, per_leaf=True, axis_name=axis_name)
    return optimizer(
        rule, learning_rate, weight_decay, weight_decay_mask, mask, pack=False, rounding=rounding
    )


def _decayed(u: jax.Array, p: jax.Array, decay: Scalar) -> jax.Array:
    return u if is_zero(decay) else u + decay * p
