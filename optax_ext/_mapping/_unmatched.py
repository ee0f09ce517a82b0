"""Reporting the tensors and leaves that have no match, and proposing a `rename` for them.

Tensors are paired with free leaves whose shapes fit, so that similar names go together and so that
both sides keep their order. One layer speaks for all that repeat it.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from _optax_ext_common import some

from ._description import TensorSpec, Tied
from ._matching import Matcher
from ._names import folded, renamed

# The names of the tensors and the paths of the leaves, each in the order of their first use.
Order = tuple[Sequence[str], Sequence[str]]
_SHOWN = 3
_IGNORE = "; to keep its own values, name it in ignore"
_MOST = 200  # More tensors than this, with repeated layers folded, get no proposal.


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
    given, matcher = matcher.rename or {}, rematch(matcher.rename)
    rename: dict[str, Any] = dict(given)  # type: ignore[arg-type]
    # A module's weight usually brings its bias with it. The next round is for the rest.
    for fold in (True, True, False, False):
        matched = (x.stem for layers in matcher.owners.values() for x in layers.values())
        stems = {pattern: stem for stem, pattern in folded(matched).items()}.values()
        wanted = {stem: renamed(stem, rename) for stem in stems}
        for stem, name, patterns in _pairs(matcher, order, fold):
            wanted[stem] = (name,)
            for entries in _entries(*patterns):
                trial = rename | entries
                if all(renamed(old, trial) == new for old, new in wanted.items()):
                    rename = trial
                    break
            else:
                del wanted[stem]
        matcher = rematch(rename)
    if matcher.missing and matcher.free_leaves():
        # A fused layer's leaves have then been paired with other tensors of their shape.
        yield (
            "no rename was found that pairs them all. Split a fused layer, as in rename={'qkv': "
            "('query', 'key', 'value')}, or give the port's converter in place of the JAX model"
        )
    elif rename != given:
        left = folded(x.name for x, *_ in matcher.missing) | folded(matcher.free_leaves())
        rest = f", and ignore={[*dict.fromkeys(left.values())]} for the rest" if left else ""
        yield f"this fits the shapes and the names. Check it, and pass rename={rename}{rest}"


def _pairs(
    matcher: Matcher, order: Order | None, fold: bool
) -> Iterator[tuple[str, str, tuple[str, str]]]:
    """A tensor's name and its new one, and both again with a star for the number of the layer."""
    from scipy.optimize import linear_sum_assignment  # JAX brings it, and it loads slowly.

    names, paths = ({x: i for i, x in enumerate(each)} for each in order or ((), ()))
    unmatched = sorted((x for x, *_ in matcher.unmatched), key=lambda x: names.get(x.name, np.inf))
    free = sorted(matcher.free_leaves(), key=lambda path: paths.get(path, np.inf))
    pattern = folded([x.stem for x in unmatched]) | folded(free) if fold else {}
    firsts, leaves = dict[str, TensorSpec](), dict[str, str]()
    for x in unmatched:
        stem = pattern.get(x.stem, x.stem)
        module = stem.rpartition(".")[0] if x.attribute in ("weight", "bias") else stem
        if module not in firsts or (x.attribute, firsts[module].attribute) == ("weight", "bias"):
            firsts[module] = x
    for path in free:
        leaves.setdefault(pattern.get(path, path), path)
    if not leaves or not 0 < len(firsts) <= _MOST:
        return

    tensors, new = list(firsts.values()), {}
    scores = np.full((len(tensors), len(leaves)), np.nan)
    for i, x in enumerate(tensors):
        old = pattern.get(x.stem, x.stem)
        for j, (starred, path) in enumerate(leaves.items()):
            if ("*" in old) == ("*" in starred) and (ends := matcher.ends_for(x, path)):
                name = starred.removeprefix("params.").removesuffix(ends[1]) + ends[0]
                new[i, j], scores[i, j] = (old, name), _likeness(old, name)
    fits = ~np.isnan(scores)
    # Less the distance between the ranks of a tensor and a leaf, among others of their shape.
    scores -= (0.1 if order else 0.001) * (fits.cumsum(0) - fits.cumsum(1)) ** 2
    for i, j in zip(*linear_sum_assignment(np.where(fits, scores, -1e9), True), strict=True):
        if fits[i, j]:
            (old, name), stem = new[i, j], tensors[i].stem
            number = stem[old.index("*") :].partition(".")[0] if "*" in old else ""
            yield stem, name.replace("*", number), (old, name)


def _likeness(one: str, other: str) -> float:
    """The number of words that two names share. "attn" is "attention", and "q" or "wq" "query"."""

    def words(name: str) -> set[str]:
        found = {x.lower() for x in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", name)}
        return {re.sub(r"^w(?=[qkvo]$)", "", x) for x in found} - {"weight", "bias", "layers"}

    def abbreviates(short: str, long: str) -> bool:
        return short == long or (short.isalpha() and bool(re.match(".*".join(short), long)))

    left, right = words(one), words(other)
    pairs = [(a, b) for a in left for b in right if abbreviates(a, b) or abbreviates(b, a)]
    return min(len({a for a, _ in pairs}), len({b for _, b in pairs}))


def _entries(old: str, new: str) -> Iterator[dict[str, str]]:
    """Entries of `rename` that turn one name into the other, from the most general on."""

    def entry(old: str, new: str) -> dict[str, str]:
        olds, news = old.strip(".").split("."), new.strip(".").split(".")
        while len(olds) > 1 and olds[-1:] == news[-1:]:
            del olds[-1], news[-1]
        return {} if olds == news else {".".join(olds): ".".join(news)}

    yield {}
    if "*" in old:
        (old_list, old_rest), (new_list, new_rest) = old.split("*"), new.split("*")
        in_layer = entry(old_rest, new_rest)
        yield in_layer
        yield entry(f"{old_list}*", f"{new_list}*") | in_layer
    yield entry(old, new)
    yield {old.rpartition(".")[0]: new.rpartition(".")[0]}
    yield {old: new}
