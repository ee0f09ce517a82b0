"""Which leaves stand for which of a model's tensors. Nothing here knows of optimizers.

`map_model` pairs names (`_names`) by the conventions of PyTorch's own modules (`_conventions`) and
the user's `rename` and `layouts`. Its result holds one `Link` for each tensor, which rearranges any
values of that tensor's shape: the weights, or an optimizer's moments.
"""

from ._links import Layout, Link, Shape
from ._matching import ModelMapping, map_model
from ._names import Layouts, Rename, bare

__all__ = [
    "Layout",
    "Layouts",
    "Link",
    "ModelMapping",
    "Rename",
    "Shape",
    "bare",
    "map_model",
]
