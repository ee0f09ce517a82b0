"""Reporting the tensors and leaves that have no match, and proposing a `rename` for them.

Tensors are paired with free leaves whose shapes fit, so that similar names go together and so that
both sides keep their order. One layer speaks for all that repeat it. A fused layer is split only
where the names on both sides give the order of its parts.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from _optax_ext_common import some

from ._description import TensorSpec, Tied
from ._matching import Matcher
from ._names import ends_with, folded, renamed

# The names of the tensors and the paths of the leaves, each in the order of their first use.
Order = tuple[Sequence[str], Sequence[str]]
_SHOWN = 3
_IGNORE = "; to keep its own values, name it in ignore"
_MOST = 200  # More tensors than this, with repeated layers folded, get no proposal.
# The names of fused layers, and their parts in order. Those that are usually interleaved by head,
# such as GPT-NeoX's `query_key_value`, are left out, since no `rename` splits them rightly.
_FUSED = {
    "(to_|W)?qkv(_proj)?|c_attn|in_proj(_weight|_bias)?": ("query", "key", "value"),
    "(to_)?kv(_proj)?": ("key", "value"),
    "gate_up(_proj)?": ("gate", "up"),
}


class _NewName(NamedTuple):
    stem: str  # The tensor's name.
    old: str  # The same with a star for the number of its layer, if all layers are meant.
    new: list[str]  # What that is to become. Several names split the tensor.


def misfits(matcher: Matcher) -> Iterator[str]:
    """The first few tensors whose leaves have other shapes, with repeated layers folded."""
    patterns, faults = folded(x.name for x, _ in matcher.misfits), dict[str, str]()
    for x, fault in matcher.misfits:
        name = x.stem if x.layer else patterns[x.name]
        faults.setdefault(name, fault if x.layer else fault.replace(x.name, name, 1))
    yield from list(faults.values())[:_SHOWN]
    if rest := list(faults)[_SHOWN:]:
        yield f"other tensors whose leaves have other shapes: {some(rest)}"


def unmatched(matcher: Matcher) -> Iterator[str]:
    """The first few tensors and leaves that have no match, with repeated layers folded."""
    patterns = folded(x[0].name for x in matcher.missing)
    tensors = dict[str, Tied]()
    for tied in matcher.missing:
        tensors.setdefault(tied[0].stem if tied[0].layer else patterns[tied[0].name], tied)
    for name, tied in list(tensors.items())[:_SHOWN]:
        yield f"{name} matches no leaf{matcher.remedy(tied)}"
    leaves = list(dict.fromkeys(folded(matcher.free_leaves()).values()))
    for path in leaves[:_SHOWN]:
        is_statistic = path.rpartition(".")[2] in ("mean", "var")
        remedy = "; BatchNorm's statistics go in buffers=" if is_statistic else _IGNORE
        yield f"the leaf {path} matches nothing in the PyTorch model{remedy}"
    for what, rest in (("tensors", [*tensors][_SHOWN:]), ("leaves", leaves[_SHOWN:])):
        if rest:
            yield f"other {what} with no match: {some(rest)}"


def proposal(
    matcher: Matcher, rematch: Callable[[Any], Matcher], order: Order | None
) -> Iterator[str]:
    """The user's `rename` with more entries, if any are found. `rematch` tries one out."""
    start = rematch(matcher.rename)
    found, caution = _completed(start, rematch, order, split=False), ""
    if _has_both_left(found):  # A fused layer's leaves may have gone to other tensors.
        found = _completed(_completed(start, rematch, order, split=True), rematch, order, False)
        caution = (
            ". That splits a fused layer into blocks of outputs. If its parts lie otherwise, as "
            "when they alternate by head, give a converter instead"
        )
    if _has_both_left(found):
        yield (
            "no rename was found that pairs them all. Split a fused layer, as in rename={'qkv': "
            "('query', 'key', 'value')}, or give the port's converter"
        )
    elif found is not start:
        left = folded(x.name for x, *_ in found.missing) | folded(found.free_leaves())
        rest = f", and ignore={[*dict.fromkeys(left.values())]} for the rest" if left else ""
        offer = f"Check it, and pass rename={found.rename}{rest}{caution}"
        yield f"this fits the shapes and the names. {offer}"


def _has_both_left(matcher: Matcher) -> bool:
    return bool(matcher.missing and matcher.free_leaves())


def _completed(
    matcher: Matcher, rematch: Callable[[Any], Matcher], order: Order | None, split: bool
) -> Matcher:
    """The matcher after adding to its `rename` for as long as that matches more tensors."""
    for by_layer in (True, False):  # First for all layers at once, then for those that differ.
        while matcher.unmatched:
            after = rematch(_extended(matcher, _new_names(matcher, order, by_layer, split)))
            if len(after.unmatched) >= len(matcher.unmatched):
                break
            matcher = after
    return matcher


def _extended(matcher: Matcher, new_names: Iterable[_NewName]) -> dict[str, Any]:
    """The matcher's `rename`, with the most general entries that spoil no other name."""
    rename: dict[str, Any] = dict(matcher.rename or {})  # type: ignore[arg-type]
    matched = (x.stem for layers in matcher.owners.values() for x in layers.values())
    stems = {pattern: stem for stem, pattern in folded(matched).items()}.values()
    wanted = {stem: renamed(stem, rename) for stem in stems}
    for stem, old, new in new_names:
        number = stem[old.index("*") :].partition(".")[0] if "*" in old else ""
        names = wanted | {stem: tuple(x.replace("*", number) for x in new)}
        for entries in _entries(old, new):
            if all(renamed(name, rename | entries) == x for name, x in names.items()):
                rename, wanted = rename | entries, names
                break
    return rename


def _new_names(
    matcher: Matcher, order: Order | None, by_layer: bool, split: bool
) -> Iterator[_NewName]:
    """Assign free leaves to one tensor of each module, which usually brings the rest with it.

    With `split`, that is done only for fused layers, and only where there is no doubt.
    """
    from scipy.optimize import linear_sum_assignment  # JAX brings it, and it loads slowly.

    names, paths = ({x: i for i, x in enumerate(each)} for each in order or ((), ()))
    unmatched = sorted((x for x, *_ in matcher.unmatched), key=lambda x: names.get(x.name, np.inf))
    free = sorted(matcher.free_leaves(), key=lambda path: paths.get(path, np.inf))
    pattern = folded([x.stem for x in unmatched]) | folded(free) if by_layer else {}
    firsts, leaves = dict[str, TensorSpec](), dict[str, str]()
    for x in unmatched:
        module = _module_of(x, pattern.get(x.stem, x.stem))
        if module not in firsts or (x.attribute, firsts[module].attribute) == ("weight", "bias"):
            firsts[module] = x
    for path in free:
        leaves.setdefault(pattern.get(path, path), path)
    if not leaves or not 0 < len(firsts) <= _MOST:
        return

    tensors, options = list(firsts.values()), {}
    likeness = np.full((len(tensors), len(leaves)), np.nan)
    for i, x in enumerate(tensors):
        old = pattern.get(x.stem, x.stem)
        for j, starred in enumerate(leaves):
            own = _parts_of_fused(x, starred, leaves) if split else [starred]
            is_alike, real = own and ("*" in old) == ("*" in starred), [leaves[y] for y in own]
            if is_alike and (ends := matcher.ends_for(x, real)) and _bias_fits(matcher, x, real):
                new = [path.removeprefix("params.").removesuffix(ends[1]) + ends[0] for path in own]
                options[i, j], likeness[i, j] = _NewName(x.stem, old, new), _likeness(old, new[0])
    fits = ~np.isnan(likeness)
    # Less the distance between the ranks of a tensor and a leaf, among others of their shape.
    scores = likeness - (0.1 if order else 0.001) * (fits.cumsum(0) - fits.cumsum(1)) ** 2
    for i, j in zip(*linear_sum_assignment(np.where(fits, scores, -1e9), True), strict=True):
        is_best = all((x >= likeness[i, j]).sum() == 1 for x in (likeness[i], likeness[:, j]))
        if fits[i, j] and (is_best or order or not split):
            yield options[i, j]


def _bias_fits(matcher: Matcher, x: TensorSpec, paths: list[str]) -> bool:
    """A weight may fit a leaf either way round, as a `Conv1D`'s does. Its bias then decides."""
    name, beside = f"{_module_of(x, x.name)}.bias", [f"{y.rpartition('.')[0]}.bias" for y in paths]
    bias = next((y for y, *_ in matcher.unmatched if y.name == name), None)
    return not (bias and matcher.free.issuperset(beside)) or bool(matcher.ends_for(bias, beside))


def _module_of(x: TensorSpec, name: str) -> str:
    """The name of a weight's or a bias's module, and that of any other tensor itself."""
    return name.rpartition(".")[0] if x.attribute in ("weight", "bias") else name


def _parts_of_fused(x: TensorSpec, path: str, leaves: Iterable[str]) -> list[str]:
    """A leaf and its siblings in a fused tensor's order, if the names show it to be the first."""

    def without_module(path: str) -> list[str]:
        parts = path.split(".")
        return parts[:-2] + parts[-1:]

    def has_role(path: str, role: str) -> bool:
        return not _words("".join(path.split(".")[-2:-1])).isdisjoint((role, role[0]))

    name = _module_of(x, x.stem).rpartition(".")[2]
    roles = next((roles for key, roles in _FUSED.items() if re.fullmatch(key, name)), None)
    if not roles or not has_role(path, roles[0]):
        return []
    siblings = [other for other in leaves if without_module(other) == without_module(path)]
    found = [[other for other in siblings if has_role(other, role)] for role in roles]
    return [own[0] for own in found] if all(len(own) == 1 for own in found) else []


def _words(name: str) -> set[str]:
    found = {x.lower() for x in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", name)}
    return {re.sub(r"^w(?=[qkvo]$)", "", x) for x in found} - {"weight", "bias", "layers"}


def _likeness(one: str, other: str) -> float:
    """The number of words that two names share. "attn" is "attention", and "q" or "wq" "query"."""

    def abbreviates(short: str, long: str) -> bool:
        return short == long or (short.isalpha() and bool(re.match(".*".join(short), long)))

    left, right = _words(one), _words(other)
    pairs = [(a, b) for a in left for b in right if abbreviates(a, b) or abbreviates(b, a)]
    return min(len({a for a, _ in pairs}), len({b for _, b in pairs}))


def _entries(old: str, new: list[str]) -> Iterator[dict[str, Any]]:
    """Entries of `rename` that turn a name into the new ones, from the most general on."""

    def entry(old: str, new: Sequence[str]) -> dict[str, Any]:
        return {} if [old] == new else {old: new[0] if len(new) == 1 else tuple(new)}

    def modules(old: str, new: Sequence[str]) -> tuple[str, list[str]]:
        return old.rpartition(".")[0], [x.rpartition(".")[0] for x in new]

    def shortest(old: str, new: Sequence[str]) -> dict[str, Any]:
        old, new = old.strip("."), [x.strip(".") for x in new]
        while "." in old and all(ends_with(x, old.rpartition(".")[2]) for x in new):
            old, new = modules(old, new)
        return entry(old, new)

    yield {}
    if "*" in old:
        (old_list, old_rest), new_list = old.split("*"), new[0].partition("*")[0]
        in_layer = shortest(old_rest, [x.partition("*")[2] for x in new])
        yield in_layer
        yield shortest(f"{old_list}*", [f"{new_list}*"]) | in_layer
    yield shortest(old, new)
    yield entry(*modules(old, new))
    yield entry(old, new)
