"""Which parameters Muon takes, by their dotted names, and which of their axes make a matrix.

A layout has a letter for each axis: "o" for outputs, "i" for inputs, and "b" for an axis along
which separate matrices lie. A letter before "..." stands for any number of axes. Each framework
says what it knows of its layers, and the rest is decided here, so that both choose alike.
"""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from typing import Any

from _optax_ext_common import some

ADAMW = "adamw"  # Stands for a layout where Muon does not take the parameter.
Layouts = str | Mapping[str, str] | None

_LAYOUT = re.compile(r"(?=.*i)(?=.*o)[bio]+(\.\.\.[bio]*)?")
_EMBEDDING = re.compile(r"embed|(^|_)(emb|wte|wpe)(_|$)", re.IGNORECASE)
_GAIN = re.compile(r"(^|_)(bias|scale|gamma|beta)(_|$)|norm", re.IGNORECASE)
_HEAD = re.compile(
    r"((?!multi)\w*head|classifier|logits\w*|readout|unembed\w*|embed_out)(_\d+)?", re.IGNORECASE
)
_ATTENTION = re.compile(
    r"\b(query|key|value)\.|(attn|attention)\w*\.(\w*(proj|qkv|attn)\w*|out|w?[qkvo])\b",
    re.IGNORECASE,
)


def checked_layout(name: str, layout: Any) -> str:
    if not isinstance(layout, str) or not (layout == ADAMW or _LAYOUT.fullmatch(layout)):
        raise ValueError(
            f"{name} must be 'adamw', or a letter for each axis: i for inputs, o for outputs and "
            f"b for separate matrices, as in 'io' or 'b...oi', got {layout!r}"
        )
    return layout


def checked_layouts(layouts: Any) -> dict[str, str]:
    """The argument `layouts`, as a layout for each pattern."""
    if layouts is None:
        return {}
    if not isinstance(layouts, Mapping):
        return {"*": checked_layout("layouts", layouts)}
    return {str(key): checked_layout(f"layouts[{key!r}]", x) for key, x in layouts.items()}


def spelled_out(layout: str, ndim: int, name: str) -> str:
    """The layout with one letter for each axis. A vector is always AdamW's."""
    if layout == ADAMW or ndim < 2:
        return ADAMW
    first, dots, last = layout.partition("...")
    letters = first[:-1] + first[-1] * (ndim - len(first[:-1] + last)) + last if dots else layout
    if len(letters) != ndim or "i" not in letters or "o" not in letters:
        raise ValueError(f"{name} has {ndim} axes, which the layout {layout!r} does not fit")
    return letters


def last_names(path: str) -> tuple[str, str]:
    """The names of a parameter's layer and of itself, without any number of a layer in a list."""
    *_, layer, name = "", "", *(part for part in path.split(".") if not part.isdigit())
    return layer, name


def choose_layouts(
    shapes: Mapping[str, tuple[int, ...]],
    known: Mapping[str, str | None],
    given: Mapping[str, str],
    stacked: Mapping[str, int],
    untrained: Collection[str],
) -> dict[str, str]:
    """The layout of each parameter.

    Args:
        shapes: Those of the parameters to train.
        known: The layouts that the framework's conventions tell. ADAMW marks an embedding.
        given: The user's layouts, by name or glob pattern. The first that matches holds.
        stacked: The axis of the layers, in each parameter that holds several.
        untrained: The names of the model's other parameters.
    """
    paths = [*shapes, *untrained]
    for pattern in given.keys() - set(paths) if shapes else ():
        if not any(fnmatchcase(path, pattern) for path in paths):
            raise ValueError(f"layouts has {pattern!r}, which matches none of {some(paths)}")
    blocks = Counter(map(_in_any_block, paths))
    outside = {x for x in paths if x not in stacked and blocks[_in_any_block(x)] == 1}
    heads = set(filter(_is_head, paths))
    embeddings = {x for x in paths if known.get(x) == ADAMW or _is_named(_EMBEDDING, x)}

    chosen, hidden, unknown = {}, [], []
    for path, shape in shapes.items():
        matching = (x for pattern, x in given.items() if fnmatchcase(path, pattern))
        is_vector = sum(n != 1 for axis, n in enumerate(shape) if axis != stacked.get(path)) < 2
        if layout := given.get(path) or next(matching, None):
            chosen[path] = spelled_out(layout, len(shape), path)
            if layout == ADAMW and known.get(path) and path in outside and path not in embeddings:
                heads.add(path)
        elif is_vector or path in heads or path in embeddings or _is_gain(path, known):
            chosen[path] = ADAMW
        elif layout := known.get(path):
            chosen[path] = spelled_out(layout, len(shape), path)
            hidden.append(path)
        else:
            unknown.append(path)

    if unknown:
        raise ValueError(
            "Muon cannot tell the inputs from the outputs in "
            f"{some([f'{path} {shapes[path]}' for path in unknown])}. Pass layouts="
            f"{{{unknown[0]!r}: LAYOUT}}, where LAYOUT is 'adamw' or has a letter for each axis: i "
            "for inputs, o for outputs, and b for layers or experts. A key may hold *"
        )
    # With an embedding, and every matrix in a block that repeats, the head is that embedding.
    unsure = [x for x in hidden if x in outside and "b" not in chosen[x]]
    unsure = [x for x in unsure if not _ATTENTION.search(x)]
    if not heads and hidden and (unsure or not (embeddings or given)):
        unsure = unsure or hidden
        raise ValueError(
            "Muon must leave the model's last layer to AdamW, and cannot tell whether that is "
            f"{some(unsure[::-1], between=' or ')}. Name it, as in layouts="
            f"{{{unsure[-1]!r}: 'adamw'}}. If all are hidden layers, give each its layout, as in "
            f"layouts={{{unsure[-1]!r}: {chosen[unsure[-1]]!r}}}. A key may hold *"
        )
    return chosen


def _in_any_block(path: str) -> str:
    """The path without the numbers of the blocks around its layer."""
    *blocks, layer, name = "", "", *re.sub(r"(\.\d+)+$", "", path).split(".")
    return ".".join([*(re.sub(r"\d+", "", block) for block in blocks), layer, name])


def _is_head(path: str) -> bool:
    *layers, _ = path.removeprefix("params.").split(".")
    is_named = any(map(_HEAD.fullmatch, path.split("."))) and not _ATTENTION.search(path)
    return is_named or layers == ["output"]


def _is_gain(path: str, known: Mapping[str, str | None]) -> bool:
    return not known.get(path) and _is_named(_GAIN, path)


def _is_named(pattern: re.Pattern[str], path: str) -> bool:
    return any(map(pattern.search, last_names(path)))
