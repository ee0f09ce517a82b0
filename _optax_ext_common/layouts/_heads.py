"""Finding a model's last layer, its head, where the names alone do not show it."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from ._letters import ADAMW, Shape, size_of, spelled_out
from ._names import is_embedding, is_fused_or_router, is_gain, is_in_attention, is_often_head
from ._questions import question


class Roles(NamedTuple):
    """What the names and the user's layouts have decided.

    Attributes:
        chosen: The layout of each parameter that is trained.
        hidden: Those that Muon is to take, but for which the user has given no layout.
        outside: The parameters that are in no stack and no block that repeats.
        heads: Those that are known to be heads.
        embeddings: Those that are known to be embeddings.
    """

    chosen: Mapping[str, str]
    hidden: list[str]
    outside: set[str]
    heads: set[str]
    embeddings: set[str]


def further_heads(
    roles: Roles,
    shapes: Mapping[str, Shape],
    known: Mapping[str, str | None],
    given: Mapping[str, str],
    untrained: Collection[str],
    is_tied: bool,
) -> set[str]:
    """The matrices whose names and shapes both show a head. If only the shapes do, ask the user.

    The other arguments are those of `choose_layouts`.
    """
    chosen, hidden, outside, heads, embeddings = roles
    # No head is in a block that repeats or in an attention. Only an ensemble's is in a stack.
    candidates = [x for x in hidden if x in outside and not is_in_attention(x)]
    if heads or embeddings or any("b" not in chosen[x] for x in candidates):
        candidates = [x for x in candidates if "b" not in chosen[x]]
    matrices = {
        path: _widths(path, shape, chosen.get(path, ADAMW), known.get(path))
        for path, shape in shapes.items()
        if len(shape) > 1 and not is_gain(path, known)
    }

    # One sign of a head is that nothing takes its outputs. But a masked matrix might take any.
    masked = (x for x in untrained if x not in shapes and x not in embeddings)
    all_seen = all(is_gain(x, known) for x in masked)
    last = [x for x in candidates if all_seen and _is_end(x, chosen[x], matrices)]

    # The other is an output for each word of the vocabulary, unless a known head has those.
    tables = [x for x in embeddings & matrices.keys() if known.get(x) in (None, ADAMW)]
    vocabulary = max((shapes[x][0] for x in tables if len(shapes[x]) == 2), default=None)
    is_found = is_tied or any(matrices[x].outputs == vocabulary for x in heads & matrices.keys())
    to_words = [x for x in candidates if not is_found and matrices[x].outputs == vocabulary]
    if len(to_words) == 1 and is_often_head(to_words[0]):
        last += to_words

    certain = set(filter(is_often_head, last))
    has_frozen_head = any(x in outside and is_often_head(x) for x in untrained)
    has_head = heads or certain or has_frozen_head or is_tied
    answers = {} if set(last) & set(to_words) else dict.fromkeys(to_words, "...")
    answers |= {x: repr(ADAMW) for x in last if x not in certain}
    reason = "A matrix may be one if no other takes its outputs, or if they match the vocabulary"
    # With an embedding, and every matrix in a block that repeats, the head is that embedding.
    if not (has_head or answers) and (candidates or not (embeddings or given)):
        answers = {x: repr(chosen[x]) if vocabulary else "..." for x in candidates or hidden}
        reason = "No name or shape shows one" + (", so it may be tied" if vocabulary else "")
    if answers:
        choices = "{}: 'adamw' for a head, {!r} for a hidden layer"
        raise question(
            f"Muon must leave a model's last layer, its head, to AdamW. {reason}. Check the "
            "layouts below, replace any ..., and pass them",
            given,
            {x: (answer, choices.format(shapes[x], chosen[x])) for x, answer in answers.items()},
        )
    return certain


class _Widths(NamedTuple):
    """The numbers of features that a matrix may take, and the number that it gives."""

    inputs: Collection[int]
    outputs: int = 0


def _widths(path: str, shape: Shape, chosen: str, known: str | None) -> _Widths:
    layout = known if chosen == ADAMW else chosen
    if layout is None or layout == ADAMW:
        return _Widths(shape[-1:] if layout or is_embedding(path) else shape)
    if "..." not in layout and len(layout) != len(shape):  # As in some subclasses of Linear.
        return _Widths(shape)
    layout = spelled_out(layout, len(shape), path)
    channels = shape[layout.index("i") if layout.endswith("i") else layout.rindex("i")]
    return _Widths({channels, size_of(shape, layout, "i")}, size_of(shape, layout, "o"))


def _is_end(path: str, layout: str, matrices: Mapping[str, _Widths]) -> bool:
    """Whether no other matrix takes this one's outputs: whole, flattened, or halved by a gate."""
    if layout.count("o") > 1 or is_fused_or_router(path):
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
