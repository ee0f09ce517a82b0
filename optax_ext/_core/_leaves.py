"""Leaves of parameters and state: checking them, their precision, and making new ones."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from ._fusion import barriers, is_traced
from ._scalars import Scalar

PyTree = Any
Leaves = list[jax.Array]


def float_leaves(name: str, tree: PyTree) -> Leaves:
    """The leaves of a tree, which must be dense, real and floating."""
    leaves = []
    for path, x in jax.tree.leaves_with_path(tree, is_leaf=_is_sparse):
        kind = getattr(x, "dtype", type(x))
        if _is_sparse(x) or not jnp.issubdtype(kind, jnp.floating):
            found = "sparse" if _is_sparse(x) else getattr(kind, "__name__", kind)
            raise TypeError(
                f"{name}{jax.tree_util.keystr(path)} is {found}; only dense, real, floating-point "
                "leaves are allowed. Convert it, or leave it out with optax.partition."
            )
        leaves.append(jnp.asarray(x))
    return leaves


def _is_sparse(x: Any) -> bool:
    return hasattr(x, "todense")


def paired_leaves(grads: PyTree, params: PyTree | None) -> tuple[Leaves, Leaves]:
    """The leaves of the arguments of `update`, checked against each other."""
    if params is None:
        raise ValueError("params is required, got None: call update(grads, state, params)")
    gs, ps = float_leaves("grads", grads), float_leaves("params", params)
    found: object = jax.tree.structure(unbox(grads))
    if found != (wanted := jax.tree.structure(unbox(params))):
        raise ValueError(f"grads must have the structure of params, {wanted}, got {found}")
    for (path, _), g, p in zip(jax.tree.leaves_with_path(grads), gs, ps, strict=True):
        if g.shape != p.shape:
            raise ValueError(
                f"grads{jax.tree_util.keystr(path)} must have its parameter's shape, {p.shape}, "
                f"got {g.shape}"
            )
    return gs, ps


def working_dtype(*leaves: Any) -> np.dtype:
    """The dtype of arithmetic on these leaves: float32, or float64 if any of them is."""
    wide = any(jnp.result_type(x) == jnp.float64 for x in leaves)
    return np.dtype(np.float64 if wide else np.float32)


def is_half(x: jax.Array) -> bool:
    """Whether x is narrower than the arithmetic on it."""
    return jnp.result_type(x) != working_dtype(x)


def widen(x: jax.Array) -> jax.Array:
    """x in the dtype of arithmetic."""
    return x.astype(working_dtype(x))


def wide_leaves(tree: PyTree) -> Leaves:
    """The leaves of a tree of state, each in the dtype of its own arithmetic."""
    return [widen(jnp.asarray(x)) for x in jax.tree.leaves(tree)]


def rounded(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """x rounded to a narrower dtype, in its own. On a GPU, XLA may drop a cast down and up."""
    have, want = jnp.finfo(x.dtype), jnp.finfo(dtype)
    if want.nmant < have.nmant:
        x = lax.reduce_precision(x, have.nexp, want.nmant)
    # The cast is left only what `reduce_precision` would get wrong: the ends of the range.
    return x.astype(dtype).astype(x.dtype) if want.nexp < have.nexp else x


def round_to(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """A cast whose rounding survives compilation."""
    return rounded(x, dtype).astype(dtype)


def unshared(tree: PyTree) -> PyTree:
    """The same values, but XLA will not share what is computed from them with other uses.

    This is for speed. On a CPU, XLA writes a shared intermediate such as g² to memory, which costs
    more than computing it twice. On an accelerator it fuses both uses into one pass.
    """
    if not is_traced(tree):
        return tree
    return lax.platform_dependent(tree, cpu=barriers, default=lambda same: same)


def read(tree: PyTree, like: Leaves) -> Leaves:
    """The leaves of a tree of state, in the dtypes of `like`."""
    return [jnp.astype(x, y.dtype) for x, y in zip(jax.tree.leaves(tree), like, strict=True)]


def tree_of(leaves: Iterable[Any], like: PyTree) -> PyTree:
    """The leaves in the structure of `like`."""
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def restore(values: PyTree, like: PyTree) -> PyTree:
    """The leaves of `values`, in the structure and dtypes of `like`."""
    pairs = zip(jax.tree.leaves(values), jax.tree.leaves(like), strict=True)
    return tree_of((lax.convert_element_type(x, jnp.result_type(y)) for x, y in pairs), like)


def accumulate(tree: PyTree, decay: Scalar, gain: Scalar, values: Leaves) -> Leaves:
    """decay·old + gain·new, leaf by leaf."""
    return [decay * m + gain * x for m, x in zip(read(tree, values), values, strict=True)]


def ema(tree: PyTree, values: Leaves, decay: Scalar) -> Leaves:
    """One step of an exponential moving average."""
    return accumulate(tree, decay, 1 - decay, values)


def state_dtype_for(p: jax.Array, dtype: DTypeLike | None) -> np.dtype:
    """The dtype in which state for p is stored: the one asked for, or that of arithmetic."""
    return working_dtype(p) if dtype is None else jax.dtypes.canonicalize_dtype(dtype)


def zeros_like(p: jax.Array, dtype: DTypeLike | None = None) -> jax.Array:
    """Zero state for one parameter, sharded like it."""
    zeros = jnp.zeros_like(p, state_dtype_for(p, dtype))
    if isinstance(p, jax.core.Tracer):
        # Under jit a constant would come out replicated. Depending on p gives it p's sharding.
        return jnp.where(False, p.astype(zeros.dtype), zeros)
    return zeros


def zeros(params: PyTree, dtype: DTypeLike | None = None) -> PyTree:
    """Zero state for every parameter."""
    return jax.tree.map(lambda p: zeros_like(p, dtype), params)


def scalar(params: PyTree, value: Scalar) -> jax.Array:
    """A new scalar of state, as precise as the arithmetic on these parameters."""
    return jnp.array(value, working_dtype(*jax.tree.leaves(params)))


def counter() -> jax.Array:
    """A new step counter."""
    return jnp.zeros((), jnp.int32)


def placeholder() -> jax.Array:
    """Stands where one leaf needs no state. Orbax refuses arrays of size zero."""
    return jnp.zeros((), jnp.float32)


def state_like(make: Callable[[jax.Array], jax.Array], params: PyTree) -> PyTree:
    """`jax.tree.map` for state that may not have its parameter's shape.

    Flax keeps a parameter's sharding in a box around it, and applies it to whatever it finds in
    the box. State of another shape is therefore taken out.
    """

    def one(node: Any) -> Any:
        made = jax.tree.map(make, node)
        shapes = [[jnp.shape(x) for x in jax.tree.leaves(tree)] for tree in (node, made)]
        return made if shapes[0] == shapes[1] else unbox(made)

    return jax.tree.map(one, params, is_leaf=is_box)


def unbox(tree: PyTree) -> PyTree:
    """The tree without Flax's boxes: NNX variables and Linen's partitioning metadata."""

    def content(node: Any) -> Any:
        if not is_box(node):
            return node
        return jax.tree.leaves(node, is_leaf=lambda child: child is not node)[0]

    return jax.tree.map(content, tree, is_leaf=is_box)


def is_box(node: Any) -> bool:
    """Whether a node is one of Flax's boxes."""
    return hasattr(type(node), "get_metadata") or hasattr(type(node), "replace_boxed")
