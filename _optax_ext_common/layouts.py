"""Which parameters Muon takes, by their dotted names, and which of their axes make a matrix.

A layout has a letter for each axis: "o" for outputs, "i" for inputs, and "b" for an axis along
which separate matrices lie. A letter before "..." stands for any number of axes. Each framework
says what it knows of its layers, and the rest is decided here, so that both choose alike.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from _optax_ext_common import some

ADAMW = "adamw"  # Stands for a layout where Muon does not take the parameter.
Layouts = str | Mapping[str, str] | None
Shape = tuple[int, ...]

_LAYOUT = re.compile(r"(?=.*i)(?=.*o)[bio]+(\.\.\.[bio]*)?")
_EMBEDDING = re.compile(r"embed|(^|_)(emb|wte|wpe)(_|$)", re.IGNORECASE)
_GAIN = re.compile(r"(^|_)(bias|scale|gamma|beta)(_|$)|norm", re.IGNORECASE)
_HEAD = re.compile(
    r"((?!multi)\w*head|classifier|logits\w*|readout|unembed\w*|embed_out)(_\d+)?", re.IGNORECASE
)
# Hidden layers have these names too, so the shapes must agree.
_OFTEN_HEAD = re.compile(r"^(output(_layer)?|score|qa_outputs|fc(_out)?|to_logits|final_layer)$")
_FUSED_OR_ROUTER = re.compile(
    r"qkv|key_value|gate_up|router|^(gate|dense_[ih])$|^weight_[ih]h", re.IGNORECASE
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


def size_of(shape: Sequence[int], layout: str, letter: str) -> int:
    return math.prod(n for n, own in zip(shape, layout, strict=True) if own == letter)


def last_names(path: str) -> tuple[str, str]:
    """The names of a parameter's layer and of itself, without any number of a layer in a list."""
    *_, layer, name = "", "", *(part for part in path.split(".") if not part.isdigit())
    return layer, name


def choose_layouts(
    shapes: Mapping[str, Shape],
    known: Mapping[str, str | None],
    given: Mapping[str, str],
    stacked: Mapping[str, int],
    untrained: Collection[str],
    is_tied: bool = False,
) -> dict[str, str]:
    """The layout of each parameter that is trained.

    Args:
        shapes: Those of the parameters to train, and of any others that can be seen.
        known: The layouts that the framework's conventions tell. ADAMW marks an embedding.
        given: The user's layouts, by name or glob pattern. The first that matches holds.
        stacked: The axis of the layers, in each parameter that holds several.
        untrained: The names of the parameters that are not trained.
        is_tied: Whether an embedding is known to serve as a head.
    """
    paths = list(dict.fromkeys([*shapes, *untrained]))
    trained = {path: shape for path, shape in shapes.items() if path not in untrained}
    for pattern in given.keys() - set(paths) if trained else ():
        if not any(fnmatchcase(path, pattern) for path in paths):
            raise ValueError(f"layouts has {pattern!r}, which matches none of {some(paths)}")
    blocks = Counter(map(_in_any_block, paths))
    outside = {x for x in paths if x not in stacked and blocks[_in_any_block(x)] == 1}
    heads = set(filter(_is_head, paths))
    embeddings = {x for x in paths if known.get(x) == ADAMW or _is_embedding(x)}

    chosen, hidden, unknown = {}, [], []
    for path, shape in trained.items():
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
        raise _question(
            "Muon cannot tell the inputs from the outputs in some parameters. Replace each ... "
            "with 'adamw', or with a letter for each axis: i for inputs, o for outputs, and b for "
            "layers or experts. In Optax, stack= can name the axis of stacked layers instead",
            given,
            {key: ("...", str(shape)) for key, shape in _folded(unknown, shapes).items()},
        )

    # No head is in a block that repeats or in an attention. Only an ensemble's is in a stack.
    unsure = [x for x in hidden if x in outside and not _ATTENTION.search(x)]
    if heads or embeddings or any("b" not in chosen[x] for x in unsure):
        unsure = [x for x in unsure if "b" not in chosen[x]]
    matrices = {
        path: _widths(path, shape, chosen.get(path, ADAMW), known.get(path))
        for path, shape in shapes.items()
        if len(shape) > 1 and not _is_gain(path, known)
    }
    unseen = (x for x in paths if x not in shapes and x not in embeddings)
    is_whole = all(_is_gain(x, known) for x in unseen)  # A masked matrix might take any outputs.
    ends = [x for x in unsure if is_whole and _is_end(x, chosen[x], matrices)]
    tables = [x for x in embeddings & matrices.keys() if known.get(x) in (None, ADAMW)]
    vocabulary = max((shapes[x][0] for x in tables if len(shapes[x]) == 2), default=None)
    is_found = is_tied or any(matrices[x].outputs == vocabulary for x in heads & matrices.keys())
    wide = [x for x in unsure if not is_found and matrices[x].outputs == vocabulary]
    if len(wide) == 1 and _is_named(_OFTEN_HEAD, wide[0]):
        ends += wide
    named = {x for x in ends if _is_named(_OFTEN_HEAD, x)}
    heads |= named | {x for x in untrained if x in outside and _is_named(_OFTEN_HEAD, x)}

    answers = dict.fromkeys(() if set(ends) & set(wide) else wide, "...")
    answers |= {x: repr(ADAMW) for x in ends if x not in named}
    reason = "A matrix may be one if no other takes its outputs, or if they match the vocabulary"
    # With an embedding, and every matrix in a block that repeats, the head is that embedding.
    if not (heads or is_tied or answers) and (unsure or not (embeddings or given)):
        answers = {x: repr(chosen[x]) if vocabulary else "..." for x in unsure or hidden}
        reason = "No name or shape shows one" + (", so it may be tied" if vocabulary else "")
    if answers:
        choices = "{}: 'adamw' for a head, {!r} for a hidden layer"
        raise _question(
            f"Muon must leave a model's last layer, its head, to AdamW. {reason}. Check the "
            "layouts below, replace any ..., and pass them",
            given,
            {x: (answer, choices.format(shapes[x], chosen[x])) for x, answer in answers.items()},
        )
    return chosen | dict.fromkeys(named, ADAMW)


def _question(
    text: str, given: Mapping[str, str], answers: Mapping[str, tuple[str, str]]
) -> ValueError:
    """An error that ends in a whole `layouts`. Each answer is a value's code and a comment."""
    lines = [f"    {key!r}: {layout!r}," for key, layout in given.items()]
    lines += [f"    {key!r}: {code},  # {comment}" for key, (code, comment) in answers.items()]
    return ValueError("\n".join([f"{text}:", "layouts={", *lines, "}"]))


def _folded(paths: Collection[str], shapes: Mapping[str, Shape]) -> dict[str, Shape]:
    """The paths' shapes, with one pattern for layers that differ only in their numbers."""
    groups = defaultdict(list)
    for path in paths:
        groups[re.sub(r"(?<![^._])\d+(?=\.)", "*", path)].append(path)
    folded: dict[str, Shape] = {}
    for pattern, group in groups.items():
        is_exact = sum(fnmatchcase(path, pattern) for path in shapes) == len(group) > 1
        is_alike = len({shapes[path] for path in group}) == 1
        keys = {pattern: group[0]} if is_exact and is_alike else {x: x for x in group}
        folded |= {key: shapes[path] for key, path in keys.items()}
    return folded


class _Widths(NamedTuple):
    """The numbers of features that a matrix may take, and the number that it gives."""

    inputs: Collection[int]
    outputs: int = 0


def _widths(path: str, shape: Shape, chosen: str, known: str | None) -> _Widths:
    layout = known if chosen == ADAMW else chosen
    if layout is None or layout == ADAMW:
        return _Widths(shape[-1:] if layout or _is_embedding(path) else shape)
    if "..." not in layout and len(layout) != len(shape):  # As in some subclasses of Linear.
        return _Widths(shape)
    layout = spelled_out(layout, len(shape), path)
    channels = shape[layout.index("i") if layout.endswith("i") else layout.rindex("i")]
    return _Widths({channels, size_of(shape, layout, "i")}, size_of(shape, layout, "o"))


def _is_end(path: str, layout: str, matrices: Mapping[str, _Widths]) -> bool:
    """Whether no other matrix takes this one's outputs: whole, flattened, or halved by a gate."""
    if layout.count("o") > 1 or _is_named(_FUSED_OR_ROUTER, path):
        return False
    (inputs, outputs), is_convolution = matrices[path], layout.count("i") > 1
    return not any(
        n == outputs
        or (is_convolution and n % outputs == 0)
        or (2 * n == outputs and n not in inputs and other.outputs in inputs)
        for key, other in matrices.items()
        for n in other.inputs
        if key != path and outputs
    )


def _in_any_block(path: str) -> str:
    """The path without the numbers of the blocks around its layer."""
    *blocks, layer, name = "", "", *re.sub(r"(\.\d+)+$", "", path).split(".")
    return ".".join([*(re.sub(r"\d+", "", block) for block in blocks), layer, name])


def _is_head(path: str) -> bool:
    return any(map(_HEAD.fullmatch, path.split("."))) and not _ATTENTION.search(path)


def _is_embedding(path: str) -> bool:
    return _is_named(_EMBEDDING, path) or "patchemb" in path.lower().replace("_", "")


def _is_gain(path: str, known: Mapping[str, str | None]) -> bool:
    return not known.get(path) and _is_named(_GAIN, path)


def _is_named(pattern: re.Pattern[str], path: str) -> bool:
    return any(map(pattern.search, last_names(path)))
