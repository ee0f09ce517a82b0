"""What Flax and Equinox call each tensor of PyTorch's own modules, and how they lay it out."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor, nn

from optax_ext._runs._arrangement import Layout, unchanged

from ._places import BATCH_NORMS, STATISTICS, Place

_NORMS = (
    *(nn.LayerNorm, nn.RMSNorm, nn.GroupNorm, *BATCH_NORMS),
    *(nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d),
)
_DENSE = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)
_ROLES = ("query", "key", "value")

# The end of a PyTorch name, and the ends of the paths that it may become.
Spelling = tuple[str, tuple[str, ...]]


class Convention(NamedTuple):
    spellings: list[Spelling]
    layouts: tuple[Layout, ...]  # The first that fits is taken. Empty if the type does not tell.
    heads: tuple[int, int] | None = None  # The number and size of attention heads.
    start: int = 0  # These three are as in `Link`.
    second: Tensor | None = None
    added: int = 0


def any_spelling(attribute: str) -> list[Spelling]:
    """The names that a tensor of an unknown module may have."""
    others = ("kernel", "scale", "embedding") if attribute == "weight" else ()
    return [(attribute, (name,)) for name in (attribute, *others)]


def kernel_layout(x: Tensor) -> Layout:
    return Layout((*range(2, x.ndim), 1, 0)) if x.ndim > 1 else unchanged(x.ndim)


def by_own_name(place: Place) -> Convention:
    """For a module that has no convention. A vector has only one layout."""
    x = place.tensor
    is_vector = x.numel() == max(x.shape, default=1)
    return Convention(any_spelling(place.attribute), (unchanged(x.ndim),) * is_vector)


def flax_conventions(place: Place) -> Iterator[Convention]:
    module, parent, name, x = place.module, place.parent, place.attribute, place.tensor
    same, kernel = (unchanged(x.ndim),), (kernel_layout(x),)
    leaf = "kernel" if x.ndim > 1 else "bias"
    if isinstance(module, nn.MultiheadAttention) and "proj" in name:
        spellings = [(name, tuple(f"{role}.{leaf}" for role in _roles(name)))]
        packed = [(name, (f"in_proj.{leaf}",))] if name.startswith("in_") else []
        yield Convention(spellings + packed, kernel, (module.num_heads, module.head_dim))
    elif isinstance(parent, nn.MultiheadAttention) and module is parent.out_proj:
        spellings = [(f"out_proj.{name}", (f"out.{leaf}",)), (name, (leaf,))]
        yield Convention(spellings, kernel, (parent.num_heads, parent.head_dim))
    elif name == "weight" and isinstance(module, _DENSE):
        yield Convention([(name, ("kernel",))], kernel)
    elif name == "weight" and isinstance(module, _TRANSPOSED) and module.groups == 1:
        space = tuple(range(2, x.ndim))  # Flax's default, then its `transpose_kernel=True`.
        yield Convention([(name, ("kernel",))], (Layout((*space, 0, 1), flip=space), *kernel))
    elif name == "weight" and isinstance(module, _EMBEDDINGS):
        yield Convention([(name, ("embedding",))], same)
    elif isinstance(module, _NORMS) and name in (ends := {"weight": "scale", "bias": "bias"}):
        yield Convention([(name, (ends[name],))], (*same, _merged(x)))
    elif name in STATISTICS:
        yield Convention([(name, (STATISTICS[name],)), *any_spelling(name)], same)
    else:
        yield by_own_name(place)
        if isinstance(module, nn.PReLU):
            yield Convention([(name, ("negative_slope",))], (*same, _merged(x)))


def equinox_conventions(place: Place) -> Iterator[Convention]:
    """For the leaves of the layers in `equinox.nn`, most of which are just like PyTorch's."""
    module, parent, name, x = place.module, place.parent, place.attribute, place.tensor
    same = (unchanged(x.ndim),)
    own: list[Spelling] = [(name, (name,))]
    if isinstance(module, nn.MultiheadAttention) and "proj" in name:
        ends = tuple(f"{role}_proj.{name.rpartition('_')[2]}" for role in _roles(name))
        if len(ends) > 1 and x.ndim > 1:  # Leaves divide the last axis, so the roles go there.
            same = (Layout((1, 2, 0), unflatten=(3, len(x) // 3, x.shape[1])),)
        yield Convention([(name, ends)], same)
    elif isinstance(parent, nn.MultiheadAttention) and module is parent.out_proj:
        yield Convention([(f"out_proj.{name}", (f"output_proj.{name}",)), *own], same)
    elif name == "weight" and isinstance(module, _TRANSPOSED):
        grouped = (module.groups, len(x) // module.groups, *x.shape[1:])
        if module.groups == 1:
            space = tuple(range(2, x.ndim))
            yield Convention(own, (Layout((1, 0, *space), flip=space),))
        else:
            space = tuple(range(3, x.ndim + 1))
            yield Convention(own, (Layout((0, 2, 1, *space), unflatten=grouped, flip=space),))
    elif isinstance(module, nn.PReLU):
        yield Convention([(name, ("negative_slope",))], (*same, _merged(x)))
    elif isinstance(module, (*_DENSE, *_EMBEDDINGS, *_NORMS)):
        yield Convention(own, same)
    else:
        yield by_own_name(place)


def _roles(attribute: str) -> tuple[str, ...]:
    """Those that an attention's `in_proj_weight`, or its `q_proj_weight` and so on, serves."""
    return tuple(role for role in _ROLES if attribute[0] in ("i", role[0]))


def _merged(x: Tensor) -> Layout:
    """The tensor as it is, for a leaf that may have fewer axes."""
    return Layout(tuple(range(x.ndim)), unflatten=tuple(max(size, 1) for size in x.shape))
