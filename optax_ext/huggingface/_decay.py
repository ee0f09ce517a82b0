"""Which parameters the Trainer decays.

It exempts some by name, and the weight of each `nn.LayerNorm` by its module's type. A tree has no
types. So a leaf that may be a norm's weight is judged by what its module is called, and is refused
if that does not say which kind of norm it is: `norm1` is a LayerNorm in DINOv2, a GroupNorm in BiT
and an RMSNorm in Qwen2.5-VL.
"""

import re
from collections.abc import Mapping

import numpy as np

from _optax_ext_common import some
from optax_ext._core import PyTree, by_path, tree_of, unbox

_EXEMPT = re.compile(r"bias|layernorm|rmsnorm|(^|[._])norm($|\.)")
# PyTorch's and Flax's names for a norm's weight. Under `per_layer`, a leaf's layers are numbered.
_WEIGHT = re.compile(r"(.+)\.(weight|scale)((?:\.\d+)*)")
_PLACE_IN_LIST = re.compile(r"((\.layers)?[._]\d+)+$")
# The rest are searched for in a module's own name.
_ANY_NORM = re.compile(r"(?<![a-z])(ln|norms?|normalization|layrnorm)(?![a-z])")
# The last two are CLIP's and ConvNeXt's.
_LAYER_NORM = re.compile(r"(?<![a-z])ln(?![a-z])|layer_norm|layrnorm|downsampl(e|ing)_layer")
_OTHER_NORM = re.compile(r"(batch|group|instance)_?norm|(?<![a-z])(bn|gn|grn|rms)(?![a-z])")
# A name that says too little, and the neighbour that marks it as Mamba's RMSNorm or ResNet's
# BatchNorm.
_OTHER_NORM_BESIDE = {"norm_f": r"layers[._\d]*mixer\.", "normalization": r"convolution\."}


def _decays(path: str, shapes: Mapping[str, tuple[int, ...]]) -> bool | None:
    """None if the tree does not show it."""
    if _EXEMPT.search(path):
        return False
    if not (match := _WEIGHT.fullmatch(path)):
        return True
    module, attribute, layer = match.groups()
    shape, bias = shapes[path], shapes.get(f"{module}.bias{layer}")
    parent, dot, name = _PLACE_IN_LIST.sub("", module).rpartition(".")
    if bias is None:  # A stack of vectors has the shape of a matrix.
        may_be_norm = attribute == "scale" or len(shape) == 1 or bool(_ANY_NORM.search(name))
    else:
        may_be_norm = bias == shape
    if not may_be_norm or not shape or _OTHER_NORM.search(name):
        return True
    if neighbour := _OTHER_NORM_BESIDE.get(name):
        pattern = re.compile(re.escape(parent + dot) + neighbour)
        if any(map(pattern.match, shapes)):
            return True
    # With no bias, even a module that is called a layer norm is often an RMSNorm.
    return False if bias is not None and _LAYER_NORM.search(name) else None


def trainer_decay_mask(params: PyTree) -> PyTree:
    """A tree of booleans, which is the same for stacked layers as for single ones."""
    leaves = by_path(params)
    paths = {path: path.replace("/", ".").lower() for path in leaves}
    shapes = {paths[path]: np.shape(leaf) for path, leaf in leaves.items()}
    flags = {path: _decays(paths[path], shapes) for path in leaves}
    if unknown := [path for path, decays in flags.items() if decays is None]:
        raise ValueError(
            "the Trainer exempts the weight of an nn.LayerNorm from decay, but not that of another "
            f"norm, and the tree does not show which {some(unknown)} would be. Give "
            "weight_decay_mask, a tree of booleans or a function of params that returns one. "
            "Trainer.get_decay_parameter_names(None, model) lists what decays in PyTorch"
        )
    return tree_of(flags.values(), unbox(params))
