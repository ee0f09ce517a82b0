"""Which leaves stand for which of a model's tensors. Nothing here knows of optimizers.

`map_model` (`_model`) lists the model's tensors (`_places`) and pairs them with leaves by name
(`_matching`). It follows the conventions of Flax and Equinox for PyTorch's own modules
(`_conventions`, `_recurrent`), and the user's `rename`, `layouts` and `ignore` (`_names`). Its
result holds one `Link` for each tensor, which rearranges any values of that tensor's shape: the
weights, or an optimizer's moments. Where layers are stacked, a link leads to one layer of a leaf
(`_stacks`).
"""

from optax_ext._runs._arrangement import Arrangement, Layout, Shape

from ._links import Link
from ._model import ModelMapping, map_model
from ._names import Ignore, Layouts, Rename, bare
from ._stacks import Stacks

__all__ = [
    "Arrangement",
    "Ignore",
    "Layout",
    "Layouts",
    "Link",
    "ModelMapping",
    "Rename",
    "Shape",
    "Stacks",
    "bare",
    "map_model",
]
