"""Giving each parameter its layout."""

from collections import Counter
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase

from _optax_ext_common import some

from ._heads import Roles, further_heads
from ._letters import ADAMW, Shape, spelled_out
from ._names import in_any_block, is_embedding, is_gain, is_head
from ._questions import folded, question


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
    blocks = Counter(map(in_any_block, paths))
    outside = {x for x in paths if x not in stacked and blocks[in_any_block(x)] == 1}
    heads = set(filter(is_head, paths))
    embeddings = {x for x in paths if known.get(x) == ADAMW or is_embedding(x)}

    chosen, hidden, unknown = {}, [], []
    for path, shape in trained.items():
        matching = (x for pattern, x in given.items() if fnmatchcase(path, pattern))
        is_vector = sum(n != 1 for axis, n in enumerate(shape) if axis != stacked.get(path)) < 2
        if layout := given.get(path) or next(matching, None):
            chosen[path] = spelled_out(layout, len(shape), path)
            if layout == ADAMW and known.get(path) and path in outside and path not in embeddings:
                heads.add(path)
        elif is_vector or path in heads or path in embeddings or is_gain(path, known):
            chosen[path] = ADAMW
        elif layout := known.get(path):
            chosen[path] = spelled_out(layout, len(shape), path)
            hidden.append(path)
        else:
            unknown.append(path)
    if unknown:
        raise question(
            "Muon cannot tell the inputs from the outputs in some parameters. Replace each ... "
            "with 'adamw', or with a letter for each axis: i for inputs, o for outputs, and b for "
            "layers or experts. In Optax, stack= can name the axis of stacked layers instead",
            given,
            {key: ("...", str(shape)) for key, shape in folded(unknown, shapes).items()},
        )
    roles = Roles(chosen, hidden, outside, heads, embeddings)
    found = further_heads(roles, shapes, known, given, untrained, is_tied)
    return chosen | dict.fromkeys(found, ADAMW)
