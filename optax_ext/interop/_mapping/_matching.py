"""Handing out the leaves of one tree to a model's tensors, by name."""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from _optax_ext_common import some
from optax_ext._core import PyTree, by_path, dotted
from optax_ext._runs._arrangement import Layout, Shape, unchanged
from optax_ext._runs._trees import equinox_classes

from .._problems import Problems
from ._conventions import Convention, any_spelling, equinox_conventions, flax_conventions
from ._guesses import flattened_images, offset_gain
from ._links import Link
from ._names import Rename, bare, canonical, ends_with, layout_keys, lora_spellings, renamed
from ._places import Place, Tied
from ._recurrent import recurrent_conventions
from ._stacks import Stacked, Stacks


class _Match(NamedTuple):
    place: Place
    convention: Convention


_Found = dict[tuple[str, ...], _Match]  # By the paths of the leaves.


class Matcher:
    """Each leaf goes to one tensor, or each of its layers does."""

    def __init__(
        self,
        tree: PyTree,
        rename: Rename,
        layouts: dict[Any, Layout],
        problems: Problems,
        may_guess: bool,
    ) -> None:
        self.rename, self.layouts, self.problems = rename, layouts, problems
        self.may_guess = may_guess
        self.transposes_kernel = dict(_kernel_flags(tree))
        self.images: dict[str, str] = {}  # As `flattened_images` finds them.
        self.keys = set(tree) if isinstance(tree, dict) else set()
        self.shapes = {path: np.shape(leaf) for path, leaf in by_path(tree).items()}
        self.equinox = set(_equinox_leaves(tree, ()))
        self.paths = defaultdict(list)
        for path in self.shapes:
            self.paths[canonical(path)].append(path)
        self.is_flat = False  # Whether the tree is a dict by PyTorch's names, in its layout.
        self.stacks = Stacks()
        self.owners: defaultdict[str, dict[int | None, Place]] = defaultdict(dict)  # By layer.
        self.faulty: set[str] = set()

    def match(
        self, tensors: list[Tied], needed: Callable[[Tied], bool], *, frozen_optional: bool = False
    ) -> list[Link]:
        """With `frozen_optional`, the tree may hold only the tensors that require gradients."""
        names = {bare(place.stem) for tied in tensors for place in tied}
        self.is_flat = self.keys == set(self.shapes) and set(map(bare, self.keys)) <= names
        self.is_flat &= not (self.rename or self.layouts)
        self.images = dict(flattened_images([tied[0] for tied in tensors]))
        searched = [(tied, self._search(tied)) for tied in tensors]
        trained = [(tied, found) for tied, found in searched if tied[0].tensor.requires_grad]
        frozen = (found for tied, found in searched if not tied[0].tensor.requires_grad)
        if frozen_optional and any(found for _, found in trained) and not any(frozen):
            searched = trained
        links, summed = [], set[int]()
        for tied, found in searched:
            if found:
                summed |= {id(match.convention.second) for match in found.values()}
                if self._claim(tied, found) and (link := self._link(tied, *found.popitem())):
                    links.append(link)
            elif needed(tied) and id(tied[0].tensor) not in summed:
                self._report(tied[0], self._unmatched(tied))
        return links

    def match_spare(self, tensors: list[Tied]) -> list[Link]:
        """Give the leaves that are still free to any of these tensors that match them."""
        free = {path for path in self.shapes if not self.owners[path]}
        links = []
        for tied in tensors if free else ():
            found = {paths: x for paths, x in self._search(tied).items() if free.issuperset(paths)}
            if found and self._claim(tied, found) and (link := self._link(tied, *found.popitem())):
                links.append(link)
        return links

    def _report(self, place: Place, problem: str) -> None:
        """What is wrong in one stacked layer is wrong in the others too."""
        if place.layer is None or place.stem not in self.faulty:
            self.problems.append(problem)
        self.faulty.add(place.stem)

    def _search(self, tied: Tied) -> _Found:
        found: _Found = {}
        for place, is_equinox in itertools.product(tied, {False, bool(self.equinox)}):
            for paths, convention in self._candidates(place, is_equinox):
                for leaves in itertools.product(*map(self._lookup, paths)):
                    if (leaves[0] in self.equinox) == is_equinox:
                        found[leaves] = _Match(place, convention)
        return found

    def _lookup(self, path: str) -> list[str]:
        return [path] if path in self.shapes else self.paths.get(canonical(path), [])

    def _stated(self, place: Place) -> list[Any]:
        return layout_keys(self.layouts, place.module, (place.name, place.stem), place.tensor)

    def _conventions(self, place: Place, is_equinox: bool) -> list[Convention]:
        usual = [
            *(equinox_conventions if is_equinox else flax_conventions)(place),
            *recurrent_conventions(place, is_equinox),
        ]
        if keys := self._stated(place):
            usual[0] = usual[0]._replace(
                spellings=usual[0].spellings + any_spelling(place.attribute)
            )
            return [x._replace(layouts=(self.layouts[keys[0]],), heads=None) for x in usual]
        return usual

    def _candidates(
        self, place: Place, is_equinox: bool
    ) -> Iterator[tuple[tuple[str, ...], Convention]]:
        if self.is_flat:
            yield (place.stem,), Convention([], (unchanged(place.tensor.ndim),))
            return
        names, conventions = renamed(place.stem, self.rename), self._conventions(place, is_equinox)
        if not all(ends_with(name, place.attribute) for name in names):
            # The user has named the leaf itself. A cell's matrices have a layout, under any name.
            yield names, next((x for x in conventions if x.layouts), conventions[0])
        for convention in conventions:
            for old, ends in convention.spellings:
                if all(ends_with(name, old) for name in names):
                    paths = [name.removesuffix(old) + end for name in names for end in ends]
                    for spelt in zip(*map(lora_spellings, paths), strict=False):
                        yield spelt, convention

    def _unmatched(self, tied: Tied) -> str:
        name, is_equinox = tied[0].name, bool(self.equinox)
        for number in re.finditer(r"(\w+)\.\d+\.", name):
            stem = name[: number.end(1)] + name[number.end() - 1 :]
            if tied[0].layer is None and self._search([tied[0]._replace(name=stem)]):
                return (
                    f"{name} matches no leaf. If the layers are stacked for scan, pass "
                    f"stack={{{number[1]!r}: 0}}"
                )
        outer, _, rest = name.partition(".")
        if tied[0].layer is None and "." in rest and self._search([tied[0]._replace(name=rest)]):
            return f"{name} matches no leaf. To drop its first part, pass rename={{{outer!r}: ''}}"
        tried = (paths for place in tied for paths, _ in self._candidates(place, is_equinox))
        options = " or ".join(dict.fromkeys(" + ".join(paths) for paths in tried))
        return f"{name} matches no leaf (tried {options}); rename it, or name it in ignore"

    def _claim(self, tied: Tied, found: _Found) -> bool:
        """Take the leaves that were found, and say whether they are one clear match."""
        first, options = tied[0], " and ".join(" + ".join(paths) for paths in found)
        if len({match.place.name for match in found.values()}) > 1:
            self.problems.append(
                f"{' and '.join(place.name for place in tied)} are tied in PyTorch, but {options} "
                "are separate leaves; tie them there too"
            )
        elif len(found) > 1:
            self._report(first, f"{first.name} is ambiguous: it matches {options}; rename it")
        for paths, (place, _) in found.items():
            index = place.layer and place.layer.index
            for path in paths:
                owners = self.owners[path]
                rivals = owners.values() if index is None else map(owners.get, (index, None))
                if len(found) == 1 and (rival := next(filter(None, rivals), None)):
                    both = f"{rival.name} and {first.name}"
                    self._report(first, f"the leaf {path} is ambiguous: {both} both match it")
                owners[index] = place
        return len(found) == 1

    def _link(self, tied: Tied, paths: tuple[str, ...], match: _Match) -> Link | None:
        place, (_, layouts, heads, start, second, added) = match
        x = place.tensor
        if not layouts:
            self._report(
                place,
                f"{place.name} belongs to a {type(place.module).__name__}, whose layout is not "
                f"known. State it, as in layouts={{{place.stem!r}: {tuple(range(x.ndim))}}} if "
                f"{paths[0]} has the same axes. To state it for every such module, use the class "
                "as the key",
            )
            return None
        if (leaves := self._leaves(place, paths)) is None:
            return None
        if len(layouts) > 1 and paths[0] in self.transposes_kernel:
            layouts = (layouts[self.transposes_kernel[paths[0]]],)
        if layouts == (unchanged(x.ndim),) and _are_rows(leaves, x.shape):
            layouts = (Layout((0,), unflatten=(x.numel(),)),)  # Leaves divide the last axis.
        names, shape = tuple(each.name for each in tied), tuple((x[start:] if start else x).shape)
        parts: dict[str, Any] = dict(tensor=x, start=start, second=second, added=added)
        links = [Link(names, shape, layout, leaves, **parts) for layout in layouts]
        link, *others = [link for link in links if not link.fault()] or links[:1]
        fault = link.fault()
        for path, shape in leaves.items():
            if heads and len(shape) > x.ndim and heads not in itertools.pairwise(shape):
                fault = f"{place.name} has {heads[0]} heads of {heads[1]}, but {path} is {shape}"
        if not (fault or self.may_guess or self.is_flat or self._stated(place)):
            fault = self._guess(place, paths[0], link.layout, [other.layout for other in others])
        if fault:
            self._report(place, fault)
        return None if fault else link

    def _guess(self, place: Place, path: str, layout: Layout, others: list[Layout]) -> str | None:
        """What to ask the user, if a layout that fits may still be wrong."""
        if any(other.axes != layout.axes for other in others) and place.tensor.numel() > 1:
            return (
                f"the shape of {path} does not tell whether its ConvTranspose has "
                f"transpose_kernel=True. Pass layouts={ {place.stem: layout} } if not, or "
                f"layouts={ {place.stem: others[0].axes} } if so"
            )
        if place.name in self.images and path not in self.equinox:
            return self.images[place.name]
        # A leaf called `weight` outside Equinox's layers is from a port of the very class.
        return offset_gain(place) if path in self.equinox or ends_with(path, "scale") else None

    def _leaves(self, place: Place, paths: tuple[str, ...]) -> dict[str, Shape] | None:
        """The shapes of the leaves, or of this place's layer in them."""
        if (layer := place.layer) is None:
            return {path: self.shapes[path] for path in paths}
        leaves = {}
        for path in paths:
            shape, axis = list(self.shapes[path]), layer.axis
            if not -len(shape) <= axis < len(shape) or shape.pop(axis) != layer.count:
                found = f"{path} is {self.shapes[path]}"
                self._report(
                    place, f"{layer.owner} has {layer.count} layers for axis {axis}, but {found}"
                )
                return None
            self.stacks[path] = Stacked(axis % (len(shape) + 1), layer.count)
            leaves[f"{path}.{layer.index}"] = tuple(shape)
        return leaves

    def check_leaves(self) -> None:
        """Each leaf must be taken, in every layer."""
        for path in self.shapes:
            owners = self.owners[path]
            if not owners:
                statistic = path.rpartition(".")[2] in ("mean", "var")
                remedy = "; BatchNorm's statistics go in buffers=" if statistic else ""
                self.problems.append(
                    f"the leaf {path} matches nothing in the PyTorch model{remedy}"
                )
            elif path in self.stacks and None not in owners:
                if gaps := [str(i) for i in range(self.stacks[path].count) if i not in owners]:
                    self.problems.append(
                        f"the leaf {path} matches no tensor of its own in layer {some(gaps)}"
                    )
                if len(dtypes := {place.tensor.dtype for place in owners.values()}) > 1:
                    found = ", ".join(sorted(map(str, dtypes)))
                    self.problems.append(f"the layers of {path} need one dtype, but have {found}")


def _are_rows(leaves: dict[str, Shape], shape: Shape) -> bool:
    """Whether several leaves divide a matrix along its first axis, as Equinox's outputs lie."""
    return len(leaves) > 1 and len(shape) > 1 and all(x[1:] == shape[1:] for x in leaves.values())


def _kernel_flags(tree: PyTree) -> Iterator[tuple[str, bool]]:
    """The option `transpose_kernel` of each NNX ConvTranspose in a tree, by its kernel's path."""

    def has_flag(node: Any) -> bool:
        return hasattr(node, "transpose_kernel")

    for path, node in jax.tree.leaves_with_path(tree, has_flag):
        if has_flag(node):
            yield f"{dotted(path)}.kernel".lstrip("."), bool(node.transpose_kernel)


def _equinox_leaves(tree: PyTree, root: tuple) -> Iterator[str]:
    """The paths of the leaves that a layer of `equinox.nn` holds directly."""

    def is_layer(node: Any) -> bool:
        return any(cls.__module__.startswith("equinox.nn.") for cls in equinox_classes(node))

    for path, node in jax.tree.leaves_with_path(tree, lambda x: x is not tree and is_layer(x)):
        if is_layer(node):
            yield from _equinox_leaves(node, root + path)
        elif is_layer(tree) and len(path) == 1:
            yield dotted(root + path)
