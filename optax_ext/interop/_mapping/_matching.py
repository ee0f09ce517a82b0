"""Matching each of a model's tensors to its leaves, by name."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from optax_ext._leaves import PyTree

from .._arrays import tensor_fault
from .._paths import by_path
from .._problems import Problems, some
from ._conventions import BATCH_NORMS, STATISTICS, Convention, any_spelling, convention
from ._links import Layout, Link, unchanged
from ._names import (
    Layouts,
    Rename,
    bare,
    canonical,
    checked_layouts,
    ends_with,
    layout_keys,
    renamed,
)


class ModelMapping(NamedTuple):
    model: nn.Module
    params: list[Link]
    buffers: list[Link]

    def doubt_statistics(self, problems: Problems) -> None:
        """Note the buffers that training changes, and that this mapping leaves behind."""
        moved = {link.name for link in self.buffers}
        places = (tied[0] for tied in _places(self.model, "named_buffers"))
        if names := [x.name for x in places if x.is_statistic and x.name not in moved]:
            problems.doubts.append(
                f"{some(names)} are not moved. Pass Flax's batch statistics as buffers, or "
                "buffers={} to leave them."
            )


class _Place(NamedTuple):
    """One name of a tensor."""

    name: str
    tensor: Tensor
    module: nn.Module
    parent: nn.Module | None

    @property
    def attribute(self) -> str:
        return self.name.rpartition(".")[2]

    @property
    def is_statistic(self) -> bool:
        """Whether training changes this buffer. Spectral norms keep two singular vectors."""
        return self.attribute in (*STATISTICS, "weight_u", "weight_v", "_u", "_v")

    @property
    def needs_leaf(self) -> bool:
        """Flax's other norms keep no statistics, so only BatchNorm's must be in a given tree."""
        return self.is_statistic and isinstance(self.module, BATCH_NORMS)


_Needed = Callable[[list[_Place]], bool]  # Whether a tensor must have a leaf.


def map_model(
    model: nn.Module,
    params: PyTree,
    buffers: PyTree,
    rename: Rename,
    layouts: Layouts,
    problems: Problems,
) -> ModelMapping:
    """Link the parameters and the buffers to two trees. None stands for a dict by name."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got a {type(model).__name__}")
    stated = checked_layouts(layouts)
    weights, others = _places(model, "named_parameters"), _places(model, "named_buffers")
    places = [place for tied in (*weights, *others) for place in tied]
    used = {key for p in places for key in layout_keys(stated, p.module, p.name, p.tensor)}
    for key in stated:
        if isinstance(key, str) and key not in used:
            problems.append(f"layouts has {key!r}, which names no tensor or module of the model")
    if params is None and (rename or layouts):
        problems.append("rename and layouts lead to the leaves of like, but like is None")
    _check_storage(weights, problems)

    def link(tensors: list[list[_Place]], tree: PyTree, needed: _Needed) -> list[Link]:
        if tree is None:
            return [_by_name(tied) for tied in tensors if needed(tied)]
        return _Matcher(tree, rename, stated, problems).match(tensors, needed)

    links = link(weights, params, lambda tied: True)
    buffer_links = []
    if buffers is None and params is None:
        buffer_links = link(others, None, lambda tied: tied[0].is_statistic)
    elif by_path(buffers):
        buffer_links = link(others, buffers, lambda tied: tied[0].needs_leaf)
    for each in (*links, *buffer_links):
        if fault := tensor_fault(each.tensor):
            problems.append(f"{each.name} {fault}")
    mapping = ModelMapping(model, links, buffer_links)
    if buffers is None or by_path(buffers):
        mapping.doubt_statistics(problems)
    return mapping


def _places(model: nn.Module, method: str) -> list[list[_Place]]:
    """Each tensor with all its names."""
    modules = dict(model.named_modules(remove_duplicate=False))
    places = defaultdict(list)
    for name, tensor in getattr(model, method)(remove_duplicate=False):
        owner = name.rpartition(".")[0]
        parent = modules[owner.rpartition(".")[0]] if owner else None
        places[id(tensor)].append(_Place(name, tensor, modules[owner], parent))
    return list(places.values())


def _check_storage(weights: list[list[_Place]], problems: Problems) -> None:
    seen: dict[Any, str] = {}
    for name, tensor, _, _ in (tied[0] for tied in weights):
        if not tensor_fault(tensor) and tensor.numel():
            first = seen.setdefault((tensor.device, tensor.data_ptr()), name)
            if first != name:
                problems.append(f"{first} and {name} share memory; tie them as one Parameter")


def _by_name(tied: list[_Place]) -> Link:
    name, tensor, _, _ = tied[0]
    names = tuple(place.name for place in tied)
    return Link(names, tensor, unchanged(tensor.ndim), {name: tuple(tensor.shape)})


class _Matcher:
    """Hands out the leaves of one tree, each to one tensor."""

    def __init__(
        self, tree: PyTree, rename: Rename, layouts: dict[Any, Layout], problems: Problems
    ) -> None:
        self.rename, self.layouts, self.problems = rename, layouts, problems
        self.keys = set(tree) if isinstance(tree, dict) else set()
        self.shapes = {path: np.shape(leaf) for path, leaf in by_path(tree).items()}
        self.owners: dict[str, str] = {}
        self.paths = defaultdict(list)
        for path in self.shapes:
            self.paths[canonical(path)].append(path)

    def match(self, tensors: list[list[_Place]], needed: _Needed) -> list[Link]:
        names = {bare(place.name) for tied in tensors for place in tied}
        flat = self.keys == set(self.shapes) and set(map(bare, self.keys)) <= names
        flat = flat and not (self.rename or self.layouts)
        links = []
        for tied in tensors:
            tried = {
                paths: place
                for place in tied
                for paths in ([(place.name,)] if flat else self._candidates(place))
            }
            found = {
                leaves: place
                for paths, place in tried.items()
                for leaves in itertools.product(*map(self._lookup, paths))
            }
            if not found and needed(tied):
                options = " or ".join(" + ".join(paths) for paths in tried)
                self.problems.append(f"{tied[0].name} matches no leaf (tried {options}); rename it")
            elif self._claim(tied, found) and (link := self._link(tied, *found.popitem(), flat)):
                links.append(link)
        for path in self.shapes:
            if path not in self.owners:
                statistic = path.rpartition(".")[2] in ("mean", "var")
                remedy = "; BatchNorm's statistics go in buffers=" if statistic else ""
                self.problems.append(
                    f"the leaf {path} matches nothing in the PyTorch model{remedy}"
                )
        return links

    def _lookup(self, path: str) -> list[str]:
        return [path] if path in self.shapes else self.paths.get(canonical(path), [])

    def _convention(self, place: _Place) -> Convention:
        usual = convention(place.module, place.parent, place.attribute, place.tensor)
        if keys := layout_keys(self.layouts, place.module, place.name, place.tensor):
            spellings = usual.spellings + any_spelling(place.attribute)
            return Convention(spellings, self.layouts[keys[0]])
        return usual

    def _candidates(self, place: _Place) -> Iterator[tuple[str, ...]]:
        names = renamed(place.name, self.rename)
        spellings = self._convention(place).spellings
        if not all(ends_with(name, place.attribute) for name in names):
            yield names  # The user has named the leaf itself.
        for old, ends in spellings:
            if all(ends_with(name, old) for name in names):
                yield tuple(name.removesuffix(old) + end for name in names for end in ends)

    def _claim(self, tied: list[_Place], found: dict[tuple[str, ...], _Place]) -> bool:
        """Take the leaves that were found, and say whether they are one clear match."""
        name = tied[0].name
        options = " and ".join(" + ".join(paths) for paths in found)
        if len({place.name for place in found.values()}) > 1:
            self.problems.append(
                f"{' and '.join(place.name for place in tied)} are tied in PyTorch, but {options} "
                "are separate leaves; tie them there too"
            )
        elif len(found) > 1:
            self.problems.append(f"{name} is ambiguous: it matches {options}; rename it")
        for path in itertools.chain(*found):
            if path in self.owners and len(found) == 1:
                self.problems.append(
                    f"the leaf {path} is ambiguous: {self.owners[path]} and {name} both match it"
                )
            self.owners[path] = name
        return len(found) == 1

    def _link(
        self, tied: list[_Place], paths: tuple[str, ...], place: _Place, flat: bool
    ) -> Link | None:
        leaves = {path: self.shapes[path] for path in paths}
        _, layout, heads = self._convention(place)
        if flat:
            layout, heads = unchanged(place.tensor.ndim), None
        if layout is None:
            self.problems.append(
                f"{place.name} belongs to a {type(place.module).__name__}, whose layout is not "
                f"known. State it, as in layouts={{{place.name!r}: "
                f"{tuple(range(place.tensor.ndim))}}} if {paths[0]} has the same axes"
            )
            return None
        link = Link(tuple(each.name for each in tied), place.tensor, layout, leaves)
        fault = link.fault()
        for path, shape in leaves.items():
            if heads and len(shape) > link.tensor.ndim and heads not in itertools.pairwise(shape):
                fault = f"{place.name} has {heads[0]} heads of {heads[1]}, but {path} is {shape}"
        if fault:
            self.problems.append(fault)
        return None if fault else link
