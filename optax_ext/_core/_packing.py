"""Small leaves of one shape and dtype, stacked so that a step treats them as one.

Only `init` chooses what is stacked. The state records that choice, and all else reads it there, so
no two functions can disagree about it. This is a stored format: `choose` must never change.
"""

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ._fusion import unstacked
from ._leaves import Leaves, PyTree, is_box, tree_of, unbox
from ._older_jax import varying_axes
from ._paths import dotted
from ._scalars import Scalar

_LARGE = 2**18  # A leaf of this many entries is left alone.


class Pack(NamedTuple):
    rows: jax.Array  # One for each path, in their sorted order.
    paths: dict[str, None]  # As keys, they are part of the tree and are known while compiling.


class Packed(NamedTuple):
    """Stands in a state where a tree like the parameters would."""

    rest: PyTree  # That tree, with None for each leaf that is in a pack.
    packs: dict[str, Pack]  # Each is named by a hash of its paths, so a checkpoint fits no other.


def is_packed(node: Any) -> bool:
    return isinstance(node, Packed)


def _paths(tree: PyTree) -> list[str]:
    return [dotted(path) for path, _ in jax.tree.leaves_with_path(unbox(tree))]


class Packing(NamedTuple):
    """Where the leaves of a tree go. Each is given by its position in `paths`."""

    paths: list[str]
    rest: list[int]
    packs: dict[str, list[int]]  # In the order of their names.

    @classmethod
    def choose(cls, params: PyTree) -> "Packing":
        """The packing for these parameters, which is the same under jit and outside it."""
        paths, leaves, alike = _paths(params), jax.tree.leaves(params), defaultdict(list)
        nodes = jax.tree.leaves(params, is_box)
        marked = [_has_axis_names(node) for node in nodes for _ in jax.tree.leaves(node)]
        places = jax.tree.leaves_with_path(unbox(params), lambda x: x is None)
        uses = Counter(dotted(path) for path, _ in places)  # Keys may hold dots themselves.
        for k in sorted(range(len(paths)), key=paths.__getitem__):
            kind = jax.typeof(leaves[k])
            sharded = marked[k] or any(kind.sharding.spec) or varying_axes(leaves[k])
            if 0 < kind.size < _LARGE and not sharded and uses[paths[k]] == 1:
                alike[kind.shape, kind.dtype].append(k)
        packs = {_name([paths[k] for k in own]): own for own in alike.values() if len(own) > 1}
        return cls._with_rest(paths, packs)

    @classmethod
    def recorded(cls, packed: Packed, params: PyTree) -> "Packing":
        """The packing that a state was made with."""
        paths = _paths(params)
        positions = {path: k for k, path in enumerate(paths)}
        own = [*_paths(packed.rest), *(x for pack in packed.packs.values() for x in pack.paths)]
        if odd := (Counter(paths) - Counter(own)) or (Counter(own) - Counter(paths)):
            raise ValueError(
                f"the packed state was made for other parameters: only one has {next(iter(odd))}"
            )
        packs = {name: [positions[x] for x in members(pack)] for name, pack in packed.packs.items()}
        packing = cls._with_rest(paths, packs)
        if [paths[k] for k in packing.rest] != own[: len(packing.rest)]:
            raise ValueError("the packed state was made for these parameters in another order")
        return packing

    @classmethod
    def _with_rest(cls, paths: list[str], packs: dict[str, list[int]]) -> "Packing":
        taken = {k for own in packs.values() for k in own}
        rest = [k for k in range(len(paths)) if k not in taken]
        return cls(paths, rest, dict(sorted(packs.items())))

    def tree(self, tree: PyTree) -> Packed:
        """A tree like the parameters, packed. Flax's boxes stay on the leaves that are not."""
        leaves, alone = jax.tree.leaves(tree), set(self.rest)
        rest = tree_of((x if k in alone else None for k, x in enumerate(leaves)), tree)
        rest = jax.tree.map(lambda x: x if jax.tree.leaves(x) else unbox(x), rest, is_leaf=is_box)
        packs = {
            name: Pack(jnp.stack([leaves[k] for k in own]), {self.paths[k]: None for k in own})
            for name, own in self.packs.items()
        }
        return Packed(rest, packs)

    def gather(self, name: str, leaves: Leaves) -> Leaves:
        """The leaves in the order of a `Packed`'s: the rest, and then a stack for each pack."""
        for first, *others in self.packs.values():
            for k in others:
                if _kind(leaves[k]) != _kind(leaves[first]):
                    raise ValueError(
                        f"the state packs {self.paths[first]} with {self.paths[k]}, but in {name} "
                        f"they are {jax.typeof(leaves[first])} and {jax.typeof(leaves[k])}. Make "
                        "them alike, or convert the state to another packing with optax_ext.repack."
                    )
        stacks = [jnp.stack([leaves[k] for k in own]) for own in self.packs.values()]
        return [*(leaves[k] for k in self.rest), *stacks]

    def scatter(self, leaves: Leaves) -> Leaves:
        """The inverse of `gather`."""
        count = len(self.rest)
        placed = dict(zip(self.rest, leaves[:count], strict=True))
        for own, rows in zip(self.packs.values(), unstacked(leaves[count:]), strict=True):
            placed.update(zip(own, rows, strict=True))
        return [placed[k] for k in range(len(self.paths))]

    def gather_scalars(self, values: Sequence[Scalar], like: Leaves) -> list[Scalar]:
        """`gather` for a number per leaf. Where a pack's differ, it gets one for each row."""
        pairs = zip(self.packs.values(), like[len(self.rest) :], strict=True)
        columns = [_column([values[k] for k in own], stack) for own, stack in pairs]
        return [*(values[k] for k in self.rest), *columns]


def members(pack: Pack) -> list[str]:
    """The path of each row."""
    if (shape := np.shape(pack.rows))[:1] != (len(pack.paths),):
        raise ValueError(
            f"the pack of {min(pack.paths)} must have a row for each of its {len(pack.paths)} "
            f"leaves, got shape {shape}. Its first axis cannot be divided under shard_map."
        )
    return sorted(pack.paths)


def _name(paths: list[str]) -> str:
    return f"pack_{hashlib.sha256(json.dumps(paths).encode()).hexdigest()[:12]}"


def _has_axis_names(node: Any) -> bool:
    """Whether Flax has been told to shard what is in this box."""
    if not is_box(node):
        return False
    if hasattr(type(node), "get_metadata"):
        metadata = node.get_metadata()
        return any(any(metadata.get(key) or ()) for key in ("out_sharding", "sharding_names"))
    return any(getattr(node, "names", ()))


def _kind(x: jax.Array) -> Any:
    kind = jax.typeof(x)
    return kind.shape, kind.dtype, varying_axes(x)


def _column(values: list[Scalar], stack: jax.Array) -> Scalar:
    keys = [x if isinstance(x, float) else id(x) for x in values]
    (_, column), *others = dict(zip(keys, values, strict=True)).items()
    for key, value in others:
        chosen = np.reshape([each == key for each in keys], (-1,) + (1,) * (stack.ndim - 1))
        column = jnp.where(chosen, jnp.asarray(value, stack.dtype), column)
    return column
