"""Which parameters the Trainer decays, as far as their paths tell."""

import re

import jax

from optax_ext._leaves import PyTree, unbox

# What the Trainer exempts by name.
_BY_NAME = re.compile(r"bias|layernorm|rmsnorm|(^|[._])norm($|\.)")
# It also exempts each nn.LayerNorm, by its type. Here that is a module with Flax's `scale`, unless
# it is named as another kind of norm, or one with a `weight` and a name such as ln_f or norm1.
_OTHER_NORM = r"(batch|group|instance)_?norm|(?<![a-z])[bg]n(?![a-z])"
_LAYER_NORM = re.compile(
    rf"(^|\.)((?![^.]*({_OTHER_NORM}))[^.]+\.scale|([^.]*_)?(ln|norm)(_[^.]*|\d+)?\.weight)"
    r"(\.\d+)*$"  # Under `per_layer`, a leaf's layers are numbered.
)


def trainer_decay_mask(params: PyTree) -> PyTree:
    """A tree of booleans. Shapes play no part, so stacked layers are judged as single ones are."""

    def decays(path: jax.tree_util.KeyPath, _: jax.Array) -> bool:
        name = jax.tree_util.keystr(path, simple=True, separator=".").replace("/", ".").lower()
        return not (_BY_NAME.search(name) or _LAYER_NORM.search(name))

    return jax.tree.map_with_path(decays, unbox(params))
