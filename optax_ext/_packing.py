"""Converting a state between its packed and its plain layout.

Pickles from release 7078e8c look for `Pack` and `Packed` in this module.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import DictKey, KeyPath

from optax_ext._core import (
    Pack,
    Packed,
    PyTree,
    by_path,
    dotted,
    is_packed,
    members,
    tree_of,
    unbox,
)


def unpacked(tree: PyTree) -> PyTree:
    """The same state, with a tree like the parameters, unboxed, in place of each `Packed`."""

    def plain(node: Any) -> PyTree:
        if not is_packed(node):
            return node
        node = unbox(node)
        packs = node.packs.values()
        rows = {path: x for pack in packs for path, x in _rows(pack).items()}
        return jax.tree.map_with_path(
            lambda path, x: rows.get(dotted(path), x), node.rest, is_leaf=lambda x: x is None
        )

    _refuse_batches(tree)
    return jax.tree.map(plain, tree, is_leaf=is_packed)


def _rows(pack: Pack) -> dict[str, Any]:
    paths = members(pack)
    # Iterating over a sharded array would bring its rows to one device.
    rows = jnp.unstack(pack.rows) if isinstance(pack.rows, jax.Array) else pack.rows
    return dict(zip(paths, rows, strict=True))


def _refuse_batches(tree: PyTree) -> None:
    """The axis that `vmap` or `pmap` puts first could be as long as a pack, and pass for it."""

    def is_state(node: Any) -> bool:
        return isinstance(node, tuple) and "count" in getattr(node, "_fields", ())

    for state in filter(is_state, jax.tree.leaves(unbox(tree), is_state)):
        if jnp.ndim(state.count) and any(map(is_packed, jax.tree.leaves(state, is_packed))):
            raise ValueError(
                f"this is a batch of packed states, with a count of shape {state.count.shape}. "
                "Convert one of them, or call repack under jax.vmap."
            )


def repack(opt_state: PyTree, like: PyTree) -> PyTree:
    """Convert a state to the layout of another: packed, not packed, or packed in another way.

    No value changes. An array that is in no pack on either side is shared, not copied.

    Args:
        opt_state: Any tree that holds optimizer states.
        like: A state of the same transformation, made with the `pack` that is wanted. It may be
            abstract, as from `jax.eval_shape(tx.init, params)`.

    Raises:
        ValueError: If the two differ in more than their packing, or are batches of states.

    >>> import optax_ext
    >>> params = {"a": jnp.ones(3), "b": jnp.ones(3)}
    >>> state = optax_ext.lion(pack=True).init(params)
    >>> repack(state, like=optax_ext.lion().init(params)).mu["b"].shape
    (3,)
    """
    _refuse_batches(like)
    left = by_path(unpacked(opt_state))

    def take(path: KeyPath, shape: tuple[int, ...], dtype: Any) -> Any:
        if (name := dotted(path)) not in left:
            raise ValueError(
                f"like has {name}, which opt_state lacks. Both must be states of one "
                "transformation, and not dicts made from them, as by nnx.state or a restore "
                "without a target."
            )
        x = left.pop(name)
        if (jnp.shape(x), _dtype(x)) != (shape, dtype):
            raise ValueError(
                f"{name} is {_dtype(x)} {jnp.shape(x)} in opt_state, and {dtype} {shape} in like"
            )
        return x

    def stack(root: KeyPath, pack: Pack) -> jax.Array:
        shape, dtype = pack.rows.shape[1:], pack.rows.dtype
        return jnp.stack([take((*root, DictKey(path)), shape, dtype) for path in members(pack)])

    def fill(root: KeyPath, node: Any) -> Any:
        if not is_packed(node):
            return take(root, jnp.shape(node), _dtype(node))
        rest = jax.tree.map_with_path(lambda path, x: fill((*root, *path), x), node.rest)
        return Packed(rest, {k: x._replace(rows=stack(root, x)) for k, x in node.packs.items()})

    filled = jax.tree.map_with_path(fill, unbox(like), is_leaf=is_packed)
    if left:
        raise ValueError(f"opt_state has {next(iter(left))}, which like lacks")
    return tree_of(jax.tree.leaves(filled), like)


def _dtype(x: Any) -> Any:
    return x.dtype if hasattr(x, "dtype") else jnp.result_type(x)
