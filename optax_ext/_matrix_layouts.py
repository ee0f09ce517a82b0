"""Which axes of a leaf are inputs and outputs, by the conventions of Flax and of Equinox."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from _optax_ext_common.layouts import (
    ADAMW,
    Layouts,
    Shape,
    checked_layouts,
    choose_layouts,
    last_names,
)
from optax_ext._core import PyTree, Stack, apparent_stacks, by_path, dotted, layer_axes, unbox

_EQUINOX = ("Linear", "Conv", "ConvTranspose", "LSTMCell", "GRUCell", "Embedding")
_INTO_HEADS = re.compile(r"query|key|value|w?[qkv](_?proj)?")
_FROM_HEADS = re.compile(r"(out|output|w?o)(_?proj)?")


def muon_layouts(
    params: PyTree, layouts: Layouts = None, *, stack: Stack | None = None
) -> dict[str, str]:
    """What `muon` does with each leaf, given the same `layouts` and `stack`.

    Returns:
        For each leaf's dotted path, "adamw", or Muon's layout. That has a letter for each axis:
        "i" for inputs, "o" for outputs, and "b" for separate matrices such as layers or experts.

    Raises:
        ValueError: If a leaf's axes or the model's last layer cannot be told. It says what to pass.

    >>> kernel = {"kernel": jnp.ones((3, 3, 4, 8))}
    >>> muon_layouts({"conv": kernel, "head": {"kernel": jnp.ones((8, 2))}})
    {'conv.kernel': 'iiio', 'head.kernel': 'adamw'}
    """
    shapes = {path: jnp.shape(leaf) for path, leaf in by_path(params).items()}
    if len(shapes) < len(jax.tree.leaves(params)):
        raise ValueError("two leaves of params have one dotted path; rename a key that holds a dot")
    axes = dict.fromkeys(apparent_stacks(params), 0) if stack is None else layer_axes(params, stack)
    layer = {path: _without(shape, axes.get(path)) for path, shape in shapes.items()}
    known = {path: _flax_layout(path, layer) for path in shapes}
    for path, axis in axes.items():
        known[path] = (own := known[path]) and f"{own[:axis]}b{own[axis:]}"
    known |= _equinox_layouts(params)
    nodes = jax.tree.leaves_with_path(unbox(params), lambda x: isinstance(x, optax.MaskedNode))
    masked = [dotted(path) for path, x in nodes if isinstance(x, optax.MaskedNode)]
    return choose_layouts(shapes, known, checked_layouts(layouts), axes, masked)


def _without(shape: Shape, axis: int | None) -> Shape:
    return shape if axis is None else shape[:axis] + shape[axis + 1 :]


def _flax_layout(path: str, shapes: Mapping[str, Shape]) -> str | None:
    """A kernel has its batch axes, then its inputs, then its outputs. A bias lacks the inputs."""
    (layer, name), shape = last_names(path), shapes[path]
    ndim = len(shape)
    if name not in ("kernel", "lora_a", "lora_b") or ndim < 2:
        return None
    if ndim == 2:
        return "io"
    owner, _, number = path.rpartition(name)
    named, may_be_stacked = None, True
    if "conv" in layer.lower():
        named = "i" * (ndim - 1) + "o"
    elif ndim == 3 and "expert" in path.lower():
        named = "bio"
    elif layer in (heads := _split_heads(owner.rpartition(layer)[0], shapes)):
        # Each projection must begin or end in the model's width, or its axes are in another order.
        widths = {x[0 if _INTO_HEADS.fullmatch(key) else -1] for key, x in heads.items()}
        if len(widths) == 1:
            named = "ioo" if _INTO_HEADS.fullmatch(layer) else "iio"
        may_be_stacked = False
    if (bias := shapes.get(f"{owner}bias{number}")) is None:
        return named
    fitting = [
        "b" * start + "i" * (stop - start) + "o" * (ndim - stop)
        for stop in range(1, ndim)
        for start in range(stop if may_be_stacked else 1)
        if shape[:start] + shape[stop:] == bias
    ]
    return fitting[0] if len(fitting) == 1 else named if named in fitting else None


def _split_heads(owner: str, shapes: Mapping[str, Shape]) -> dict[str, Shape]:
    """An attention's kernels by layer, if they begin with different axes, as a stack's cannot."""
    kernels: dict[str, Shape] = {
        layer: shape
        for path, shape in shapes.items()
        if len(shape) == 3 and path.startswith(owner)
        for layer, name in [last_names(path)]
        if name == "kernel" and path.startswith(f"{owner}{layer}.")
        if _INTO_HEADS.fullmatch(layer) or _FROM_HEADS.fullmatch(layer)
    }
    return kernels if len({shape[0] for shape in kernels.values()}) > 1 else {}


def _equinox_kind(node: Any) -> str | None:
    classes = (x for x in type(node).__mro__ if x.__module__.startswith("equinox.nn"))
    return next((x.__name__ for x in classes if x.__name__ in _EQUINOX), None)


def _equinox_layouts(params: PyTree) -> Iterator[tuple[str, str]]:
    """A weight has its outputs first, after any axes that `vmap` added."""
    for root, node in jax.tree.leaves_with_path(params, lambda x: bool(_equinox_kind(x))):
        for path, _ in jax.tree.leaves_with_path(node) if (kind := _equinox_kind(node)) else ():
            if dotted(path).startswith("weight"):
                inputs = "i" * (1 + getattr(node, "num_spatial_dims", 0))
                yield dotted(root + path), ADAMW if kind == "Embedding" else f"b...o{inputs}"
