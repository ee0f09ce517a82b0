"""What Flax calls each tensor of PyTorch's own modules, and how it lays it out."""

from typing import NamedTuple

from torch import Tensor, nn

from ._links import Layout, unchanged

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
STATISTICS = {"running_mean": "mean", "running_var": "var"}
_NORMS = (
    *(nn.LayerNorm, nn.RMSNorm, nn.GroupNorm, *BATCH_NORMS),
    *(nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d),
)
_ROLES = ("query", "key", "value")

# The end of a PyTorch name, and the ends of the paths that it may become.
Spelling = tuple[str, tuple[str, ...]]


class Convention(NamedTuple):
    spellings: list[Spelling]
    layout: Layout | None  # None if the module's type does not tell.
    heads: tuple[int, int] | None = None  # The number and size of attention heads.


def any_spelling(attribute: str) -> list[Spelling]:
    """The names that a tensor of an unknown module may have."""
    others = ("kernel", "scale", "embedding") if attribute == "weight" else ()
    return [(attribute, (name,)) for name in (attribute, *others)]


def convention(module: nn.Module, parent: nn.Module | None, name: str, x: Tensor) -> Convention:
    """The convention for the tensor x, which is the attribute `name` of a module."""
    same = unchanged(x.ndim)
    kernel = Layout((*range(2, x.ndim), 1, 0)) if x.ndim > 1 else same
    leaf = "kernel" if x.ndim > 1 else "bias"
    if isinstance(module, nn.MultiheadAttention):
        heads = module.num_heads, module.head_dim
        if name in ("in_proj_weight", "in_proj_bias"):
            per_role = tuple(f"{role}.{leaf}" for role in _ROLES)
            return Convention([(name, per_role), (name, (f"in_proj.{leaf}",))], kernel, heads)
        for role in _ROLES:
            if name == f"{role[0]}_proj_weight":
                return Convention([(name, (f"{role}.kernel",))], kernel, heads)
    if isinstance(parent, nn.MultiheadAttention) and module is parent.out_proj:
        spellings: list[Spelling] = [(f"out_proj.{name}", (f"out.{leaf}",)), (name, (leaf,))]
        return Convention(spellings, kernel, (parent.num_heads, parent.head_dim))
    if name == "weight" and isinstance(module, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d):
        return Convention([(name, ("kernel",))], kernel)
    if name == "weight" and isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return Convention([(name, ("embedding",))], same)
    if isinstance(module, _NORMS) and name in (ends := {"weight": "scale", "bias": "bias"}):
        return Convention([(name, (ends[name],))], same)
    if name in STATISTICS:
        return Convention([(name, (STATISTICS[name],)), *any_spelling(name)], same)
    # A vector has only one layout.
    return Convention(any_spelling(name), same if x.numel() == max(x.shape, default=1) else None)
