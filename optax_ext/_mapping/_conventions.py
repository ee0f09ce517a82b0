"""What Flax and Equinox call each tensor of PyTorch's own modules, and how they lay it out."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from optax_ext._runs import Layout, Shape, unchanged

from ._description import STATISTICS, TensorSpec

_NORMS = ("LayerNorm", "RMSNorm", "GroupNorm", "BatchNorm", "InstanceNorm")
_DENSE, _EMBEDDINGS = ("Linear", "Conv"), ("Embedding", "EmbeddingBag")

# The end of a PyTorch name, and the ends of the paths that it becomes: ("weight", ("kernel",)).
Spelling = tuple[str, tuple[str, ...]]


class Convention(NamedTuple):
    spellings: list[Spelling]
    layouts: tuple[Layout, ...]  # The first that fits is taken. Empty if the module does not tell.
    heads: tuple[int, int] | None = None  # The number and size of attention heads.
    bias: Mapping[str, Any] = {}  # For a recurrent cell, the fields of its `Match`.


def any_spelling(attribute: str) -> list[Spelling]:
    """The names that a tensor of an unknown module may have."""
    others = ("kernel", "scale", "embedding") if attribute == "weight" else ()
    return [(attribute, (name,)) for name in (attribute, *others)]


def kernel_layout(x: TensorSpec) -> Layout:
    return Layout((*range(2, x.ndim), 1, 0)) if x.ndim > 1 else unchanged(x.ndim)


def flax_conventions(x: TensorSpec) -> Iterator[Convention]:
    name, same, kernel = x.attribute, (unchanged(x.ndim),), (kernel_layout(x),)
    leaf = "kernel" if x.ndim > 1 else "bias"
    heads = x.options.get("num_heads", 0), x.options.get("head_dim", 0)
    if x.kind == "MultiheadAttention" and "proj" in name:
        packed = [(name, (f"in_proj.{leaf}",))] if name.startswith("in_") else []
        ends = tuple(f"{role}.{leaf}" for role in _roles(name))
        yield Convention([(name, ends), *packed], kernel, heads)
    elif x.kind == "out_proj":
        yield Convention([(f"out_proj.{name}", (f"out.{leaf}",)), (name, (leaf,))], kernel, heads)
    elif name == "weight" and x.kind in (*_DENSE, "Conv1D"):
        # A Conv1D is (in, out), as a Dense is. transformers' own Flax port of it is (out, in).
        yield Convention([(name, ("kernel",))], (*same, *kernel) if x.kind == "Conv1D" else kernel)
        yield Convention([(name, (name,))], ())
    elif name == "weight" and x.kind == "ConvTranspose" and x.options["groups"] == 1:
        space = tuple(range(2, x.ndim))  # Flax's default, then its `transpose_kernel=True`.
        yield Convention([(name, ("kernel",))], (Layout((*space, 0, 1), flip=space), *kernel))
    elif name == "weight" and x.kind in _EMBEDDINGS:
        yield Convention([(name, ("embedding",))], same)
    elif x.kind in _NORMS and name in ("weight", "bias"):
        yield Convention([(name, ("scale" if name == "weight" else name,))], (*same, _merged(x)))
    elif name in STATISTICS:
        yield Convention([(name, (STATISTICS[name],)), *any_spelling(name)], same)
    else:
        yield from _others(x)


def equinox_conventions(x: TensorSpec) -> Iterator[Convention]:
    """For the leaves of the layers in `equinox.nn`, most of which are just like PyTorch's."""
    name, same = x.attribute, (unchanged(x.ndim),)
    own: list[Spelling] = [(name, (name,))]
    if x.kind == "MultiheadAttention" and "proj" in name:
        ends = tuple(f"{role}_proj.{name.rpartition('_')[2]}" for role in _roles(name))
        yield Convention([(name, ends)], same)
    elif x.kind == "out_proj":
        yield Convention([(f"out_proj.{name}", (f"output_proj.{name}",)), *own], same)
    elif name == "weight" and x.kind == "ConvTranspose":
        groups, space = x.options["groups"], tuple(range(3, x.ndim + 1))
        grouped = (groups, x.shape[0] // groups, *x.shape[1:])
        yield Convention(own, (Layout((0, 2, 1, *space), unflatten=grouped, flip=space),))
    elif x.kind == "Conv1D":
        yield Convention(own, (kernel_layout(x),))
    elif x.kind in (*_DENSE, *_EMBEDDINGS, *_NORMS):
        yield Convention(own, same)
    else:
        yield from _others(x)


def _others(x: TensorSpec) -> Iterator[Convention]:
    """Any other tensor keeps its name. Its layout is known only if it is a vector."""
    same = (unchanged(x.ndim),)
    yield Convention(any_spelling(x.attribute), same if x.size == max(x.shape, default=1) else ())
    if x.kind == "PReLU":
        yield Convention([(x.attribute, ("negative_slope",))], (*same, _merged(x)))


def only_order(shape: Shape, leaf: Shape) -> tuple[Layout, ...]:
    """The layout that gives the leaf, if no other order of the tensor's long axes would."""
    long, wanted = ([size for size in sizes if size != 1] for sizes in (shape, leaf))
    if sorted(long) != sorted(wanted) or len(set(long)) < len(long) or 0 in long:
        return ()
    unflatten = None if len(long) == len(shape) == len(leaf) else tuple(long)
    return (Layout(tuple(map(long.index, wanted)), unflatten=unflatten),)


def _roles(attribute: str) -> tuple[str, ...]:
    """All three for an attention's `in_proj_weight`, "query" for its `q_proj_weight`, and so on."""
    return tuple(role for role in ("query", "key", "value") if attribute[0] in ("i", role[0]))


def _merged(x: TensorSpec) -> Layout:
    """The tensor as it is, for a leaf that may have fewer axes."""
    return Layout(tuple(range(x.ndim)), unflatten=tuple(max(size, 1) for size in x.shape))
