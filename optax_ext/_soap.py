"""SOAP: Vyas et al. 2024, arXiv:2409.11321, as the repository nikhilvyas/SOAP has it."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.typing import DTypeLike

from optax_ext._core import (
    AnyMesh,
    AxisName,
    Leaves,
    Mask,
    PyTree,
    Rule,
    Scalar,
    Step,
    Storage,
    batched,
    bias_correction,
    checked_mesh,
    choice,
    counter,
    ema,
    flag,
    integer,
    number,
    optimizer,
    placeholder,
    read,
    refusing_stacks,
    rms,
    sqrt,
    stored,
    unbox,
    zeros,
)

_LONG = 512  # An axis whose products outweigh the cost of more kernels.
Shape = tuple[int, ...]
Matrices = dict[int, jax.Array]  # One for each axis of a leaf that is preconditioned.


class SOAPState(NamedTuple):
    """The state of `soap`.

    Attributes:
        count: The calls of `update`, of which the first moves nothing.
        mu: The average of the rotated gradients.
        nu: The average of their squares.
        gram: For each leaf a tuple, with Lₖ for each axis k. An axis that is not preconditioned
            has a scalar placeholder.
        basis: The same for Qₖ.
    """

    count: jax.Array  # type: ignore[assignment]
    mu: PyTree
    nu: PyTree
    gram: PyTree
    basis: PyTree


class Axes(NamedTuple):
    """The options that decide which axes of a leaf get a matrix."""

    max_precond_dim: int
    merge_dims: bool
    precondition_1d: bool
    data_format: str

    def order(self, ndim: int) -> Shape:
        moves_channels = self.merge_dims and self.data_format == "channels_last" and ndim == 4
        return (0, 3, 1, 2) if moves_channels else tuple(range(ndim))

    def merged(self, shape: Shape) -> Shape:
        """The shape in which a leaf is rotated."""
        if not self.merge_dims:
            return shape
        sizes: list[int] = []
        for size in (shape[axis] for axis in self.order(len(shape)) if shape[axis] != 1):
            if sizes and sizes[-1] * size <= self.max_precond_dim:
                sizes[-1] *= size
            else:
                sizes.append(size)
        return tuple(sizes) or (1,)

    def sizes(self, shape: Shape) -> dict[int, int]:
        """The size of each axis of that shape which is preconditioned."""
        if 0 in shape or (len(shape) == 1 and not self.precondition_1d):
            return {}
        return {k: n for k, n in enumerate(self.merged(shape)) if n <= self.max_precond_dim}

    def merge(self, x: jax.Array) -> jax.Array:
        return x.transpose(self.order(x.ndim)).reshape(self.merged(x.shape))

    def unmerge(self, x: jax.Array, shape: Shape) -> jax.Array:
        order = self.order(len(shape))
        return x.reshape([shape[axis] for axis in order]).transpose(np.argsort(order).tolist())

    def matrices(self, p: jax.Array, diagonal: float) -> tuple[jax.Array, ...]:
        """A leaf's first L or Q. The rows of each are sharded as its axis of p is."""
        made = {}
        for k, n in self.sizes(p.shape).items():
            others = [axis for axis in range(p.ndim) if axis != k]
            column = jnp.broadcast_to(jnp.sum(p), n) if self.merge_dims else jnp.sum(p, others)
            blank = zeros(jnp.broadcast_to(column[:, None], (n, n)))
            made[k] = blank + diagonal * jnp.eye(n, dtype=blank.dtype)
        return tuple(made[k] if k in made else placeholder() for k in range(max(p.ndim, 1)))


def _rotate(x: jax.Array, bases: Matrices, precision: Any, *, back: bool = False) -> jax.Array:
    """R(x), which multiplies each axis by its Qᵀ, or `back` by Q."""
    for k, q in bases.items():
        along = 1 if back else 0
        if k == x.ndim - 1:  # In this order, neither product of a matrix needs a transpose.
            x = jnp.tensordot(x, q, (k, along), precision=precision)
        else:
            x = jnp.moveaxis(jnp.tensordot(q, x, (along, k), precision=precision), 0, k)
    return x


def _gram(g: jax.Array, k: int, precision: Any) -> jax.Array:
    rows = jnp.moveaxis(g, k, 0).reshape(g.shape[k], -1)

    def whole(rows: jax.Array) -> jax.Array:
        return jnp.matmul(rows, rows.T, precision=precision)

    if len(rows) < _LONG:
        return whole(rows)
    return lax.platform_dependent(rows, cpu=_gram_in_blocks, default=whole)


def _gram_in_blocks(rows: jax.Array) -> jax.Array:
    """For speed on a CPU. It is symmetric, so 10 blocks of the 16 are enough."""
    parts = stored(jnp.array_split(rows, 4))  # XLA has a slower kernel for a transposed operand.
    lower = [[x @ y.T for y in parts[: i + 1]] for i, x in enumerate(parts)]
    return jnp.block([[*row, *(x[i].T for x in lower[i + 1 :])] for i, row in enumerate(lower)])


def _in_turn_on_cpu(function: Callable[[jax.Array], jax.Array]) -> Callable[..., jax.Array]:
    """Under `vmap`, give LAPACK one matrix at a time.

    For a batch, jaxlib waits on XLA's own threads. As many batches at once as cores never end.
    """
    mapped = jax.custom_batching.custom_vmap(function)

    @mapped.def_vmap
    def _(size: int, in_batched: Any, stack: jax.Array) -> tuple[jax.Array, bool]:
        in_turn = partial(lax.map, function)
        return lax.platform_dependent(stack, cpu=in_turn, default=jax.vmap(function)), True

    return mapped


@_in_turn_on_cpu
def _qr(matrix: jax.Array) -> jax.Array:
    reflectors, scales = jnp.linalg.qr(matrix, mode="raw")  # Explicit axes fail in the making of R.
    return lax.linalg.householder_product(reflectors.T, scales)


@_in_turn_on_cpu
def _eigh(matrix: jax.Array) -> jax.Array:
    return jnp.linalg.eigh(matrix)[1][:, ::-1]


def _orthonormal(columns: jax.Array, rank: Scalar) -> jax.Array:
    """Q of a QR. Columns past the rank are rounding error, and the others decide Q without them."""
    return _qr(jnp.where(jnp.arange(len(columns), dtype=float)[None] < rank, columns, 0))


def _eigenvectors(gram: jax.Array, rank: int) -> jax.Array:
    return _orthonormal(_eigh(gram), rank) if rank < len(gram) else _eigh(gram)


def soap(
    learning_rate: optax.ScalarOrSchedule = 3e-3,
    *,
    b1: Scalar = 0.95,
    b2: Scalar = 0.95,
    shampoo_beta: Scalar | None = None,
    eps: Scalar = 1e-8,
    weight_decay: optax.ScalarOrSchedule = 0.01,
    weight_decay_mask: Mask = None,
    mask: Mask = None,
    precondition_frequency: int = 10,
    max_precond_dim: int | None = None,
    merge_dims: bool = False,
    precondition_1d: bool = False,
    normalize_grads: bool = False,
    data_format: str = "channels_first",
    correct_bias: bool = True,
    precision: str = "highest",
    mesh: AnyMesh = None,
    state_dtype: DTypeLike | None = None,
    axis_name: AxisName = None,
    rounding: str = "stochastic",
) -> optax.GradientTransformationExtraArgs:
    """SOAP (arXiv:2409.11321): Adam in the eigenvectors of Shampoo's preconditioners.

    Each axis k of a leaf has a matrix Lₖ and a basis Qₖ. Gₖ(g) is the Gram matrix of g along that
    axis, and R multiplies every axis by its Qₖᵀ. The first call only sets Lₖ = (1−β)Gₖ(g) and Qₖ
    to its eigenvectors. The later ones are steps n = 1, 2 and so on:

        m ← β₁m + (1−β₁)R(g);   v ← β₂v + (1−β₂)R(g)²
        θ ← (θ − γ·√(1−β₂ⁿ)/(1−β₁ⁿ)·R⁻¹(m / (√v + eps)))·(1 − γλ)
        Lₖ ← βLₖ + (1−β)Gₖ(g)
        every f steps:   sort Qₖ's columns, and v, by falling diag(QₖᵀLₖQₖ)
                         Qₖ ← Q of qr(LₖQₖ);   turn m into the new basis

    Early on, Lₖ is singular on the long side of a matrix. The source lets rounding choose the
    basis of its null space, and here the other columns decide it, so that runs can be repeated.

    A kernel and its transpose take the same steps. Heads that have an axis of their own get a basis
    of their own: for PyTorch's steps, join them with `in_layout`. Stacked layers need `per_layer`.
    `jax.grad` takes the bases as constants.

    Args:
        learning_rate: γ, a number or a schedule.
        b1: β₁.
        b2: β₂.
        shampoo_beta: β. By default β₂.
        eps: Added to √v.
        weight_decay: λ, a number or a schedule.
        precondition_frequency: The steps between two refreshes of the bases, f.
        max_precond_dim: The longest axis that is rotated, by default 10,000. An axis of size d
            costs 2d² numbers of state.
        merge_dims: First merge neighbouring axes, up to that size.
        precondition_1d: Rotate vectors too. Otherwise they take Adam's steps.
        normalize_grads: Scale each leaf's direction to a root mean square of 1.
        data_format: "channels_last" puts the last of four axes second, before they are merged.
        correct_bias: Apply the factor √(1−β₂ⁿ)/(1−β₁ⁿ).
        precision: Of the products on an accelerator. "highest" is float32, as in PyTorch. "high"
            and "default" are quicker, but blur the directions whose gradients are small.
        mesh: Each of its devices works on its own share of the leaves of a shape. Without it, that
            is done over the explicit axes that a leaf is sharded on.
        state_dtype: The dtype of m and v, or "8bit". By default, and always for L and Q, it is
            float32, or float64 for float64 parameters.
        axis_name: Under `shard_map`, pass () if each device has a model of its own. A shard of a
            leaf is refused, since the step needs all of it.
        weight_decay_mask, mask, rounding: As for `lion`.

    >>> state = soap(max_precond_dim=100).init(jnp.ones((1000, 32)))
    >>> [q.shape for q in state.basis]
    [(), (32, 32)]
    """
    b1, b2 = number("b1", b1, "[0, 1)"), number("b2", b2, "[0, 1)")
    beta = b2 if shampoo_beta is None else number("shampoo_beta", shampoo_beta, "[0, 1)")
    eps, storage = number("eps", eps, "[0, inf)"), Storage.of(state_dtype)
    if not isinstance(precondition_frequency, jax.core.Tracer):
        precondition_frequency = integer("precondition_frequency", precondition_frequency, 1)
    axes = Axes(
        integer("max_precond_dim", 10_000 if max_precond_dim is None else max_precond_dim, 1),
        flag("merge_dims", merge_dims),
        flag("precondition_1d", precondition_1d),
        choice("data_format", data_format, ("channels_first", "channels_last")),
    )
    normalize_grads = flag("normalize_grads", normalize_grads)
    correct_bias = flag("correct_bias", correct_bias)
    precision = choice("precision", precision, ("highest", "high", "default"))
    rotate, mesh = partial(_rotate, precision=precision), checked_mesh(mesh)

    def init(params: PyTree) -> SOAPState:
        gram, basis = (
            jax.tree.map(partial(axes.matrices, diagonal=x), unbox(params)) for x in (0.0, 1.0)
        )
        return SOAPState(counter(), storage.signed(params), storage.unsigned(params), gram, basis)

    def by_axis(leaf: jax.Array, matrices: Sequence[jax.Array]) -> Matrices:
        return dict(zip(axes.sizes(leaf.shape), matrices, strict=True))

    def adam(is_first: jax.Array, g: jax.Array, m: jax.Array, v: jax.Array, *qs: jax.Array) -> Any:
        """One leaf's direction, its new m and v, and each Gₖ(g)."""
        shape, bases, g = g.shape, by_axis(g, qs), axes.merge(g)
        rotated = jnp.where(is_first, 0, axes.unmerge(rotate(g, bases), shape))
        m, v = b1 * m + (1 - b1) * rotated, b2 * v + (1 - b2) * rotated * rotated
        u = axes.unmerge(rotate(axes.merge(m / (sqrt(v) + eps)), bases, back=True), shape)
        if normalize_grads:
            u = u / (rms(u) + 1e-30)
        return u, m, v, *(_gram(g, k, precision) for k in bases)

    def begin(m: jax.Array, v: jax.Array, *matrices: jax.Array) -> Any:
        ls = lax.stop_gradient(matrices[len(matrices) // 2 :])
        return m, v, *(_eigenvectors(x, m.size // len(x)) for x in ls), *ls

    def refresh(calls: jax.Array, m: jax.Array, v: jax.Array, *matrices: jax.Array) -> Any:
        constants, half = lax.stop_gradient(matrices), len(matrices) // 2
        qs, ls = constants[:half], constants[half:]
        shape, bases, v, new = v.shape, by_axis(v, qs), axes.merge(v), {}
        for (k, q), gram in zip(bases.items(), ls, strict=True):
            product = jnp.matmul(gram, q, precision=precision)
            order = jnp.argsort(jnp.sum(q * product, 0), descending=True)
            v = jnp.take(v, order, k, mode="clip")
            new[k] = _orthonormal(product[:, order], calls * (v.size // len(q)))
        m = rotate(rotate(axes.merge(m), bases, back=True), new)
        return axes.unmerge(m, shape), axes.unmerge(v, shape), *new.values(), *ls

    def each(function: Callable[..., Any], leaves: list[Leaves]) -> list[Leaves]:
        layouts = ["o" * arrays[0].ndim for arrays in leaves]
        return batched(lambda _, *arrays: function(*arrays), leaves, layouts, mesh)

    def update(step: Step, state: SOAPState) -> tuple[Leaves, SOAPState]:
        grams, bases = (_matrices(x, step.grads, axes) for x in (state.gram, state.basis))
        is_first, n = state.count == 0, jnp.maximum(step.n - 1, 1)
        mu, nu = read(state.mu, step.grads), read(state.nu, step.grads)
        leaves = [[g, m, v, *qs] for g, m, v, qs in zip(step.grads, mu, nu, bases, strict=True)]
        results = each(partial(adam, is_first), leaves)
        grams = [ema(old, x[3:], beta) for old, x in zip(grams, results, strict=True)]
        kept = [[*x[1:3], *qs] for x, qs in zip(results, bases, strict=True)]

        def renewed(function: Callable[..., Any]) -> list[Leaves]:
            new = each(function, [x + ls for x, ls in zip(kept, grams, strict=True)])
            return [x[: len(old)] for x, old in zip(new, kept, strict=True)]

        branch = jnp.where(is_first, 2, (state.count % precondition_frequency == 0).astype(int))
        branches = lambda: kept, lambda: renewed(partial(refresh, step.n)), lambda: renewed(begin)
        last = lax.switch(branch, branches)

        size: Scalar = 1.0
        if correct_bias:
            size = jnp.sqrt(bias_correction(b2, n)) / bias_correction(b1, n)
        pairs = zip(results, step.decays, strict=True)
        directions = [size * (1 - step.rate * decay) * x[0] for x, decay in pairs]
        updates = [jnp.where(is_first, 0, u) for u in step.descend(step.decayed(directions))]
        return updates, state._replace(
            mu=[x[0] for x in last],
            nu=[x[1] for x in last],
            gram=_with_placeholders(grams, state.gram),
            basis=_with_placeholders([x[2:] for x in last], state.basis),
        )

    rule = Rule(init, update, per_leaf=True, axis_name=axis_name)
    tx = optimizer(
        rule, learning_rate, weight_decay, weight_decay_mask, mask, pack=False, rounding=rounding
    )
    return refusing_stacks("soap", tx)


def _matrices(tree: PyTree, leaves: Leaves, axes: Axes) -> list[Leaves]:
    """Each leaf's matrices in a tree of state, without the placeholders."""
    arrays, found = iter(jax.tree.leaves(tree)), []
    for leaf in leaves:
        own = {k: x for k, x in enumerate(islice(arrays, max(leaf.ndim, 1))) if x.ndim}
        if (sizes := {k: len(x) for k, x in own.items()}) != (wanted := axes.sizes(leaf.shape)):
            raise ValueError(
                f"a leaf of shape {leaf.shape} needs matrices of sizes {wanted} by axis, but the "
                f"state has {sizes}: it was made for other parameters or options"
            )
        found.append([jnp.astype(x, leaf.dtype) for x in own.values()])
    return found


def _with_placeholders(matrices: list[Leaves], like: PyTree) -> Leaves:
    """The inverse of `_matrices`."""
    new = chain.from_iterable(matrices)
    return [next(new) if x.ndim else x for x in jax.tree.leaves(like)]
