"""Pairing a model's tensors with the leaves of one tree, by name."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from _optax_ext_common import some
from optax_ext._core import PyTree, by_path, dotted
from optax_ext._runs import Arrangement, Layout, equinox_classes, unchanged

from ._conventions import (
    Convention,
    any_spelling,
    equinox_conventions,
    flax_conventions,
    only_order,
)
from ._description import TensorSpec, Tied
from ._names import Rename, bare, canonical, ends_with, folded, layout_keys, lora_spellings, renamed
from ._questions import flattened_images
from ._recurrent import recurrent_conventions
from ._stacks import Stacked, Stacks

_Found = dict[tuple[str, ...], tuple[TensorSpec, Convention]]  # By the paths of the leaves.


@dataclass(frozen=True, eq=False, kw_only=True)
class Match(Arrangement):
    """A tensor and its leaves. The fields here serve recurrent cells, whose biases JAX sums."""

    start: int = 0  # The leaves hold the tensor from this entry on.
    second_name: str | None = None  # They hold its sum with this other tensor,
    added: int = 0  # in so many leading entries.


@dataclass
class Matcher:
    """Gives each leaf to one tensor, or each of its layers to one."""

    tree: PyTree
    rename: Rename
    layouts: dict[Any, Layout]
    is_check: bool
    stacks: Stacks  # It adds to this and to the next.
    problems: list[str]
    tensors: list[Tied]

    def __post_init__(self) -> None:
        tree, tensors = self.tree, self.tensors
        self.images = dict(flattened_images([tied[0] for tied in tensors]))
        self.transposes_kernel = dict(_kernel_flags(tree))
        self.shapes = {path: np.shape(leaf) for path, leaf in by_path(tree).items()}
        self.equinox = set(equinox_leaves(tree))
        self.paths = defaultdict(list)
        for path in self.shapes:
            self.paths[canonical(path)].append(path)
        names = {bare(x.stem) for tied in tensors for x in tied}
        # Whether the tree is a dict by PyTorch's names, and so in PyTorch's layout.
        self.is_flat = isinstance(tree, dict) and tree.keys() == self.shapes.keys()
        self.is_flat &= set(map(bare, self.shapes)) <= names and not (self.rename or self.layouts)
        self.owners = defaultdict[str, dict[int | None, TensorSpec]](dict)  # By path, then layer.
        self.reported: set[str] = set()
        self.patterns = folded(x.stem for tied in tensors for x in tied)
        self.matches: list[Match] = []
        self.misfits: list[tuple[TensorSpec, str]] = []  # Each with why its leaves do not fit it.
        self.kept: list[str] = []  # The leaves that the user has left out.
        self.free = set(self.shapes)
        self.conv1d_layout = unchanged(2)  # A square Conv1D lies as the one before it does.

    def match(self, needed: Callable[[TensorSpec], bool]) -> None:
        """Find the `matches`, the `unmatched` tensors, and those of them that are `missing`."""
        searched = [(tied, self._search(tied)) for tied in self.tensors]
        summed = set[str | None]()
        for tied, found in searched:
            summed |= {convention.bias.get("second_name") for _, convention in found.values()}
            self.matches += self._take(tied, found)
        self.unmatched = [
            tied for tied, found in searched if not found and tied[0].name not in summed
        ]
        self.missing = [tied for tied in self.unmatched if needed(tied[0])]
        in_tree = {x.requires_grad and not x.is_buffer for (x, *_), found in searched if found}
        if in_tree == {True}:  # The tree may hold only what is trained, such as LoRA's adapters.
            self.missing = [tied for tied in self.missing if tied[0].requires_grad]
        self.free = set(self.free_leaves())

    def match_spare(self, tensors: list[Tied]) -> None:
        """Give the leaves that are still free to any of these tensors that match them."""
        for tied in tensors if self.free else ():
            self.matches += self._take(tied, self._search(tied))

    def free_leaves(self) -> list[str]:
        return [path for path in self.shapes if not self.owners[path] and path not in self.kept]

    def _report(self, x: TensorSpec, problem: str) -> None:
        """Report a problem once for all the layers of a stack."""
        if x.layer is None or x.stem not in self.reported:
            self.problems.append(problem)
        self.reported.add(x.stem)

    def _search(self, tied: Tied) -> _Found:
        found: _Found = {}
        for x, is_equinox in itertools.product(tied, {False, bool(self.equinox)}):
            for paths, convention in self._candidates(x, is_equinox):
                options = ([p] if p in self.shapes else self.paths[canonical(p)] for p in paths)
                for leaves in itertools.product(*options):
                    if (leaves[0] in self.equinox) == is_equinox and self.free.issuperset(leaves):
                        found[leaves] = x, convention
        return found

    def _conventions(self, x: TensorSpec, is_equinox: bool) -> list[Convention]:
        usual = equinox_conventions if is_equinox else flax_conventions
        conventions = [*usual(x), *recurrent_conventions(x, is_equinox)]
        if keys := layout_keys(self.layouts, x):
            conventions[0].spellings.extend(any_spelling(x.attribute))
            stated = (self.layouts[keys[0]],)
            return [each._replace(layouts=stated, heads=None) for each in conventions]
        return conventions

    def _candidates(
        self, x: TensorSpec, is_equinox: bool
    ) -> Iterator[tuple[tuple[str, ...], Convention]]:
        """The paths that a tensor's leaves may have, each with the convention that gives it."""
        if self.is_flat:
            yield (x.stem,), Convention([], (unchanged(x.ndim),))
            return
        conventions = self._conventions(x, is_equinox)
        names = renamed(x.stem, self.rename)
        if not all(ends_with(name, x.attribute) for name in names):  # `rename` names the leaf.
            yield names, next((each for each in conventions if each.layouts), conventions[0])
        for convention in conventions:
            for old, ends in convention.spellings:
                if all(ends_with(name, old) for name in names):
                    paths = [name.removesuffix(old) + end for name in names for end in ends]
                    for spelt in zip(*map(lora_spellings, paths), strict=False):
                        yield spelt, convention

    def remedy(self, tied: Tied) -> str:
        """The rest of the sentence that says that this tensor matches no leaf."""
        x, name = tied[0], tied[0].name
        for number in re.finditer(r"(\w+)\.\d+\.", name):
            stem = name[: number.end(1)] + name[number.end() - 1 :]
            if x.layer is None and self._search([replace(x, name=stem)]):
                return f". If the layers are stacked for scan, pass stack={{{number[1]!r}: 0}}"
        tried = (paths for x in tied for paths, _ in self._candidates(x, bool(self.equinox)))
        options = " or ".join(list(dict.fromkeys(" + ".join(paths) for paths in tried))[:3])
        return f" (tried {options}); rename it, or name it in ignore"

    def ends_for(self, x: TensorSpec, leaves: list[str]) -> tuple[str, str] | None:
        """If the tensor fits these leaves: the end of its name, and what that is in their paths."""
        path, leaf_size = leaves[0], sum(math.prod(self.shapes[path]) for path in leaves)
        size = x.size * (x.layer.depth if x.layer else 1)
        if not leaf_size or size % leaf_size:
            return None

        def fits(paths: tuple[str, ...], convention: Convention) -> bool:
            if not convention.layouts:
                return leaf_size == size
            match = self.free.issuperset(paths) and self._arrange((x.name,), x, paths, convention)
            return isinstance(match, Match) and not match.fault()

        conventions = self._conventions(x, path in self.equinox)
        for convention in conventions:
            for old, ends in convention.spellings:
                paths = tuple(y.removesuffix(ends[0]) + end for y in leaves for end in ends)
                if ends_with(x.stem, old) and ends_with(path, ends[0]) and fits(paths, convention):
                    return old, ends[0]
        usual = ("weight", "bias", "kernel", "scale", "embedding")
        has_other_role = x.attribute in usual and path.rpartition(".")[2] in usual
        return ("", "") if not has_other_role and fits(tuple(leaves), conventions[0]) else None

    def _take(self, tied: Tied, found: _Found) -> Iterator[Match]:
        """Mark the leaves that were found as taken, and yield their match if it is clear."""
        first, options = tied[0], " and ".join(" + ".join(paths) for paths in found)
        if len({x.name for x, _ in found.values()}) > 1:
            self.problems.append(
                f"{' and '.join(x.name for x in tied)} are tied in PyTorch, but {options} "
                "are separate leaves; tie them there too"
            )
        elif len(found) > 1:
            self._report(first, f"{first.name} is ambiguous: it matches {options}; rename it")
        for paths, (x, convention) in found.items():
            number = x.layer and x.layer.number
            for path in paths:
                owners = self.owners[path]
                rivals = owners.values() if number is None else map(owners.get, (number, None))
                if len(found) == 1 and (rival := next(filter(None, rivals), None)):
                    both = f"{rival.name} and {first.name}"
                    self._report(first, f"the leaf {path} is ambiguous: {both} both match it")
                owners[number] = x
            if len(found) == 1:
                match = self._arrange(tuple(each.name for each in tied), x, paths, convention)
                if isinstance(match, str):
                    self._report(x, match)
                elif fault := match.fault():
                    self.misfits.append((x, fault))
                else:
                    yield match

    def _arrange(
        self, names: tuple[str, ...], x: TensorSpec, paths: tuple[str, ...], convention: Convention
    ) -> Match | str:
        """How a tensor lies in these leaves, which may not fit it, or why that cannot be said."""
        _, layouts, heads, bias = convention
        leaves = {path: self.shapes[path] for path in paths}
        if x.layer:
            owner, axis, number, depth = x.layer
            for path in paths:
                sizes = list(leaves.pop(path))
                if not -len(sizes) <= axis < len(sizes) or sizes.pop(axis) != depth:
                    found = f"{path} is {self.shapes[path]}"
                    return f"{owner} has {depth} layers for axis {axis}, but {found}"
                self.stacks[path] = Stacked(axis % (len(sizes) + 1), depth)
                leaves[f"{path}.{number}"] = tuple(sizes)
        if not layouts:
            layouts = only_order(x.shape, *leaves.values()) if len(leaves) == 1 else ()
        if not layouts:
            name = self.patterns.get(x.stem, x.stem)
            return (
                f"{name} belongs to a {x.module_class}, whose layout is not known. State it, as in "
                f"layouts={ {name.rpartition('*.')[2]: tuple(range(x.ndim))} } if its leaf has the "
                "same axes. To state it for every such module, use the class as the key"
            )
        if len(layouts) > 1 and x.kind == "Conv1D" and len(set(x.shape)) == 1:
            layouts = (self.conv1d_layout,)
        if len(layouts) > 1 and paths[0] in self.transposes_kernel:
            layouts = (layouts[self.transposes_kernel[paths[0]]],)
        are_rows = x.ndim > 1 and all(shape[1:] == x.shape[1:] for shape in leaves.values())
        if layouts == (unchanged(x.ndim),) and len(leaves) > 1 and are_rows:  # As in Equinox.
            layouts = (Layout((0,), unflatten=(x.size,)),)  # Leaves can divide only the last axis.
        shape = (x.size - bias["start"],) if "start" in bias else x.shape
        options = [Match(names, shape, layout, leaves, **bias) for layout in layouts]
        is_free = x.kind == "Linear" and len(leaves) == 1 and not layout_keys(self.layouts, x)
        if is_free and not ends_with(paths[0], "kernel") and paths[0] not in self.equinox:
            orders = only_order(shape, *leaves.values())  # A leaf called `w` may lie either way.
            options += [Match(names, shape, x, leaves) for x in orders if options[0].fault()]
        match, *others = [each for each in options if not each.fault()] or options[:1]
        if x.kind == "Conv1D" and x.ndim == 2:
            self.conv1d_layout, others = match.layout, []
        for path, shape in leaves.items():
            if heads and len(shape) > x.ndim and heads not in itertools.pairwise(shape):
                return f"{x.name} has {heads[0]} heads of {heads[1]}, but {path} is {shape}"
        return match if match.fault() else self._question(x, paths[0], match, others) or match

    def _question(self, x: TensorSpec, path: str, match: Match, others: list[Match]) -> str | None:
        """What to ask the user, if a layout that fits may still be wrong."""
        if self.is_check or self.is_flat or layout_keys(self.layouts, x):
            return None
        if any(other.layout.axes != match.layout.axes for other in others) and x.size > 1:
            return (
                f"the shape of {path} does not tell whether its ConvTranspose has "
                f"transpose_kernel=True. Pass layouts={ {x.stem: match.layout} } if not, or "
                f"layouts={ {x.stem: others[0].layout.axes} } if so"
            )
        # Outside Equinox's layers, a leaf called `weight` is from a port of this very norm.
        if x.options.get("adds_one") and (path in self.equinox or ends_with(path, "scale")):
            return (
                f"a {x.module_class} multiplies by 1 + weight, which the norms of Flax and Equinox "
                "do not. Give the JAX model a norm that does, and say so with "
                f"layouts={{{x.module_class}: (0,)}}"
            )
        return None if path in self.equinox else self.images.get(x.name)

    def check_layers(self) -> None:
        """Each layer of a stacked leaf must have a tensor."""
        for path, owners in self.owners.items():
            if owners and path in self.stacks and None not in owners:
                if gaps := [str(i) for i in range(self.stacks[path].count) if i not in owners]:
                    self.problems.append(
                        f"the leaf {path} matches no tensor of its own in layer {some(gaps)}"
                    )
                if len(dtypes := sorted({x.dtype for x in owners.values()})) > 1:
                    found = ", ".join(dtypes)
                    self.problems.append(f"the layers of {path} need one dtype, but have {found}")


def _kernel_flags(tree: PyTree) -> Iterator[tuple[str, bool]]:
    """The option `transpose_kernel` of each NNX ConvTranspose in a tree, by its kernel's path."""

    def has_flag(node: Any) -> bool:
        return hasattr(node, "transpose_kernel")

    for path, node in jax.tree.leaves_with_path(tree, has_flag):
        if has_flag(node):
            yield f"{dotted(path)}.kernel".lstrip("."), bool(node.transpose_kernel)


def equinox_leaves(tree: PyTree, root: tuple = ()) -> Iterator[str]:
    """The paths of the leaves that a layer of `equinox.nn` holds directly."""

    def is_layer(node: Any) -> bool:
        return any(cls.__module__.startswith("equinox.nn.") for cls in equinox_classes(node))

    for path, node in jax.tree.leaves_with_path(tree, lambda x: x is not tree and is_layer(x)):
        if is_layer(node):
            yield from equinox_leaves(node, root + path)
        elif is_layer(tree) and len(path) == 1:
            yield dotted(root + path)
